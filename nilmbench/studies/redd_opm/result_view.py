"""Look-ups into a sweep's results and into the paper's published values."""

from typing import Literal, cast

import numpy as np
import pandas as pd

from nilmbench.core.yaml_io import load_builtin_config
from nilmbench.reporting.elements import FAILED
from nilmbench.reporting.result_tables import compute_mean_score
from nilmbench.results.sweep_directory import SweepDirectory
from nilmbench.studies.redd_opm.config import (
    BASELINE_MODEL,
    PAPER,
    TIME_ORDERED_PROTOCOLS,
    format_window_setting,
    should_use_timestamp,
)
from nilmbench.studies.redd_opm.metadata import OpmMetadata

PUBLISHED = load_builtin_config("published/redd-opm")
# "baseline": neither windows nor a threshold. "no windows": the threshold alone.
ReferenceVariant = Literal["baseline", "no windows"]


def get_published_value(table: str, *keys: str | int) -> float:
    """Return the value at `keys` in the published `table`, or NaN for a model or appliance that the paper lacks."""
    value = PUBLISHED[table]
    try:
        for key in keys:
            value = value[key]
    except KeyError:
        return np.nan
    return float(value)


def get_published_macro_f1(model: str, window: bool) -> float:
    """Return the macro F1 of `model` in the paper's Table 4, or NaN."""
    return get_published_value("table4", model, int(window), 2)


class ResultView:
    """A sweep's results, indexed by model, protocol and variant.

    Attributes:
        protocol: The protocol of the paper's tables.
        held_out_protocol: The first protocol that tests on another time range or house, if any.
        window: With `threshold`, the headline variant.
        contextual_models: The models that read neighbouring rows. They run on one variant, without a threshold.
        models: The other models, with the baseline last.
    """

    def __init__(self, sweep: SweepDirectory) -> None:
        self.sweep = sweep
        self.results = sweep.results
        self.metadata = cast(OpmMetadata, sweep.study_metadata)
        self.protocols = list(self.results["protocol"].unique())
        self.protocol = PAPER if PAPER in self.protocols else self.protocols[0]
        self.held_out_protocol = next((name for name in TIME_ORDERED_PROTOCOLS if name in self.protocols), None)
        self.uses_timestamp = should_use_timestamp(sweep.config["features"], self.protocol)
        self.window = max(sweep.config["window"])
        self.threshold = self.metadata["headline"]
        self.variant = f"{format_window_setting(self.window)} and threshold {self.threshold}"
        self.all_models = sorted(self.results["model"].unique(), key=lambda model: model == BASELINE_MODEL)
        self.contextual_models = set(self.metadata.get("contextual", ["context"]))
        self.models = [model for model in self.all_models if model not in self.contextual_models]
        self._groups = dict(iter(self.results.groupby(["model", "protocol", "window", "threshold"])))
        self._empty_rows = self.results[:0]

    def get_rows(
        self, model: str, protocol: str | None = None, window: bool | None = None, threshold: int | None = None
    ) -> pd.DataFrame:
        """Return a result for each seed. The defaults are the attributes of the same names."""
        if model in self.contextual_models:
            threshold = 0
        elif threshold is None:
            threshold = self.threshold
        if window is None:
            window = self.window
        return self._groups.get((model, protocol or self.protocol, window, threshold), self._empty_rows)

    def rank_models(self, column: str, protocol: str, models: list[str]) -> pd.Series:
        """Return the mean `column` of each successful model, descending. Of a grid, only the selected point counts."""
        scores = {}
        for model in models:
            rows = self.get_rows(model, protocol)
            if rows["chosen"].all():
                scores[model] = compute_mean_score(rows, column)
        numeric_scores = pd.to_numeric(pd.Series(scores, dtype=object), errors="coerce")
        return numeric_scores.dropna().sort_values(ascending=False, kind="stable")

    def get_reference_rows(self, model: str, reference: ReferenceVariant) -> pd.DataFrame:
        """Return the results that `compute_change` measures from."""
        return self.get_rows(model, window=False, threshold=0 if reference == "baseline" else None)

    def compute_change(self, model: str, column: str, reference: ReferenceVariant, sign: int = 1) -> float | str:
        """Return the percentage change from `reference` to windows with the threshold, times `sign`, or FAILED."""
        new_value = compute_mean_score(self.get_rows(model, window=True), column)
        old_value = compute_mean_score(self.get_reference_rows(model, reference), column)
        if isinstance(new_value, str) or isinstance(old_value, str):
            return FAILED
        return 100 * (sign * new_value - sign * old_value) / old_value if old_value else np.nan
