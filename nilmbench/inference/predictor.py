"""Resample a house's mains to a model's period, and predict from it one chunk at a time."""

import dataclasses
from collections.abc import Callable, Iterator

import numpy as np

from nilmbench.data.alignment import load_summed_groups
from nilmbench.data.house import House
from nilmbench.evaluation.splits import MAX_IGNORED_GAP, find_clock_windows
from nilmbench.models.inputs import MainsSeries
from nilmbench.models.persistence.saved_model import ModelMetadata, SavedModel

CHUNK_ROWS = 1 << 20  # the rows of one chunk, without its margins


@dataclasses.dataclass(frozen=True)
class PredictionChunk:
    """The predictions for consecutive rows, or for consecutive clock windows."""

    times: np.ndarray  # (rows,), nanoseconds since 1970, UTC
    values: np.ndarray  # (rows, appliances): watts, or states of 0 and 1
    mains: np.ndarray  # (rows,): the mean watts in each row or window


def iter_mains_chunks(
    metadata: ModelMetadata, house: House, margin: int | None = 0, keep_outages: bool = False
) -> Iterator[tuple[MainsSeries, np.ndarray]]:
    """Yield each chunk of the mains with its margins, and a mask of the rows that are not in a margin.

    Args:
        metadata: The model's period, window and number of mains columns.
        house: A house whose channels are all mains.
        margin: The context on either side of a chunk, in nanoseconds. None yields the whole house as one chunk.
        keep_outages: Whether to keep the rows in which the meter is stuck.
    """
    channels = house.channels
    groups = [list(channels)] if metadata.mains_column_count == 1 else [[channel] for channel in channels]
    first_time, last_time = house.time_range
    step = metadata.window or metadata.period
    chunk_duration = max(1, CHUNK_ROWS * metadata.period // step) * step
    if margin is None:
        margin = 0
        chunk_duration = ((last_time - first_time) // step + 2) * step
    margin += 4 * max(channel.period for channel in channels)
    for start in range(first_time // step * step, last_time + 1, chunk_duration):
        end = start + chunk_duration
        times, watts = load_summed_groups(
            house, groups, start - margin, end + margin, metadata.period, keep_outages=keep_outages
        )
        is_valid = ~np.isnan(watts).any(axis=1)
        series = MainsSeries(
            times=times[is_valid],
            mains=watts[is_valid],
            houses=np.zeros(is_valid.sum(), np.int16),
            house_names=(str(house),),
            period=metadata.period,
            appliances=tuple(metadata.appliances),
        )
        is_in_chunk = (series.times >= start) & (series.times < end)
        if is_in_chunk.any():
            yield series, is_in_chunk


def iter_predictions(
    model: SavedModel, house: House, mask_unusable: Callable[[MainsSeries], np.ndarray], keep_outages: bool = False
) -> Iterator[PredictionChunk]:
    """Yield the predictions in time order. Margins cover the receptive field, so chunking does not affect them.

    Args:
        model: The model to apply.
        house: A house whose channels are all mains.
        mask_unusable: Returns a mask of the rows to treat as gaps.
        keep_outages: Whether to predict the rows in which the meter is stuck, instead of treating them as gaps.
    """
    metadata = model.metadata
    margin = None if model.reach is None else (model.reach + 1) * max(metadata.period, MAX_IGNORED_GAP)
    for series, is_in_chunk in iter_mains_chunks(metadata, house, margin, keep_outages):
        is_usable = ~mask_unusable(series)
        series = series.take(is_usable)
        is_in_chunk = is_in_chunk[is_usable]
        if not is_in_chunk.any():
            continue
        if metadata.window:
            yield from _predict_clock_windows(model, series.take(is_in_chunk), metadata.window)
        else:
            values = model.predict(series)[is_in_chunk].astype(np.float32 if metadata.output == "watts" else np.int8)
            yield PredictionChunk(series.times[is_in_chunk], values, series.mains[is_in_chunk].sum(axis=1))


def _predict_clock_windows(model: SavedModel, series: MainsSeries, window: int) -> Iterator[PredictionChunk]:
    """Yield one chunk with a row for each complete window, or nothing if there is none."""
    bounds = find_clock_windows(series.times, series.period, window)
    if not len(bounds):
        return
    window_rows = series.take(np.concatenate([np.arange(start, stop) for start, stop in bounds]))
    # A different house index for each window makes each window a section.
    states = model.predict(dataclasses.replace(window_rows, houses=window_rows.times // window))
    mean_mains = np.array([series.mains[start:stop].mean() for start, stop in bounds])
    yield PredictionChunk(series.times[bounds[:, 0]] // window * window, states.astype(np.int8), mean_mains)
