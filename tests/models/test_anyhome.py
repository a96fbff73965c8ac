"""`anyhome` on simulated houses, whose appliances differ from house to house."""

import copy
import dataclasses

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import nilmbench
from nilmbench.core.errors import NilmbenchError
from nilmbench.core.timestamps import SECOND
from nilmbench.models.anyhome import augmentation, outputs, postprocessing, preprocessing, self_training
from nilmbench.models.anyhome.estimator import AnyHome
from nilmbench.models.anyhome.time_grid import BASELINE_MINUTES, TimeScales
from nilmbench.models.anyhome.unet import build_unet
from nilmbench.models.inputs import MainsSeries

MINUTE = 60 * SECOND
SCALES = TimeScales(MINUTE)
APPLIANCES = ("kettle", "fridge")


def simulate_house(number, days=3, kettle_watts=2400, fridge_watts=100, period=MINUTE):
    """Return a house with a kettle, a fridge with 2 W of standby, and an unmetered shower."""
    rng = np.random.default_rng(number)
    minutes = np.arange(int(days * 1440 * MINUTE / period)) * period // MINUTE

    def draw_pulses(probability, duration):
        return (np.convolve(rng.random(minutes[-1] + 1) < probability, np.ones(duration), "same") > 0)[minutes]

    kettle = kettle_watts * draw_pulses(0.006, 3)
    fridge = 2 + fridge_watts * (minutes % (50 + 7 * number) < 20)
    mains = kettle + fridge + 7000 * draw_pulses(0.002, 6) + 60 * number + rng.integers(50, 56, len(minutes))
    times = pd.Timestamp("2024-03-01").value + np.arange(len(minutes)) * period
    houses = np.zeros(len(times), np.int16)
    targets = np.column_stack([kettle, fridge]).astype("f4")
    return MainsSeries(times, mains[:, None].astype("f4"), houses, (str(number),), period, APPLIANCES, targets)


def compute_skill(model, series):
    errors = np.abs(model.predict(dataclasses.replace(series, targets=None)) - series.targets)
    return 1 - errors.sum(axis=0) / series.targets.sum(axis=0)


@pytest.fixture(scope="module")
def model():
    unmetered_kettle_house = simulate_house(3, fridge_watts=90)
    unmetered_kettle_house.targets[:, 0] = np.nan
    houses = [
        simulate_house(1, kettle_watts=2100, fridge_watts=80),
        simulate_house(2, kettle_watts=2900, fridge_watts=130),
        unmetered_kettle_house,
    ]
    return AnyHome(MINUTE, steps=200, width=16).fit(MainsSeries.concatenate(houses))


def test_generalizes_to_unseen_house(model):
    assert (compute_skill(model, simulate_house(4, kettle_watts=2500, fridge_watts=110)) > 0.7).all()


def test_predictions_are_independent_of_other_houses(model):
    first, second = simulate_house(5, days=0.3), simulate_house(6, days=0.2, kettle_watts=3000)
    expected = model.predict(second)
    np.testing.assert_array_equal(model.predict(MainsSeries.concatenate([first, second]))[len(first) :], expected)


def test_self_training_improves_skill(model):
    house = simulate_house(8, kettle_watts=1700, fridge_watts=150)
    ablated_model = copy.copy(model).set_params(without=["adapting"])
    assert compute_skill(model, house).mean() > compute_skill(ablated_model, house).mean()


def test_ambiguous_rows_have_no_pseudo_label():
    logits = np.array([[-5.0, -5], [-1, -5], [3, -5], [3, -1], [3, 2], [3, 2]])
    labels = self_training.make_pseudo_labels(np.array([900.0, 900, 90, 900, 900, 300]), logits, 500)
    np.testing.assert_array_equal(labels, [0, np.nan, 90, np.nan, 900, 501])


def test_training_house_flag_selects_network():
    """Only the network for the training house adds the standby power of that house's fridge."""
    model = AnyHome(MINUTE, steps=2, width=8, without=["adapting"]).fit(simulate_house(1, days=4))
    unseen = simulate_house(2)
    seen = dataclasses.replace(unseen, is_training_house=True)
    assert model.predict(seen)[:, 1].min() >= 2 > model.predict(unseen)[:, 1].min()


@settings(max_examples=25)
@given(st.lists(st.tuples(st.integers(1, 5000), st.floats(-3000, 30_000)), max_size=40))
def test_predictions_are_bounded_by_mains_in_any_row_order(model, readings):
    increments, watts = np.array(readings).reshape(-1, 2).T
    times, mains = np.cumsum(increments).astype(np.int64) * MINUTE, watts[:, None].astype("f4")
    series = MainsSeries(times, mains, np.zeros(len(times), np.int16), ("1",), MINUTE, APPLIANCES)
    predictions = model.predict(series)
    assert predictions.shape == (len(times), 2)
    assert (predictions >= 0).all()
    assert (predictions <= mains.clip(min=0)).all()
    np.testing.assert_array_equal(model.predict(series.take(slice(None, None, -1))), predictions[::-1])


@pytest.fixture(scope="module", params=[6, 300, 900], ids="{}s".format)
def short_house(request):
    """Five hours of the training house, with an appliance that stays at 3 W and one without readings."""
    series = simulate_house(1, days=0.2, period=request.param * SECOND)
    targets = np.column_stack([series.targets, np.full((len(series), 2), [3, np.nan], "f4")])
    return dataclasses.replace(
        series, appliances=(*APPLIANCES, "standby", "unmetered"), targets=targets, is_training_house=True
    )


@pytest.fixture(scope="module")
def short_house_model(short_house):
    return AnyHome(short_house.period, 0, steps=2).fit(short_house)


@pytest.mark.parametrize(("is_training_house", "expected_watts"), [(True, [3, 0]), (False, [0, 0])])
def test_inactive_appliances_get_standby_power(short_house, short_house_model, is_training_house, expected_watts):
    """The standby power of a single training house is not assumed for other houses."""
    predictions = short_house_model.predict(dataclasses.replace(short_house, is_training_house=is_training_house))
    assert (predictions[:, 2:] == expected_watts).all()
    assert np.isfinite(predictions).all()


def test_seed_determines_predictions(short_house, short_house_model):
    expected = short_house_model.predict(short_house)
    same_seed, other_seed = (AnyHome(short_house.period, seed, steps=2).fit(short_house) for seed in (0, 1))
    assert np.array_equal(same_seed.predict(short_house), expected)
    assert not np.array_equal(other_seed.predict(short_house), expected)


@pytest.mark.parametrize("seconds", [20, 60, 200, 400, 900])
def test_margin_covers_receptive_field(seconds):
    scales, rng = TimeScales(seconds * SECOND), np.random.default_rng(0)
    stride = scales.total_stride
    network = build_unet(1, 1, 8, scales, rng)
    inputs = rng.normal(size=(1, 20 * stride, 1))
    for row in (10 * stride, 11 * stride - 1):
        gradient = np.zeros_like(network.forward(inputs))
        gradient[0, row] = 1
        radius = np.abs(np.flatnonzero(network.backward(gradient)) - row).max()
        assert 2 * stride < radius <= scales.margin_rows - scales.baseline_widths[-1] - stride


def test_gradients_match_finite_differences():
    rng = np.random.default_rng(0)
    typical_watts = np.array([100.0, 2000.0])
    inputs = rng.normal(size=(2, 16, 3))
    heights = rng.uniform(0, 2000, (32, len(BASELINE_MINUTES)))
    targets = rng.choice([0, 0.3, 1, np.nan], (32, 2)) * typical_watts
    network = build_unet(3, 2 * outputs.OUTPUT_COUNT, 8, TimeScales(900 * SECOND), rng)
    loss = outputs.GatedPowerLoss(typical_watts, targets)

    def compute_loss():
        network_outputs = network.forward(inputs).reshape(32, 2, -1)
        logits, states = network_outputs[..., :2], targets[..., None] > loss.thresholds
        gate_losses = (np.logaddexp(0, logits) - states * logits) * loss.gate_weights * ~np.isnan(targets[..., None])
        rows, columns = np.nonzero(states[..., 0])
        power = outputs.decode_power(network_outputs[rows, columns], heights[rows], typical_watts[columns])
        return (gate_losses.sum() + np.abs(power - targets[rows, columns]) @ loss.power_weights[columns]) / 32

    gradient = loss.compute_gradient(network.forward(inputs).reshape(32, 2, -1), heights, targets)
    network.backward(gradient.reshape(2, 16, -1))
    initial_loss = compute_loss()
    for layer in network.layers:
        for name in ("weights", "bias"):
            original = getattr(layer, name)
            perturbation = 1e-7 * rng.normal(size=original.shape)
            setattr(layer, name, original + perturbation)
            expected_change = (getattr(layer, f"{name}_gradient") * perturbation).sum()
            assert compute_loss() - initial_loss == pytest.approx(expected_change, rel=1e-3)
            setattr(layer, name, original)


@pytest.fixture(scope="module")
def standby_houses():
    """The first kettle's standby is 0 W for 500 rows and then 50 W. The second fridge is active 90% of the time."""
    first, second = simulate_house(1), simulate_house(2)
    first.targets[500:, 0] += 50
    second.targets[:, 1] = 4 + 100 * (np.arange(len(second)) % 50 < 45)
    return preprocessing.prepare_houses(MainsSeries.concatenate([first, second]), SCALES)


def test_standby_is_estimated_per_house(standby_houses):
    assert [house.standby_watts.tolist() for house in standby_houses] == [[50, 2], [0, 4]]


def test_median_standby_is_lower_median(standby_houses):
    assert preprocessing.compute_median_standby(standby_houses, 2).tolist() == [0, 2]


def test_median_standby_needs_enough_houses(standby_houses):
    assert not preprocessing.compute_median_standby(standby_houses[:1], 2).any()


def test_typical_watts_exclude_standby(standby_houses):
    assert preprocessing.compute_typical_watts(standby_houses) == pytest.approx([2400, 100], rel=0.01)


def test_long_house_is_subsampled_evenly(monkeypatch):
    monkeypatch.setattr(preprocessing, "MAX_READING_COUNT", 3 * 6400)
    series = simulate_house(1, days=40)
    series.mains[:, 0] = np.arange(len(series))
    (house,) = preprocessing.prepare_houses(series, SCALES)
    sampled_rows = house.mains[~np.isnan(house.targets[0])]
    assert len(sampled_rows) == 6400
    assert len(house.mains) < 2 * 6400
    assert sampled_rows.max() > 0.95 * len(series)


def test_mixed_mains_is_background_plus_targets():
    metered, unmetered = simulate_house(1), simulate_house(2)
    for series, base_load in ((metered, 50), (unmetered, 70)):
        series.mains[:, 0] = series.targets.sum(axis=1) + base_load
    unmetered.mains[:, 0] -= unmetered.targets[:, 0]
    unmetered.targets[:, 0] = np.nan
    houses = preprocessing.prepare_houses(MainsSeries.concatenate([metered, unmetered]), SCALES)
    config = augmentation.UNSEEN_HOUSE_AUGMENTATION._replace(
        background_sigma=0.0, noise_scale=0.0, distractors_per_hour=0.0
    )
    thresholds = outputs.compute_gate_thresholds(preprocessing.compute_typical_watts(houses))
    mixer = augmentation.HouseMixer(houses, thresholds, config, SCALES, 60, np.random.default_rng(0))
    mains, targets = mixer.generate_windows(0, 60)
    is_labelled = ~np.isnan(targets[..., 1])
    expected = np.where(np.isnan(targets[..., 0]), 72, 52)
    np.testing.assert_allclose((mains - np.nansum(targets, axis=2))[is_labelled], expected[is_labelled], atol=0.01)
    assert set(expected[is_labelled]) == {52, 72}
    assert len(np.unique(np.nanmax(targets[..., 1], axis=1))) > 30


@pytest.fixture
def daily_outputs():
    """The power, logits and days of four confident detections, and of two uncertain ones 17 days later."""
    power = np.array([2000.0, 2000, 3000, 2000, 900, 900])
    return power, np.array([3.0, 3, 3, 3, -2, -2]), np.array([0, 1, 2, 3, 20, 21])


def test_power_cap_uses_nearby_days(daily_outputs):
    assert postprocessing.compute_power_cap(*daily_outputs) == pytest.approx([2000] * 4 + [np.inf] * 2, rel=0.005)


def test_uncertainty_uses_nearby_days(daily_outputs):
    assert postprocessing.compute_uncertainty(*daily_outputs) == pytest.approx([0] * 4 + [0.381] * 2, abs=0.001)


@pytest.mark.parametrize(
    ("params", "message"),
    [
        ({"steps": 0}, "`steps` must be a positive integer"),
        ({"without": "decoys"}, "must be a list"),
        ({"without": ["decoy"]}, "Did you mean 'decoys'"),
    ],
)
def test_invalid_parameter_is_rejected(params, message):
    with pytest.raises(NilmbenchError, match=message):
        AnyHome(MINUTE, **params).fit(simulate_house(1))


def test_saved_model_reproduces_sweep_scores(run_serial_sweep, populated_workspace):
    task = {
        "name": "unseen",
        "appliances": ["fridge", "kettle"],
        "train": [{"dataset": "home", "houses": [1]}],
        "test": [{"dataset": "home", "houses": [2]}],
    }
    models = [{"use": "anyhome", "name": "quick", "params": {"steps": 60, "same_home": False}}]
    sweep = run_serial_sweep("disaggregate", tasks=[task], models=models)
    readings = nilmbench.load("home", 2, period="60s", workspace=populated_workspace)
    (metadata_path,) = sweep.folder.glob("models/**/*quick*/**/model.json")
    predictions = nilmbench.predict(metadata_path.parent, readings["mains"], workspace=populated_workspace)
    scores = sweep.results[sweep.results["model"] == "quick"].set_index("appliance")
    for name in task["appliances"]:
        assert (predictions[name] - readings[name]).abs().mean() == pytest.approx(scores["mae"][name], rel=1e-4)
    assert scores["skill"]["fridge"] > 0.5
