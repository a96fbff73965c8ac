"""Without --replace, only tracked and unmodified files are replaced or deleted."""

import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from nilmbench import NilmbenchError
from nilmbench.core.output_directory import CHECKSUM_MANIFEST, OutputDirectory, write_tracked_file
from nilmbench.execution.cache import ResultCache, TrialResult
from nilmbench.results.provenance import Provenance
from nilmbench.results.sweep_directory import SweepArtifacts, SweepDirectory, check_output_directory

FILE_NAMES = st.sampled_from(["a", "b", "d/a", "d/e/b"])


def read_files(directory):
    return {str(path.relative_to(directory)): path.read_bytes() for path in directory.rglob("*") if path.is_file()}


def write_user_file(path, text="user"):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)


def write_sweep(directory, mae=1.0, models=("a",), error=None, replace=False):
    check_output_directory(directory, replace)
    files = {f"models/{name}/model.json": f"{name} {mae}" for name in models} | {"windows.yaml": f"windows: {mae}"}
    details = {"curves": pd.DataFrame({"loss": [mae]})}
    artifacts = SweepArtifacts([{"id": "x", "mae": mae, "error": error}], details, files)
    sweep = SweepDirectory.write(directory, Provenance("id", "study", {"mae": mae}), artifacts, replace)
    return sweep.add_files({"report.html": f"<p>{mae}", "tables/main.csv": str(mae)}, replace)


@given(st.lists(st.tuples(st.sampled_from(["user", "report", "predict"]), FILE_NAMES, FILE_NAMES), max_size=12))
def test_other_writers_files_are_never_lost(tmp_path_factory, steps):
    directory = tmp_path_factory.mktemp("output")
    last_writers, expected_files = {}, {}
    for index, (writer, name, dropped_name) in enumerate(steps):
        content = str(index)
        if writer == "user":
            write_user_file(directory / name, content)
        elif last_writers.get(name, writer) != writer:
            with pytest.raises(NilmbenchError, match="--replace"):
                OutputDirectory(directory, writer).write_files({name: content}, [dropped_name])
            continue
        else:
            OutputDirectory(directory, writer).write_files({name: content}, [dropped_name])
            if last_writers.get(dropped_name) == writer:
                del last_writers[dropped_name], expected_files[dropped_name]
        last_writers[name] = writer
        expected_files[name] = content.encode()
        actual_files = read_files(directory)
        actual_files.pop(CHECKSUM_MANIFEST, None)
        assert actual_files == expected_files


@pytest.fixture
def tracked_path(tmp_path):
    """A file that `predict` has written, and then replaced."""
    path = tmp_path / "watts.csv"
    for text in ("first", "second"):
        with write_tracked_file(path, "predict") as temp_path:
            temp_path.write_text(text)
    return path


def test_edit_during_write_is_rejected(tracked_path):
    with pytest.raises(NilmbenchError, match="has changed since"), write_tracked_file(tracked_path, "predict") as path:
        path.write_text("third")
        tracked_path.write_text("user")
    assert tracked_path.read_text() == "user"


def test_edited_file_is_rejected_on_entry(tracked_path):
    tracked_path.write_text("user")
    with pytest.raises(NilmbenchError, match="--replace"), write_tracked_file(tracked_path, "predict"):
        pytest.fail("the block was entered")
    assert tracked_path.read_text() == "user"


def test_replace_overwrites_edited_file(tracked_path):
    tracked_path.write_text("user")
    with write_tracked_file(tracked_path, "predict", replace=True) as temp_path:
        temp_path.write_text("third")
    assert tracked_path.read_text() == "third"
    assert set(read_files(tracked_path.parent)) == {"watts.csv", CHECKSUM_MANIFEST}


@pytest.mark.parametrize("interrupt_index", range(9))
def test_interrupted_sweep_write_can_be_repeated(tmp_path, monkeypatch, interrupt_index):
    write_sweep(tmp_path)
    original_replace = Path.replace
    call_indices = iter(range(100))

    def replace_or_interrupt(self, target):
        if next(call_indices) == interrupt_index:
            raise KeyboardInterrupt
        return original_replace(self, target)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Path, "replace", replace_or_interrupt)
        write_sweep(tmp_path, 2.0)
    if (tmp_path / "provenance.json").exists():
        sweep = SweepDirectory.read(tmp_path)
        assert sweep.results["mae"][0] == sweep.config["mae"] == sweep.read_detail("curves")["loss"][0]
    assert write_sweep(tmp_path, 3.0).is_complete()


@pytest.mark.parametrize("name", ["config.yaml", "provenance.json", "models/user/model.json", "tables", "failures.txt"])
def test_user_file_with_reserved_name_is_rejected(tmp_path, name):
    write_user_file(tmp_path / name)
    with pytest.raises(NilmbenchError, match=name):
        check_output_directory(tmp_path)
    assert read_files(tmp_path) == {name: b"user"}


@pytest.fixture
def edited_directory(tmp_path):
    """A sweep directory that the user has moved and then edited."""
    write_sweep(tmp_path / "original")
    directory = (tmp_path / "original").rename(tmp_path / "moved")
    for name in ("windows.yaml", "tables/user.csv", "tables/main.csv"):
        write_user_file(directory / name)
    return directory


def test_edited_table_is_rejected(edited_directory):
    original_files = read_files(edited_directory)
    with pytest.raises(NilmbenchError, match=r"main\.csv exists already, and has changed"):
        check_output_directory(edited_directory)
    assert read_files(edited_directory) == original_files


def test_edits_survive_later_sweeps(edited_directory):
    write_sweep(edited_directory, 2.0, replace=True)
    assert write_sweep(edited_directory, 3.0).is_complete()
    files = read_files(edited_directory)
    assert files["windows.yaml"] == files["tables/user.csv"] == b"user"
    assert files["windows.2.yaml"] == b"windows: 3.0"

    write_user_file(edited_directory / "windows.2.yaml", "second edit")
    write_sweep(edited_directory, 4.0)
    files = read_files(edited_directory)
    assert files["windows.2.yaml"] == b"second edit"
    assert files["windows.3.yaml"] == b"windows: 4.0"


def test_failed_sweep_keeps_earlier_models(tmp_path):
    write_sweep(tmp_path, models="ab")
    for _ in range(2):
        failed_sweep = write_sweep(tmp_path, 2.0, models="a", error="RuntimeError")
        assert list(failed_sweep.provenance.earlier_model_files) == ["models/b/model.json"]
        assert read_files(tmp_path / "models") == {"a/model.json": b"a 2.0", "b/model.json": b"b 1.0"}
    write_sweep(tmp_path, 3.0, models="c")
    assert [path.name for path in (tmp_path / "models").iterdir()] == ["c"]


def test_directory_without_hashes_loses_no_file(tmp_path):
    provenance = write_sweep(tmp_path).provenance.to_dict()
    (tmp_path / CHECKSUM_MANIFEST).unlink()
    (tmp_path / "provenance.json").write_text(json.dumps(provenance | {"format": 1}))
    write_user_file(tmp_path / "tables" / "main.csv")
    original_files = read_files(tmp_path)
    for _ in range(2):
        sweep = SweepDirectory.read(tmp_path).add_files({"report.html": "new", "tables/main.csv": "new"})
    assert sweep.is_complete()
    assert sweep.provenance.format == 1
    assert (tmp_path / "earlier" / "tables" / "main.csv").read_text() == "user"
    assert write_sweep(tmp_path, 2.0, models="b").provenance.format == 2
    assert set(original_files.values()) <= set(read_files(tmp_path).values())


@pytest.mark.parametrize("has_manifest", [True, False])
def test_replace_repairs_corrupt_detail(tmp_path, has_manifest):
    sweep = write_sweep(tmp_path)
    (tmp_path / "details" / "curves.parquet").write_bytes(b"PAR1 corrupt")
    if not has_manifest:
        (tmp_path / CHECKSUM_MANIFEST).unlink()
    with pytest.raises(NilmbenchError, match=r"curves\.parquet .*--replace"):
        sweep.read_detail("curves")
    assert not sweep.is_complete()
    assert write_sweep(tmp_path, replace=True).read_detail("curves")["loss"].tolist() == [1.0]


def test_provenance_cannot_delete_outside_directory(tmp_path):
    provenance = write_sweep(tmp_path / "out").provenance.to_dict()
    write_user_file(tmp_path / "thesis.tex")
    provenance["files"] += ["../thesis.tex", str(tmp_path / "thesis.tex")]
    (tmp_path / "out" / "provenance.json").write_text(json.dumps(provenance))
    write_sweep(tmp_path / "out", 2.0, replace=True)
    assert (tmp_path / "thesis.tex").read_text() == "user"


def test_clearing_cache_deletes_only_entries(tmp_path):
    cache = ResultCache(tmp_path)
    cache.put("0" * 32, TrialResult({"a": 1}))
    shutil.copy(tmp_path / f"{'0' * 32}.npz", tmp_path / "copy.npz")
    np.savez(tmp_path / f"{'1' * 32}.npz", facts=np.arange(3))
    write_user_file(tmp_path / "notes.npz")
    assert cache.get_size()[0] == 1
    cache.clear()
    assert set(read_files(tmp_path)) == {"copy.npz", f"{'1' * 32}.npz", "notes.npz"}
