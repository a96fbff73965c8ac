"""Unsupported platforms and devices, interrupts during start-up, and the code in a search's key."""

import platform
import subprocess
import sys

import pytest
from conftest import BASE_ENVIRONMENT

import nilmbench
from nilmbench.benchmark import trial_planner
from nilmbench.core import hashing

INTERRUPT_ON_IMPORT = """
import signal, sys

class Finder:
    def find_spec(self, name, *args):
        if name == "typer":
            try:
                signal.raise_signal(signal.SIGINT)
            except KeyboardInterrupt:
                raise {error}

sys.meta_path.insert(0, Finder())
from nilmbench.__main__ import main
main()
"""


def run_python(code):
    return subprocess.run([sys.executable, "-c", code], env=BASE_ENVIRONMENT, capture_output=True, text=True)


@pytest.mark.parametrize("error", ["KeyboardInterrupt", "ImportError"])
def test_interrupt_during_imports_prints_no_traceback(error):
    process = run_python(INTERRUPT_ON_IMPORT.format(error=error))
    assert (process.returncode, process.stderr) == (130, "")


def test_command_rejects_windows():
    process = run_python("import sys; from nilmbench.__main__ import main; sys.platform = 'win32'; main()")
    assert process.returncode == 1 and process.stderr.startswith("Error: nilmbench runs on Linux, macOS or WSL")


def test_api_rejects_windows(monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(nilmbench.NilmbenchError, match="Linux, macOS or WSL"):
        patch.setattr(sys, "platform", "win32")
        nilmbench.sweep("redd-opm")


@pytest.mark.parametrize("framework", ["keras", "torch", "subprocess"])
def test_networks_request_no_gpu_on_macos(monkeypatch, framework):
    monkeypatch.setattr(platform, "system", lambda: "Darwin")
    assert not trial_planner.has_gpus.__wrapped__(framework)


def hash_edited_code(module_name, **options):
    return "edited" if "halving" in module_name else hashing.hash_module_code(module_name, **options)


def test_editing_the_search_code_invalidates_a_cached_search(
    run_serial_sweep, populated_workspace, tmp_path, monkeypatch
):
    search = {"space": {"max_depth": {"choice": [1, 2]}}, "samples": 2}
    settings = {"protocols": "chronological", "window": True, "thresholds": 0, "store": populated_workspace / "store"}
    settings |= {"models": [{"use": "CART", "search": search}], "workspace": tmp_path}
    run_serial_sweep("redd-opm", "home", 1, **settings)
    assert run_serial_sweep("redd-opm", "home", 1, dry_run=True, **settings).results["cached"].all()
    monkeypatch.setattr(trial_planner, "hash_module_code", hash_edited_code)
    trials = run_serial_sweep("redd-opm", "home", 1, dry_run=True, **settings).results
    assert [name.startswith("search for") for name in trials["trial"][~trials["cached"]]] == [True]
