"""Public datasets get their publishers' labels and gap kinds, including houses stored in format 1."""

import json

import pytest

import nilmbench
from nilmbench.data.house import hash_house_content
from nilmbench.data.store import manifest


def reload_as_format_1(house, labels):
    """Return `house` as decoded from a format 1 manifest that has `labels` by channel number."""
    content = json.loads(manifest.encode_manifest({house.number: house}))
    content["houses"][0] |= {"notes": [], "hash": "of release 1"}
    for channel in content["houses"][0]["channels"]:
        for field in ("appliances", "submeter_of", "gap_kind", "unit", "longest", "breaks", "held_to"):
            del channel[field]
        channel["label"] = channel["name"] = labels.get(channel["number"], channel["label"])
    return manifest.decode_manifest(json.dumps(content | {"format": 1}).encode(), "", "d", house.store)[house.number]


@pytest.fixture
def refit_house(empty_workspace, tmp_path):
    [house] = nilmbench.convert(nilmbench.simulate(tmp_path, "refit", 0.02, house=4)).houses
    return house


@pytest.fixture
def ukdale_house(empty_workspace, tmp_path):
    [house] = nilmbench.convert(nilmbench.simulate(tmp_path, "ukdale", 0.02, channels=12)).houses
    return house


def test_refit_has_published_labels(refit_house):
    assert [channel.number for channel in refit_house.get_appliance_channels("sum(washing_machine)")] == [5, 6]


def test_format_1_refit_labels_are_corrected(refit_house):
    migrated = reload_as_format_1(refit_house, {5: "tumble_dryer", 7: "washing_machine"})
    assert [channel.name for channel in migrated.channels] == [channel.name for channel in refit_house.channels]
    assert migrated.hash == refit_house.hash
    assert "channel 7 is a computer, not a washing_machine" in migrated.notes[-1]


def test_format_1_user_labels_are_kept(refit_house):
    assert reload_as_format_1(refit_house, {5: "custom_a", 7: "custom_b"}).hash == "of release 1"


def test_refit_nilmtk_file_has_published_labels(empty_workspace, tmp_path):
    nilmtk_labels = {"Appliance4": "tumble_dryer", "Appliance6": "washing_machine"}
    nilmbench.convert(nilmbench.simulate(tmp_path, "refit", 0.02, house=4), name="exported", rename=nilmtk_labels)
    [house] = nilmbench.convert(nilmbench.export("exported", tmp_path / "refit.h5")).houses
    assert [house.get_channel(number).appliance for number in (5, 6, 7)] == ["washing_machine"] * 2 + ["computer"]


def test_ukdale_has_published_gap_kinds(ukdale_house):
    names = [channel.name for channel in ukdale_house.channels if channel.gap_kind == "zero"]
    assert names == ["laptop", "kettle", "toaster"]


def test_format_1_ukdale_gains_published_gap_kinds(ukdale_house):
    migrated = reload_as_format_1(ukdale_house, {})
    assert migrated.get_channel("kettle").gap_kind == "zero"
    assert migrated.hash == hash_house_content(ukdale_house.channels, ukdale_house.origin)


def test_sum_includes_substitute_appliances(empty_workspace, tmp_path):
    [redd] = nilmbench.convert(nilmbench.simulate(tmp_path / "a", "redd", 0.01)).houses
    [refit] = nilmbench.convert(nilmbench.simulate(tmp_path / "b", "refit", 0.02, house=16)).houses
    assert [channel.number for channel in redd.get_appliance_channels("sum(washing_machine)")] == [10, 19, 20]
    assert [channel.number for channel in refit.get_appliance_channels("sum(fridge)")] == [2, 3]
