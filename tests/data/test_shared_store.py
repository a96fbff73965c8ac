"""Concurrent writers, interrupts and corruption, in a directory and on a local S3 server.

$NILMBENCH_ROUNDS raises the number of rounds of the tests that run the command line.
"""

import functools
import itertools
import os
import random
import re
import signal
import subprocess
import sys
import threading
import time
import uuid
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pyarrow.parquet as pq
import pytest
from conftest import BASE_ENVIRONMENT, build_command, make_house_frame
from processes import find_free_port, run_process, wait_until
from pyarrow import fs

import nilmbench
from nilmbench import NilmbenchError
from nilmbench.data.store import filesystem, transaction
from nilmbench.data.store.filesystem import StoragePath
from nilmbench.data.store.parquet_store import Store, _verify_part_once, is_channel_intact

ROUND_COUNT = int(os.environ.get("NILMBENCH_ROUNDS", 1))
S3_ENVIRONMENT = {"AWS_ACCESS_KEY_ID": "test", "AWS_SECRET_ACCESS_KEY": "test", "AWS_EC2_METADATA_DISABLED": "true"}
SIGNAL_CASES = [("local", signal.SIGKILL), ("s3", signal.SIGINT), ("local", signal.SIGINT), ("s3", signal.SIGKILL)]

local_only = pytest.mark.parametrize("store", ["local"], indirect=True)


@pytest.fixture(scope="module")
def s3_query():
    """The URL query string that selects a local S3 server, which has the bucket `bucket`."""
    port = find_free_port()
    server_command = [sys.executable, "-m", "moto.server", "-H", "127.0.0.1", "-p", port]
    with pytest.MonkeyPatch.context() as patch, run_process(server_command, BASE_ENVIRONMENT | S3_ENVIRONMENT, port):
        for name, value in S3_ENVIRONMENT.items():
            patch.setenv(name, value)
        options = {"endpoint_override": f"127.0.0.1:{port}", "scheme": "http", "region": "us-east-1"}
        fs.S3FileSystem(**options, allow_bucket_creation=True).create_dir("bucket")
        yield "&".join(f"{name}={value}" for name, value in options.items())


@pytest.fixture(params=["local", "s3"])
def store(request, tmp_path, empty_workspace, monkeypatch):
    """An empty store, which the API uses by default."""
    url = str(tmp_path / "shared")
    if request.param == "s3":
        url = f"s3://bucket/{uuid.uuid4().hex}?{request.getfixturevalue('s3_query')}"
    monkeypatch.setenv("NILMBENCH_STORE", url)
    return Store(url)


@pytest.fixture(scope="module")
def source_hashes(tmp_path_factory):
    """The stored hash of each of two simulated houses, by source directory."""
    directory = tmp_path_factory.mktemp("sources")
    sources = [nilmbench.simulate(directory / str(seed), "redd", 0.2, channels=8, seed=seed) for seed in (1, 2)]
    return {path: nilmbench.convert(path, workspace=directory / "w", replace=True).houses[0].hash for path in sources}


def build_frame(seed):
    return make_house_frame(0.05, seed=seed)


def convert_house(number, seed, **options):
    return nilmbench.convert(build_frame(seed), name="d", house=number, **options)


def has_readings(number, seed):
    return np.array_equal(nilmbench.load("d", number), build_frame(seed))


def list_stored_parts(store, dataset="d"):
    return {name for name in store.get_path(dataset).list_entries(recursive=True) if name.endswith(".parquet")}


def list_manifest_parts(store, dataset="d"):
    """Also assert that each is intact."""
    paths = set()
    for house in store.get_houses(dataset).values():
        for channel in house.channels:
            assert is_channel_intact(house, channel)
            paths.update(f"{house.directory}/{part.file}" for part in channel.parts)
    return paths


def start_conversion(store, source, dataset, house, workspace, *options):
    return subprocess.Popen(
        build_command("convert", source, "--name", dataset, "--house", house, "--workspace", workspace, *options),
        env=BASE_ENVIRONMENT | S3_ENVIRONMENT | {"NILMBENCH_STORE": store.url},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        preexec_fn=functools.partial(signal.signal, signal.SIGINT, signal.SIG_DFL),  # background jobs ignore SIGINT
    )


def wait_for_claim(process, writers_path):
    wait_until(
        lambda: process.poll() is not None or any(name.endswith(".claim") for name in writers_path.list_entries())
    )


def flip_bit(path, offset):
    content = bytearray(path.read_bytes())
    content[offset] ^= 1
    path.write_atomically(bytes(content))


def test_concurrent_conversions_from_two_workspaces(store, source_hashes, tmp_path):
    for round_index in range(ROUND_COUNT):
        dataset = f"d{round_index}"
        numbers = (1, 1) if round_index % 3 == 2 else (1, 2)  # every third round, both write the same house
        processes = [
            start_conversion(store, source, dataset, number, tmp_path / source.parent.name)
            for source, number in zip(source_hashes, numbers, strict=True)
        ]
        outputs = [process.communicate()[0] for process in processes]
        is_stored = [output.startswith("Stored") for output in outputs]
        assert is_stored == [process.returncode == 0 for process in processes], outputs
        assert sum(is_stored) == len(set(numbers)), outputs
        expected_hashes = dict(itertools.compress(zip(numbers, source_hashes.values(), strict=True), is_stored))
        assert {number: house.hash for number, house in store.get_houses(dataset).items()} == expected_hashes
        assert list_manifest_parts(store, dataset) == list_stored_parts(store, dataset)


def test_simultaneous_commits_lose_no_house(store, monkeypatch):
    barrier = threading.Barrier(3, timeout=60)
    lock_dataset = transaction.StoreTransaction.lock_dataset
    synchronized_transactions = set()

    def lock_after_barrier(self):
        if self not in synchronized_transactions:
            synchronized_transactions.add(self)
            barrier.wait()
        return lock_dataset(self)

    monkeypatch.setattr(transaction.StoreTransaction, "lock_dataset", lock_after_barrier)
    with ThreadPoolExecutor(3) as pool:
        list(pool.map(lambda number: convert_house(number, seed=number), (1, 2, 3)))
    assert all(has_readings(number, seed=number) for number in (1, 2, 3))


@pytest.mark.parametrize(
    ("store", "signal_number"), SIGNAL_CASES if ROUND_COUNT > 1 else SIGNAL_CASES[:2], indirect=["store"]
)
def test_signal_leaves_old_or_new_house(store, source_hashes, tmp_path, signal_number, monkeypatch):
    monkeypatch.setattr(transaction, "CLAIM_TIMEOUT_SECONDS", -1)
    monkeypatch.setattr(filesystem, "LEASE_SECONDS", 12)
    rng = random.Random(0)
    writers_path = store.get_path("d") / transaction.WRITERS_DIRECTORY
    convert_house(2, seed=0)
    stored_hash = nilmbench.convert(next(iter(source_hashes)), name="d", house=1).houses[0].hash
    max_delay_seconds = 0.15 if writers_path.is_local else 1.5
    for _ in range(ROUND_COUNT):
        source = next(path for path in source_hashes if source_hashes[path] != stored_hash)
        process = start_conversion(store, source, "d", 1, tmp_path / "other", "--replace")
        wait_for_claim(process, writers_path)
        time.sleep(rng.uniform(0, max_delay_seconds))
        process.send_signal(signal_number)
        has_finished = "Stored" in process.communicate()[0]
        stored_hash = store.get_houses("d")[1].hash
        max_delay_seconds *= 0.8 if has_finished else 1.1  # so that on any machine, most signals precede the end
        print(f"replaced={stored_hash == source_hashes[source]} finished={has_finished}")
        assert stored_hash in ([source_hashes[source]] if has_finished else source_hashes.values())
        assert has_readings(2, seed=0)
        assert list_manifest_parts(store) <= list_stored_parts(store)
        convert_house(2, seed=0)  # the next writer deletes the orphaned parts
        assert list_manifest_parts(store) == list_stored_parts(store)


def patch_interrupt(monkeypatch, interrupt_index):
    """Interrupt one metadata operation. As with pyarrow, an interrupted upload leaves an empty file."""
    call_indices = itertools.count()

    def wrap_operation(operation):
        def run_or_interrupt(self, *content):
            if not self.path.endswith(".parquet") and next(call_indices) == interrupt_index:
                if operation.__name__ == "create_file":
                    operation(self, b"")
                raise KeyboardInterrupt
            return operation(self, *content)

        return run_or_interrupt

    for name in ("create_file", "write_atomically", "delete_directory"):
        monkeypatch.setattr(StoragePath, name, wrap_operation(getattr(StoragePath, name)))


def test_interrupt_at_each_commit_step(store, monkeypatch):
    stored_seed = 0
    convert_house(1, stored_seed)
    for interrupt_index in itertools.count():
        with monkeypatch.context() as patch:
            patch_interrupt(patch, interrupt_index)
            try:
                convert_house(1, stored_seed + 1, replace=True)
                break
            except KeyboardInterrupt:
                pass
        assert store.read_listing("d").is_intact
        if has_readings(1, stored_seed + 1):
            stored_seed += 1
        assert has_readings(1, stored_seed)
    assert interrupt_index >= 5
    assert has_readings(1, stored_seed + 1)


@pytest.mark.parametrize("store", ["s3"], indirect=True)
@pytest.mark.parametrize("stall_point", ["before upload", "after upload", "before copy"])
def test_stalled_writer_cannot_replace_newer_manifest(store, monkeypatch, stall_point):
    convert_house(1, seed=1)
    create_file, exists = StoragePath.create_file, StoragePath.exists
    pending_stalls = {stall_point}

    def simulate_stall(point):
        """Let another writer take the expired lock and commit."""
        if point in pending_stalls:
            pending_stalls.clear()
            with monkeypatch.context() as patch:
                patch.setattr(filesystem, "LEASE_SECONDS", -1)
                convert_house(3, seed=3)

    def create_with_stall(self, content):
        is_manifest = isinstance(content, bytes) and b'"houses"' in content
        if is_manifest:
            simulate_stall("before upload")
        create_file(self, content)
        if is_manifest:
            simulate_stall("after upload")

    def check_existence_with_stall(self):
        result = exists(self)
        if self.path.endswith(".ticket"):
            simulate_stall("before copy")
        return result

    monkeypatch.setattr(StoragePath, "create_file", create_with_stall)
    monkeypatch.setattr(StoragePath, "exists", check_existence_with_stall)
    with pytest.raises(NilmbenchError, match=r"expired.*Nothing was changed"):
        convert_house(2, seed=2)
    assert list(store.get_houses("d")) == [1, 3]
    assert has_readings(1, seed=1)
    assert has_readings(3, seed=3)


@pytest.mark.parametrize(
    ("store", "content"), [("local", None), ("local", b'{"format": 1, "hou'), ("s3", b"")], indirect=["store"]
)
def test_lost_manifest_is_rebuilt(store, content):
    for number in (1, 2):
        convert_house(number, seed=number)
    manifest_path = store.get_path("d") / "manifest.json"
    if content is None:
        manifest_path.delete_file()
    else:
        manifest_path.write_atomically(content)
    assert has_readings(2, seed=2)
    assert convert_house(1, seed=1).unchanged == [1]
    assert store.read_listing("d").is_intact
    assert has_readings(1, seed=1)
    assert has_readings(2, seed=2)


@local_only
def test_parts_without_metadata_are_retained(store):
    """Format 1 has no house entries next to the parts."""
    houses = [convert_house(number, seed=number).houses[0] for number in (1, 2)]
    original_parts = list_stored_parts(store)
    for house in houses:
        (store.get_path("d") / house.directory / "_house.json").delete_file()
    (store.get_path("d") / "manifest.json").write_atomically(b"corrupt")
    with pytest.raises(NilmbenchError, match="nothing else describes house 1, 2"):
        nilmbench.load("d", 1)
    convert_house(1, seed=1)
    assert has_readings(1, seed=1)
    assert original_parts < list_stored_parts(store)


@local_only
def test_reconversion_repairs_flipped_bit(store, tmp_path):
    source = tmp_path / "home.csv"
    build_frame(0).to_csv(source)
    nilmbench.convert(source, name="d")
    for offset in (5, 100, -20):
        flip_bit(store.get_path("d") / min(list_stored_parts(store)), offset)
        _verify_part_once.cache_clear()  # as in a new process
        with pytest.raises(NilmbenchError, match="has changed since it was written"):
            nilmbench.load("d")
        assert nilmbench.convert(source, name="d").unchanged == []
        assert has_readings(1, seed=0)
        assert list_manifest_parts(store) == list_stored_parts(store)
    assert nilmbench.convert(source, name="d").unchanged == [1]


@pytest.fixture
def unhashed_parts(store):
    """The parts of a house whose manifest has no part hashes, as in format 1."""
    convert_house(1, seed=0)
    manifest_path = store.get_path("d") / "manifest.json"
    manifest_path.write_atomically(re.sub(rb'("end": \d+),\s*"hash": "\w+"', rb"\1", manifest_path.read_bytes()))
    assert not store.get_houses("d")[1].channels[0].parts[0].hash
    return list_stored_parts(store)


@local_only
def test_intact_unhashed_parts_are_retained(store, unhashed_parts):
    assert convert_house(1, seed=0).unchanged == [1]
    assert list_stored_parts(store) == unhashed_parts
    assert has_readings(1, seed=0)


@local_only
def test_corrupt_unhashed_part_is_rewritten(store, unhashed_parts):
    part_path = store.get_path("d") / min(unhashed_parts)
    last_time_offset = pq.read_metadata(part_path.path).row_group(0).column(1).dictionary_page_offset - 1
    flip_bit(part_path, last_time_offset)
    assert convert_house(1, seed=0).unchanged == []
    assert has_readings(1, seed=0)
