"""Self-training: the network's predictions in an unseen house become pseudo-labels for fine-tuning on that house.

A house's activations repeat. The detected ones are moved to other times of the same mains and overlaid with distractor
loads, so the network learns to detect the activations that other loads had masked.
"""

import numpy as np

from nilmbench.models.anyhome.augmentation import AugmentationConfig

# Few traces are kept: training on pseudo-labels at their original times would only reproduce them.
SELF_TRAINING_AUGMENTATION = AugmentationConfig(
    unmodified_fraction=0.0,
    keep_probability=0.1,
    activation_probability=0.7,
    duration_sigma=0.15,
    power_sigma=0.03,
    background_sigma=0.15,
    noise_scale=0.3,
    distractors_per_hour=0.4,
)
ROUND_COUNT = 2
STEPS_PER_ROUND = 200
LEARNING_RATE_SCALE = 0.5  # relative to supervised training
MAX_ROWS = 1 << 18  # half a year at 60 s
ON_LOGIT, OFF_LOGIT = -0.3, -2.3  # a row with a logit between them has no pseudo-label


def make_pseudo_labels(power: np.ndarray, logits: np.ndarray, high_threshold: float) -> np.ndarray:
    """Return one appliance's watts (rows,) from its `power` (rows,) and `logits` (rows, gates); NaN where ambiguous."""
    is_active, is_high = (logits > ON_LOGIT).T
    watts = np.where(is_high, np.maximum(power, high_threshold + 1), is_active * np.minimum(power, high_threshold))
    is_ambiguous = ((logits > OFF_LOGIT) & (logits <= ON_LOGIT)).any(axis=1)
    return np.where(is_ambiguous, np.nan, watts)
