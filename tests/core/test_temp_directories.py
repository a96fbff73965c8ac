"""Temporary directories are deleted even if their process is killed."""

import subprocess
import sys

from nilmbench.core.atomic_io import create_temp_directory

KILLED_WRITER = """
import os, pathlib, signal, sys
from nilmbench.core.atomic_io import create_temp_directory

with create_temp_directory(pathlib.Path(sys.argv[1])) as directory:
    (directory / "mains").touch()
    os.kill(os.getpid(), signal.SIGKILL)
"""


def test_only_stale_directories_are_deleted(tmp_path):
    with create_temp_directory(tmp_path) as active_directory:
        subprocess.run([sys.executable, "-c", KILLED_WRITER, tmp_path])
        assert active_directory.is_dir()
        assert len(list(tmp_path.rglob("mains"))) == 1
    with create_temp_directory(tmp_path) as first_directory, create_temp_directory(tmp_path) as second_directory:
        assert first_directory.is_dir()
        assert second_directory.is_dir()
    assert not list(tmp_path.iterdir())
