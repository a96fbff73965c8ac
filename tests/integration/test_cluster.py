"""A head and two workers on loopback, the store on S3, a remote MLflow, and processes that are killed."""

import json
import os
import re
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pandas as pd
import psutil
import pytest
from conftest import BASE_ENVIRONMENT, ROOT, build_command, make_house_frame, run_cli
from mlflow import MlflowClient
from processes import find_free_port, kill_tree, run_process, start_ray_cluster, wait_until
from pyarrow import fs

import nilmbench
from nilmbench.core.workspace import Workspace
from nilmbench.tracking.local_database import prepare_database

SCORE_COLUMNS = ["id", "macro_f1", "appliance_f1"]
SLOW_MODELS = """
import ctypes, os, time
from sklearn.tree import DecisionTreeClassifier

class Slow(DecisionTreeClassifier):
    def fit(self, X, y):
        print('fitting', self.max_depth)
        time.sleep(0.2)
        if folder := os.environ.get("MEETING"):  # on a busy machine, one node could do it all while the other starts
            open(f"{folder}/{os.getppid()}", "w").close()
            deadline = time.monotonic() + 60
            while len(os.listdir(folder)) < 2 and time.monotonic() < deadline:
                time.sleep(0.1)
        return super().fit(X, y)

class Gated(Slow):
    def fit(self, X, y):
        if gate := os.environ.get("GATE"):  # it hangs until that file is there
            print("at the gate")
            print(os.getpid(), file=open(f"{gate}-reached", "w"), flush=True)
            while not os.path.exists(gate):
                time.sleep(0.1)
        return super().fit(X, y)

class Crash(Slow):
    def fit(self, X, y):
        ctypes.CDLL(None).puts(b"last words")
        ctypes.string_at(0)
"""
MODELS = [{"use": "slow.py:Slow", "name": f"tree{depth}", "params": {"max_depth": depth}} for depth in range(1, 6)]
MODELS.append({"use": "slow.py:Gated", "params": {"max_depth": 6}})
STUDY = {"extends": "redd-opm", "protocols": "paper", "window": True, "thresholds": 0, "models": MODELS}


def list_cache_entries(workspace):
    return {path: path.stat().st_mtime_ns for path in Path(workspace, "cache").glob("[!.]*.npz")}


def read_scores(directory):
    return pd.read_parquet(directory / "results.parquet")[SCORE_COLUMNS]


def list_run_statuses(uri):
    client = MlflowClient(uri)
    return [run.info.status for run in client.search_runs([client.get_experiment_by_name("redd-opm").experiment_id])]


@pytest.fixture(scope="module")
def study(tmp_path_factory):
    """A directory with readings, a study of the user's own model, and the results of an undisturbed local run."""
    directory = tmp_path_factory.mktemp("study")
    (directory / "upload").mkdir()
    (directory / "upload" / "slow.py").write_text(SLOW_MODELS)
    (directory / "upload" / "study.yaml").write_text(json.dumps(STUDY))
    crashing = STUDY | {"models": [*MODELS, "slow.py:Crash"]}
    (directory / "upload" / "crash.yaml").write_text(json.dumps(crashing))
    make_house_frame(1).to_csv(directory / "home.csv")
    nilmbench.convert(directory / "home.csv", workspace=directory / "local")
    # This run is also traced, and finds its MLflow server down.
    trace = ["strace", "-f", "--seccomp-bpf", "-e", "trace=bind,connect,sendto", "-o", directory / "trace"] * bool(
        shutil.which("strace")
    )
    (directory / "home").mkdir()
    (temp_directory := directory / f"é {'long ' * 12}").mkdir()
    env = BASE_ENVIRONMENT | {
        "HOME": str(directory / "home"),
        "MLFLOW_TRACKING_URI": f"http://127.0.0.1:{find_free_port()}",
    }
    env["TMPDIR"] = str(temp_directory)
    arguments = build_command(
        "sweep",
        "--study",
        directory / "upload" / "study.yaml",
        "--workspace",
        directory / "local",
        "--out",
        directory / "expected",
    )
    process = subprocess.run([*trace, *arguments], env=env, capture_output=True, text=True, check=True)
    (directory / "stderr").write_text(process.stderr)
    return directory


def test_local_sweep_prints_only_progress(study):
    assert all(
        re.match("Starting Ray|Labelling|Trials |Writing|Logging|Warning: Logging to MLflow failed", line)
        for line in (study / "stderr").read_text().splitlines()
    )


def test_local_sweep_leaves_no_ray_files_in_home(study):
    assert not list((study / "home").glob("*ray*"))


def test_local_sweep_stays_on_loopback(study):
    if not (study / "trace").exists():
        pytest.skip("no strace here")
    addresses = set(re.findall(r'(?:inet_addr\(|AF_INET6, )"([^"]*)"', (study / "trace").read_text()))
    assert addresses and addresses <= {"127.0.0.1", "::1", "::ffff:127.0.0.1"}


def test_short_sweep_matches_ray_without_cluster(study, run_ray_sweep, tmp_path):
    settings, store = {"models": "CART", "protocols": "paper", "thresholds": 0}, study / "local" / "store"
    set_options = [f"--set={key}={value}" for key, value in settings.items()]
    location_options = "--store", store, "--workspace", tmp_path / "brief", "--out", tmp_path / "out"
    assert "Starting Ray" not in run_cli("sweep", "--study", "redd-opm", *set_options, *location_options).stderr
    on_ray = run_ray_sweep("redd-opm", store=store, workspace=tmp_path / "ray", **settings).results
    assert "serial" not in set(on_ray["node"])
    pd.testing.assert_frame_equal(read_scores(tmp_path / "out"), on_ray[SCORE_COLUMNS])


def test_report_logs_once_after_mlflow_outage(study, tmp_path, monkeypatch):
    assert "nilmbench report" in (study / "stderr").read_text()
    port = find_free_port()
    monkeypatch.setenv("MLFLOW_TRACKING_URI", server := f"http://127.0.0.1:{port}")
    with run_process(build_command("ui", "--port", port, "--workspace", tmp_path / "server"), BASE_ENVIRONMENT, port):
        for _ in range(2):
            assert not nilmbench.report(study / "expected", workspace=tmp_path / "client").warnings
        assert list_run_statuses(server) == ["FINISHED"] * (1 + len(read_scores(study / "expected")))


def stop_sweep(study, workspace, stop):
    """Stop a sweep once only a hanging model is left. Returns its arguments and what it printed."""
    arguments = ["sweep", "--study", study / "upload" / "study.yaml", "--store", study / "local" / "store"]
    arguments += ["--workspace", workspace]
    with subprocess.Popen(
        build_command(*arguments, "--out", workspace / "stopped", "--cpus", 1),
        env=BASE_ENVIRONMENT | {"GATE": str(workspace / "gate")},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        start_new_session=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as driver:
        try:
            wait_until((workspace / "gate-reached").exists)
            children = psutil.Process(driver.pid).children(recursive=True)
            stop(driver.pid)
            output = driver.communicate(timeout=45)[0]
        finally:
            kill_tree(driver)
    assert "Traceback" not in output and driver.returncode != 0
    wait_until(lambda: not any(child.is_running() and child.status() != "zombie" for child in children), 30)
    return arguments, output


def assert_resumed(study, workspace, out, finished):
    assert (
        len(list_cache_entries(workspace)) == len(finished) + 1
        and finished.items() <= list_cache_entries(workspace).items()
    )
    assert read_scores(out).equals(read_scores(study / "expected"))
    assert list_run_statuses(prepare_database(Workspace.from_paths(workspace))) == ["FINISHED"] * (
        1 + len(read_scores(out))
    )


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGTERM])
def test_signalled_sweep_reports_finished_results(study, tmp_path, stop):
    arguments, output = stop_sweep(study, tmp_path, lambda driver: os.killpg(driver, stop))
    assert "report.html" in output, output
    errors = pd.read_parquet(tmp_path / "stopped" / "results.parquet").set_index("model")["error"]
    assert errors.dropna().to_dict() == {"Gated": "interrupted"}
    assert [path.read_text() for path in (tmp_path / "stopped" / "logs").glob("Gated*")] == ["at the gate\n"]
    if stop == signal.SIGINT:
        finished = list_cache_entries(tmp_path)
        run_cli(*arguments, "--serial", "--out", tmp_path / "stopped")
        assert_resumed(study, tmp_path, tmp_path / "stopped", finished)


def test_killed_sweep_resumes_concurrently(study, tmp_path):
    arguments, _ = stop_sweep(study, tmp_path, lambda driver: os.kill(driver, signal.SIGKILL))
    finished = list_cache_entries(tmp_path)
    reruns = [
        subprocess.Popen(
            build_command(*arguments, "--out", tmp_path / name, *options),
            env=BASE_ENVIRONMENT,
            stdout=subprocess.DEVNULL,
        )
        for name, options in {"a": ["--cpus", 1], "b": ["--serial"]}.items()
    ]
    assert not any(rerun.wait(200) for rerun in reruns)
    assert_resumed(study, tmp_path, tmp_path / "a", finished)
    assert "Starting Ray" not in run_cli(*arguments, "--out", tmp_path / "a").stderr
    cleared = run_cli("cache", "--clear", "--workspace", tmp_path).stdout
    assert f"Deleted {len(finished) + 1} entries" in cleared and not list_cache_entries(tmp_path)


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    """Two worker nodes, and an S3 server."""
    port = find_free_port()
    s3 = {"endpoint_override": f"127.0.0.1:{port}", "scheme": "http", "region": "us-east-1"}
    env = BASE_ENVIRONMENT | {
        "NILMBENCH_STORE": "s3://bucket/store?" + "&".join(f"{name}={value}" for name, value in s3.items()),
        "AWS_ACCESS_KEY_ID": "test", "AWS_SECRET_ACCESS_KEY": "test", "AWS_EC2_METADATA_DISABLED": "true",
        "MEETING": str(tmp_path_factory.mktemp("meeting")), "GATE": str(tmp_path_factory.mktemp("gate") / "gate"),
    }  # fmt: skip
    server = run_process([sys.executable, "-m", "moto.server", "-H", "127.0.0.1", "-p", port], env, port)
    with server, pytest.MonkeyPatch.context() as patch:
        patch.setenv("AWS_EC2_METADATA_DISABLED", "true")
        fs.S3FileSystem(**s3, access_key="test", secret_key="test", allow_bucket_creation=True).create_dir("bucket")
        with start_ray_cluster(2, env) as started:
            yield started


def test_ray_job_on_s3_matches_local_scores(study, cluster, tmp_path):
    Path(cluster["env"]["GATE"]).touch()
    run_cli("convert", study / "home.csv", "--address", cluster["address"], "--workspace", tmp_path, env=cluster["env"])
    assert not (tmp_path / "store").exists()
    job = ["sweep", "--study", "study.yaml", "--workspace", tmp_path, "--out", tmp_path / "out"]
    process = subprocess.run(
        [sys.executable, ROOT / "jobs" / "submit.py", "--upload", study / "upload", cluster["dashboard"], *job],
        env=cluster["env"],
        capture_output=True,
        text=True,
        timeout=200,
    )
    assert process.returncode == 0, process.stdout + process.stderr
    assert read_scores(tmp_path / "out").equals(read_scores(study / "expected"))
    assert pd.read_parquet(tmp_path / "out" / "results.parquet")["node"].nunique() == 2


def test_interrupting_submit_stops_job_and_reports(study, cluster, tmp_path):
    gate = Path(cluster["env"]["GATE"])
    for path in gate.parent.iterdir():
        path.unlink()
    arguments = [sys.executable, ROOT / "jobs" / "submit.py", cluster["dashboard"], "sweep"]
    arguments += ["--study", study / "upload" / "study.yaml", "--store", study / "local" / "store"]
    arguments += ["--workspace", tmp_path, "--out", tmp_path / "out"]
    with run_process(arguments, cluster["env"]) as submitter:
        wait_until(gate.with_name("gate-reached").exists)
        wait_until(
            lambda: len(list_cache_entries(tmp_path)) >= len(list_cache_entries(study / "local")) - 1
        )  # all but the blocked trial
        submitter.send_signal(signal.SIGINT)
        assert submitter.wait(150) == 130
    errors = pd.read_parquet(tmp_path / "out" / "results.parquet").set_index("model")["error"]
    assert errors.dropna().to_dict() == {"Gated": "interrupted"} and (tmp_path / "out" / "report.html").exists()


def test_remote_crash_and_lost_node_are_handled(study, cluster, tmp_path):
    gate = Path(cluster["env"]["GATE"])
    for path in gate.parent.iterdir():
        path.unlink()
    arguments = ["sweep", "--study", study / "upload" / "crash.yaml", "--address", cluster["address"]]
    arguments += ["--store", study / "local" / "store", "--workspace", tmp_path, "--out", tmp_path / "out"]
    with run_process(build_command(*arguments), cluster["env"]) as driver:
        reached = gate.with_name("gate-reached")
        wait_until(lambda: reached.exists() and reached.read_text())
        ancestors = {process.pid for process in psutil.Process(int(reached.read_text())).parents()}
        [node] = [worker for worker in cluster["workers"] if worker.pid in ancestors]
        kill_tree(node)
        gate.touch()
        assert driver.wait(200) == 1
    results = pd.read_parquet(tmp_path / "out" / "results.parquet")
    assert (
        results[results["model"] != "Crash"][SCORE_COLUMNS]
        .reset_index(drop=True)
        .equals(read_scores(study / "expected"))
    )
    assert results["error"].dropna().tolist() == ["The worker died: Segmentation fault in native code."]
    [crash], [tree] = ((tmp_path / "out" / "logs").glob(f"{name}*") for name in ("Crash", "tree3"))
    assert crash.read_text().startswith("last words\n") and tree.read_text().startswith("fitting 3\n")


def test_unreachable_address_is_rejected(study, tmp_path):
    process = run_cli(
        "sweep",
        "--study",
        "redd-opm",
        "--store",
        study / "local" / "store",
        "--workspace",
        tmp_path,
        "--address",
        f"127.0.0.1:{find_free_port()}",
        check=False,
    )
    assert process.returncode == 1 and "No Ray cluster answers" in process.stderr


def test_ray_call_does_not_start_default_cluster(run_ray_sweep):
    import ray

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(ray, "is_initialized", lambda: False)  # as after a sweep has stopped its cluster
        patch.setattr(ray, "init", lambda: pytest.fail("Ray tried to start a cluster with its defaults."))
        assert ray.get(ray.put(1)) == 1
