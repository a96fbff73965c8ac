"""Read-only and full file systems, mounted in a private namespace since root ignores file permissions."""

import shlex
import shutil
import subprocess
import sys

import pytest
from conftest import BASE_ENVIRONMENT, build_command


@pytest.fixture
def run_with_tmpfs(tmp_path):
    """Run a command with a tmpfs at tmp_path/disk."""
    if not shutil.which("unshare") or subprocess.run(["unshare", "-rm", "true"], capture_output=True).returncode:
        pytest.skip("no mount namespaces here")
    (tmp_path / "disk").mkdir()

    def run_command(mount_options, arguments):
        script = f"mount -t tmpfs -o {mount_options} none disk && exec {shlex.join(arguments)}"
        return subprocess.run(
            ["unshare", "-rm", "sh", "-c", script], cwd=tmp_path, env=BASE_ENVIRONMENT, capture_output=True, text=True
        )

    return run_command


@pytest.mark.parametrize(("out", "workspace"), [("disk/out", "workspace"), ("out", "disk")])
def test_read_only_directory_is_rejected_before_any_trial(
    run_with_tmpfs, populated_workspace, tmp_path, out, workspace
):
    arguments = build_command(
        "sweep", "--study", "disaggregate", "--dataset", "home", "--house", 1, "--set", "models=mean"
    )
    arguments += ["--store", str(populated_workspace / "store"), "--out", out, "--workspace", workspace]
    process = run_with_tmpfs("ro", arguments)
    assert process.returncode == 1 and process.stderr.startswith(f"Error: Cannot write to {tmp_path / 'disk'}/")
    assert "Read-only file system" in process.stderr and not list(tmp_path.rglob("*.npz"))


@pytest.mark.parametrize(
    ("statement", "expected_path"),
    [
        ("atomic_io.write_file(Path('disk/entry'), bytes(10**6))", "disk/entry"),
        ("OutputDirectory(Path('disk/out'), 'sweep').write_files({'a.txt': bytes(10**6)})", "disk/out"),
        (
            "OutputDirectory(Path('disk/out'), 'sweep').write_files({'a': lambda path: pq.write_table(TABLE, path)})",
            "disk/out",
        ),
    ],
)
def test_full_disk_error_names_the_path(run_with_tmpfs, statement, expected_path):
    setup = "from pathlib import Path; from nilmbench.core import atomic_io; "
    setup += "from nilmbench.core.output_directory import OutputDirectory; import pyarrow, pyarrow.parquet as pq"
    script = f"{setup}; TABLE = pyarrow.table([range(10**5)], ['a']); {statement}"
    process = run_with_tmpfs("size=64k", [sys.executable, "-c", script])
    assert process.stderr.splitlines()[-1].endswith(f"No space left on device: '{expected_path}'")
