"""Training and prediction for `anyhome`. The fitted model consists of plain arrays."""

import math
from collections.abc import Iterator, Sequence
from typing import Self

import numpy as np
from sklearn.base import BaseEstimator
from threadpoolctl import threadpool_limits

from nilmbench.core.errors import NilmbenchError, build_unknown_name_error
from nilmbench.models.anyhome import postprocessing, preprocessing, self_training
from nilmbench.models.anyhome.augmentation import (
    SAME_HOUSE_AUGMENTATION,
    UNSEEN_HOUSE_AUGMENTATION,
    AugmentationConfig,
    HouseMixer,
)
from nilmbench.models.anyhome.features import FEATURE_COUNT, compute_features
from nilmbench.models.anyhome.optimizer import MuonAdamOptimizer
from nilmbench.models.anyhome.outputs import (
    ACTIVE_GATE,
    GATE_COUNT,
    HIGH_GATE,
    OUTPUT_COUNT,
    GatedPowerLoss,
    compute_gate_thresholds,
    decode_power,
)
from nilmbench.models.anyhome.preprocessing import TrainingHouse
from nilmbench.models.anyhome.time_grid import TimeScales, compute_grid_indices, fill_grid, iter_house_rows
from nilmbench.models.anyhome.unet import LayerSequence, build_unet
from nilmbench.models.inputs import MainsSeries
from nilmbench.models.training_set import LazyTrainingSet

# The components that `without` can disable, and their documented names.
MIXING = "mixing"
WARPING = "reshaping"
DISTRACTOR_LOADS = "decoys"
SELF_TRAINING = "adapting"
TEST_TIME_AVERAGING = "shifts"
POWER_CAP = "own power"
LOGIT_PENALTY = "caution"
COMPONENTS = (MIXING, WARPING, DISTRACTOR_LOADS, SELF_TRAINING, TEST_TIME_AVERAGING, POWER_CAP, LOGIT_PENALTY)

SAME_HOUSE, UNSEEN_HOUSE = "own", "other"  # the domains of a network; saved models hold them as keys
MIN_BATCH_WINDOWS = 8
MIN_BATCH_ROWS = 2048
MAX_TRAINING_ROWS = 150_000_000  # summed over all steps, which bounds the time at short periods
STATISTICS_ROWS = 1 << 18  # augmented rows, from which the feature statistics and state frequencies are estimated
INFERENCE_CHUNK_ROWS = 1 << 14
OFFSET_COUNT = 3  # for test-time averaging: the output depends on a row's index modulo the total stride
MIN_DECODED_LOGIT = -4.0  # the power is not decoded where both logits are lower


class AnyHome(BaseEstimator):
    """Estimates each appliance's watts from the mains, in houses that need not be among the training houses.

    Args:
        period: The sampling period, in nanoseconds.
        random_state: Seeds the initial weights and the augmentation.
        steps: The number of training steps. By default it grows with the number of houses.
        width: The U-Net's channels at the level of one minute. By default it grows with the houses and appliances.
        same_home: Whether the model will be applied to its training houses. If None, a model of one house trains a
            network for each case, and `MainsSeries.is_training_house` selects one.
        without: The `COMPONENTS` to disable.
    """

    reach = None  # self-training uses all of a house's mains

    def __init__(
        self,
        period: int,
        random_state: int = 0,
        steps: int | None = None,
        width: int | None = None,
        same_home: bool | None = None,
        without: Sequence[str] = (),
    ) -> None:
        self.period = period
        self.random_state = random_state
        self.steps = steps
        self.width = width
        self.same_home = same_home
        self.without = without

    @property
    def _scales(self) -> TimeScales:
        return TimeScales(self.period)

    @property
    def _batch_windows(self) -> int:
        return max(MIN_BATCH_WINDOWS, MIN_BATCH_ROWS // self._scales.window_rows)

    @property
    def _appliance_count(self) -> int:
        return len(self.typical_watts_)

    @property
    def _high_thresholds(self) -> np.ndarray:
        return compute_gate_thresholds(self.typical_watts_)[:, HIGH_GATE]

    def fit(self, train: MainsSeries | LazyTrainingSet, validation: object = None) -> Self:
        """Train on `train`. There is no early stopping, so `validation` is unused.

        Raises:
            NilmbenchError: A parameter is invalid, or `train` has no submeter reading.
        """
        self._validate_parameters()
        houses = preprocessing.prepare_houses(train, self._scales)
        if not houses:
            raise NilmbenchError("Cannot train anyhome: no training row has a submeter reading.")
        self.typical_watts_ = preprocessing.compute_typical_watts(houses)
        self.width_ = self.width or min(16 + 8 * math.ceil(max(len(houses), self._appliance_count) / 6), 40)
        step_count = self.steps or self._choose_step_count(houses)
        rng = np.random.default_rng(self.random_state)
        network = self._build_network(rng)
        self.networks_: dict[str, list[np.ndarray]] = {}
        self.standby_watts_: dict[str, np.ndarray] = {}
        sample_windows = max(STATISTICS_ROWS // self._scales.window_rows, self._batch_windows)
        for domain in self._list_domains(len(houses)):  # the second network is fine-tuned from the first
            mixer = self._build_mixer(houses, self._choose_augmentation(domain, len(houses)), step_count, rng)
            sample_mains, sample_targets = mixer.generate_windows(0, sample_windows)
            loss = GatedPowerLoss(self.typical_watts_, sample_targets)
            if not self.networks_:
                self._fit_feature_scaling(sample_mains)
                network.layers[-1].bias.reshape(self._appliance_count, -1)[:, :GATE_COUNT] = loss.prior_logits
            self._train_network(network, mixer, loss, MuonAdamOptimizer(network, step_count))
            self.networks_[domain] = network.get_weights()
            min_house_count = 1 if domain == SAME_HOUSE else 2
            self.standby_watts_[domain] = preprocessing.compute_median_standby(houses, min_house_count)
        return self

    def predict(self, series: MainsSeries) -> np.ndarray:
        """Return float32 watts of shape (rows, appliances), each from 0 up to the mains."""
        watts = np.empty((len(series), self._appliance_count), np.float32)
        network = self._build_network(np.random.default_rng(0))
        domain = self._select_domain(series)
        for rows in iter_house_rows(series):
            times, mains = series.times[rows], series.mains[rows].sum(axis=1)
            network.set_weights(self.networks_[domain])  # discards the self-training on the previous house
            if domain == UNSEEN_HOUSE and self._scales.resolves_switching and SELF_TRAINING not in self.without:
                sampled_rows = preprocessing.sample_chunks(np.arange(len(rows)), self_training.MAX_ROWS)
                with threadpool_limits(1):  # rounding depends on the thread count, and training amplifies it
                    self._run_self_training(network, times[sampled_rows], mains[sampled_rows])
            for appliance, (power, logits) in enumerate(self._iter_adjusted_outputs(network, times, mains, domain)):
                estimate = self.standby_watts_[domain][appliance]
                if self.typical_watts_[appliance]:
                    estimate = postprocessing.apply_gates(power, logits, self._high_thresholds[appliance]) + estimate
                watts[rows, appliance] = np.minimum(estimate, np.maximum(mains, 0))
        return watts

    def _validate_parameters(self) -> None:
        for name, value in (("steps", self.steps), ("width", self.width)):
            if value is not None and not (isinstance(value, int) and value > 0):
                raise NilmbenchError(f"anyhome's `{name}` must be a positive integer, not {value!r}.")
        if not isinstance(self.without, list | tuple):
            raise NilmbenchError(f"anyhome's `without` must be a list, such as [decoys], not {self.without!r}.")
        for component in self.without:
            if component not in COMPONENTS:
                raise build_unknown_name_error("component of anyhome", component, COMPONENTS)

    def _list_domains(self, house_count: int) -> list[str]:
        if self.same_home is None:
            return [UNSEEN_HOUSE, SAME_HOUSE] if house_count == 1 else [UNSEEN_HOUSE]
        return [SAME_HOUSE if self.same_home else UNSEEN_HOUSE]

    def _select_domain(self, series: MainsSeries) -> str:
        if len(self.networks_) == 1:
            return next(iter(self.networks_))
        return SAME_HOUSE if series.is_training_house else UNSEEN_HOUSE

    def _choose_step_count(self, houses: list[TrainingHouse]) -> int:
        step_count = min(max(400 * len(houses), 1600), 8000)
        return self._clip_step_count(step_count, sum(len(house.mains) for house in houses))

    def _clip_step_count(self, step_count: int, row_count: int) -> int:
        """Reduce `step_count` to bound the time, and to avoid overfitting few rows, as there are at long periods."""
        step_count = int(step_count * min(2 / self._scales.coarseness, 1))
        data_limit = 300 * row_count / self._scales.rows_per_day
        time_limit = MAX_TRAINING_ROWS / (self._batch_windows * self._scales.window_rows)
        return max(int(min(step_count, data_limit, time_limit)), 1)

    def _choose_augmentation(self, domain: str, house_count: int) -> AugmentationConfig:
        if domain == SAME_HOUSE:
            config = SAME_HOUSE_AUGMENTATION
        else:
            # Unmodified windows of a few houses cause overfitting. Those of many are representative of unseen houses.
            unmodified_fraction = min(max(0.015 * (house_count - 5), 0.0), 0.2)
            config = UNSEEN_HOUSE_AUGMENTATION._replace(unmodified_fraction=unmodified_fraction)
        if MIXING in self.without:
            config = config._replace(unmodified_fraction=1.0)
        if WARPING in self.without:
            config = config._replace(duration_sigma=0.0, power_sigma=0.0)
        if DISTRACTOR_LOADS in self.without:
            config = config._replace(distractors_per_hour=0.0)
        return config

    def _build_mixer(
        self, houses: list[TrainingHouse], config: AugmentationConfig, step_count: int, rng: np.random.Generator
    ) -> HouseMixer:
        # At long periods the prediction depends more on an appliance's prior, which oversampling activations distorts.
        config = config._replace(activation_probability=config.activation_probability / self._scales.coarseness)
        thresholds = compute_gate_thresholds(self.typical_watts_)
        return HouseMixer(houses, thresholds, config, self._scales, step_count * self._batch_windows, rng)

    def _build_network(self, rng: np.random.Generator) -> LayerSequence:
        return build_unet(FEATURE_COUNT, self._appliance_count * OUTPUT_COUNT, self.width_, self._scales, rng)

    def _fit_feature_scaling(self, mains: np.ndarray) -> None:
        features = compute_features(mains, self._scales)[0].reshape(-1, FEATURE_COUNT)
        self.feature_mean_ = features.mean(axis=0, dtype=float).astype(np.float32)
        self.feature_scale_ = features.std(axis=0, dtype=float).astype(np.float32) + 0.01

    def _compute_scaled_features(self, mains: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        features, heights = compute_features(mains, self._scales)
        features -= self.feature_mean_
        features /= self.feature_scale_
        return features, heights

    def _train_network(
        self, network: LayerSequence, mixer: HouseMixer, loss: GatedPowerLoss, optimizer: MuonAdamOptimizer
    ) -> None:
        batch_windows = self._batch_windows
        row_count = batch_windows * self._scales.window_rows
        for step in range(optimizer.step_count):
            mains, targets = mixer.generate_windows(step * batch_windows, (step + 1) * batch_windows)
            features, heights = self._compute_scaled_features(mains)
            outputs = network.forward(features)
            gradient = loss.compute_gradient(
                outputs.reshape(row_count, -1, OUTPUT_COUNT),
                heights.reshape(row_count, -1),
                targets.reshape(row_count, -1),
            )
            network.backward(gradient.reshape(outputs.shape))
            optimizer.step()

    def _run_self_training(self, network: LayerSequence, times: np.ndarray, mains: np.ndarray) -> None:
        """Fine-tune `network` in place on one house's mains, with its own predictions as pseudo-labels."""
        rng = np.random.default_rng(self.random_state)
        step_count = self_training.STEPS_PER_ROUND
        if self.steps:
            step_count = min(self.steps // 4, step_count)
        step_count = self._clip_step_count(step_count, len(times))
        sample_windows = max(STATISTICS_ROWS // 2 // self._scales.window_rows, 1)
        for _ in range(self_training.ROUND_COUNT):
            pseudo_labels = self._predict_pseudo_labels(network, times, mains)
            if np.isnan(pseudo_labels).all():
                return
            grid_mains, grid_labels = preprocessing.align_to_grid(times, mains, pseudo_labels, self._scales)
            house = TrainingHouse(grid_mains, grid_labels, self.standby_watts_[UNSEEN_HOUSE])
            mixer = self._build_mixer([house], self_training.SELF_TRAINING_AUGMENTATION, step_count, rng)
            loss = GatedPowerLoss(self.typical_watts_, mixer.generate_windows(0, sample_windows)[1])
            optimizer = MuonAdamOptimizer(network, step_count, self_training.LEARNING_RATE_SCALE)
            self._train_network(network, mixer, loss, optimizer)

    def _predict_pseudo_labels(self, network: LayerSequence, times: np.ndarray, mains: np.ndarray) -> np.ndarray:
        outputs = self._iter_adjusted_outputs(network, times, mains, UNSEEN_HOUSE)
        return np.column_stack(
            [
                self_training.make_pseudo_labels(power, logits, high_threshold)
                for (power, logits), high_threshold in zip(outputs, self._high_thresholds, strict=True)
            ]
        )

    def _run_network(
        self, network: LayerSequence, times: np.ndarray, mains: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return one house's power (rows, appliances) and logits (rows, appliances, gates), averaged over offsets."""
        stride, margin = self._scales.total_stride, self._scales.margin_rows
        grid_indices = margin + compute_grid_indices(times, self._scales)
        grid_mains = fill_grid(mains, grid_indices, (grid_indices[-1] // stride + 2) * stride + margin)
        offset_count = 1 if TEST_TIME_AVERAGING in self.without else OFFSET_COUNT
        offsets = [round(index * stride / offset_count) for index in range(offset_count)]
        logits = np.empty((len(times), self._appliance_count, GATE_COUNT), np.float32)
        power = np.zeros((len(times), self._appliance_count), np.float32)
        chunk_rows = max(INFERENCE_CHUNK_ROWS // stride * stride, 4 * margin)
        for grid_start in range(0, grid_indices[-1] - margin + 1, chunk_rows):
            start, stop = np.searchsorted(grid_indices, [grid_start + margin, grid_start + margin + chunk_rows])
            chunk_indices = grid_indices[start:stop] - grid_start
            chunk_mains = grid_mains[None, grid_start : grid_start + chunk_rows + 2 * margin + stride]
            features, heights = self._compute_scaled_features(chunk_mains)
            outputs_by_offset = [
                network.forward(features[:, offset : offset - stride])[0, chunk_indices - offset] for offset in offsets
            ]
            outputs = np.mean(outputs_by_offset, axis=0).reshape(stop - start, self._appliance_count, OUTPUT_COUNT)
            logits[start:stop] = outputs[..., :GATE_COUNT]
            max_logits = np.maximum(outputs[..., ACTIVE_GATE], outputs[..., HIGH_GATE])
            rows, appliances = np.nonzero(max_logits > MIN_DECODED_LOGIT)
            power[start + rows, appliances] = decode_power(
                outputs[rows, appliances], heights[0, chunk_indices[rows]], self.typical_watts_[appliances]
            )
        return power, logits

    def _iter_adjusted_outputs(
        self, network: LayerSequence, times: np.ndarray, mains: np.ndarray, domain: str
    ) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Yield each appliance's power (rows,) and logits (rows, gates), capped and penalized in an unseen house."""
        house_power, house_logits = self._run_network(network, times, mains)
        days = postprocessing.compute_day_indices(times)
        penalties = self._scales.coarseness * postprocessing.UNCERTAINTY_PENALTY
        for power, logits in zip(house_power.T, house_logits.swapaxes(0, 1), strict=True):
            if domain == UNSEEN_HOUSE:
                uncertainty = postprocessing.compute_uncertainty(power, logits[:, HIGH_GATE], days)
                if POWER_CAP not in self.without:
                    power = np.minimum(power, postprocessing.compute_power_cap(power, logits[:, HIGH_GATE], days))
                if LOGIT_PENALTY not in self.without:
                    logits = logits - np.outer(uncertainty, penalties)
            yield power, logits
