"""Reads the true and predicted watts from a sweep directory."""

import dataclasses
from collections.abc import Sequence

import pandas as pd

from nilmbench.reporting.result_tables import select_ranked_results
from nilmbench.results.sweep_directory import SweepDirectory

TRUTH = "truth"


@dataclasses.dataclass(frozen=True)
class StoredPredictions:
    """A file in predictions/: one test house of one task, at one period and seed."""

    sweep: SweepDirectory
    file: str
    task: str
    dataset: str
    house: int
    period: float  # seconds
    appliances: list[str]
    models: list[str]  # by ascending MAE, with `zero` last

    @property
    def title(self) -> str:
        return f"{self.dataset} house {self.house} ({self.task}, {self.period:g} s)"

    @property
    def nontrivial_models(self) -> list[str]:
        return [model for model in self.models if model != "zero"]

    def read(self, models: Sequence[str]) -> dict[str, pd.DataFrame]:
        """Return a frame of watts for each appliance, indexed by nanoseconds.

        Its columns are `TRUTH`, followed by those of `models` that predicted the appliance.
        """
        frame = self.sweep.read_table(self.file)
        frame = frame.set_axis(frame["time"].dt.as_unit("ns").astype("int64"))
        watts = {}
        for appliance in self.appliances:
            columns = {name: f"{name}: {appliance}" for name in (TRUTH, *models)}
            watts[appliance] = pd.DataFrame(
                {name: frame[column] for name, column in columns.items() if column in frame}
            )
        return watts


def _sort_models(results: pd.DataFrame) -> list[str]:
    # The selected point of a grid precedes the others: showing the best by test MAE would be selection on test data.
    successful = results[results["error"].isna()]
    if successful.empty:
        return []
    ranked_models = set(select_ranked_results(successful)["model"])
    models = successful.groupby("model")["mae"].mean().sort_values().index
    return sorted(models, key=lambda name: (name == "zero", name not in ranked_models))


def list_stored_predictions(sweep: SweepDirectory, seed: int) -> list[StoredPredictions]:
    """Return the prediction files of a `disaggregate` sweep for `seed`, without reading them."""
    files = []
    for file, results in sweep.results[sweep.results["seed"] == seed].groupby("predictions", sort=False):
        first = results.iloc[0]
        files.append(
            StoredPredictions(
                sweep=sweep,
                file=str(file),
                task=first["board"],
                dataset=first["dataset"],
                house=int(first["house"]),
                period=float(first["period"]),
                appliances=list(results["appliance"].unique()),
                models=_sort_models(results),
            )
        )
    return files
