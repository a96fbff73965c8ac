"""The network's input: differences of the mains and its heights above local baselines, each at several power scales."""

import numpy as np
from scipy import ndimage

from nilmbench.models.anyhome.time_grid import BASELINE_MINUTES, TimeScales

FEATURE_COUNT = 7 + 3 * len(BASELINE_MINUTES)


def compute_features(mains: np.ndarray, scales: TimeScales) -> tuple[np.ndarray, np.ndarray]:
    """Return the features (windows, rows, FEATURE_COUNT) of `mains` (windows, rows), and its heights in watts.

    The heights (windows, rows, baselines) are top-hat transforms: the mains minus its morphological opening. One
    contains all of a pulse that is narrower than the filter, and nothing of a wider pulse.
    """
    heights = [mains - ndimage.grey_opening(mains, (1, width)) for width in scales.baseline_widths]
    dips = ndimage.grey_closing(mains, (1, scales.baseline_widths[0])) - mains
    differences = np.diff(mains, prepend=mains[:, :1])
    features = [np.tanh(differences / watts) for watts in (30, 150, 800)]
    features += [np.clip(differences / 1500, -6, 6), np.tanh(np.abs(differences) / 60), np.tanh(dips / 100)]
    features.append(np.log1p(np.maximum(mains, 0) / 200))
    for height in heights:
        features += [np.tanh(height / 100), np.tanh(height / 600), np.minimum(height / 1500, 4)]
    return np.stack(features, axis=-1), np.stack(heights, axis=-1)
