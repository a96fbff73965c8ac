"""The `predictions:` entries of a study, aligned with the test rows of its tasks before any trial runs."""

import tempfile
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from nilmbench.core.atomic_io import create_temp_directory
from nilmbench.core.errors import NilmbenchError
from nilmbench.core.names import format_list
from nilmbench.core.timestamps import SECOND
from nilmbench.data.house import House
from nilmbench.evaluation.power_signal import Grid, PowerSignal
from nilmbench.evaluation.prediction_alignment import ScoredRows, align_predictions
from nilmbench.evaluation.prediction_checks import is_copy_of_truth
from nilmbench.ingestion.power_source import PowerSource, read_predictions
from nilmbench.models.adapters.prediction_file import AlignedPredictions, bind_predictions
from nilmbench.models.spec import ModelSpec
from nilmbench.tasks.base import InputGetter
from nilmbench.tasks.disaggregation import DisaggregationTask
from nilmbench.tasks.segments import Segment

OPTION_HINT = (
    "In a study, the entry takes the reader's options under `reader`, as in `reader: {unit: kW}`, and "
    "`allow_missing: true`."
)


class ResultKey(NamedTuple):
    """The columns of the results that identify one row."""

    model: str
    seed: int
    board: str
    dataset: str
    house: int
    appliance: str
    period: float


class PredictionFiles:
    """Reads each model that is a file, and raises NilmbenchError if it cannot be scored on every task."""

    def __init__(
        self, models: Sequence[ModelSpec], tasks: Sequence[DisaggregationTask], seeds: Sequence[int], get: InputGetter
    ) -> None:
        self._models, self._seeds = models, seeds
        self._bound_models: dict[tuple[int, str], list[tuple[ModelSpec, int]]] = defaultdict(list)
        self._missing_counts: Counter[ResultKey] = Counter()
        self._truth_copies: dict[str, str] = {}  # by model, the first appliance in which it equals the truth
        self._notes: list[str] = []
        for model in models:
            if not model.prediction_file:
                continue
            try:
                self._align_file(model, tasks, get)
            except NilmbenchError as error:
                if "--" not in str(error):
                    raise
                raise NilmbenchError(f"{error}\n{OPTION_HINT}") from None

    def iter_models(self, task: DisaggregationTask) -> Iterator[tuple[ModelSpec, int]]:
        """Yield each model and seed to run on `task`. A file runs once, or once for each value of its `seed` column."""
        for model in self._models:
            if model.prediction_file:
                yield from self._bound_models[id(task), model.name]
            else:
                yield from ((model, seed) for seed in self._seeds)

    def add_result_columns(self, rows: Sequence[dict[str, Any]]) -> None:
        """Add `missing_rows` to the results of a sweep that has a file, and unrank a copy of the truth."""
        if not self._bound_models:
            return
        for row in rows:
            row["missing_rows"] = self._missing_counts[ResultKey(*(row[name] for name in ResultKey._fields))]
            if row["model"] in self._truth_copies:
                row |= {"chosen": False, "test_data_access": "submeters"}

    def list_warnings(self) -> list[str]:
        """Return a sentence for each model that is not ranked or lacks rows, and the reader's notes."""
        warnings = [
            f"{model} is scored but not ranked: its predictions for {appliance} equal the submeter's readings."
            for model, appliance in self._truth_copies.items()
        ]
        largest_counts: Counter[str] = Counter()
        for key, count in self._missing_counts.items():
            largest_counts[key.model] = max(largest_counts[key.model], count)
        for model, count in (+largest_counts).items():
            warnings.append(
                f"{model} has no prediction for up to {count:,} rows of a cell. They are scored as 0 W, and counted in "
                "`missing_rows`."
            )
        return [*warnings, *dict.fromkeys(self._notes)]

    def _align_file(self, model: ModelSpec, tasks: Sequence[DisaggregationTask], get: InputGetter) -> None:
        file = model.prediction_file
        test_houses = list(dict.fromkeys(test.house for task in tasks for test in task.tests))
        with create_temp_directory(Path(tempfile.gettempdir())) as temp_directory:
            sources = _select_model(read_predictions(file.path, file.options, temp_directory, file.from_model))
            for note in (note for source in sources for note in source.house.notes):
                self._notes.append(f"{model.name}: {note.replace(str(file.path), file.path.name)}")
            for file_seed in sorted({source.key.seed for source in sources}, key=lambda seed: seed or 0):
                seed = self._seeds[0] if file_seed is None else file_seed
                by_house = _match_houses([source for source in sources if source.key.seed == file_seed], test_houses)
                for task in tasks:
                    segments = list(self._align_task(model, seed, task, by_house, get))
                    self._bound_models[id(task), model.name].append((bind_predictions(model, segments), seed))

    def _align_task(
        self, model: ModelSpec, seed: int, task: DisaggregationTask, sources: dict[House, PowerSource], get: InputGetter
    ) -> Iterator[AlignedPredictions]:
        for test in task.tests:
            house, source = test.house, sources[test.house]
            for segment in test.segments:
                for appliance, rows in _iter_scored_rows(segment, task.appliances, get):
                    y_pred = align_predictions(
                        source, source.get_channel(appliance), rows, model.prediction_file.allow_missing
                    )
                    if is_copy_of_truth(rows.y_true, y_pred):
                        self._truth_copies.setdefault(model.name, rows.description)
                    period = task.period / SECOND
                    key = ResultKey(
                        model.name, seed, test.ranking_group, house.dataset, house.number, appliance, period
                    )
                    self._missing_counts[key] += int(np.isnan(y_pred).sum())
                    # Every model is scored on the same rows, so a missing one counts as 0 W.
                    yield AlignedPredictions(str(house), appliance, rows.times, np.nan_to_num(y_pred))


def _select_model(sources: list[PowerSource]) -> list[PowerSource]:
    """Every sweep's predictions file has the model `zero`, which is ignored unless it is the only model."""
    sources = [source for source in sources if source.model != "zero"] or sources
    names = list(dict.fromkeys(source.model or "" for source in sources))
    if len(names) > 1:
        raise NilmbenchError(f"{sources[0].name} holds the models {format_list(names)}. Choose one with `from_model`.")
    return sources


def _match_houses(sources: Sequence[PowerSource], houses: Sequence[House]) -> dict[House, PowerSource]:
    """Return each test house's predictions. No two houses may be given the same rows."""
    matches: dict[House, PowerSource] = {}
    for house in houses:
        candidates = [
            source
            for source in sources
            if source.key.house in (None, house.number) and source.key.dataset in (None, house.dataset.lower())
        ]
        if not candidates:
            labels = format_list([str(source.key) for source in sources])
            seed = "" if sources[0].key.seed is None else f" under seed {sources[0].key.seed}"
            raise NilmbenchError(f"{sources[0].name} has no rows for {house}{seed}. It has: {labels}.")
        source = candidates[0]
        for other_house, other_source in matches.items():
            if other_source is source:
                column = "dataset" if other_house.number == house.number else "house"
                raise NilmbenchError(f"{source.name} needs a column `{column}`, to tell {other_house} from {house}.")
        matches[house] = source
    return matches


def _iter_scored_rows(
    segment: Segment, appliances: Sequence[str], get: InputGetter
) -> Iterator[tuple[str, ScoredRows]]:
    readings = segment.read(get)
    for appliance, watts in zip(appliances, readings.get_watts(appliances).T, strict=True):
        is_scored = ~np.isnan(watts)
        if not is_scored.any():
            continue
        times = readings.times[is_scored]
        time_range = int(times[0]), min(int(times[-1]) + segment.period, segment.time_range[1])
        rows = ScoredRows(
            description=f"{appliance} of {segment.house}",
            grid=Grid(segment.period),
            times=times,
            y_true=watts[is_scored],
            submeter=PowerSignal(segment.house, segment.meters[appliance], True, time_range),
            mains=PowerSignal(segment.house, segment.mains, True, time_range),
        )
        yield appliance, rows
