"""Parameters and grids of the built-in models."""

import pytest
from model_helpers import build_model

from nilmbench import NilmbenchError


@pytest.mark.parametrize(
    ("name", "entry_keys", "message"),
    [
        ("tcn", {"params": {"level": 3}}, "Did you mean 'levels'"),
        ("tcn", {"grid": {"window_rows": [9, 0]}}, "window_rows: Input should be greater than 0"),
        ("dae", {"params": {"window": "long"}}, "Cannot use the period 'long'"),
        ("co", {"training": {"epochs": 1}}, "`training` has no effect on co"),
    ],
)
def test_invalid_parameter_is_rejected(name, entry_keys, message):
    with pytest.raises(NilmbenchError, match=message):
        build_model(name, **entry_keys)


def test_window_duration_gives_odd_row_count():
    assert build_model("dae", params={"window": "2h"}).window_rows == 121


def test_grid_point_is_selected_on_validation_rows(run_serial_sweep):
    entry = {"use": "fhmm", "grid": {"rest_states": [0, 4]}}
    sweep = run_serial_sweep("disaggregate", "home", 1, appliances="fridge", models=[entry])
    points = sweep.results.query("model != 'zero'")
    assert points["chosen"].tolist() == [False, True]
    assert points["validation"].is_monotonic_decreasing
    assert "rest_states=4" in (sweep.folder / "tables" / "leaderboard.csv").read_text()
