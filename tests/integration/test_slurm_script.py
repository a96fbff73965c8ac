"""jobs/slurm.sh, with shell scripts in place of Slurm's commands, Ray's readiness check and the sweep."""

import os
import signal
import subprocess

import pytest
from conftest import ROOT
from processes import kill_tree, wait_until

COMMANDS = {
    "scontrol": "echo node1",
    "python": "echo 1",
    "srun": 'echo "$@" >srun-arguments.tmp; mv srun-arguments.tmp srun-arguments; exec sleep 60',
    "nilmbench": "trap 'sleep 0.5; touch report; exit 130' TERM; touch started; while true; do sleep 0.05; done",
}


@pytest.mark.parametrize(
    ("memory_variables", "expected_options"),
    [
        ({"SLURM_MEM_PER_NODE": "1000"}, ["--memory=629145600", "--object-store-memory=209715200"]),
        ({"SLURM_MEM_PER_CPU": "250"}, ["--memory=629145600", "--object-store-memory=209715200"]),
        ({}, []),
    ],
)
def test_job_passes_memory_limit_and_waits_for_report(tmp_path, memory_variables, expected_options):
    for name, body in COMMANDS.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{body}\n")
        (tmp_path / name).chmod(0o755)
    environment = {"PATH": f"{tmp_path}:{os.environ['PATH']}", "SLURM_JOB_ID": "1", "SLURM_JOB_NODELIST": "node1"}
    environment |= {"SLURM_CPUS_PER_TASK": "4", "SLURM_SUBMIT_DIR": str(ROOT)} | memory_variables
    with subprocess.Popen([ROOT / "jobs" / "slurm.sh", "sweep"], cwd=tmp_path, env=environment) as job:
        try:
            wait_until(lambda: (tmp_path / "started").exists() and (tmp_path / "srun-arguments").exists(), 30)
            job.send_signal(signal.SIGUSR1)
            assert job.wait(30) == 130 and (tmp_path / "report").exists()
        finally:
            kill_tree(job)
    options = (tmp_path / "srun-arguments").read_text().split()
    assert [option for option in options if "memory" in option and option.startswith("--")] == expected_options
