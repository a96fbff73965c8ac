"""Muon for the hidden layers' weights, and Adam for the other parameters."""

import math

import numpy as np

from nilmbench.models.anyhome.unet import LayerSequence

MUON_LEARNING_RATE = 0.02
ADAM_LEARNING_RATE = 0.004
WEIGHT_DECAY = 0.02  # of the hidden weights, per unit of learning rate
WARMUP_STEPS = 20
COOLDOWN_FRACTION = 0.7  # the final fraction of the steps, over which the learning rates fall linearly to 0


class MuonAdamOptimizer:
    """Updates `network` in place, on a trapezoidal learning rate schedule of `step_count` steps."""

    def __init__(self, network: LayerSequence, step_count: int, learning_rate_scale: float = 1.0) -> None:
        self.layers = network.layers
        self.step_count = step_count
        self.learning_rate_scale = learning_rate_scale
        self.completed_steps = 0
        *self.hidden_layers, self.output_layer = self.layers
        self.muon_momenta = [np.zeros_like(layer.weights) for layer in self.hidden_layers]
        self.adam_parameters = [self.output_layer.weights, *(layer.bias for layer in self.layers)]
        self.adam_moments = [np.zeros((2, *parameter.shape), np.float32) for parameter in self.adam_parameters]

    def step(self) -> None:
        """Apply the gradients of the last `backward`."""
        warmup = (self.completed_steps + 1) / WARMUP_STEPS
        cooldown = (1 - self.completed_steps / self.step_count) / COOLDOWN_FRACTION
        scale = self.learning_rate_scale * min(warmup, 1, cooldown)
        self.completed_steps += 1
        self._apply_muon(scale * MUON_LEARNING_RATE)
        self._apply_adam(scale * ADAM_LEARNING_RATE)

    def _apply_muon(self, learning_rate: float) -> None:
        for layer, momentum in zip(self.hidden_layers, self.muon_momenta, strict=True):
            momentum *= 0.9
            momentum += layer.weights_gradient
            layer.weights *= 1 - learning_rate * WEIGHT_DECAY
            layer.weights -= learning_rate * _normalize_spectrum(layer.weights_gradient + 0.9 * momentum)

    def _apply_adam(self, learning_rate: float) -> None:
        step_size = learning_rate * math.sqrt(1 - 0.99**self.completed_steps) / (1 - 0.9**self.completed_steps)
        gradients = [self.output_layer.weights_gradient, *(layer.bias_gradient for layer in self.layers)]
        for parameter, gradient, moments in zip(self.adam_parameters, gradients, self.adam_moments, strict=True):
            first_moment, second_moment = moments
            first_moment += 0.1 * (gradient - first_moment)
            second_moment += 0.01 * (gradient * gradient - second_moment)
            parameter -= step_size * first_moment / (np.sqrt(second_moment) + 1e-8)


def _normalize_spectrum(matrix: np.ndarray) -> np.ndarray:
    """Orthogonalize `matrix` by Newton-Schulz iterations, so that rare appliances train as fast as common ones."""
    if matrix.shape[0] > matrix.shape[1]:
        return _normalize_spectrum(matrix.T).T
    matrix = matrix / (np.linalg.norm(matrix) + np.float32(1e-12))
    for _ in range(4):
        gram = matrix @ matrix.T
        matrix = 3.4445 * matrix + (2.0315 * gram @ gram - 4.775 * gram) @ matrix
    return matrix
