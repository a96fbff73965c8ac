"""The network's outputs for each appliance and row, and their loss.

Two gates give the logits that the appliance is active, and that it is in its high-power state (a washer's motor, and
its heater). The other outputs are softmax weights over candidate powers: the heights of the mains and three constants.
Their weighted mean is the appliance's power if it is active, so an unseen appliance's power is taken from the mains.
"""

import numpy as np
from scipy import special

from nilmbench.models.anyhome.preprocessing import ACTIVE_WATTS
from nilmbench.models.anyhome.time_grid import BASELINE_MINUTES

CONSTANT_CANDIDATES = np.array([0, 0.5, 1.5], np.float32)  # multiples of the appliance's typical watts
ACTIVE_GATE, HIGH_GATE = 0, 1
GATE_COUNT = 2
OUTPUT_COUNT = GATE_COUNT + len(BASELINE_MINUTES) + len(CONSTANT_CANDIDATES)  # per appliance


def compute_gate_thresholds(typical_watts: np.ndarray) -> np.ndarray:
    """Return the watts (appliances, gates) above which each appliance is active, and in its high-power state."""
    return np.maximum(np.outer(typical_watts, [0, 0.5]), ACTIVE_WATTS).astype(np.float32)


def decode_power(outputs: np.ndarray, heights: np.ndarray, typical_watts: np.ndarray) -> np.ndarray:
    """Return watts (n,) from `outputs` (n, OUTPUT_COUNT), `heights` (n, baselines) and `typical_watts` (n,)."""
    weights, candidates = _compute_mixture(outputs, heights, typical_watts)
    return np.einsum("nk,nk->n", weights, candidates)


def _compute_mixture(
    outputs: np.ndarray, heights: np.ndarray, typical_watts: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    weights = special.softmax(outputs[:, GATE_COUNT:], axis=1)
    return weights, np.hstack([heights, np.outer(typical_watts, CONSTANT_CANDIDATES)])


class GatedPowerLoss:
    """The cross-entropy of the gates, plus the absolute error of the power where the appliance is active.

    `sample_targets` (windows, rows, appliances) gives the frequency of each state. The gate of a rare state has a
    higher weight, which is equal for both classes so that its logits stay calibrated.
    """

    def __init__(self, typical_watts: np.ndarray, sample_targets: np.ndarray) -> None:
        self.typical_watts = typical_watts
        self.thresholds = compute_gate_thresholds(typical_watts)
        sample_targets = sample_targets.reshape(-1, len(typical_watts))
        labelled_counts = (~np.isnan(sample_targets)).sum(axis=0)[:, None]
        frequencies = ((sample_targets[..., None] > self.thresholds).sum(axis=0) + 1) / (labelled_counts + 3)
        self.prior_logits = special.logit(frequencies)
        entropy = special.entr(frequencies) + special.entr(1 - frequencies)
        self.gate_weights = (np.maximum(entropy, 0.02) ** -0.5).astype(np.float32)
        self.power_weights = self.gate_weights.sum(axis=1) / np.maximum(typical_watts, ACTIVE_WATTS)

    def compute_gradient(self, outputs: np.ndarray, heights: np.ndarray, targets: np.ndarray) -> np.ndarray:
        """Return the gradient of the mean loss with respect to `outputs` (rows, appliances, OUTPUT_COUNT).

        `heights` is (rows, baselines). `targets` is (rows, appliances), and NaN where there is no label.
        """
        gradient = np.zeros_like(outputs)
        is_labelled = ~np.isnan(targets)
        for gate in range(GATE_COUNT):
            probabilities = 0.5 + 0.5 * np.tanh(0.5 * outputs[..., gate])
            errors = probabilities - (targets > self.thresholds[:, gate])
            gradient[..., gate] = errors * is_labelled * self.gate_weights[:, gate]
        rows, appliances = np.nonzero(targets > self.thresholds[:, ACTIVE_GATE])
        weights, candidates = _compute_mixture(outputs[rows, appliances], heights[rows], self.typical_watts[appliances])
        power = np.einsum("nk,nk->n", weights, candidates)
        power_gradient = np.sign(power - targets[rows, appliances]) * self.power_weights[appliances]
        gradient[rows, appliances, GATE_COUNT:] = power_gradient[:, None] * weights * (candidates - power[:, None])
        gradient /= len(outputs)
        return gradient
