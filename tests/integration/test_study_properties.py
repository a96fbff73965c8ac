"""Properties of every study and protocol, checked with synthetic predictions in place of trained models."""

import numpy as np
import pandas as pd
import pytest
from conftest import SMALL_CNN
from synthetic_sweeps import prepare_study, simulate_sweep

from nilmbench.reporting.elements import MeanWithDeviation
from nilmbench.studies.registry import import_study_module

HOUSES = {"dataset": "home", "house": 1, "test_house": 2}
LEAVE_ONE_OUT = {"name": "leave one out", "leave_one_out": [{"dataset": "home"}]}
STUDIES = {
    "watts": ("disaggregate", HOUSES | {"models": ["mean", "co"], "protocols": ["chronological", "blocked"]}),
    "suite": ("disaggregate", {"models": ["mean", "co"], "tasks": [LEAVE_ONE_OUT], "period": ["60s", "5min"]}),
    "states": (
        "redd-opm",
        HOUSES | {"models": "NB", "thresholds": [0, 5], "protocols": ["paper", "shuffled", "chronological", "blocked"]},
    ),
    "images": (
        "cnn-grid",
        SMALL_CNN
        | HOUSES
        | {"appliances": ["kettle", "fridge"], "train": None, "test": None, "images": [6, 3], "blind_window": "20min"}
        | {"blind_windows": [90, 90], "protocols": ["paper", "matched", "equal", "blind", "blocked"]},
    ),
}


def get_mean(value):
    return value.mean if isinstance(value, MeanWithDeviation) else value


@pytest.mark.parametrize("case", STUDIES)
def test_perfect_model_scores_perfectly_in_every_table(populated_workspace, tmp_path, case):
    study_name, settings = STUDIES[case]
    results, tables = simulate_sweep(populated_workspace, tmp_path, study_name, settings | {"seeds": [0, 1]})
    assert set(results["protocol"]) >= {*settings.get("protocols", ()), "transfer"}
    score_count = 0
    for frame in (results, *tables.values()):
        for title, column in frame.items():
            words = set(title.lower().replace("_", " ").replace(",", "").split())
            values = pd.to_numeric(column.map(get_mean), errors="coerce").dropna()
            if words & {"published", "(%)", "ceiling"} or title == "Mean (W)":  # the last is of Table 1
                continue
            if words & {"f1", "accuracy", "precision", "recall", "mcc", "skill", "tpr", "score", "mean", "co"}:
                score_count += len(values)
                assert values.to_numpy() == pytest.approx(1), title
            elif words & {"mae", "rmse", "sae", "nde"}:
                assert values.to_numpy() == pytest.approx(0), title
    assert score_count > 100


# For each table: its key columns and its score columns, each mapped to a column of the results.
TABLE_COLUMNS = {
    "disaggregate": {
        "summary": ({"Task": "board", "Model": "name"}, {"MAE (W)": "mae"}),
        "leaderboard": ({"Task": "board", "Model": "name"}, {"Skill": "skill", "F1": "f1"}),
        "manuscript": ({"Task": "board", "Appliance": "appliance", "Model": "name"}, {"MAE (W)": "mae", "F1": "f1"}),
        "scores": (
            {"Protocol": "protocol", "House": "house_name", "Appliance": "appliance", "Model": "model"},
            {"MAE (W)": "mae", "Skill": "skill", "SAE": "sae", "NDE": "nde", "MCC": "mcc", "Rows": "rows"},
        ),
    },
    "redd-opm": {
        "ranking": ({"Task": "task", "Model": "name"}, {"Appliance F1": "appliance_f1"}),
        "table4": (
            {"Algorithm": "model", "Power window": "window", "Protocol": "protocol", "Threshold": "threshold"},
            {"Macro F1": "macro_f1", "Macro recall": "macro_recall", "Training rows": "train_rows"},
        ),
    },
    "cnn-grid": {
        "ranking": ({"Task": "task", "Model": "name"}, {"Appliance F1": "appliance_f1"}),
        "blind": ({"Protocol": "protocol", "Model": "name"}, {"Appliance F1": "appliance_f1"}),
        "table3": ({"Protocol": "protocol", "Model": "name"}, {"Accuracy": "accuracy"}),
    },
}


@pytest.mark.parametrize("case", STUDIES)
def test_table_values_are_means_of_the_results(populated_workspace, tmp_path, case):
    study_name, settings = STUDIES[case]
    settings = settings | {"seeds": [0, 1]}
    if case == "suite":
        settings["period"] = "60s"
    results, tables = simulate_sweep(populated_workspace, tmp_path, study_name, settings, np.random.default_rng(0))
    results = results.assign(house_name=results["dataset"] + " house " + results["house"].astype(str))
    for table_name, (key_columns, score_columns) in TABLE_COLUMNS[study_name].items():
        for table_row in tables[table_name].to_dict("records"):
            row = {"Protocol": "paper", "Threshold": 5} | table_row
            masks = [results[column] == row[title] for title, column in key_columns.items()]
            matches = results[np.logical_and.reduce(masks)]
            assert len(matches)
            for title, column in score_columns.items():
                assert get_mean(row[title]) == pytest.approx(matches[column].mean(), nan_ok=True), (table_name, row)


TREE = {"use": "sklearn.tree.DecisionTreeRegressor"}
COMMON_CHANGES = {"seeds": [7], "house": 2, "folds": 3, "gap": "1h", "transfer_dates": ["2024-03-02", None]}
# For each study: the base settings, and another value for each key that changes predictions.
STUDY_CHANGES = {
    "disaggregate": (
        {"models": ["seq2point", TREE], "protocols": ["chronological", "blocked"]},
        {"appliances": "kettle", "train": [None, "2024-03-02"], "test": ["2024-03-03", None], "period": "2min"}
        | {"window_rows": 9, "training": {"epochs": 3}, "models": [{**TREE, "params": {"max_depth": 2}}]}
        | {"outages": "keep"},
    ),
    "redd-opm": (
        {"models": "RF", "thresholds": 5, "protocols": ["paper", "chronological", "blocked"]},
        {"thresholds": 200, "features": "mains+time", "forest": "sklearn", "windows": {"fridge": [130, None]}}
        | {"default_window": [200, None], "channels": "fridge", "dates": ["2024-03-02", None], "period": "2min"}
        | {"models": {"use": "RF", "params": {"n_estimators": 5}}},
    ),
    "cnn-grid": (
        STUDIES["images"][1] | {"protocols": ["equal", "blind", "blocked"], "blind_windows": [12, 6]},
        {"train": [None, "2024-03-03"], "test": ["2024-03-03", None], "heads": 2, "optimizers": "rmsprop"}
        | {"backbones": "vgg16", "learning_rates": 0.1, "epochs": [3], "batch_size": 8, "precision": "bfloat16"}
        | {"head_layers": {1: [{"GlobalMaxPooling2D": {}}]}, "period": "2min", "on_rule": "zero", "images": [8, 3]}
        | {"x_scale": "common", "blind_window": "1h", "blind_windows": [10, 6], "appliances": ["fridge", "kettle"]},
    ),
}
# These select the trials, or control how they are executed or scored.
OTHER_KEYS = {"suite", "only", "if_missing", "copies", "dataset", "test_dataset", "test_house", "train_houses"}
OTHER_KEYS |= {"mains", "tasks", "protocols", "models", "window"}
OTHER_KEYS |= {"shuffled_variants", "equal_grid", "blind_grid", "weights", "resources", "timeout", "save_images"}
OTHER_KEYS |= {"data_hashes", "metrics", "on_watts", "default_on_watts", "wecv_centre"}


def list_trial_keys(workspace, study_name, **changes):
    base_settings, _ = STUDY_CHANGES[study_name]
    settings = base_settings | HOUSES | changes
    if settings["house"] == 2:
        settings["test_house"] = 1
    return {trial.key for trial in prepare_study(workspace, study_name, settings).list_trials({})}


@pytest.mark.parametrize("study_name", STUDY_CHANGES)
def test_every_config_key_is_classified(study_name):
    _, changes = STUDY_CHANGES[study_name]
    config_keys = set(import_study_module(study_name, "config").CONFIG_CLASS.model_fields)
    assert config_keys <= {*COMMON_CHANGES, *changes, *OTHER_KEYS}


@pytest.mark.parametrize("study_name", STUDY_CHANGES)
def test_prediction_settings_change_trial_keys(populated_workspace, study_name):
    _, changes = STUDY_CHANGES[study_name]
    base_keys = list_trial_keys(populated_workspace, study_name)
    for name, value in (COMMON_CHANGES | changes).items():
        assert list_trial_keys(populated_workspace, study_name, **{name: value}) - base_keys, name


@pytest.mark.parametrize("study_name", STUDY_CHANGES)
def test_execution_and_scoring_settings_keep_trial_keys(populated_workspace, study_name):
    changes = {"timeout": "1h", "resources": {"cpus": 2}, "metrics": "sklearn.metrics.max_error"}
    assert list_trial_keys(populated_workspace, study_name, **changes) == list_trial_keys(
        populated_workspace, study_name
    )
