"""Cuts the mains into runs and renders each run as an image."""

import dataclasses
from collections.abc import Mapping, Sequence

import numpy as np
from numpy.typing import ArrayLike

from nilmbench.core.errors import NilmbenchError
from nilmbench.data.alignment import compute_with_dask
from nilmbench.data.labelling import estimate_on_threshold
from nilmbench.evaluation.splits import SAME_HOUSE_TEST, TRAIN, find_clock_windows
from nilmbench.execution.cache import TrialResult
from nilmbench.models.vision.rasterization import compute_summary_statistics, render_images, to_png

MIN_READINGS = 2  # to draw a line
MIN_ON_DURATION = 60 * 10**9  # nanoseconds within a window, for an appliance to count as used
MIN_VALID_FRACTION = 0.9  # of a window's rows, for each submeter
IMAGES_PER_TASK = 60


@dataclasses.dataclass(frozen=True)
class ImageSource:
    """Describes the segments that the images are cut from."""

    appliances: list[str]
    period: int  # nanoseconds
    on_rule: str
    roles: list[int]  # for each segment: TRAIN, SAME_HOUSE_TEST or TRANSFER_TEST

    def select_segments(self, role: int, segments: Sequence[TrialResult]) -> dict[int, TrialResult]:
        """Return the segments that have `role`, by index."""
        return {index: segment for index, segment in enumerate(segments) if self.roles[index] == role}

    def compute_on_thresholds(self, segments: Sequence[TrialResult]) -> np.ndarray:
        """Return the watts above which each appliance is on, from the training segments."""
        watts = np.concatenate([segment.arrays["watts"] for segment in self.select_segments(TRAIN, segments).values()])
        return np.array([estimate_on_threshold(column) if self.on_rule == "idle" else 0.0 for column in watts.T])


def _render_image_set(
    runs: Sequence[np.ndarray],
    y: ArrayLike,
    parts: Sequence[int] | np.ndarray,
    metadata: Mapping[str, object],
    has_common_x_scale: bool,
    **arrays: np.ndarray,
) -> TrialResult:
    training_runs = [run for run, part in zip(runs, parts, strict=True) if part == TRAIN]
    # A quantile, because with the maximum one spike would flatten every image.
    top = max(1.0, float(np.quantile(np.concatenate(training_runs), 0.999)) * 1.05)
    width = max(map(len, training_runs)) if has_common_x_scale else None
    arrays |= render_runs(runs, top, width) | {"y": np.array(y), "parts": np.array(parts)}
    return TrialResult({**metadata, "top": top, "width": width, "count": len(runs)}, arrays)


def render_runs(runs: Sequence[np.ndarray], top: float, width: int | None) -> dict[str, np.ndarray]:
    """Return the arrays of an image set: the PNG files (see `split_png_files`) and each run's summary statistics.

    `top` is the y-axis limit in watts. `width` is the x-axis limit in readings; with None, each run fills the width.
    """
    batches = [runs[start : start + IMAGES_PER_TASK] for start in range(0, len(runs), IMAGES_PER_TASK)]
    rendered_batches = compute_with_dask([(_render_batch, batch, top, width) for batch in batches])
    pngs = [png for batch in rendered_batches for png in batch]
    return {
        "png": np.frombuffer(b"".join(pngs), np.uint8),
        "ends": np.cumsum([len(png) for png in pngs]),
        "statistics": np.array([compute_summary_statistics(run) for run in runs]),
    }


def _render_batch(runs: Sequence[np.ndarray], top: float, width: int | None) -> list[bytes]:
    return [to_png(image) for image in render_images(runs, top, width)]


def split_png_files(images: TrialResult) -> list[bytes]:
    """Return the PNG file of each image of an image set."""
    return [file.tobytes() for file in np.split(images.arrays["png"], images.arrays["ends"][:-1])]


def render_by_appliance(
    source: ImageSource, counts: Sequence[int], has_common_x_scale: bool, has_equal_runs: bool, *segments: TrialResult
) -> TrialResult:
    """Render the paper's images: the mains while an appliance is on, concatenated and split into runs.

    `counts` gives the training and test images per appliance. A run's length is proportional to the on-time, and is
    visible in the image's density. With `has_equal_runs`, all runs are as long as the shortest training run.
    """
    thresholds = source.compute_on_thresholds(segments)
    run_table = []
    equal_length = 0
    runs: list[np.ndarray] = []
    y: list[int] = []
    parts: list[int] = []
    for part, part_name, count in zip((TRAIN, SAME_HOUSE_TEST), ("training", "test"), counts, strict=True):
        [segment] = source.select_segments(part, segments).values()
        mains, watts = segment.arrays["mains"][:, 0], segment.arrays["watts"]
        on_readings = [mains[column > threshold] for column, threshold in zip(watts.T, thresholds, strict=True)]
        if has_equal_runs and part == TRAIN:
            equal_length = min(map(len, on_readings)) // count
        required_count = max(MIN_READINGS * count, equal_length)
        _check_on_time(source.appliances, on_readings, required_count, f"{count} {part_name} images")
        all_watts = np.concatenate([watts, segment.arrays["watts without mains"]])
        for label, (name, readings) in enumerate(zip(source.appliances, on_readings, strict=True)):
            row = {
                "Appliance": name,
                "Part": part_name,
                **_compute_on_statistics(all_watts[:, label], thresholds[label], len(readings)),
                "Images": count,
                "Readings an image": equal_length or len(readings) // count,
            }
            if has_equal_runs:
                runs += slice_even_runs(readings, count, equal_length)
                row["Overlapping"] = count * equal_length > len(readings)
            else:
                runs += np.array_split(readings, count)
            y += [label] * count
            parts += [part] * count
            run_table.append(row)
    run_ends = np.cumsum([len(run) for run in runs])
    return _render_image_set(
        runs, y, parts, {"runs": run_table}, has_common_x_scale, readings=np.concatenate(runs), run_ends=run_ends
    )


def get_runs(images: TrialResult) -> list[np.ndarray]:
    """Return the mains readings of each image of `render_by_appliance`."""
    return np.split(images.arrays["readings"], images.arrays["run_ends"][:-1])


def slice_even_runs(readings: np.ndarray, count: int, length: int) -> list[np.ndarray]:
    """Return `count` runs of `length` readings with evenly spaced starts. They overlap if `readings` is too short."""
    starts = np.linspace(0, len(readings) - length, count).round().astype(int)
    return [readings[start : start + length] for start in starts]


def _check_on_time(names: Sequence[str], on_readings: Sequence[np.ndarray], required_count: int, purpose: str) -> None:
    counts = dict(zip(names, map(len, on_readings), strict=True))
    if min(counts.values()) < required_count:
        available = ", ".join(f"{name} {count:,}" for name, count in counts.items())
        raise NilmbenchError(
            f"Too little on-time for {purpose} of {min(counts, key=counts.__getitem__)}: {required_count} readings are "
            f"required. Readings with the appliance on and mains present: {available}. Choose other dates or "
            "appliances, or reduce `images`."
        )


def _compute_on_statistics(watts: np.ndarray, threshold: float, on_count_with_mains: int) -> dict[str, float]:
    valid_count = (~np.isnan(watts)).sum()
    on_count = (watts > threshold).sum()
    return {
        "On above (W)": threshold,
        "On (%)": 100 * on_count / valid_count,
        "Above 0 W (%)": 100 * (watts > 0).sum() / valid_count,
        "On without mains (%)": 100 * (1 - on_count_with_mains / on_count),
    }


@dataclasses.dataclass(frozen=True)
class _ClockWindow:
    segment_index: int
    start_time: int
    mains: np.ndarray
    watts: np.ndarray


def _list_complete_windows(segment_index: int, segment: TrialResult, period: int, duration: int) -> list[_ClockWindow]:
    times, mains, watts = (segment.arrays[name] for name in ("times", "mains", "watts"))
    return [
        _ClockWindow(segment_index, times[start] // duration * duration, mains[start:end, 0], watts[start:end])
        for start, end in find_clock_windows(times, period, duration)
        if np.isfinite(watts[start:end]).mean(axis=0).min() >= MIN_VALID_FRACTION
    ]


def render_by_clock(
    source: ImageSource,
    duration: int,
    max_counts: Sequence[int],
    parts: Sequence[int],
    seed: int,
    *segments: TrialResult,
) -> TrialResult:
    """Render the `blind` images: clock-aligned windows of `duration` nanoseconds, sampled regardless of their labels.

    `max_counts` limits the training and the test windows, and `parts` lists the roles to render.
    """
    thresholds = source.compute_on_thresholds(segments)
    windows = []
    for part in parts:
        candidates = []
        for index, segment in source.select_segments(part, segments).items():
            candidates += _list_complete_windows(index, segment, source.period, duration)
        part_name, min_count, max_count = (
            ("training", 2, max_counts[0]) if part == TRAIN else ("test", 1, max_counts[1])
        )
        if len(candidates) < min_count:
            raise NilmbenchError(
                f"The {part_name} part has {len(candidates)} windows of {duration / 3.6e12:g} h without a gap, and "
                f"needs at least {min_count}. Set a shorter `blind_window`, or 'protocols=[paper]'."
            )
        sample = np.random.default_rng([seed, part]).permutation(len(candidates))[:max_count]
        windows += [candidates[index] for index in np.sort(sample)]
    is_used = [(window.watts > thresholds).sum(axis=0) * source.period >= MIN_ON_DURATION for window in windows]
    segment_indices, start_times = np.array([(window.segment_index, window.start_time) for window in windows]).T
    runs = [window.mains for window in windows]
    roles = np.take(source.roles, segment_indices)
    return _render_image_set(runs, is_used, roles, {}, False, times=start_times, houses=segment_indices)
