"""The CNN study, end to end."""

import numpy as np
import pandas as pd
import pytest
from conftest import BASE_ENVIRONMENT, SMALL_CNN, run_cli
from PIL import Image

import nilmbench
from nilmbench import NilmbenchError
from nilmbench.core.workspace import Workspace
from nilmbench.tracking.mlflow_client import open_client


@pytest.fixture(scope="module")
def grid_sweep(run_ray_sweep):
    return run_ray_sweep(
        "cnn-grid",
        **SMALL_CNN
        | {"heads": [1, 2], "epochs": [50, 100], "protocols": ["paper", "equal", "blind"], "save_images": True},
    )


def rank_heads(sweep):
    heads = sweep.results.query("protocol == 'paper' and seed == 0").dropna(subset="head")
    return heads.sort_values(["selection_accuracy", "selection_loss"], ascending=[False, True])


def test_grid_has_paper_codes(grid_sweep):
    paper = grid_sweep.results.query("protocol == 'paper'")
    singles = paper.dropna(subset="head")
    assert grid_sweep.failed == 0
    assert len(singles) == 9
    assert sorted(singles["code"].dropna()) == [1, 2, 3, 4, 5, 9]


def test_best_head_beats_chance(grid_sweep):
    paper = grid_sweep.results.query("protocol == 'paper'")
    singles = paper.dropna(subset="head")
    assert singles["accuracy"].max() > 0.6
    assert paper.query("model == 'chance'")["accuracy"].item() == pytest.approx(1 / 3)


def test_intervals_contain_accuracy(grid_sweep):
    paper = grid_sweep.results.query("protocol == 'paper'")
    assert (paper["low"] <= paper["accuracy"]).all()
    assert (paper["accuracy"] <= paper["high"]).all()


def test_ensemble_has_best_configurations(grid_sweep):
    paper = grid_sweep.results.query("protocol == 'paper'")
    ranked = rank_heads(grid_sweep)
    [ensemble] = paper.query("voting == 'wecv' and ensemble == 'best 5'").itertuples()
    assert ensemble.members.split("; ") == ranked["name"][:5].tolist()
    assert 0 < ensemble.p_against_best <= 1
    assert np.isnan(ensemble.validation_accuracy)


def test_blind_uses_selected_configuration(grid_sweep):
    ranked = rank_heads(grid_sweep)
    assert (
        grid_sweep.results.query("protocol == 'blind' and model == 'cnn'")["name"].tolist()
        == ranked["name"][:1].tolist()
    )


def test_table2_has_published_accuracy(grid_sweep):
    assert pd.read_csv(grid_sweep.folder / "tables" / "table2.csv")["Published accuracy"][:2].tolist() == [0.93, 0.95]


def test_images_are_saved(grid_sweep):
    files = sorted((grid_sweep.folder / "images" / "paper").rglob("*.png"))
    assert len(files) == 3 * 14
    assert np.asarray(Image.open(files[0])).shape == (300, 300, 3)


def test_on_threshold_is_above_idle_power(grid_sweep):
    runs = pd.read_csv(grid_sweep.folder / "tables" / "runs.csv").query("Part == 'training'").set_index("Appliance")
    assert runs["On above (W)"].to_dict() == {"kettle": 6, "dishwasher": 6, "fridge": 0}
    assert "kettle above 6 W" in (grid_sweep.folder / "report.html").read_text()


def test_equal_uses_shortest_training_run(grid_sweep):
    paper, equal = (pd.read_csv(grid_sweep.folder / "tables" / f"{name}.csv") for name in ("runs", "runs-equal"))
    assert paper["Readings an image"].nunique() == 6
    assert set(equal["Readings an image"]) == {paper.query("Part == 'training'")["Readings an image"].min()}


def test_equal_uses_selected_configuration(grid_sweep):
    best = grid_sweep.results.query("selected").set_index("protocol")["name"]
    assert best["equal"] == best["paper"]
    assert "equal" in set(pd.read_csv(grid_sweep.folder / "tables" / "summary.csv")["Protocol"])


def test_mlflow_logs_head_training(grid_sweep, populated_workspace):
    client = open_client(Workspace.from_paths(populated_workspace))
    [run] = client.search_runs(
        [client.get_experiment_by_name("cnn-grid").experiment_id],
        f"tags.`nilmbench.result` = '{grid_sweep.results['id'][0]}'",
    )
    assert [point.step for point in client.get_metric_history(run.info.run_id, "epoch_val_loss")] == list(range(1, 51))
    assert client.list_artifacts(run.info.run_id, "model")[0].path.endswith(".keras")


def test_blind_model_predicts_from_mains(grid_sweep, populated_workspace, tmp_path):
    mains = nilmbench.load("ukdale", channels="aggregate", start="2013-01-07", workspace=populated_workspace)
    [model] = (grid_sweep.folder / "models").iterdir()
    nilmbench.predict(model, mains, tmp_path / "out.parquet", workspace=tmp_path)
    saved = (
        pd.read_parquet(grid_sweep.folder / "predictions" / "blind-seed0.parquet")
        .set_index("time")
        .filter(like="epochs")
    )
    assert np.array_equal(pd.read_parquet(tmp_path / "out.parquet").set_index("time").loc[saved.index], saved)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"appliances": ["kettle", "sauna"]}, "sauna.*Available: aggregate, boiler"),
        ({"test": ["2015-01-01", "2016-01-01"]}, "cover.*2013-01-01"),
        ({"test": ["2013-01-05", "2013-01-09"]}, "overlap"),
        ({"images": [5000, 4]}, "Too little on-time.*kettle.*fridge"),
        ({"protocols": "blind", "blind_window": "30d"}, "blind_window"),
    ],
)
def test_insufficient_data_raises(run_serial_sweep, settings, message):
    with pytest.raises(NilmbenchError, match=message):
        run_serial_sweep("cnn-grid", dry_run=True, **SMALL_CNN | settings)


def test_missing_weights_fail_the_command(populated_workspace, tmp_path):
    settings = [part for key, value in SMALL_CNN.items() for part in ("--set", f"{key}={value}")]
    offline = BASE_ENVIRONMENT | {"HF_HUB_OFFLINE": "1", "HF_HUB_CACHE": str(tmp_path)}
    process = run_cli(
        "sweep",
        "--study",
        "cnn-grid",
        *settings,
        "--workspace",
        tmp_path,
        "--store",
        populated_workspace / "store",
        env=offline,
        check=False,
    )
    assert process.returncode == 1
    assert "Cannot get the ImageNet weights" in process.stderr
