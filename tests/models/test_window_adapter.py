"""Windows of a series, and users' estimators that are trained on them."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from model_helpers import build_model, make_fridge_series, make_series
from sklearn.dummy import DummyRegressor
from sklearn.neighbors import KNeighborsRegressor

from nilmbench.models.windowing import WindowIndexer


class RowCounter(DummyRegressor):
    def fit(self, X, y):
        return super().fit(X, np.full(len(y), len(X)))


def test_windows_stop_at_gaps_and_need_a_target():
    model = build_model(KNeighborsRegressor(1), window_rows=3)
    model.fit(make_series([1, 2, 3, 4, 5], [1, np.nan, 3, 4, 5], minutes=[0, 1, 2, 9, 10]), None)
    assert model.estimators[0]._fit_X.tolist() == [[1, 1, 2], [2, 3, 3], [4, 4, 5], [4, 5, 5]]


@given(spacings=st.lists(st.sampled_from([1, 1, 1, 1, 7]), min_size=1, max_size=80), window_rows=st.integers(1, 30))
def test_blending_identity_windows_restores_series(spacings, window_rows):
    series = make_series(np.arange(len(spacings)), minutes=np.cumsum(spacings))
    indexer = WindowIndexer(series, window_rows)
    blended = indexer.predict_blended(lambda indices: indexer.get_mains(indices)[..., None], 1)
    assert blended == pytest.approx(series.mains)


def test_estimator_trains_on_all_rows():
    series = make_series(np.zeros(120_000))
    model = build_model(RowCounter, window_rows=599).fit(series, None)
    assert model.predict(series.take(slice(1)))[0, 0] == 120_000


def test_oversized_window_matrix_is_rejected():
    model = build_model(RowCounter, params={"window_rows": 19_999})
    with pytest.raises(MemoryError, match=r"20,000,000 windows of 19999 rows.*max_rows"):
        model.fit(make_series(np.zeros(20_000_000, np.float32)), None)


def test_max_rows_limits_training_rows(run_serial_sweep):
    entry = {"use": RowCounter, "params": {"max_rows": 500, "window": "10min"}}
    row = run_serial_sweep("disaggregate", "home", 1, appliances="fridge", models=[entry]).results.iloc[1]
    assert (row["model"], row["train_rows"]) == ("RowCounter (max_rows=500)", 500)
    assert 380 < row["mae"] < 500


def test_joint_estimator_keeps_houses_without_an_appliance():
    mains = np.arange(40.0) ** 2
    targets = np.c_[mains, np.where(mains < 400, np.nan, 2 * mains), 3 * mains]
    train = make_series(mains, targets, houses=mains >= 400)
    model = build_model(KNeighborsRegressor(1), gives="window", appliances="all").fit(train, None)
    assert [len(estimator._fit_X) for estimator in model.estimators] == [40, 20]
    assert model.predict(train)[20:] == pytest.approx(train.targets[20:])


def test_wrong_output_shape_is_rejected():
    class IdentityRegressor(DummyRegressor):
        def predict(self, X):
            return X

    model = build_model(IdentityRegressor).fit(make_fridge_series(), None)
    with pytest.raises(ValueError, match=r"shape \(600, 9\) for 600 windows, not \(600, 1\).*gives: window"):
        model.predict(make_fridge_series())
