"""Small simulated series, and construction of power models from study entries."""

import numpy as np

from nilmbench.models import registry
from nilmbench.models.config import ModelEntry
from nilmbench.models.inputs import MainsSeries
from nilmbench.models.spec import BuildContext

MINUTE = 60 * 10**9


def make_series(mains, targets=None, minutes=None, houses=None):
    """By default the target is the mains, and the rows are consecutive minutes of one house."""
    mains = np.asarray(mains, np.float32)[:, None]
    targets = mains if targets is None else np.asarray(targets, np.float32).reshape(len(mains), -1)
    times = MINUTE * (np.arange(len(mains)) if minutes is None else np.asarray(minutes))
    houses = np.zeros(len(mains), np.int16) if houses is None else np.asarray(houses)
    return MainsSeries(times, mains, houses, ("a", "b"), MINUTE, tuple("pqrstu"[: targets.shape[1]]), targets)


def make_fridge_series(row_count=600):
    """A cycling 120 W load on a noisy base load, with a gap after a third of the rows."""
    rows = np.arange(row_count)
    watts = 120.0 * (rows % 23 < 9)
    mains = watts + np.random.default_rng(0).integers(60, 70, row_count)
    return make_series(mains, watts, minutes=rows + 50 * (rows > row_count // 3))


def build_model(use, seed=0, window_rows=9, **entry_keys):
    settings = {"window_rows": window_rows, "training": {}}
    [spec] = registry.resolve_models([ModelEntry(use=use, **entry_keys)], "watts", settings)
    return spec.build(BuildContext(seed, MINUTE))
