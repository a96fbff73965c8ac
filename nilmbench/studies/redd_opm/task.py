"""One variant of the labels under one protocol."""

import dataclasses
from collections.abc import Iterator

import numpy as np

from nilmbench.core.hashing import hash_arrays, hash_json
from nilmbench.core.names import make_file_name
from nilmbench.core.timestamps import SECOND
from nilmbench.data.house import House
from nilmbench.data.labelling import StateLabels
from nilmbench.evaluation.scorers import CombinationScorer, EvaluationCase, Scorer, mask_scored_appliances
from nilmbench.evaluation.splits import BlockedConfig, Fold, build_folds, split_shuffled, split_validation
from nilmbench.execution.trial import SharedInput
from nilmbench.models.inputs import MainsSeries
from nilmbench.models.persistence.saved_model import ModelMetadata
from nilmbench.studies.redd_opm.config import PAPER, PAPER_NO_TIME, format_window_setting
from nilmbench.studies.redd_opm.inputs import OpmRows
from nilmbench.tasks.base import InputGetter, Split, Task


def format_variant_title(protocol: str, window: bool, threshold: int | None = None) -> str:
    """Return a task's name, such as "paper, windows, threshold 50"."""
    title = f"{protocol}, {format_window_setting(window)}"
    return title if threshold is None else f"{title}, threshold {threshold}"


@dataclasses.dataclass(frozen=True, kw_only=True)
class OpmTask(Task):
    """Predict from the mains the set of appliances that are on in each row."""

    labels_input: SharedInput
    houses: tuple[House, ...]  # under `transfer`, the last is the test house
    row_period: int  # nanoseconds
    protocol: str
    window: bool  # whether the labels use power windows
    threshold: int  # classes with fewer rows are dropped
    seed: int  # of the shuffled split, if any
    uses_timestamp: bool = False
    blocks: BlockedConfig | None = None
    class_counts: tuple[int, ...] = ()  # for each fold, the number of classes that reach `threshold`

    @property
    def inputs(self) -> tuple[SharedInput, ...]:
        return (self.labels_input,)

    @property
    def period(self) -> int:
        return self.row_period

    @property
    def can_tune(self) -> bool:
        return not self.blocks

    @property
    def has_paper_split(self) -> bool:
        """Whether rare classes are dropped before the split, and so from the test rows too."""
        return self.protocol in (PAPER, PAPER_NO_TIME)

    @property
    def cache_key_fields(self) -> object:
        """The fields of the cache key. Thresholds that retain the same classes share their trials."""
        blocks = self.blocks and dataclasses.astuple(self.blocks)
        split = PAPER if self.has_paper_split else self.protocol
        return split, self.window, self.class_counts, self.seed, self.uses_timestamp, blocks

    def build_unfiltered_folds(self, rows: OpmRows) -> list[Fold]:
        """Return the folds before rare classes are dropped."""
        if self.has_paper_split or self.protocol == "shuffled":
            return [split_shuffled(np.arange(len(rows.mains)), self.seed)]
        return build_folds(self.protocol, rows.timeline, self.blocks)

    def _build_folds(self, rows: OpmRows) -> list[Fold]:
        """Drop rare classes: before the split as in the paper, or under other protocols only from training."""
        labels = rows.labels[self.window]
        if self.has_paper_split:
            folds = [split_shuffled(labels.filter_rare_classes(np.arange(len(rows.mains)), self.threshold), self.seed)]
        else:
            folds = [
                Fold(labels.filter_rare_classes(fold.train, self.threshold), fold.test)
                for fold in self.build_unfiltered_folds(rows)
            ]
        return [split_validation(folds[0].train, self.tuning)] if self.tuning else folds

    def iter_splits(self, get: InputGetter) -> Iterator[Split]:
        rows = OpmRows.from_result(get(self.labels_input))
        times = rows.timeline.times
        labels = rows.labels[self.window]
        features = np.column_stack([rows.mains, (times - times[0]) / SECOND]) if self.uses_timestamp else rows.mains
        house_names = tuple(map(str, self.houses))
        series = MainsSeries(
            times, features, rows.timeline.houses, house_names, self.row_period, tuple(rows.appliances)
        )
        for index, fold in enumerate(self._build_folds(rows)):
            targets = StateLabels(labels.classes.take(fold.train), labels.states)
            train = dataclasses.replace(series.take(fold.train), targets=targets)
            yield Split(train, None, {f"fold {index}": series.take(fold.test)})

    def validate_prediction(self, predicted: object, examples: MainsSeries) -> StateLabels:
        if isinstance(predicted, StateLabels):
            return predicted
        states = np.asarray(predicted)
        expected_shape = (len(examples), len(examples.appliances))
        if states.shape != expected_shape or not np.isin(states, (0, 1)).all():
            raise ValueError(
                f"The model must give 0 or 1 in an array of shape {expected_shape}, and gave the shape {states.shape}."
            )
        return StateLabels.from_states(states.astype(bool))

    def build_scorers(self, get: InputGetter) -> list[Scorer]:
        rows = OpmRows.from_result(get(self.labels_input))
        labels = rows.labels[self.window]
        folds = self._build_folds(rows)
        test_rows = np.concatenate([fold.test for fold in folds])
        scorer = CombinationScorer(
            case=self._build_case(rows, labels),
            parts=tuple(f"fold {index}" for index in range(len(folds))),
            extra_columns=self._compute_split_sizes(labels, folds),
            appliances=rows.appliances,
            times=rows.timeline.times[test_rows],
            labels=StateLabels(labels.classes[test_rows], labels.states),
            counted=self._mask_scored_appliances(rows, labels),
        )
        return [scorer]

    def _build_case(self, rows: OpmRows, labels: StateLabels) -> EvaluationCase:
        # Under the paper's split the threshold changes the test rows. Otherwise it is a parameter of the model.
        name = format_variant_title(self.protocol, self.window, self.threshold if self.has_paper_split else None)
        data_hash = hash_arrays(rows.timeline.times, rows.mains, labels.classes, labels.states)
        block_fields = dataclasses.astuple(self.blocks) if self.blocks else (0, 0)
        test_set = hash_json(data_hash, name, *block_fields)
        house = self.houses[-1]
        return EvaluationCase(
            name, self.protocol, house.dataset, house.number, self.row_period / SECOND, test_set, make_file_name(name)
        )

    def _mask_scored_appliances(self, rows: OpmRows, labels: StateLabels) -> np.ndarray:
        folds = self.build_unfiltered_folds(rows)
        if self.tuning:
            folds = [split_validation(folds[0].train)]
        test_sizes = labels.count_classes(np.concatenate([fold.test for fold in folds]))
        training_sizes = test_sizes if self.blocks else labels.count_classes(folds[0].train)
        return mask_scored_appliances(training_sizes @ labels.states, test_sizes @ labels.states, test_sizes.sum())

    def _compute_split_sizes(self, labels: StateLabels, folds: list[Fold]) -> dict[str, float]:
        """Return the results' size columns. Training sizes are means over the folds."""
        is_in_training = np.array([labels.count_classes(fold.train) > 0 for fold in folds])
        test_sizes = np.array([labels.count_classes(fold.test) for fold in folds])
        return {
            # The paper counts its classes before the split.
            "classes": self.class_counts[0] if self.has_paper_split else round(is_in_training.sum(axis=1).mean()),
            "train_rows": round(np.mean([len(fold.train) for fold in folds])),
            "test_rows": int(test_sizes.sum()),
            "rows": int(test_sizes.sum()),
            "unseen_share": test_sizes[~is_in_training].sum() / test_sizes.sum(),
            "macro_f1_ceiling": ((test_sizes > 0) & is_in_training).any(axis=0).sum() / test_sizes.any(axis=0).sum(),
        }

    def build_model_metadata(self, get: InputGetter) -> ModelMetadata:
        rows = OpmRows.from_result(get(self.labels_input))
        training_houses = self.houses[:-1] if self.protocol == "transfer" else self.houses
        return ModelMetadata(
            "states",
            rows.appliances,
            self.row_period,
            ModelMetadata.describe_training_houses(training_houses),
            rows.mains.shape[1],
        )
