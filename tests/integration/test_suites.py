"""Suites over several houses: leave-one-out, the leaderboard, hyperparameter selection and custom metrics."""

import shutil
import subprocess
import sys

import numpy as np
import pytest
from conftest import BASE_ENVIRONMENT, ROOT, make_house_frame
from sklearn.tree import DecisionTreeRegressor
from suite_helpers import read_report

import nilmbench
from nilmbench import NilmbenchError
from nilmbench.reporting import table_formats
from nilmbench.sweeps import pipeline

TREE = {"use": DecisionTreeRegressor, "name": "tree"}


@pytest.fixture(scope="module", autouse=True)
def skip_publishing():
    """Figures and MLflow take longer than these sweeps, and are tested separately."""
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr(pipeline, "publish_sweep", lambda *args: [])
        yield


@pytest.fixture(scope="module")
def street_workspace(tmp_path_factory):
    """The dataset `street`, of four houses. House 3 has no kettle, and house 4's fridge is labelled `cooler`."""
    workspace = tmp_path_factory.mktemp("street")
    frames = {house: make_house_frame(2, seed=house) for house in range(1, 5)}
    frames[3] = frames[3].drop(columns="kettle")
    frames[4] = frames[4].rename(columns={"fridge": "cooler"})
    for house, frame in frames.items():
        nilmbench.convert(frame, name="street", house=house, workspace=workspace)
    return workspace


def run_study(workspace, *args, **settings):
    return nilmbench.sweep("disaggregate", *args, workspace=workspace, serial=True, progress=False, **settings)


def make_segment(*houses, **settings):
    return {"dataset": "street", "houses": list(houses), **settings}


LEAVE_ONE_OUT_TASK = {
    "name": "all houses",
    "leave_one_out": [make_segment(1, 2, 3), make_segment(4, channels={"fridge": "cooler"})],
}


@pytest.fixture(scope="module")
def leave_one_out_sweep(street_workspace):
    settings = {"models": "co", "period": ["60s", "15min"], "seeds": [0, 1, 2]}
    return run_study(street_workspace, tasks=[LEAVE_ONE_OUT_TASK], **settings)


def test_leave_one_out_covers_houses_periods_and_seeds(leave_one_out_sweep):
    results = leave_one_out_sweep.results
    cases = results.drop_duplicates(["house", "appliance", "period"])
    assert (len(cases), len(results), leave_one_out_sweep.computed) == (14, 14 * 2 * 3, 4 * 2 * 2 * 3)
    assert cases.groupby("period")["rows"].max().to_dict() == {60: 2880, 900: 192}
    train_row_counts = cases.query("period == 60").groupby("appliance")["train_rows"].min()
    assert train_row_counts.to_dict() == {"fridge": 8640, "kettle": 5760}


def test_skill_is_relative_to_zero_model(leave_one_out_sweep):
    results = leave_one_out_sweep.results.set_index(["house", "appliance", "period", "seed"])
    zero_results = results.query("model == 'zero'")
    co_results = results.query("model == 'co'")
    assert co_results["skill"].to_numpy() == pytest.approx((1 - co_results["mae"] / zero_results["mae"]).to_numpy())


def test_leaderboard_averages_all_cells(leave_one_out_sweep):
    _, tables = read_report(leave_one_out_sweep)
    first_row = tables["leaderboard"].iloc[0]
    assert (first_row["Task"], first_row["Model"], first_row["Cells"]) == ("all tasks", "co", "14 of 14")
    assert first_row["Skill"] == pytest.approx(leave_one_out_sweep.results.query("model == 'co'")["skill"].mean())
    assert first_row["95% interval"][0] < first_row["Skill"]
    assert first_row["Size (kB)"] > 0


def test_report_lists_unmetered_appliance(leave_one_out_sweep):
    report, _ = read_report(leave_one_out_sweep)
    assert "kettle in street house 3: the house has no such submeter." in report.notes["Left out"]


@pytest.fixture(scope="module")
def two_test_house_sweep(street_workspace):
    task = {"train": [make_segment(1), make_segment(2, dates=[None, "2024-03-02"])], "test": [make_segment(3, 4)]}
    return run_study(street_workspace, tasks=[task], appliances="kettle,fridge", models="co", seeds=[0, 1])


def test_test_houses_share_one_fit(two_test_house_sweep):
    results = two_test_house_sweep.results
    assert two_test_house_sweep.computed == 4
    assert set(results["train_rows"]) == {2880 + 1440}
    assert set(zip(results["house"], results["appliance"], strict=True)) == {(3, "fridge"), (4, "kettle")}


def test_manuscript_table_marks_best_mean(two_test_house_sweep):
    report, _ = read_report(two_test_house_sweep)
    [table] = (table for table in report.tables if table.name == "manuscript")
    maes = two_test_house_sweep.results.query("model == 'co' and appliance == 'kettle'")["mae"]
    assert rf"co & \textbf{{{maes.mean():.1f} $\pm$ {maes.std():.1f}}}" in table_formats.to_latex(table, "")
    assert f"**{maes.mean():.1f} ± " in table_formats.to_markdown(table, "")


class FailsOnFewRows(DecisionTreeRegressor):
    def fit(self, X, y):
        if len(X) < 6000:
            raise ValueError("too few rows")
        return super().fit(X, y)


def test_failed_cell_ranks_last(street_workspace):
    sweep = run_study(street_workspace, tasks=[LEAVE_ONE_OUT_TASK], models=["mean", FailsOnFewRows], window_rows=1)
    report, tables = read_report(sweep)
    last_row = tables["leaderboard"].iloc[-1]
    assert last_row[["Model", "Skill", "F1", "Cells"]].tolist() == ["FailsOnFewRows", "failed", "failed", "4 of 7"]
    assert last_row["Rank"] == pytest.approx((4 * 1 + 3 * 3) / 7)
    assert "FailsOnFewRows has" not in report.findings[0]
    appliance_scores = tables["by-appliance"].set_index("Appliance")["FailsOnFewRows"]
    assert appliance_scores.to_dict() == {"kettle": "failed", "fridge": 1}


@pytest.mark.parametrize(
    ("task", "message"),
    [
        (
            {"train": [make_segment(1)], "validate": [make_segment(2)], "test": [make_segment(2)]},
            "validation data of street house 2",
        ),
        ({"train": [make_segment(1, 2)], "test": [make_segment(2)]}, "overlap"),
        (
            {"train": [make_segment(3)], "test": [make_segment(1)], "appliances": "kettle"},
            "'kettle'.*Available: mains, fridge",
        ),
        (
            {"train": [make_segment(1)], "test": [make_segment(4, channels={"fridge": "coler"})]},
            "Did you mean 'cooler'",
        ),
        ({"train": [make_segment(1)], "test": [make_segment(2, dates=["2020", "2021"])]}, "no moment"),
        ({"train": [make_segment(1)]}, "needs `train` and `test`"),
        ({"leave_one_out": [make_segment(1)]}, "at least two houses"),
    ],
)
def test_invalid_task_is_rejected(street_workspace, task, message):
    with pytest.raises(NilmbenchError, match=message):
        run_study(street_workspace, tasks=[task], dry_run=True)


@pytest.fixture(scope="module")
def tuning_sweeps(tmp_path_factory):
    """Two sweeps that differ in their test rows. In the second, the fridge is constant, which a single leaf fits."""
    workspace = tmp_path_factory.mktemp("tuning")
    original_frame = make_house_frame()
    altered_frame = original_frame.copy()
    altered_frame.iloc[-864:] = original_frame.iloc[-864:].assign(fridge=46, mains=original_frame["mains"][-864:] + 3)
    grid = TREE | {"grid": {"min_samples_leaf": [1, 3000]}}
    search = {"use": DecisionTreeRegressor, "search": {"samples": 3, "space": {"max_depth": {"choice": [1, 2, 5]}}}}
    sweeps = []
    for name, frame in (("original", original_frame), ("altered", altered_frame)):
        nilmbench.convert(frame, name=name, workspace=workspace)
        sweeps.append(run_study(workspace, name, appliances="fridge", models=[grid, search], window_rows=1))
    return sweeps


def test_selection_ignores_test_rows(tuning_sweeps):
    first, second = (sweep.results.query("chosen")[["model", "parameters", "validation"]] for sweep in tuning_sweeps)
    assert first.equals(second)


def test_tuned_model_ignores_test_rows(tuning_sweeps, empty_workspace):
    mains = make_house_frame(1, seed=9)["mains"]
    first, second = (nilmbench.predict(sweep.folder / "models/DecisionTreeRegressor", mains) for sweep in tuning_sweeps)
    assert first.equals(second)


def test_only_validation_winner_is_ranked(tuning_sweeps):
    maes = tuning_sweeps[1].results.set_index("model")["mae"]
    assert maes["tree (min_samples_leaf=3000)"] < maes["tree (min_samples_leaf=1)"]
    _, tables = read_report(tuning_sweeps[1])
    assert [name for name in tables["summary"]["Model"] if "tree" in name] == ["tree (min_samples_leaf=1)"]
    assert tables["choices"]["Chosen"].tolist() == [True, False, True]


def test_validation_segments_give_validation_score(street_workspace):
    settings = {"appliances": "fridge", "window_rows": 1}
    task = {"train": [make_segment(1)], "validate": [make_segment(2)], "test": [make_segment(3)]}
    grid_sweep = run_study(street_workspace, tasks=[task], models=TREE | {"grid": {"max_depth": [1, 4]}}, **settings)
    model = TREE | {"params": {"max_depth": 1}}
    transfer_sweep = run_study(street_workspace, "street", 1, test_house=2, models=model, **settings)
    assert grid_sweep.results["validation"][1] == pytest.approx(transfer_sweep.results["mae"][1])


def compute_overshoot(y_true, y_pred):
    return np.maximum(y_pred - y_true, 0)


@pytest.fixture(scope="module")
def custom_metric_sweep(street_workspace):
    """A repeated sweep, with two more metrics and another threshold."""
    run_study(street_workspace, "street", 1, models="mean")
    metrics = [{"use": compute_overshoot, "unit": "W", "better": "lower"}, "sklearn.metrics.mean_absolute_error"]
    return run_study(street_workspace, "street", 1, models="mean", metrics=metrics, on_watts={"kettle": 100})


def test_custom_metric_reuses_predictions(custom_metric_sweep):
    results = custom_metric_sweep.results
    assert custom_metric_sweep.computed == 0
    assert results["mean_absolute_error"].tolist() == pytest.approx(results["mae"])


def test_custom_metric_has_interval(custom_metric_sweep):
    _, tables = read_report(custom_metric_sweep)
    row = tables["metrics"].iloc[-1]
    assert row["compute_overshoot (W)"] == custom_metric_sweep.results["compute_overshoot"].iloc[-1]
    assert row["compute_overshoot, 95% interval (W)"][0] < row["compute_overshoot (W)"]


def test_custom_metric_exception_fails_results(street_workspace):
    metric = {"use": lambda y_true, y_pred: 1 / 0, "name": "broken"}
    sweep = run_study(street_workspace, "street", 1, models="mean", metrics=metric)
    assert sweep.failed == 4
    assert "The metric broken failed: ZeroDivisionError" in sweep.results["error"][0]


def test_custom_metric_name_conflict_is_rejected(street_workspace):
    with pytest.raises(NilmbenchError, match="column 'rows' already"):
        run_study(street_workspace, "street", 1, models="mean", metrics={"use": compute_overshoot, "name": "rows"})


def test_new_builtin_metric_and_model_keep_cache_valid(street_workspace, tmp_path):
    run_study(street_workspace, "street", 2, models=["mean", "co"])
    for directory_name in ("nilmbench", "conf"):
        shutil.copytree(ROOT / directory_name, tmp_path / directory_name)
    models_directory = tmp_path / "nilmbench" / "models" / "regressors"
    model_source = (models_directory / "mean.py").read_text()
    (models_directory / "twin.py").write_text(model_source.replace('"mean"', '"twin"'))
    metrics_path = tmp_path / "nilmbench" / "evaluation" / "metrics.py"
    rmse_definition = '_make_error_metric("rmse"'
    bias_definition = '_make_error_metric("bias", "Bias", lambda sums: sums.error / sums.rows)'
    metrics_path.write_text(metrics_path.read_text().replace(rmse_definition, f"{bias_definition}, {rmse_definition}"))
    code = (
        "import nilmbench\n"
        "sweep = nilmbench.sweep('disaggregate', 'street', 2, models='mean,co,twin', serial=True)\n"
        "print(sweep.computed, sweep.cached, sweep.results['bias'].count())"
    )
    environment = BASE_ENVIRONMENT | {"PYTHONPATH": str(tmp_path), "NILMBENCH_WORKSPACE": str(street_workspace)}
    assert subprocess.check_output([sys.executable, "-c", code], cwd=tmp_path, env=environment, text=True) == "1 3 8\n"
