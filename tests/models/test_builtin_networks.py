"""The built-in networks that implement published architectures."""

import functools

import numpy as np
import pytest
import skops.io
from model_helpers import build_model, make_fridge_series

from nilmbench.models.neural.keras_runtime import import_tensorflow
from nilmbench.models.neural.regressor import WindowNetwork
from nilmbench.models.persistence import migration, saved_model
from nilmbench.models.persistence.trust import TrustPolicy

SMALL_PARAMS = {
    "dae": {},
    "seq2seq": {"units": 32},
    "seq2point": {"units": 32, "window_rows": 35},
    "sgn": {"units": 32},
    "tcn": {"levels": 2, "filters": 8},
    "nilmformer": {"width": 16, "depth": 1, "heads": 2},
}
SERIES = make_fridge_series()


@functools.cache
def train_model(name):
    """Return the fitted model, and its predictions for SERIES."""
    params = SMALL_PARAMS[name] | {"epochs": 3, "batch_size": 32, "learning_rate": 0.003}
    model = build_model(name, params=params).fit(SERIES, None)
    return model, model.predict(SERIES)


@pytest.mark.parametrize("name", SMALL_PARAMS)
def test_network_learns(name):
    _, y_pred = train_model(name)
    assert np.abs(y_pred - SERIES.targets).mean() < SERIES.targets.mean() / 2


@pytest.mark.parametrize("name", SMALL_PARAMS)
def test_network_round_trips_without_trust(name):
    model, y_pred = train_model(name)
    part = migration.migrate_part(saved_model.serialize_part(model))
    type_names = skops.io.get_untrusted_types(data=part)
    assert all(map(TrustPolicy().is_allowed, type_names))
    assert np.array_equal(skops.io.loads(part, trusted=type_names).predict(SERIES), y_pred)


@pytest.mark.parametrize("name", SMALL_PARAMS)
def test_reach_covers_receptive_field(name):
    model, y_pred = train_model(name)
    chunk = SERIES.take(slice(400 - model.reach, None))
    assert model.predict(chunk)[model.reach :] == pytest.approx(y_pred[400:], abs=1e-3)


def test_fft_inference_matches_forward_pass():
    model, y_pred = train_model("seq2point")
    assert WindowNetwork.predict(model, SERIES) == pytest.approx(y_pred, abs=1e-3)


@pytest.mark.parametrize(("name", "expected"), [("dae", 831_801), ("seq2seq", 447_099), ("seq2point", 3_623_449)])
def test_parameter_count_matches_publication(name, expected):
    factory = build_model(name)._fit_arguments[0]
    assert factory.build(0, input_shape=(99,), outputs=1).model.count_params() == expected


@pytest.mark.parametrize("dilation", [1, 3, 16])
def test_dilated_convolution_matches_tensorflow(dilation):
    _, keras = import_tensorflow()
    from nilmbench.models.neural.layers import DilatedConvolution

    inputs = np.random.default_rng(0).standard_normal((2, 11, 3), np.float32)
    layer = DilatedConvolution(4, 7, dilation)
    actual = layer(inputs)
    direction = layer.direction.numpy()
    kernel = direction * layer.length.numpy() / np.sqrt((direction**2).sum(axis=(0, 1)))
    expected = keras.ops.conv(inputs, kernel, padding="same", dilation_rate=dilation)
    np.testing.assert_allclose(actual, expected, atol=1e-5)
