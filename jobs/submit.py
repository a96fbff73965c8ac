"""Run a nilmbench command as a Ray job, follow its output, and exit as it does.

    python jobs/submit.py http://HEAD:8265 sweep --study redd-opm --workspace /shared/nilmbench

With --upload DIR, that directory (a study file and its models) becomes the job's working directory. Name a
--workspace that outlives it. Ctrl-C or SIGTERM stops the job, which then reports its finished results. A second signal
exits at once.
"""

import argparse
import shlex
import signal
import sys
import time

from ray.job_submission import JobStatus, JobSubmissionClient

STOP_TIMEOUT_SECONDS = 120  # from Ray's SIGTERM to its SIGKILL. Its default of 3 s is too short for the report.


def main() -> int:
    """Submit the command in `sys.argv`, and return its exit code."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--upload", metavar="DIR")
    parser.add_argument("dashboard")
    parser.add_argument("arguments", nargs=argparse.REMAINDER)
    options = parser.parse_args()
    client = JobSubmissionClient(options.dashboard)
    command = shlex.join(["python", "-m", "nilmbench", *options.arguments, "--address", "auto"])
    if options.upload:
        # In a copy: a node that shares the head's disk unpacks the upload again, and deletes the job's directory.
        command = f'copy=$(mktemp -d) && cp -r . "$copy" && cd "$copy" && {command}'
    runtime_env: dict[str, object] = {"env_vars": {"RAY_JOB_STOP_WAIT_TIME_S": str(STOP_TIMEOUT_SECONDS)}}
    if options.upload:
        runtime_env["working_dir"] = options.upload
    received_signals = []

    def request_stop(signal_number: int, _frame: object) -> None:
        received_signals.append(signal_number)
        signal.signal(signal_number, signal.SIG_DFL)

    # The handlers only record the signal, so one that arrives during the submission still stops the job.
    signal.signal(signal.SIGINT, request_stop)
    signal.signal(signal.SIGTERM, request_stop)
    job_id = client.submit_job(entrypoint=command, runtime_env=runtime_env)
    printed_length, is_stopping = 0, False
    while True:
        if received_signals and not is_stopping:
            print(f"Stopping job {job_id}.", flush=True)
            client.stop_job(job_id)
            is_stopping = True
        status, output = client.get_job_status(job_id), client.get_job_logs(job_id)
        print(output[printed_length:], end="", flush=True)
        printed_length = len(output)
        if status.is_terminal():
            print(f"Job {job_id}: {status}")
            return 128 + received_signals[0] if is_stopping else int(status != JobStatus.SUCCEEDED)
        time.sleep(1)


if __name__ == "__main__":
    sys.exit(main())
