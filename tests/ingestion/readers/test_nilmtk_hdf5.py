"""Import and export of NILMTK's files. If $NILMTK_PYTHON names a Python with NILMTK, results are compared with it."""

import datetime
import json
import os
import pickle
import subprocess
import sys

import h5py
import numpy as np
import pandas as pd
import pytest
import tables
from conftest import make_house_frame

import nilmbench
from nilmbench import NilmbenchError
from nilmbench.evaluation import metrics
from nilmbench.models.estimators import baselines

pytestmark = pytest.mark.filterwarnings("ignore")  # PyTables warns of each pickle in the files that these tests make


@pytest.fixture(scope="module")
def raw_directory(real_data_directory, tmp_path_factory):
    directory = tmp_path_factory.mktemp("real")
    subprocess.run(
        [sys.executable, real_data_directory / "unpack.py", directory, "redd-h5-raw", "ukdale-h2"], check=True
    )
    return directory


@pytest.fixture
def run_nilmtk():
    if "NILMTK_PYTHON" not in os.environ:
        pytest.skip("NILMTK_PYTHON is not set")
    return lambda code, directory: subprocess.run([os.environ["NILMTK_PYTHON"], "-c", code], cwd=directory, check=True)


def test_export_round_trips(empty_workspace, tmp_path):
    [house] = nilmbench.convert(
        nilmbench.simulate(tmp_path, "ukdale", 0.05, channels=12, mains_from="2013-01-01"), name="d"
    ).houses
    nilmbench.export("d", tmp_path / "d.h5")
    assert nilmbench.convert(tmp_path / "d.h5", name="back").houses[0].hash == house.hash
    assert (
        pd.read_hdf(tmp_path / "d.h5", "/building1/elec/meter12")["power", "active"].tolist()
        == nilmbench.load("d", 1, "fridge")["fridge"].tolist()
    )


def test_export_does_not_overwrite(empty_workspace, tmp_path):
    nilmbench.convert(make_house_frame(0.1), name="d")
    nilmbench.export("d", tmp_path / "d.h5")
    with pytest.raises(NilmbenchError, match="exists already"):
        nilmbench.export("d", tmp_path / "d.h5")


def test_metadata_pickle_is_not_executed(empty_workspace, tmp_path):
    class Payload:
        def __reduce__(self):
            return open, (str(tmp_path / "ran"), "w")

    nilmbench.convert(make_house_frame(0.1), name="d")
    with h5py.File(nilmbench.export("d", tmp_path / "d.h5"), "r+") as file:
        file["building1"].attrs["metadata"] = np.bytes_(pickle.dumps(Payload(), 0))
    with pytest.raises(NilmbenchError, match="pickle"):
        nilmbench.convert(tmp_path / "d.h5", name="back")
    assert not (tmp_path / "ran").exists()


def write_nilmtk_file(path, dataset, meters, appliances, watts=100.0, house="house_1"):
    """Write a file with one building, as NILMTK's converters do."""
    index = pd.date_range("2014-05-01", periods=50, freq="60s", tz="UTC").as_unit("ns")
    columns = pd.MultiIndex.from_tuples([("power", "active")])
    with pd.HDFStore(path, "w") as file:
        for number, metadata in meters.items():
            values = watts * (len(meters) if metadata.get("site_meter") else 1) * (1 + np.arange(50) % 3)
            file.put(f"/building1/elec/meter{number}", pd.DataFrame(values, index, columns), format="table")
        file.root._v_attrs.metadata = dataset
        building = {"instance": 1, "original_name": house, "elec_meters": meters, "appliances": appliances}
        file.root.building1._v_attrs.metadata = building
    return path


def read_building_metadata(path, building=1):
    with pd.HDFStore(path, "r") as file:
        return file.get_node(f"/building{building}")._v_attrs.metadata


SITE_METER, SUBMETER = {"site_meter": True}, {"submeter_of": 0}


def test_appliances_and_wiring_round_trip(empty_workspace, tmp_path):
    appliances = [
        {"type": "fridge", "instance": 1, "meters": [2], "original_name": "refrigerator1"},
        {"type": "washer dryer", "instance": 1, "meters": [3, 5], "original_name": "laundry"},
        {"type": "radio", "instance": 2, "meters": [4], "original_name": "corner"},
        {"type": "kettle", "instance": 1, "meters": [4], "original_name": "corner", "dominant_appliance": True},
    ]
    meters = {1: SITE_METER, 2: SUBMETER, 3: SUBMETER, 4: {"submeter_of": 2}, 5: SUBMETER}
    [house] = nilmbench.convert(
        write_nilmtk_file(tmp_path / "in.h5", {"name": "Mine"}, meters, appliances), name="d"
    ).houses
    assert [house.get_channel(appliance_type).number for appliance_type in ("fridge", "refrigerator1", "kettle")] == [
        2,
        2,
        4,
    ]
    assert [channel.number for channel in house.get_appliance_channels("sum(washer dryer)")] == [3, 5]
    exported = read_building_metadata(nilmbench.export("d", tmp_path / "out.h5"))
    assert sorted(exported["appliances"], key=lambda entry: entry["type"]) == sorted(
        appliances, key=lambda entry: entry["type"]
    )
    assert {number: meter.get("submeter_of") for number, meter in exported["elec_meters"].items()} == {
        1: None,
        2: 0,
        3: 0,
        4: 2,
        5: 0,
    }


def test_ukdale_submeters_have_types(empty_workspace, tmp_path):
    for house in range(1, 6):
        nilmbench.simulate(tmp_path / "ukdale", "ukdale", 0.01, house=house, channels=99)
    nilmbench.export(nilmbench.convert(tmp_path / "ukdale").name, tmp_path / "ukdale.h5")
    typed_meters = {
        (house, meter)
        for house in range(1, 6)
        for appliance in read_building_metadata(tmp_path / "ukdale.h5", house)["appliances"]
        for meter in appliance["meters"]
        if appliance["type"] != "unknown"
    }
    assert len(typed_meters) == 103


def test_redd_legs_are_one_appliance(empty_workspace, tmp_path):
    nilmbench.simulate(tmp_path / "redd", "redd", 0.01, channels=20)
    nilmbench.export(nilmbench.convert(tmp_path / "redd").name, tmp_path / "redd.h5")
    legs = {entry["type"]: entry["meters"] for entry in read_building_metadata(tmp_path / "redd.h5")["appliances"]}
    assert (legs["electric oven"], legs["washer dryer"]) == ([3, 4], [10, 20])


def test_ukdale_aggregate_is_channel_1(empty_workspace, tmp_path):
    meters = {1: SITE_METER | {"disabled": True, "submeter_of": 54}, 10: SUBMETER, 54: SITE_METER}
    appliances = [{"type": "kettle", "instance": 1, "meters": [10], "original_name": "kettle"}]
    [house] = nilmbench.convert(
        write_nilmtk_file(tmp_path / "ukdale.h5", {"name": "UK-DALE"}, meters, appliances)
    ).houses
    assert [house.get_mains(names)[0].number for names in (["aggregate"], ["mains"], None)] == [1, 54, 54]


def test_smart_kilowatts_are_converted_once(empty_workspace, tmp_path):
    source = write_nilmtk_file(tmp_path / "smart.h5", {"name": "SMART"}, {1: SITE_METER, 2: SUBMETER}, [], watts=0.125)
    nilmbench.convert(source, name="d")
    nilmbench.convert(nilmbench.export("d", tmp_path / "out.h5"), name="back")
    for name in ("d", "back"):
        assert nilmbench.load(name).iloc[0].tolist() == [250, 125]


def test_gap_handling_round_trips(empty_workspace, tmp_path):
    frame = make_house_frame(0.5)
    frame["fridge"] = frame["fridge"].where(frame["fridge"].diff() != 0)
    nilmbench.convert(frame, name="d", gaps="fridge=hold")
    nilmbench.convert(nilmbench.export("d", tmp_path / "out.h5"), name="back")
    original_frame, reimported = (nilmbench.load(name, period="60s") for name in ("d", "back"))
    assert original_frame["fridge"].count() > 600 and reimported.equals(original_frame)


def test_wrong_refit_types_are_corrected(empty_workspace, tmp_path):
    appliances = [{"type": "washing machine", "instance": 2, "meters": [7], "original_name": "Washing Machine(2)"}]
    source = write_nilmtk_file(
        tmp_path / "refit.h5", {"name": "REFIT"}, {1: SITE_METER, 7: SUBMETER}, appliances, house="House4"
    )
    nilmbench.convert(source)
    [appliance] = read_building_metadata(nilmbench.export("refit", tmp_path / "out.h5"), 4)["appliances"]
    assert (appliance["type"], appliance["meters"]) == ("computer", [7])


def test_metadata_with_nuls_is_read(empty_workspace, tmp_path):
    """Before Python 3.7, pickle's protocol 0 wrote a NUL, as in a date at midnight, as itself."""
    source = write_nilmtk_file(tmp_path / "old.h5", {}, {1: SITE_METER}, [])
    pickled = pickle.dumps({"date": datetime.datetime(2015, 1, 1), "timezone": "Europe/London"}, 0)
    assert b"\\u0000" in pickled
    with tables.open_file(source, "r+") as file:
        file.root._v_attrs.metadata = np.bytes_(pickled.replace(b"\\u0000", b"\0"))
    assert nilmbench.convert(source).houses[0].origin.timezone == "Europe/London"


MEASURE_SCRIPT = """
import json, nilmtk, pandas
results = {"pandas": pandas.__version__}
for name, number, appliance, window in json.load(open("requests.json")):
    data = nilmtk.DataSet(name + ".h5")
    data.set_window(*window)
    elec = data.buildings[number].elec
    for label, meter in (("mains", elec.mains()), (appliance, elec[appliance])):
        minutes = next(meter.load(sample_period=60))
        results[f"{name} {label}"] = {
            "kwh": float(meter.total_energy().iloc[0]), "watts": float(minutes.mean().iloc[0]),
            "sections": len(meter.good_sections()), "first": str(minutes.index[0]), "last": str(minutes.index[-1]),
        }
json.dump(results, open("results.json", "w"))
"""


def test_nilmtk_measures_export(real_data_directory, raw_directory, empty_workspace, tmp_path, run_nilmtk):
    nilmbench.convert(raw_directory / "redd-h5-raw")
    nilmbench.convert(raw_directory / "ukdale-h2")
    requests = [
        ("redd", 5, "fridge", ("2011-04-18 03:00-04:00", "2011-04-18 15:00-04:00")),
        ("ukdale", 2, "dish washer", ("2013-07-01 00:00+01:00", "2013-07-05 00:00+01:00")),
    ]
    for name, *_ in requests:
        nilmbench.export(name, tmp_path / f"{name}.h5")
    local_requests = [(*head, [time[:-6] for time in window]) for *head, window in requests]
    (tmp_path / "requests.json").write_text(json.dumps(local_requests))
    run_nilmtk(MEASURE_SCRIPT, tmp_path)
    nilmtk_results = json.loads((tmp_path / "results.json").read_text())
    print(nilmtk_results)
    for name, _, appliance_type, (start, end) in requests:
        for label in ("mains", appliance_type):
            nilmtk_values, computed = (
                nilmtk_results[f"{name} {label}"],
                nilmbench.load(name, None, label, start, end, "60s").iloc[:, 0],
            )
            assert pd.Timestamp(start) <= pd.Timestamp(nilmtk_values["first"]) < pd.Timestamp(nilmtk_values["last"])
            assert pd.Timestamp(nilmtk_values["last"]) <= pd.Timestamp(end) and nilmtk_values["sections"] >= 1
            assert nilmtk_values["watts"] == pytest.approx(computed.mean(), rel=0.02)
            assert nilmtk_values["kwh"] == pytest.approx(computed.sum() / 60_000, rel=0.02)


def test_real_file_matches_channel_files(real_data_directory, raw_directory, empty_workspace):
    nilmbench.convert(raw_directory / "redd-h5-raw", name="raw")
    [house] = nilmbench.convert(real_data_directory / "nilmtk" / "redd_house5.h5").houses
    assert (house.origin.family, house.number, len(house.channels)) == ("redd", 5, 25)
    for channel in house.channels:
        nilmtk_values = nilmbench.load("redd", channels=channel.number).iloc[:, 0]
        original = nilmbench.load("raw", channels=channel.number).iloc[:, 0][: nilmtk_values.index[-1]]
        assert original.index.equals(nilmtk_values.index) and np.array_equal(original.astype(np.float32), nilmtk_values)


def test_old_nilmtk_files_are_read(real_data_directory, empty_workspace):
    for name in ("random", "energy_complex"):
        assert len(nilmbench.load(nilmbench.convert(real_data_directory / "nilmtk" / f"{name}.h5").name)) > 10


def test_nilmtk_dataset_round_trips(raw_directory, empty_workspace, tmp_path, run_nilmtk):
    [house] = nilmbench.convert(raw_directory / "redd-h5-raw").houses
    nilmbench.export("redd", tmp_path / "out.h5")
    run_nilmtk(
        "import nilmtk, numpy\nelec = nilmtk.DataSet('out.h5').buildings[5].elec\n"
        "for name, meter in dict(mains=elec.mains(), fridge=elec['fridge']).items():\n"
        "    watts = meter.power_series_all_data()\n    numpy.save(name, [watts.index.asi8 // 10**9, watts])\n"
        "import sys; open('path', 'w').write(repr(sys.path))",
        tmp_path,
    )
    for name in ("mains", "fridge"):
        computed = nilmbench.load("redd", channels=name).iloc[:, 0]
        assert np.array_equal(np.load(tmp_path / f"{name}.npy"), [computed.index.as_unit("s").asi8, computed])
    # Import NILMTK into this environment.
    code = f"import sys; sys.path += {(tmp_path / 'path').read_text()}\nimport nilmbench, nilmtk\n"
    code += "print(nilmbench.convert(nilmtk.DataSet('out.h5'), name='back').houses[0].hash)"
    assert subprocess.check_output([sys.executable, "-c", code], cwd=tmp_path, text=True).split()[-1] == house.hash


def test_baselines_and_metrics_match_nilmtk(real_data_directory, empty_workspace, tmp_path, run_nilmtk):
    nilmbench.convert(real_data_directory / "ukdale" / "house2_30s", name="d")
    parts = [
        nilmbench.load("d", period="60s", **bound).dropna().to_numpy()
        for bound in ({"end": "2013-09-01"}, {"start": "2013-09-01"})
    ]
    np.savez(tmp_path / "parts", *parts)
    run_nilmtk(
        "import numpy as np, pandas as pd\nfrom nilmtk import losses\nfrom nilmtk.disaggregate import CO, Mean\n"
        "train, test = (pd.DataFrame(part) for part in np.load('parts.npz').values())\npredictions = []\n"
        "for model in [Mean({})] + [CO({}) for _ in range(5)]:\n    np.random.seed(len(predictions))\n"
        "    model.partial_fit([train[[0]]], [(str(i), [train[[i]]]) for i in range(1, 5)])\n"
        "    predictions.append(model.disaggregate_chunk([test[[0]]])[0].to_numpy(float))\n"
        "measures = losses.mae, losses.rmse, losses.nde, losses.f1score\n"
        "scores = [f(test[1].to_numpy(), predictions[1][:, 0]) for f in measures]\n"
        "np.savez('nilmtk_output', predictions=predictions, scores=scores)",
        tmp_path,
    )
    nilmtk_values = np.load(tmp_path / "nilmtk_output.npz")
    train, test = parts
    models = baselines.ConstantRegressor("mean"), baselines.CombinatorialOptimization()
    mean, co = (model.fit_houses(lambda: [(None, train[:, 1:])]).predict(test[:, [0, 0]]) for model in models)
    assert mean == pytest.approx(nilmtk_values["predictions"][0], abs=1e-4)
    nilmtk_maes = np.abs(nilmtk_values["predictions"][1:] - test[:, 1:]).mean(axis=(1, 2))
    print("MAE of co: nilmbench's", np.abs(co - test[:, 1:]).mean(), "NILMTK's", nilmtk_maes)
    assert abs(np.abs(co - test[:, 1:]).mean() - nilmtk_maes.mean()) <= np.ptp(nilmtk_maes)
    sums = metrics.ErrorSums.from_predictions(test[:, 1], nilmtk_values["predictions"][1][:, 0], 10)
    computed = {name: metric.compute_from_sums(sums)[0] for name, metric in metrics.POWER_METRICS.items()}
    assert [computed[name] for name in ("mae", "rmse", "nde", "f1")] == pytest.approx(nilmtk_values["scores"], abs=1e-6)
