"""The training loop, and users' Keras networks in it."""

import tracemalloc

import numpy as np
import pytest
from model_helpers import build_model, make_fridge_series

from nilmbench.models.neural import trainer
from nilmbench.models.neural.regressor import OutputLayout
from nilmbench.models.persistence import saved_model
from nilmbench.models.training_config import TrainingConfig


class ScriptedNetwork:
    """A `TrainableNetwork` with fixed validation losses, whose weights are the number of its epochs."""

    def __init__(self, validation_losses):
        self.validation_losses = iter(validation_losses)
        self.epoch_inputs = []
        self.final_weights = None

    def train_batches(self, inputs, targets):
        self.epoch_inputs.append(inputs.ravel())
        return 0.0

    def evaluate_batches(self, inputs, targets):
        return next(self.validation_losses)

    def copy_weights(self):
        return len(self.epoch_inputs)

    def finish_training(self, weights):
        self.final_weights = weights


def make_examples(start, stop):
    return trainer.ExampleSet(np.arange(start, stop), lambda indices: (indices[:, None], indices))


def run_training(network, epochs):
    train_set = make_examples(0, 100)
    schedule = trainer.BatchSchedule(batch_size=5, epoch_examples=25, validation_examples=10)
    training = TrainingConfig(epochs=epochs, patience=2)
    return trainer.train_network(network, [lambda: train_set], make_examples(0, 10), schedule, training, seed=0)


def build_pointwise_network(input_shape, outputs, has_lambda=False):
    from keras import Input, Sequential, layers

    stack = [Input(input_shape), layers.Reshape((-1, 1)), layers.Dense(outputs)]
    if has_lambda:
        stack.append(layers.Lambda(lambda inputs: 2 * inputs))
    return Sequential(stack)


def test_early_stopping_restores_best_weights():
    network = ScriptedNetwork([5, 4, 3, 3.5, 3, 1])
    assert len(run_training(network, epochs=20)) == 5
    assert network.final_weights == 3


def test_epochs_cover_every_example():
    network = ScriptedNetwork([5, 4, 3, 3.5, 3, 1])
    run_training(network, epochs=20)
    assert sorted(np.concatenate(network.epoch_inputs[:4])) == list(range(100))


def test_nan_loss_is_rejected():
    with pytest.raises(ValueError, match="NaN or infinite in every epoch"):
        run_training(ScriptedNetwork([np.nan] * 2), epochs=2)


def test_sampler_draws_without_replacement_across_shards():
    shard_loaders = [lambda: make_examples(0, 40), lambda: make_examples(40, 52), lambda: make_examples(52, 100)]
    sampler = trainer.BatchSampler(shard_loaders, np.random.default_rng(0))
    samples = np.concatenate([inputs.ravel() for _ in range(10) for inputs, _ in sampler.iter_batches(5, 4)])
    assert sorted(samples[:100]) == sorted(samples[100:]) == list(range(100))
    assert samples[:100].tolist() != list(range(100))


@pytest.mark.parametrize(
    ("shape", "expected"), [((), "point"), ((1,), "point"), ((99,), "window"), ((99, 1), "window")]
)
def test_output_layout_is_inferred(shape, expected):
    assert OutputLayout.from_shape(shape, 99, 1, None).gives == expected


@pytest.mark.parametrize(
    ("shape", "appliance_count", "gives", "message"),
    [
        ((98, 2), 2, None, r"shape \(98, 2\).*must give \(2,\) for its centre, or \(99, 2\)"),
        ((99, 1), 1, "point", r"must give \(1,\) for its centre\."),
    ],
)
def test_unknown_output_layout_is_rejected(shape, appliance_count, gives, message):
    with pytest.raises(ValueError, match=message):
        OutputLayout.from_shape(shape, 99, appliance_count, gives)


def fit_and_predict(seed):
    train = make_fridge_series()
    train.targets[100:200] = np.nan
    model = build_model(build_pointwise_network, seed, training={"epochs": 8, "learning_rate": 0.05})
    return model.fit(train, None).predict(train)


@pytest.fixture(scope="module")
def seed_0_predictions():
    return fit_and_predict(seed=0)


def test_window_network_learns_despite_missing_targets(seed_0_predictions):
    assert np.abs(seed_0_predictions - make_fridge_series().targets).mean() < 5


def test_seed_determines_predictions(seed_0_predictions):
    assert np.array_equal(seed_0_predictions, fit_and_predict(seed=0))
    assert not np.array_equal(seed_0_predictions, fit_and_predict(seed=1))


def test_network_does_not_copy_all_windows():
    model = build_model(build_pointwise_network, window_rows=599, training={"epochs": 1, "epoch_rows": 64})
    train = make_fridge_series(500_000)
    tracemalloc.start()
    model.fit(train, None)
    _, peak_bytes = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak_bytes < len(train) * 599 * 4 / 20


def test_unloadable_network_fails_when_saved():
    model = build_model(build_pointwise_network, params={"has_lambda": True}, training={"epochs": 1})
    model.fit(make_fridge_series(), None)
    with pytest.raises(ValueError, match=r"could not be loaded again.*Lambda"):
        saved_model.serialize_part(model, check=True)
