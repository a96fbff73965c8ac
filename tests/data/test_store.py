"""Converted houses round-trip through the store, and are replaced only on request."""

import json
import resource
import subprocess

import numpy as np
import pytest
from conftest import build_command, make_house_frame

import nilmbench
from nilmbench import NilmbenchError
from nilmbench.ingestion import channel_writer


def get_part_mtimes(workspace):
    return {path: path.stat().st_mtime_ns for path in (workspace / "store").rglob("*.parquet")}


def simulate_house(directory, house=1):
    return nilmbench.simulate(directory, "redd", 0.02, house=house, channels=5)


def convert_and_hash_source(source, **options):
    return nilmbench.convert(source, **options).houses[0].source_hash


@pytest.fixture
def stored_frame(empty_workspace):
    frame = make_house_frame(0.1)
    nilmbench.convert(frame, name="d")
    return frame


def test_new_house_keeps_stored_houses(empty_workspace, tmp_path):
    source = simulate_house(tmp_path / "in")
    original_files = {path: path.read_bytes() for path in source.iterdir()}
    nilmbench.convert(source.parent, name="d")
    mtimes = get_part_mtimes(empty_workspace)
    simulate_house(tmp_path / "in", house=2)
    assert nilmbench.convert(source.parent, name="d").unchanged == [1]
    assert mtimes.items() < get_part_mtimes(empty_workspace).items()
    assert len(nilmbench.load("d", 1))
    assert len(nilmbench.load("d", 2))
    assert original_files == {path: path.read_bytes() for path in source.iterdir()}


def test_load_requires_house_if_several_are_stored(stored_frame):
    nilmbench.convert(make_house_frame(0.1, seed=1), name="d", house=2)
    with pytest.raises(NilmbenchError, match="houses 1, 2"):
        nilmbench.load("d")


def test_source_hash_depends_only_on_source(empty_workspace, tmp_path):
    source = simulate_house(tmp_path / "in")
    original_hash = convert_and_hash_source(source, name="d")
    assert convert_and_hash_source(source, name="d", replace=True) == original_hash
    with (source / "channel_3.dat").open("a") as file:
        file.write("1400000000 1.0\n")
    edited_hash = convert_and_hash_source(source, name="e")
    assert edited_hash == convert_and_hash_source(source, name="d", replace=True) != original_hash


def test_reordered_rows_leave_house_unchanged(empty_workspace, stored_frame):
    mtimes = get_part_mtimes(empty_workspace)
    assert nilmbench.convert(stored_frame[::-1], name="d").unchanged == [1]
    assert get_part_mtimes(empty_workspace) == mtimes


def test_different_readings_require_replace(empty_workspace, stored_frame):
    mtimes = get_part_mtimes(empty_workspace)
    with pytest.raises(NilmbenchError, match="--replace"):
        nilmbench.convert(make_house_frame(0.1, seed=1), name="d")
    assert get_part_mtimes(empty_workspace) == mtimes
    assert np.array_equal(nilmbench.load("d"), stored_frame)


def test_replace_deletes_previous_parts(empty_workspace, stored_frame):
    previous_parts = set(get_part_mtimes(empty_workspace))
    new_frame = make_house_frame(0.1, seed=1)
    nilmbench.convert(new_frame, name="d", replace=True)
    assert np.array_equal(nilmbench.load("d"), new_frame)
    assert previous_parts.isdisjoint(get_part_mtimes(empty_workspace))


def test_failed_write_keeps_previous_dataset(empty_workspace, stored_frame, tmp_path):
    mtimes = get_part_mtimes(empty_workspace)
    source = nilmbench.simulate(tmp_path / "in", "redd", 0.5, channels=4)
    process = subprocess.run(
        build_command("convert", source, "--name", "d", "--replace", "--workspace", empty_workspace),
        capture_output=True,
        text=True,
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, 20_000)),  # simulates a full disk
    )
    assert process.returncode == 1
    assert "unchanged" in process.stderr
    assert "Traceback" not in process.stderr
    assert get_part_mtimes(empty_workspace) == mtimes
    assert np.array_equal(nilmbench.load("d"), stored_frame)


@pytest.fixture
def corrupted_frame(empty_workspace, monkeypatch):
    """A stored frame of which only the fridge's first part is readable."""
    monkeypatch.setattr(channel_writer, "PART_ROWS", 100)
    frame = make_house_frame(30, "1h")
    nilmbench.convert(frame, name="d")
    for path in get_part_mtimes(empty_workspace):
        if not path.match("channel=2/part-0.parquet"):
            path.write_bytes(b"corrupt")
    return frame


def test_load_reads_only_requested_parts(corrupted_frame):
    loaded = nilmbench.load("d", None, ["fridge"], "2024-03-01T02:00", "2024-03-01T05:00")
    assert loaded["fridge"].tolist() == corrupted_frame["fridge"][2:5].tolist()


def test_corrupt_part_is_reported(corrupted_frame):
    with pytest.raises(NilmbenchError, match="--replace"):
        nilmbench.load("d")


def test_newer_format_is_rejected(empty_workspace, stored_frame):
    manifest_path = empty_workspace / "store" / "d" / "manifest.json"
    manifest_path.write_text(json.dumps(json.loads(manifest_path.read_text()) | {"format": 99}))
    with pytest.raises(NilmbenchError, match="Upgrade nilmbench"):
        nilmbench.load("d")


def test_quality_statistics(empty_workspace):
    frame = make_house_frame(1).assign(mains=400.0, fridge=100.0, kettle=100.0)
    frame.iloc[720:, 2] = np.nan
    [house] = nilmbench.convert(frame.drop(frame.index[60:120]), name="d").houses
    mains = house.get_channel("mains")
    assert (mains.period, mains.gap_count, mains.covered_duration) == (60e9, 1, pytest.approx(23 * 3600e9))
    assert house.submetered_fraction == pytest.approx((23 + 11) * 100 / (23 * 400))
