"""The channel files of REDD and UK-DALE, including malformed ones."""

import io
import shutil
import tarfile
import zipfile

import numpy as np
import pandas as pd
import py7zr
import pytest
from hypothesis import given
from hypothesis import strategies as st

import nilmbench
from nilmbench import NilmbenchError
from nilmbench.data import archives
from nilmbench.ingestion import channel_writer
from nilmbench.ingestion.readers import file_discovery

START = 1303132933
CLEAN_TEXT = f"{START} 100.5\n{START + 3} 200\n{START + 6} 300\n"


def write_house(directory, labels="1 mains\n2 fridge\n", **channels):
    directory.mkdir(parents=True, exist_ok=True)
    if labels is not None:
        (directory / "labels.dat").write_text(labels)
    for name, content in (channels or {"channel_1": CLEAN_TEXT, "channel_2": CLEAN_TEXT}).items():
        (directory / f"{name}.dat").write_bytes(content if isinstance(content, bytes) else content.encode())
    return directory


def convert_and_load(source, **options):
    [house] = nilmbench.convert(source, name="d", **options).houses
    frame = nilmbench.load("d")
    return house, frame.set_axis(frame.index.as_unit("ns").asi8 / 1e9 - START)


def test_rows_are_sorted_and_deduplicated(empty_workspace, tmp_path):
    house, frame = convert_and_load(
        write_house(tmp_path / "h", channel_1=f"{START + 6} 5\n{START} 5\n{START + 6} 9\n{START + 3} 5\n")
    )
    assert frame["mains"].to_dict() == {0: 5, 3: 5, 6: 5}
    assert (house.channels[0].unsorted_count, house.channels[0].duplicate_count) == (2, 1)


@pytest.mark.parametrize(
    "line",
    [
        "13031",
        "13031 22",
        "\0\0\0\0",
        "time watts",
        f"{START + 4} 1 2",
        f"{START + 4}",
        f"{START + 4} 1x",
        "99999999999 5",
    ],
)
def test_invalid_line_is_reported(empty_workspace, tmp_path, line):
    house, frame = convert_and_load(write_house(tmp_path / "h", channel_1=CLEAN_TEXT + line))
    assert frame["mains"].to_dict() == {0: 100.5, 3: 200, 6: 300}
    assert house.skipped_count == 1
    assert any("channel_1.dat" in note and "line 4" in note for note in house.notes)


def test_mostly_invalid_file_is_rejected(empty_workspace, tmp_path):
    with pytest.raises(NilmbenchError, match=r"channel_1.dat, line 2"):
        convert_and_load(write_house(tmp_path / "h", channel_1=f"{START} 1\nx\ny\n"))


@pytest.mark.parametrize(
    "content",
    [
        CLEAN_TEXT.replace("\n", "\r\n"),
        CLEAN_TEXT.replace("\n", "\r"),
        CLEAN_TEXT.replace(" ", "\t"),
        CLEAN_TEXT.replace(" ", "   "),
        CLEAN_TEXT.replace(" ", ","),
        CLEAN_TEXT.replace(" ", ";").replace(".", ","),
        CLEAN_TEXT.replace(".", ","),
        "\ufeff" + CLEAN_TEXT,
        CLEAN_TEXT.replace("\n", " \n\n"),
        CLEAN_TEXT.rstrip(),
        CLEAN_TEXT.encode("utf-16"),
        CLEAN_TEXT.replace(" ", "000 "),
        CLEAN_TEXT.replace(" ", "000000000 "),
        CLEAN_TEXT.replace(" ", ".0 "),
    ],
)
def test_text_variant_equals_clean_file(empty_workspace, tmp_path, content):
    house, frame = convert_and_load(write_house(tmp_path / "h", channel_1=content))
    assert frame["mains"].to_dict() == {0: 100.5, 3: 200, 6: 300}
    assert house.skipped_count == 0


def test_missing_and_negative_values(empty_workspace, tmp_path):
    house, frame = convert_and_load(
        write_house(tmp_path / "h", channel_1=f"{START} NaN\n{START + 3} NULL\n{START + 6} -40\n")
    )
    assert frame["mains"].to_dict() == {6: -40}
    assert house.channels[0].missing_count == 2


def test_unmatched_labels_and_files_are_reported(empty_workspace, tmp_path):
    house, frame = convert_and_load(
        write_house(tmp_path / "h", channel_1=CLEAN_TEXT, channel_7=CLEAN_TEXT, channel_7_button_press=CLEAN_TEXT)
    )
    assert list(frame) == ["mains", "channel_7"]
    assert "2 fridge" in " ".join(house.notes) and "channel_7.dat has no label" in " ".join(house.notes)


@pytest.mark.parametrize(("layout", "number"), [("redd", 1), ("redd", 3), ("ukdale", 1), ("ukdale", 2), ("refit", 15)])
def test_published_house_is_detected_from_content(empty_workspace, tmp_path, layout, number):
    directory = nilmbench.simulate(tmp_path / "source", layout, 0.02, house=number, channels=9)
    [house] = nilmbench.convert(directory.rename(tmp_path / "anything"), name="other").houses
    assert (house.origin.family, house.origin.house, house.number, house.origin.simulated) == (
        layout,
        number,
        number,
        True,
    )
    assert len(house.get_mains()) == (2 if layout == "redd" else 1)


def test_unknown_labels_match_no_dataset(empty_workspace, tmp_path):
    house, _ = convert_and_load(write_house(tmp_path / "house_1", "1 boiler\n2 Aggregate\n"))
    assert house.origin.family is None
    assert [channel.number for channel in house.get_mains()] == [2]


def test_mains_dat_is_active_mains(empty_workspace, tmp_path):
    directory = nilmbench.simulate(tmp_path, "ukdale", 0.1, channels=5, mains_from="2013-01-01T01:00")
    [house] = nilmbench.convert(directory, name="d").houses
    assert [(channel.name, channel.ac_type) for channel in house.get_mains()] == [("mains", "active")]
    assert (house.get_channel("aggregate").ac_type, house.get_channel("laptop").ac_type) == ("apparent", "active")
    first = (directory / "mains.dat").read_text().split()
    mains = nilmbench.load("d", channels="mains")["mains"]
    assert (mains.index[0].timestamp(), mains.iloc[0]) == (float(first[0]), float(first[1]))
    assert mains.index[0].microsecond == 100_000


@pytest.fixture
def redd_house(empty_workspace, tmp_path):
    return convert_and_load(nilmbench.simulate(tmp_path, "redd", 0.01, channels=6))[0]


def test_channel_lookup_by_synonym(redd_house):
    assert {redd_house.get_channel(name).number for name in ("dish_washer", "Dishwasher", "dishwaser", 6)} == {6}
    assert redd_house.get_channel("fridge").name == "refrigerator"


def test_channel_sum_selects_legs(redd_house):
    legs = [redd_house.get_channel(3), redd_house.get_channel(4)]
    assert redd_house.get_appliance_channels("sum(oven)") == legs
    assert redd_house.get_appliance_channels("oven_3+oven_4") == legs


def test_ambiguous_channel_name_lists_matches(redd_house):
    with pytest.raises(NilmbenchError, match="oven_3, oven_4"):
        nilmbench.load("d", channels=["oven"])


@pytest.mark.parametrize("source_type", ["zip", "bztar", "zstdtar", "7z", "above", "file"])
def test_archive_or_related_path_is_read(empty_workspace, tmp_path, source_type):
    directory = write_house(tmp_path / "top" / "low_freq" / "house_4")
    source = {"above": tmp_path / "top", "file": directory / "channel_1.dat", "7z": tmp_path / "a.7z"}.get(source_type)
    if source_type == "7z":
        with py7zr.SevenZipFile(source, "w") as archive:
            archive.writeall(tmp_path / "top", "top")
    house, frame = convert_and_load(source or shutil.make_archive(tmp_path / "a", source_type, tmp_path / "top"))
    assert house.number == 4
    assert frame["mains"].tolist() == [100.5, 200, 300]


def test_archive_path_traversal_is_rejected(empty_workspace, tmp_path):
    with tarfile.open(tmp_path / "a.tar", "w") as archive:
        archive.addfile(tarfile.TarInfo("../../../../../escaped"), io.BytesIO())
    with zipfile.ZipFile(tmp_path / "a.zip", "w") as archive:
        archive.writestr("../../../../../escaped", "")
    for name in ("a.tar", "a.zip"):
        with pytest.raises(NilmbenchError, match="points outside"):
            nilmbench.convert(tmp_path / name)
    assert not list(tmp_path.rglob("*escaped*"))


def test_dataset_name_with_path_is_rejected(empty_workspace, tmp_path):
    with pytest.raises(NilmbenchError, match="cannot name a dataset"):
        nilmbench.convert(write_house(tmp_path / "h"), name="../escaped")
    assert not list(tmp_path.rglob("*escaped*"))


def test_label_with_path_stays_text(empty_workspace, tmp_path):
    _, frame = convert_and_load(write_house(tmp_path / "h", "1 mains\n2 ../../../../escaped\n"))
    assert list(frame) == ["mains", "../../../../escaped"]
    assert not list(tmp_path.rglob("*escaped*"))


def test_line_length_limit(empty_workspace, tmp_path):
    with pytest.raises(NilmbenchError, match="line 4: longer than the limit"):
        convert_and_load(
            write_house(
                tmp_path / "h", channel_1=CLEAN_TEXT + "1" * (file_discovery.MAX_LINE_BYTES + 1) + "\n" + CLEAN_TEXT
            )
        )


def test_archive_expansion_limit(empty_workspace, tmp_path, monkeypatch):
    monkeypatch.setattr(archives, "ALWAYS_ALLOWED_BYTES", 1000)
    with zipfile.ZipFile(tmp_path / "a.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("channel_1.dat", "0" * 10**7)
    with pytest.raises(NilmbenchError, match="expands past the limit"):
        nilmbench.convert(tmp_path / "a.zip")


def test_empty_directory_error_lists_formats(empty_workspace, tmp_path):
    (tmp_path / "empty").mkdir()
    with pytest.raises(NilmbenchError, match=r"Expected channel_N\.dat"):
        nilmbench.convert(tmp_path / "empty")


def test_missing_source_is_rejected(empty_workspace, tmp_path):
    with pytest.raises(NilmbenchError, match="does not exist"):
        nilmbench.convert(tmp_path / "absent")


@given(
    readings=st.lists(
        st.tuples(st.integers(0, 60) | st.integers(0, 10**8), st.floats(-9e5, 9e5)), min_size=1, max_size=1500
    ),
    repeat_count=st.integers(1, 60),
    block_bytes=st.integers(50, 5000),
    buffered_rows=st.integers(1, 300),
    as_csv=st.booleans(),
)
def test_random_readings_round_trip(tmp_path_factory, readings, repeat_count, block_bytes, buffered_rows, as_csv):
    directory = tmp_path_factory.mktemp("property")
    repeated = [
        (START + offset + 7 * (repeat % 5), watts + repeat)
        for repeat in range(repeat_count)
        for offset, watts in readings
    ]
    readings = repeated[:2000]
    text = "".join(f"{time} {watts!r}\r\n" for time, watts in readings)
    if as_csv:
        text = "time,mains\n" + text.replace(" ", ",")
    source = directory / ("m.csv" if as_csv else "channel_1.dat")
    source.write_bytes(text.encode())
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(file_discovery, "BLOCK_BYTES", block_bytes)
        patch.setattr(channel_writer, "MAX_BUFFERED_ROWS", buffered_rows)
        patch.setattr(channel_writer, "PART_ROWS", buffered_rows)
        patch.setattr(channel_writer, "validate_house", lambda *args: [])  # random readings would fail validation
        nilmbench.convert(source, name="d", workspace=directory / "w")
    expected = dict(sorted(dict(reversed(readings)).items()))
    loaded = nilmbench.load("d", workspace=directory / "w").iloc[:, 0]
    assert loaded.index.equals(pd.to_datetime(list(expected), unit="s", utc=True))
    assert np.array_equal(loaded, list(expected.values()))
