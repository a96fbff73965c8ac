"""The CNN study's default appliances, its matched and rescaled runs, its selection and its report's wording."""

import dataclasses
import shutil
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
from conftest import BASE_ENVIRONMENT, ROOT, make_house_frame
from hypothesis import given
from hypothesis import strategies as st
from synthetic_sweeps import prepare_study, simulate_sweep

import nilmbench
from nilmbench import NilmbenchError
from nilmbench.benchmark import fit_predict
from nilmbench.benchmark.trial_planner import CompletedRun
from nilmbench.evaluation import splits
from nilmbench.execution.cache import TrialResult
from nilmbench.execution.trial import SharedInput
from nilmbench.models.vision.pretrained_weights import PretrainedWeights
from nilmbench.results.sweep_directory import SweepDirectory
from nilmbench.studies.cnn_grid import ensembles, findings, run_lengths
from nilmbench.studies.cnn_grid.features import make_features_input
from nilmbench.studies.cnn_grid.task import RESCALED, VALIDATION
from nilmbench.sweeps import report_builder

SETTINGS = {
    "dataset": "home",
    "house": 1,
    "train": ["2024-01-01", "2024-03-03"],
    "test": ["2024-03-03", "2024-03-04"],
    "backbones": "mobilenet_v2",
    "heads": 1,
    "epochs": [1, 2],
    "images": [10, 2],
    "protocols": ["paper"],
}


def build_report(workspace, output_directory, **settings):
    simulate_sweep(workspace, output_directory, "cnn-grid", SETTINGS | settings)
    return report_builder.build_sweep_report(SweepDirectory.read(output_directory))


def test_report_names_missing_appliances_and_dates(populated_workspace, tmp_path):
    text = " ".join(build_report(populated_workspace, tmp_path).findings)
    assert SweepDirectory.read(tmp_path).config["appliances"] == ["fridge", "kettle"]
    assert "dishwasher, htpc, washing_machine (home house 1 has no such submeter)" in text
    assert "training readings cover only 2024-03-01 00:00 to 2024-03-02 23:59" in text
    assert "test readings cover only" not in text


def test_default_appliances_exclude_submeter_without_test_readings(tmp_path):
    frame = make_house_frame()
    frame["dishwasher"] = frame["fridge"].where(frame.index < "2024-03-02")
    frame["mains"] += frame["fridge"]
    nilmbench.convert(frame, name="home", house=1, workspace=tmp_path)
    study = prepare_study(tmp_path, "cnn-grid", SETTINGS)
    assert study.config.appliances == ["fridge", "kettle"]
    assert "no reading of it from 2024-03-03" in study.missing_appliances["dishwasher"]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"appliances": ["fridge", "kettle", "htpc"]}, "htpc.*Available"),
        ({"test": ["2025-01-01", "2026-01-01"]}, "found 0.*fridge: home house 1 has no reading of it from 2025-01-01"),
    ],
)
def test_unusable_appliances_raise(populated_workspace, settings, message):
    with pytest.raises(NilmbenchError, match=message):
        prepare_study(populated_workspace, "cnn-grid", SETTINGS | settings)


@pytest.mark.parametrize("protocol", ["paper", "matched", "equal"])
def test_report_names_only_executed_protocol(populated_workspace, tmp_path, protocol):
    report = build_report(populated_workspace, tmp_path, protocols=[protocol])
    captions = [f"{item.title} {item.note}" for item in (*report.all_tables, *report.figures)]
    text = " ".join([*report.findings, *captions, *report.notes["Assumptions"]])
    assert [name for name in findings.PROTOCOL_NOTES if f"“{name}”" in text] == [protocol]
    assert "without the submeter" not in text


def test_tied_configurations_are_not_called_best(populated_workspace, tmp_path):
    report = build_report(populated_workspace, tmp_path)  # every model is perfect
    assert any("do not separate it from 3 of the other 3" in finding for finding in report.findings)
    assert not any("best single" in str(table.format_cells()) + table.note for table in report.all_tables)


def test_findings_round_as_tables_do():
    headline = pd.DataFrame({"Protocol": ["paper"], "Model": ["cnn"], "Score": [0.975]})
    assert findings.describe_scores(headline)[0].endswith("0.975 for cnn.")


def test_matched_adds_no_trial(populated_workspace, tmp_path):
    both = SETTINGS | {"protocols": ["paper", "matched"]}
    paper_keys, both_keys = (
        {trial.key for trial in prepare_study(populated_workspace, "cnn-grid", settings).list_trials({})}
        for settings in (SETTINGS, both)
    )
    assert len(both_keys) == len(paper_keys)


def test_table4_shows_matched_accuracy(populated_workspace, tmp_path):
    both = SETTINGS | {"protocols": ["paper", "matched"]}
    results, tables = simulate_sweep(populated_workspace, tmp_path, "cnn-grid", both, np.random.default_rng(0))
    ensemble = results.query("name == 'wecv of best 3'").set_index("protocol")
    assert ensemble["members"].nunique() == 1
    assert ensemble["test_images"]["matched"] > ensemble["test_images"]["paper"]
    row = tables["table4"].set_index("Ensemble").loc["wecv of best 3"]
    assert [row["Accuracy"], row["Matched accuracy"]] == ensemble["accuracy"][["paper", "matched"]].tolist()


def test_selection_prefers_robust_model_to_confident_one(populated_workspace):
    study = prepare_study(populated_workspace, "cnn-grid", SETTINGS | {"images": [40, 2]})
    task = study.tasks["paper", 0]
    one_hot = np.eye(2)[task.to_tuning_task().build_class_scorer(study.get_input).classes]
    validation, rescaled = one_hot[:8], one_hot[8:]
    predictions = [
        {VALIDATION: validation, RESCALED: 1 - rescaled},
        {VALIDATION: 0.4 + 0.2 * validation, RESCALED: 0.4 + 0.2 * rescaled},
    ]
    members = [
        CompletedRun(dataclasses.replace(run, stage=0), fit_predict.build_derived_result(prediction))
        for run, prediction in zip(study.iter_runs({}), predictions, strict=False)
    ]
    confident, robust = (
        member.run.extra_columns for member in ensembles.add_selection_scores(members, task, study.get_input)
    )
    assert confident["validation_accuracy"] == robust["validation_accuracy"] == 1
    assert confident["validation_loss"] < robust["validation_loss"]
    assert (confident["selected"], robust["selected"]) == (False, True)
    assert confident["p_against_selected"] == pytest.approx(2 / 2**8)  # 8 runs, not 16 rescaled images


@given(
    training_lengths=st.lists(st.integers(2, 30), min_size=2, max_size=3),
    test_length=st.integers(2, 200),
    training_count=st.integers(2, 30),
    seed=st.integers(0, 9),
)
def test_recut_runs_use_only_their_own_readings(training_lengths, test_length, training_count, seed):
    class_count = len(training_lengths)
    y = np.r_[np.repeat(range(class_count), training_count), np.repeat(range(class_count), 2)]
    parts = np.repeat([splits.TRAIN, splits.SAME_HOUSE_TEST], [class_count * training_count, class_count * 2])
    lengths = np.where(parts == splits.TRAIN, np.take(training_lengths, y), test_length)
    # Each reading's value is the index of its image.
    arrays = {"y": y, "parts": parts, "readings": np.repeat(range(len(y)), lengths), "run_ends": np.cumsum(lengths)}
    base = TrialResult({"top": 1.0, "width": None}, arrays)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(run_lengths, "render_runs", lambda runs, top, width: {"runs": runs})
        rescaled = run_lengths.render_rescaled_validation(seed, base).arrays
        matched = run_lengths.render_matched_test(list("abc")[:class_count], base).arrays
    groups = run_lengths.group_by_class(np.flatnonzero(parts == splits.TRAIN), y)
    validation_rows = run_lengths.draw_validation_rows(groups, np.random.default_rng(seed))
    assert set(np.concatenate(rescaled["runs"])) == set(validation_rows)
    assert [run[0] for run in rescaled["runs"]] == [*validation_rows, *validation_rows]
    expected_lengths = np.r_[np.maximum(2, lengths[validation_rows] // 2), lengths[validation_rows] * 2]
    assert list(map(len, rescaled["runs"])) == expected_lengths.tolist()
    assert all(set(y[run]) == {label} for run, label in zip(rescaled["runs"], rescaled["y"], strict=True))
    assert len(set(np.bincount(matched["y"]))) == 1
    for run, label in zip(matched["runs"], matched["y"], strict=True):
        assert len(run) == min(training_lengths[label], 2 * test_length)
        assert set(y[run]) == {label}
        assert set(parts[run]) == {splits.SAME_HOUSE_TEST}


def test_feature_key_covers_weights_and_device_kind(tmp_path):
    def get_key(weights, device_kind):
        (tmp_path / "model.safetensors").write_bytes(weights)
        source = PretrainedWeights.from_name("vgg16", str(tmp_path))
        return make_features_input(SharedInput("images", "key", TrialResult), source, "float32", device_kind).key

    assert get_key(b"a", "cpu") == get_key(b"a", "cpu")
    assert len({get_key(b"a", "cpu"), get_key(b"b", "cpu"), get_key(b"a", "gpu")}) == 3


PRINT_FEATURE_KEYS = """
from nilmbench.execution.trial import SharedInput
from nilmbench.models.vision.pretrained_weights import PretrainedWeights
from nilmbench.studies.cnn_grid.features import make_features_input
for name in ("mobilenet_v2", "vgg16"):
    weights = PretrainedWeights.from_name(name, None)
    print(make_features_input(SharedInput("images", "key", dict), weights, "float32", "cpu").key)
"""


def test_editing_backbone_changes_only_its_feature_key(tmp_path):
    def get_keys():
        environment = BASE_ENVIRONMENT | {"PYTHONPATH": str(tmp_path)}
        return subprocess.check_output(
            [sys.executable, "-c", PRINT_FEATURE_KEYS], cwd=tmp_path, env=environment
        ).split()

    for directory in ("nilmbench", "conf"):
        shutil.copytree(ROOT / directory, tmp_path / directory)
    mobilenet_key, vgg_key = get_keys()
    [backbone_file] = tmp_path.rglob("backbones/vgg16.py")
    backbone_file.write_text(backbone_file.read_text().replace("ops.nn.relu(", "ops.nn.relu6("))
    edited_mobilenet_key, edited_vgg_key = get_keys()
    assert edited_mobilenet_key == mobilenet_key
    assert edited_vgg_key != vgg_key
