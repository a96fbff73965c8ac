"""Servers and drivers that a test starts, and ends."""

import contextlib
import os
import secrets
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil

# As ray.cluster_utils adds a node: `ray start` refuses to join a cluster that is held to loopback.
WORKER = """
import signal, sys
from ray._private import node, parameter
settings = parameter.RayParams(
    gcs_address=sys.argv[1], node_ip_address="127.0.0.1", num_cpus=1, object_store_memory=300_000_000,
    min_worker_port=0, max_worker_port=0, node_manager_port=0, dashboard_agent_listen_port=None,
    include_log_monitor=False,
)
worker = node.Node(settings, head=False, spawn_reaper=False)
open(sys.argv[2], 'w').close()
signal.pause()
"""


def find_free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def wait_until(condition, timeout_seconds=240):
    deadline = time.monotonic() + timeout_seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def kill_tree(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        for member in [process := psutil.Process(process.pid), *process.children(recursive=True)]:
            with contextlib.suppress(psutil.NoSuchProcess):
                member.kill()


@contextlib.contextmanager
def run_process(arguments, env, port=None):
    process = subprocess.Popen(list(map(str, arguments)), env=env, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    try:
        wait_until(lambda: port is None or is_listening(port))
        yield process
    finally:
        kill_tree(process)
        process.wait()


@contextlib.contextmanager
def start_ray_cluster(nodes, env):
    """A head started as jobs/ starts one, and nodes of one CPU, all on loopback. The head has no CPU."""
    port, dashboard = find_free_port(), find_free_port()
    address = f"127.0.0.1:{port}"
    env = env | {
        "PATH": f"{Path(sys.executable).parent}{os.pathsep}{env['PATH']}", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
        "RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": secrets.token_hex(16), "PYTHONUNBUFFERED": "1",
    }  # fmt: skip
    head = [Path(__file__).parents[1] / "jobs" / "ray_node.sh", "--head", "--num-cpus=0", f"--port={port}"]
    head += [f"--dashboard-port={dashboard}", f"--ray-client-server-port={find_free_port()}"]
    head += [f"--dashboard-agent-listen-port={find_free_port()}", "--object-store-memory=300000000"]
    with contextlib.ExitStack() as stack:
        directory = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        stack.enter_context(run_process(head, env, dashboard))
        workers = []
        for node in range(nodes):  # one at a time, or they pick the same socket
            ready = directory / str(node)
            workers.append(stack.enter_context(run_process([sys.executable, "-c", WORKER, address, ready], env)))
            wait_until(ready.exists)
        yield {"env": env, "address": address, "dashboard": f"http://127.0.0.1:{dashboard}", "workers": workers}
