"""The image classification task: which appliance an image shows, or which appliances were used in it."""

import dataclasses
from collections.abc import Iterator, Sequence

import numpy as np

from nilmbench.core.hashing import hash_arrays, hash_json
from nilmbench.core.timestamps import SECOND
from nilmbench.data.house import House
from nilmbench.data.labelling import StateLabels
from nilmbench.evaluation.scorers import ClassScorer, EvaluationCase, Scorer, StateScorer, mask_scored_appliances
from nilmbench.evaluation.splits import SAME_HOUSE_TEST, TRAIN, BlockedConfig, Fold, Timeline, build_folds
from nilmbench.execution.trial import SharedInput
from nilmbench.models.inputs import ImageFeatures
from nilmbench.models.persistence.saved_model import ModelMetadata
from nilmbench.studies.cnn_grid.config import SUBMETER_PROTOCOLS
from nilmbench.studies.cnn_grid.run_lengths import draw_validation_rows, group_by_class
from nilmbench.tasks.base import InputGetter, Split, Task

VALIDATION, RESCALED, MATCHED = "validation", "rescaled validation", "matched"  # names of predicted parts


@dataclasses.dataclass(frozen=True)
class ImageSet:
    """Further images that a trained model predicts, under the name `part`."""

    part: str
    images: SharedInput
    features: SharedInput | None = None  # None: the summary statistics


@dataclasses.dataclass(frozen=True)
class ImageFold:
    """The image indices of one fold."""

    train: np.ndarray
    validation: np.ndarray
    test: np.ndarray


@dataclasses.dataclass(frozen=True, kw_only=True)
class ImageTask(Task):
    """Classify images of the mains under one protocol and seed, from a backbone's features or summary statistics."""

    protocol: str
    images: SharedInput
    features: SharedInput | None = None  # None: the summary statistics
    seed: int  # of the validation sample
    appliances: Sequence[str]
    training_houses: tuple[House, ...]
    test_house: House
    row_period: int  # nanoseconds
    window: int  # nanoseconds of mains in a `blind` image
    blocks: BlockedConfig | None = None
    extra_sets: tuple[ImageSet, ...] = ()

    @property
    def inputs(self) -> tuple[SharedInput, ...]:
        inputs = [self.images, self.features]
        for image_set in self.extra_sets:
            inputs += [image_set.images, image_set.features]
        return tuple(data for data in inputs if data)

    @property
    def period(self) -> int:
        return self.row_period

    @property
    def can_tune(self) -> bool:
        return not self.blocks

    @property
    def cache_key_fields(self) -> object:
        # `matched` scores the models trained under `paper`, so both have the same trials.
        protocol = "paper" if self.protocol == "matched" else self.protocol
        return protocol, self.seed, self.blocks and dataclasses.astuple(self.blocks)

    def build_folds(self, get: InputGetter) -> list[ImageFold]:
        """Return the folds. 10% of the training images of each class are held out for validation."""
        arrays = get(self.images).arrays
        y, parts = arrays["y"], arrays["parts"]
        if self.protocol in SUBMETER_PROTOCOLS:
            outer_folds = [Fold(np.flatnonzero(parts == TRAIN), np.flatnonzero(parts == SAME_HOUSE_TEST))]
        else:
            outer_folds = build_folds(self.protocol, Timeline(arrays["times"], parts, arrays["houses"]), self.blocks)
        rng = np.random.default_rng(self.seed)
        folds = []
        for fold in outer_folds:
            validation = draw_validation_rows(group_by_class(fold.train, y) if y.ndim == 1 else [fold.train], rng)
            folds.append(ImageFold(np.setdiff1d(fold.train, validation), validation, fold.test))
        if not self.tuning:
            return folds
        train, validation = folds[0].train, folds[0].validation
        count = max(round(len(train) * self.tuning), 2 * len(self.appliances))
        # Evenly spaced, which preserves the class proportions.
        subsample = train[np.unique(np.linspace(0, len(train) - 1, count).astype(int))]
        return [ImageFold(subsample, validation, validation)]

    def iter_splits(self, get: InputGetter) -> Iterator[Split]:
        features = _get_features(self.images, self.features, get)
        y = get(self.images).arrays["y"]
        outputs = len(self.appliances)
        for index, fold in enumerate(self.build_folds(get)):
            train = ImageFeatures(features, fold.train, outputs, y[fold.train])
            validation = ImageFeatures(features, fold.validation, outputs, y[fold.validation])
            tests = {f"fold {index}": ImageFeatures(features, fold.test, outputs)}
            if self.protocol in SUBMETER_PROTOCOLS:
                tests[VALIDATION] = ImageFeatures(features, fold.validation, outputs)
            for image_set in self.extra_sets:
                if image_set.part == RESCALED or not self.tuning:
                    set_features = _get_features(image_set.images, image_set.features, get)
                    tests[image_set.part] = ImageFeatures(set_features, np.arange(len(set_features)), outputs)
            yield Split(train, validation, tests)

    def validate_prediction(self, predicted: object, examples: ImageFeatures) -> np.ndarray:
        probabilities = np.asarray(predicted, np.float32)
        expected_shape = (len(examples), examples.outputs)
        if probabilities.shape != expected_shape:
            raise ValueError(
                f"The model gave the shape {probabilities.shape}, and the expected shape is {expected_shape}."
            )
        if not np.isfinite(probabilities).all():
            raise ValueError("The model predicted NaN or infinite probabilities.")
        return probabilities

    def get_extra_images(self, part: str) -> SharedInput | None:
        return next((image_set.images for image_set in self.extra_sets if image_set.part == part), None)

    def build_scorers(self, get: InputGetter) -> list[Scorer]:
        """Return one scorer. For tuning, a protocol in `SUBMETER_PROTOCOLS` scores the selection images."""
        arrays = get(self.images).arrays
        y = arrays["y"]
        folds = self.build_folds(get)
        rows = np.concatenate([fold.test for fold in folds])
        parts = tuple(f"fold {index}" for index in range(len(folds)))
        statistics, labels = arrays["statistics"][rows], y[rows]
        if self.tuning and self.protocol in SUBMETER_PROTOCOLS:
            parts = (VALIDATION,)
            if rescaled := self.get_extra_images(RESCALED):
                parts = (VALIDATION, RESCALED)
                labels = np.concatenate([labels, get(rescaled).arrays["y"]])
        elif self.protocol == "matched":
            matched = self.get_extra_images(MATCHED)
            assert matched
            parts = (MATCHED,)
            statistics, labels = get(matched).arrays["statistics"], get(matched).arrays["y"]
        test_set = hash_json(self.protocol, hash_arrays(statistics, labels))
        house, protocol = self.test_house, self.protocol
        period_seconds = self.row_period / SECOND
        case = EvaluationCase(protocol, protocol, house.dataset, house.number, period_seconds, test_set, protocol)
        columns = {"test_images": len(labels), "rows": len(labels), "appliance_f1": np.nan}
        if protocol in SUBMETER_PROTOCOLS:
            return [
                ClassScorer(case=case, parts=parts, extra_columns=columns, appliances=self.appliances, classes=labels)
            ]
        scorer = StateScorer(
            case=case,
            parts=parts,
            extra_columns=columns,
            appliances=self.appliances,
            times=arrays["times"][rows],
            labels=StateLabels.from_states(y[rows]),
            counted=mask_scored_appliances(y[arrays["parts"] == TRAIN].sum(axis=0), y[rows].sum(axis=0), len(rows)),
        )
        return [scorer]

    def build_class_scorer(self, get: InputGetter) -> ClassScorer:
        """Return the scorer of a protocol in `SUBMETER_PROTOCOLS`."""
        [scorer] = self.build_scorers(get)
        assert isinstance(scorer, ClassScorer)
        return scorer

    def build_model_metadata(self, get: InputGetter) -> ModelMetadata:
        return ModelMetadata(
            "states",
            list(self.appliances),
            self.row_period,
            ModelMetadata.describe_training_houses(self.training_houses),
            window=self.window,
        )


def _get_features(images: SharedInput, features: SharedInput | None, get: InputGetter) -> np.ndarray:
    return get(features).arrays["maps"] if features else get(images).arrays["statistics"]
