"""The task of estimating each appliance's power from the mains."""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence

import numpy as np

from nilmbench.core.errors import NilmbenchError
from nilmbench.core.hashing import hash_arrays, hash_json
from nilmbench.core.timestamps import SECOND
from nilmbench.data.house import House, get_appliance_type
from nilmbench.evaluation.scorers import EvaluationCase, PowerScorer, Scorer, count_scored_rows, raise_above_standby
from nilmbench.evaluation.splits import TRAIN, BlockedConfig, Fold, Timeline, build_folds, count_training_rows
from nilmbench.execution.trial import SharedInput
from nilmbench.models.inputs import MainsSeries, to_watts_array
from nilmbench.models.persistence.saved_model import ModelMetadata
from nilmbench.models.training_set import LazyTrainingSet
from nilmbench.tasks.base import InputGetter, Split, Task
from nilmbench.tasks.leakage import is_same_house
from nilmbench.tasks.segments import Segment

RowSelector = Callable[[int], slice]  # from a segment's row count to the selected rows
VALIDATION_PART = "validation"


@dataclasses.dataclass(frozen=True)
class TestHouse:
    """A task's test segments in one house."""

    protocol: str
    segments: tuple[Segment, ...]
    file: str  # the name of its predictions file
    ranking_group: str  # results with the same value are ranked together
    label: str | None = None  # the `task` column of its results. None: the appliance and the protocol

    @property
    def house(self) -> House:
        return self.segments[0].house


@dataclasses.dataclass(frozen=True, kw_only=True)
class DisaggregationTask(Task):
    """Fits a model once for all test houses or, with `blocks`, cross-validates it on the training segment.

    Attributes:
        on_watts: Each appliance's on-threshold. The keys' order is that of the columns of targets and predictions.
        runs: By appliance, the value of `PowerScorer.runs`.
    """

    on_watts: Mapping[str, float]
    runs: Mapping[str, tuple[int, int]] = dataclasses.field(default_factory=dict)
    train: tuple[Segment, ...]
    validate: tuple[Segment, ...] = ()
    tests: tuple[TestHouse, ...]
    blocks: BlockedConfig | None = None

    @property
    def appliances(self) -> list[str]:
        return list(self.on_watts)

    @property
    def period(self) -> int:
        return self.train[0].period

    @property
    def output_count(self) -> int:
        return len(self.on_watts)

    @property
    def can_tune(self) -> bool:
        return not self.blocks

    @property
    def test_segments(self) -> list[Segment]:
        """The segments of all test houses. A tuning task has none."""
        if self.tuning:
            return []
        return [segment for test in self.tests for segment in test.segments]

    @property
    def segments(self) -> list[Segment]:
        return [*self.train, *self.validate, *self.test_segments]

    @property
    def inputs(self) -> tuple[SharedInput, ...]:
        return tuple({segment.input.key: segment.input for segment in self.segments}.values())

    @property
    def cache_key_fields(self) -> object:
        # A model receives the house names, and the appliance of each column.
        segment_fields = []
        for segments in (self.train, self.validate, self.test_segments):
            segment_fields.append([[segment.input.key, str(segment.house), [*segment.meters]] for segment in segments])
        held_out_segments = [*self.validate, *self.test_segments]
        training_house_flags = [self._is_training_house(segment.house) for segment in held_out_segments]
        block_fields = dataclasses.astuple(self.blocks) if self.blocks else None
        return segment_fields, training_house_flags, self.appliances, block_fields

    def select_appliance(self, appliance: str) -> DisaggregationTask:
        """Return the task for a single-appliance model, restricted to the houses that meter `appliance`."""

        def filter_metered(segments: Sequence[Segment]) -> tuple[Segment, ...]:
            return tuple(segment for segment in segments if appliance in segment.meters)

        return dataclasses.replace(
            self,
            on_watts={appliance: self.on_watts[appliance]},
            train=filter_metered(self.train),
            validate=filter_metered(self.validate),
            tests=tuple(test for test in self.tests if filter_metered(test.segments)),
        )

    def split_into_folds(self, series: MainsSeries) -> list[Fold]:
        """Return the folds of the protocol `blocked` over the rows of `series`."""
        timeline = Timeline(series.times, np.full(len(series), TRAIN), series.houses)
        return build_folds("blocked", timeline, self.blocks)

    def iter_splits(self, get: InputGetter) -> Iterator[Split]:
        if self.tuning:
            yield self._build_tuning_split(get)
        elif self.blocks:
            series = self._read_series(get, self.train)
            for index, fold in enumerate(self.split_into_folds(series)):
                test_input = _to_test_input(series.take(fold.test), is_training_house=True)
                yield Split(series.take(fold.train), None, {_format_block_name(index): test_input})
        else:
            yield self._build_test_split(get)

    def validate_prediction(self, predicted: object, examples: MainsSeries) -> np.ndarray:
        return to_watts_array(predicted, len(examples), len(self.on_watts))

    def build_scorers(self, get: InputGetter) -> list[Scorer]:
        if self.tuning:
            return self._build_validation_scorers(get)
        train_row_counts = {}
        for appliance in self.appliances:
            train_row_counts[appliance] = sum(segment.read(get).count_metered_rows(appliance) for segment in self.train)
        scorers: list[Scorer] = []
        for test in self.tests:
            read_series = functools.partial(self._read_series, get, test.segments)
            parts = tuple(segment.input.key for segment in test.segments)
            if self.blocks:
                series = read_series()
                folds = self.split_into_folds(series)
                parts = tuple(map(_format_block_name, range(len(folds))))
                fold_row_counts = [np.isfinite(series.targets[fold.train]).sum(axis=0) for fold in folds]
                mean_row_counts = np.mean(fold_row_counts, axis=0).round().astype(int)
                train_row_counts = dict(zip(self.appliances, mean_row_counts, strict=True))
            scorers += self._iter_scorers(test, read_series, parts, train_row_counts)
        return scorers

    def build_model_metadata(self, get: InputGetter) -> ModelMetadata:
        training_houses = ModelMetadata.describe_training_houses(segment.house for segment in self.train)
        return ModelMetadata("watts", self.appliances, self.period, training_houses)

    def _is_training_house(self, house: House) -> bool:
        return any(is_same_house(house, segment.house) for segment in self.train)

    def _read_series(
        self, get: InputGetter, segments: Sequence[Segment], select_rows: RowSelector = slice
    ) -> MainsSeries:
        chunks = []
        for segment in segments:
            readings = segment.read(get)
            chunks.append(readings.get_series(self.appliances).take(select_rows(len(readings))))
        return MainsSeries.concatenate(chunks)

    def _read_validation_series(self, get: InputGetter) -> MainsSeries:
        """Read the validation segments or, if there are none, the last 20% of each training segment."""
        if self.validate:
            return self._read_series(get, self.validate)
        return self._read_series(get, self.train, lambda row_count: slice(count_training_rows(row_count), row_count))

    def _build_training_set(
        self, get: InputGetter, segments: Sequence[Segment], select_rows: RowSelector = slice
    ) -> LazyTrainingSet:
        house_readers = [
            functools.partial(self._read_series, get, tuple(house_segments), select_rows)
            for _, house_segments in itertools.groupby(segments, lambda segment: segment.house)
        ]
        row_counts = [len(segment.read(get)) for segment in segments]
        selected_count = sum(len(range(row_count)[select_rows(row_count)]) for row_count in row_counts)
        return LazyTrainingSet(house_readers, selected_count, tuple(self.appliances))

    def _select_tuning_rows(self, row_count: int) -> slice:
        """Select the last `tuning` fraction of the rows that are not validation rows."""
        assert self.tuning
        stop = row_count if self.validate else count_training_rows(row_count)
        return slice(max(stop - max(1, round(self.tuning * stop)), 0), stop)

    def _build_tuning_split(self, get: InputGetter) -> Split:
        is_training_house = all(self._is_training_house(segment.house) for segment in self.validate)
        validation_input = _to_test_input(self._read_validation_series(get), is_training_house)
        training_set = self._build_training_set(get, self.train, self._select_tuning_rows)
        return Split(training_set, None, {VALIDATION_PART: validation_input})

    def _build_test_split(self, get: InputGetter) -> Split:
        validation_set = self._build_training_set(get, self.validate) if self.validate else None
        test_inputs = {}
        for segment in self.test_segments:
            series = segment.read(get).get_inputs(self.appliances)
            test_inputs[segment.input.key] = _to_test_input(series, self._is_training_house(segment.house))
        return Split(self._build_training_set(get, self.train), validation_set, test_inputs)

    def _build_validation_scorers(self, get: InputGetter) -> list[Scorer]:
        series = self._read_validation_series(get)
        scorers: list[Scorer] = list(self._iter_scorers(self.tests[0], lambda: series, (VALIDATION_PART,), {}))
        if not scorers:
            raise NilmbenchError(f"The validation rows have no reading of {', '.join(self.appliances)}.")
        return scorers

    def _iter_scorers(
        self,
        test: TestHouse,
        read_series: Callable[[], MainsSeries],
        parts: tuple[str, ...],
        train_row_counts: Mapping[str, int],
    ) -> Iterator[PowerScorer]:
        """Yield a scorer for each appliance that has a reading in the test rows."""
        series = read_series()
        input_hashes = hash_arrays(series.times, series.mains)
        for column_index, (appliance, configured_on_watts) in enumerate(self.on_watts.items()):
            watts = np.ascontiguousarray(series.targets[:, column_index])
            if np.isnan(watts).all():
                continue
            on_watts = raise_above_standby(watts, configured_on_watts)
            # Only the content is hashed, so sweeps with other appliances or training data can share a test set.
            rows_hash = hash_json(test.protocol, [*input_hashes, *hash_arrays(watts)])
            case = EvaluationCase(
                task=test.label or f"{appliance}, {test.protocol}",
                protocol=test.protocol,
                dataset=test.house.dataset,
                house=test.house.number,
                period=self.period / SECOND,
                test_set=hash_test_set(rows_hash, appliance),
                file=test.file,
            )
            extra_columns = {
                "appliance": appliance,
                "on_watts": on_watts,
                "board": test.ranking_group,
                "configured_on_watts": configured_on_watts,
                "train_rows": train_row_counts.get(appliance),
                **count_scored_rows(watts, on_watts),
            }
            yield PowerScorer(
                case=case,
                parts=parts,
                extra_columns=extra_columns,
                appliance=appliance,
                column_index=column_index,
                on_watts=on_watts,
                runs=self.runs.get(appliance),
                read=functools.partial(_read_target_column, read_series, column_index),
            )


def hash_test_set(rows_hash: str, appliance: str) -> str:
    """Return a test set's hash. It includes the appliance type, since two appliances can both read 0 W throughout."""
    return hash_json(rows_hash, get_appliance_type(appliance))


def _read_target_column(read_series: Callable[[], MainsSeries], column_index: int) -> tuple[np.ndarray, np.ndarray]:
    series = read_series()
    return series.times, np.ascontiguousarray(series.targets[:, column_index])


def _format_block_name(index: int) -> str:
    return f"block {index}"


def _to_test_input(series: MainsSeries, is_training_house: bool) -> MainsSeries:
    return dataclasses.replace(series, targets=None, is_training_house=is_training_house)
