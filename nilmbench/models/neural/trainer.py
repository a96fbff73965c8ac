"""The training loop: batching, validation and early stopping, for any framework and any examples."""

import dataclasses
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Protocol

import numpy as np

from nilmbench.models.training_config import TrainingConfig
from nilmbench.models.windowing import CHUNK_VALUES

DEFAULT_LEARNING_RATE = 1e-3

InputsAndTargets = tuple[np.ndarray, np.ndarray]


class TrainableNetwork(Protocol):
    """A network in one framework. Stacked batches are float32 of shape (batches, batch_size, ...)."""

    ON_THRESHOLD: float  # the output above which a state is on

    def configure_training(self, loss_name: str, learning_rate: float) -> None:
        """Create the optimizer. `loss_name` is "mse" or "mae", which ignore NaN targets, or "classes" or "states"."""

    def train_batches(self, inputs: np.ndarray, targets: np.ndarray) -> float:
        """Take one optimizer step on each of the stacked batches, and return their mean loss."""

    def evaluate_batches(self, inputs: np.ndarray, targets: np.ndarray) -> float:
        """Return the mean loss of the stacked batches."""

    def copy_weights(self) -> object:
        """Return a checkpoint for `finish_training`."""

    def finish_training(self, weights: object) -> None:
        """Restore `weights`, and release the optimizer."""

    def get_output_shape(self, input_shape: tuple[int, ...]) -> tuple[int, ...]:
        """Return the output shape of one example, without the batch axis."""

    def __call__(self, inputs: np.ndarray) -> np.ndarray:
        """Return the outputs for one batch."""


@dataclasses.dataclass(frozen=True)
class ExampleSet:
    """Examples by index. Only a few batches are in memory at a time."""

    indices: np.ndarray
    gather_examples: Callable[[np.ndarray], InputsAndTargets]

    def __len__(self) -> int:
        return len(self.indices)

    def iter_batches(self, start: int, batch_count: int, batch_size: int) -> Iterator[InputsAndTargets]:
        """Yield stacked batches, `batch_count` in total, from position `start`, wrapping around at the end."""
        example_size = self.gather_examples(self.indices[:1])[0].size
        max_stack_size = max(1, CHUNK_VALUES // (batch_size * example_size))
        for first_batch in range(0, batch_count, max_stack_size):
            stack_size = min(max_stack_size, batch_count - first_batch)
            positions = start + first_batch * batch_size + np.arange(stack_size * batch_size)
            inputs, targets = self.gather_examples(self.indices[positions % len(self)])
            yield (
                inputs.reshape(stack_size, batch_size, *inputs.shape[1:]),
                targets.reshape(stack_size, batch_size, *targets.shape[1:]),
            )


ShardLoader = Callable[[], ExampleSet]


@dataclasses.dataclass(frozen=True)
class BatchSchedule:
    """The batch size, and the number of examples that each epoch trains and validates on."""

    batch_size: int
    epoch_examples: int
    validation_examples: int

    @classmethod
    def from_config(
        cls, training: TrainingConfig, train_count: int, validation_count: int, target_rows: int = 1
    ) -> BatchSchedule:
        """Return the schedule for the available examples, each of which has targets for `target_rows` rows.

        By default an epoch covers at least a quarter of the rows, so that the default `patience` exceeds one pass over
        data of any size. An example with many target rows carries more signal, so batches and epochs have fewer.
        """
        if target_rows == 1:
            default_batch_size, min_epoch_examples = 256, 1 << 15
        else:
            default_batch_size, min_epoch_examples = 32, 1 << 11
        epoch_examples = training.epoch_rows or max(min_epoch_examples, train_count // (4 * target_rows))
        validation_examples = min(
            validation_count,
            math.ceil(4 * validation_count / target_rows),
            max(min_epoch_examples, epoch_examples) // 2,  # validation must be cheaper than an epoch
        )
        batch_size = min(training.batch_size or default_batch_size, train_count)
        return cls(batch_size, min(epoch_examples, train_count), validation_examples)


def mask_validation_examples(example_count: int) -> np.ndarray:
    """Return the default validation mask: every tenth of 100 contiguous blocks."""
    block_count = min(100, example_count)
    block_sizes = np.diff(np.arange(block_count + 1) * example_count // block_count).tolist()
    return np.repeat(np.arange(block_count) % 10 == 9, block_sizes)


class BatchSampler:
    """Samples without replacement across epochs, with one shard in memory at a time."""

    def __init__(self, shard_loaders: Sequence[ShardLoader], rng: np.random.Generator) -> None:
        self.shard_loaders = itertools.cycle(shard_loaders)
        self.is_single_shard = len(shard_loaders) == 1
        self.rng = rng
        self.shard: ExampleSet | None = None
        self.position = 0

    def iter_batches(self, batch_count: int, batch_size: int) -> Iterator[InputsAndTargets]:
        """Yield stacked batches, `batch_count` in total, continuing where the previous call ended."""
        remaining_count = batch_count
        while remaining_count:
            if self.shard is None or self.position >= len(self.shard):
                self.shard = None  # free it before the next is loaded
                self.shard = next(self.shard_loaders)()
                self.position = 0
                self.rng.shuffle(self.shard.indices)
            step_count = remaining_count  # a single shard wraps around until the epoch ends
            if not self.is_single_shard:
                step_count = min(remaining_count, math.ceil((len(self.shard) - self.position) / batch_size))
            yield from self.shard.iter_batches(self.position, step_count, batch_size)
            self.position += step_count * batch_size
            remaining_count -= step_count


def train_network(
    network: TrainableNetwork,
    shard_loaders: Sequence[ShardLoader],
    validation_set: ExampleSet,
    schedule: BatchSchedule,
    training: TrainingConfig,
    seed: int,
) -> list[dict[str, float]]:
    """Train with early stopping, and restore the weights with the lowest validation loss.

    Returns:
        The `epoch`, `loss` and `val_loss` of each epoch.

    Raises:
        ValueError: If there are no training or validation examples, or no epoch has a finite validation loss.
    """
    if not (schedule.epoch_examples and len(validation_set)):
        raise ValueError(
            f"A network needs rows with a submeter's reading for training and for validation, but there are "
            f"{schedule.epoch_examples:,} and {len(validation_set):,}."
        )
    rng = np.random.default_rng(seed)
    rng.shuffle(validation_set.indices)
    sampler = BatchSampler(shard_loaders, rng)
    batch_size = schedule.batch_size
    train_steps = math.ceil(schedule.epoch_examples / batch_size)
    validation_steps = math.ceil(schedule.validation_examples / batch_size)
    best_loss, best_epoch, best_weights = math.inf, 0, None
    history = []
    for epoch in range(1, training.epochs + 1):
        train_loss = _compute_mean_loss(network.train_batches, sampler.iter_batches(train_steps, batch_size))
        validation_batches = validation_set.iter_batches(0, validation_steps, batch_size)
        validation_loss = _compute_mean_loss(network.evaluate_batches, validation_batches)
        history.append({"epoch": epoch, "loss": train_loss, "val_loss": validation_loss})
        if validation_loss < best_loss:
            best_loss, best_epoch, best_weights = validation_loss, epoch, network.copy_weights()
        elif epoch - best_epoch >= training.patience:
            break
    if best_weights is None:
        raise ValueError("The network's loss was NaN or infinite in every epoch. Try a lower `learning_rate`.")
    network.finish_training(best_weights)
    return history


def _compute_mean_loss(
    run_batches: Callable[[np.ndarray, np.ndarray], float], stacks: Iterator[InputsAndTargets]
) -> float:
    losses, batch_counts = [], []
    for inputs, targets in stacks:
        losses.append(run_batches(inputs, targets))
        batch_counts.append(len(inputs))
    return float(np.average(losses, weights=batch_counts))


def predict_in_batches(network: TrainableNetwork, inputs: np.ndarray, batch_size: int) -> np.ndarray:
    """Return the outputs for `inputs`. Batches are padded to one size, so that no output depends on the batching."""
    outputs = []
    for start in range(0, len(inputs), batch_size):
        batch = inputs[start : start + batch_size]
        outputs.append(network(np.resize(batch, (batch_size, *inputs.shape[1:])))[: len(batch)])
    return np.concatenate(outputs)
