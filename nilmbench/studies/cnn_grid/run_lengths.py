"""Images of the same readings at other run lengths. They are predicted, and never trained on."""

import numpy as np

from nilmbench.evaluation.splits import SAME_HOUSE_TEST, TRAIN
from nilmbench.execution.cache import TrialResult
from nilmbench.studies.cnn_grid.images import MIN_READINGS, get_runs, render_runs, slice_even_runs

VALIDATION_FRACTION = 0.1


def draw_validation_rows(groups: list[np.ndarray], rng: np.random.Generator) -> np.ndarray:
    """Return a sorted random tenth of each group of image indices, with at least one index of each."""
    samples = [rng.permutation(group)[: max(1, round(len(group) * VALIDATION_FRACTION))] for group in groups]
    return np.sort(np.concatenate(samples))


def group_by_class(rows: np.ndarray, y: np.ndarray) -> list[np.ndarray]:
    """Split the image indices `rows` by their class in `y`, in ascending order of class."""
    return [rows[y[rows] == label] for label in np.unique(y)]


def render_rescaled_validation(seed: int, base: TrialResult) -> TrialResult:
    """Render every validation run of `base` at half its length, then every one at twice its length.

    A run is doubled by appending its appliance's next validation run, so no training or test reading is used.
    Both halves of the result are in the order of the validation images.
    """
    runs, y = get_runs(base), base.arrays["y"]
    training_rows = np.flatnonzero(base.arrays["parts"] == TRAIN)
    validation_rows = draw_validation_rows(group_by_class(training_rows, y), np.random.default_rng(seed))
    halved, doubled = [], []
    for rows in group_by_class(validation_rows, y):
        for row, next_row in zip(rows, np.roll(rows, -1), strict=True):
            halved.append(runs[row][: max(MIN_READINGS, len(runs[row]) // 2)])
            doubled.append(np.concatenate([runs[row], runs[next_row]]))
    arrays = render_runs(halved + doubled, base.metadata["top"], base.metadata["width"])
    return TrialResult({}, arrays | {"y": np.tile(y[validation_rows], 2)})


def render_matched_test(appliances: list[str], base: TrialResult) -> TrialResult:
    """Render the test on-time of `base` in runs as long as each appliance's training runs.

    All appliances get the same image count: the most that fit without overlap, but at least the test count and at most
    the training count of `base`. An on-time shorter than one training run is used whole.
    """
    runs, y, parts = get_runs(base), base.arrays["y"], base.arrays["parts"]
    training_groups = group_by_class(np.flatnonzero(parts == TRAIN), y)
    test_groups = group_by_class(np.flatnonzero(parts == SAME_HOUSE_TEST), y)
    test_readings = [np.concatenate([runs[row] for row in rows]) for rows in test_groups]
    run_lengths = [
        min(len(runs[rows[-1]]), len(readings)) for rows, readings in zip(training_groups, test_readings, strict=True)
    ]
    disjoint_count = min(len(readings) // length for readings, length in zip(test_readings, run_lengths, strict=True))
    image_count = max(len(test_groups[0]), min(disjoint_count, len(training_groups[0])))
    matched_runs, table = [], []
    for name, readings, length in zip(appliances, test_readings, run_lengths, strict=True):
        matched_runs += slice_even_runs(readings, image_count, length)
        table.append(
            {
                "Appliance": name,
                "Images": image_count,
                "Readings an image": length,
                "Overlapping": image_count * length > len(readings),
            }
        )
    arrays = render_runs(matched_runs, base.metadata["top"], base.metadata["width"])
    return TrialResult({"runs": table}, arrays | {"y": np.repeat(np.arange(len(appliances)), image_count)})
