"""The command line's output, its error messages, and its start-up imports."""

import inspect
import subprocess
import sys

import pytest
from conftest import BASE_ENVIRONMENT, run_cli

import nilmbench


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("sweep --study red-opm", "Did you mean 'redd-opm'"),
        ("sweep --study redd-opm --house 4", "Unknown house of redd '4'"),
        ("sweep --study redd-opm --dataset hom", "Did you mean 'home'"),
        ("sweep --study disaggregate --set test_house=1", "home house 1 is trained on"),
        ("sweep --study redd-opm --set thresholds=[9999999]", "leaves no class"),
        ("sweep --study redd-opm --set dates=[2020-01-01,2021-01-01]", "no moment"),
        ("sweep --study redd-opm --set models=nowhere.py:Model", "Cannot load the model"),
        ("sweep --study redd-opm --dataset ukdale --set period=1ms", "Choose a longer period"),
        ("sweep --study redd-opm --set models", "KEY=VALUE"),
        ("report nowhere", "not the directory of a finished sweep"),
    ],
)
def test_invalid_input_prints_one_error_line(populated_workspace, arguments, message):
    process = run_cli(*arguments.split(), "--workspace", populated_workspace, check=False)
    assert process.returncode == 1
    assert message in process.stderr
    assert len(process.stderr.splitlines()) == 1


def test_dataset_list_marks_simulated_data(populated_workspace):
    assert "SIMULATED" in run_cli("datasets", "--workspace", populated_workspace).stdout


@pytest.fixture(scope="module")
def redd_description(populated_workspace):
    return run_cli("datasets", "redd", "--workspace", populated_workspace).stdout


def test_description_includes_table_1(redd_description):
    assert "Table 1" in redd_description
    assert "406,712" in redd_description


def test_piped_output_is_plain_ascii(redd_description):
    assert redd_description.isascii()
    assert "\x1b" not in redd_description


@pytest.mark.usefixtures("redd_description")
def test_description_writes_plot(populated_workspace):
    assert (populated_workspace / "quality" / "redd_house_1.png").stat().st_size > 10_000


def test_config_error_imports_no_heavy_library():
    script = """
import sys
import nilmbench.cli

try:
    nilmbench.sweep("redd-opm", modles=[])
except nilmbench.NilmbenchError:
    pass
print({"ray", "pandas", "sklearn", "mlflow", "tensorflow", "matplotlib"} & set(sys.modules))
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True, env=BASE_ENVIRONMENT) == "set()\n"


def test_public_functions_expose_signatures():
    functions = list(filter(inspect.isfunction, (getattr(nilmbench, name) for name in nilmbench.__all__)))
    assert nilmbench.sweep in functions
    assert all(inspect.signature(function).parameters for function in functions)
