"""Compare the input of `predict` with the model's training data, and reject implausible input and output."""

import dataclasses

import numpy as np
from scipy import ndimage

from nilmbench.core.errors import NilmbenchError
from nilmbench.core.timestamps import HOUR, SECOND
from nilmbench.data.house import Channel, House
from nilmbench.data.intervals import Intervals
from nilmbench.data.outages import find_outages
from nilmbench.data.store.parquet_store import ChannelSlice
from nilmbench.inference.energy_summary import EnergySummary
from nilmbench.inference.predictor import iter_mains_chunks
from nilmbench.models.inputs import MainsSeries
from nilmbench.models.persistence.mains_profile import MainsProfile
from nilmbench.models.persistence.saved_model import ModelMetadata

DEFAULT_PROFILE = MainsProfile(mean=400.0, negative=0.0)  # for a model that was saved without one
MAX_MEAN_RATIO = 20  # to the training mean, either way. Real houses differ by less, and a wrong unit by more.
MAX_TOTAL_RATIO = 1.25  # of the sum of all predictions to the mains
MAX_APPLIANCE_RATIO = 1.01  # of one appliance's prediction to the mains
MAX_OUTAGE_FRACTION = 0.9  # of the time. A source with more is rejected.
MAX_COARSE_FRACTION = 0.9  # of the rows
MAX_SPACING_PERIODS = 1.25  # between two readings, in periods of the model. The excess allows for clock jitter.
# A longer spacing is too coarse if MIN_LONG_SPACINGS of the SPACING_WINDOW spacings around it are long.
# Otherwise it is a lost reading.
SPACING_WINDOW = 15
MIN_LONG_SPACINGS = 6
OVERRIDE_HINT = "If the readings are correct, pass --no-check."


def check_compatibility(metadata: ModelMetadata, house: House) -> None:
    """Raise NilmbenchError if the mains of `house` is sampled too slowly, or has the wrong number of legs."""
    slowest_period = max(channel.period for channel in house.channels)
    if slowest_period > 1.5 * metadata.period:
        raise _build_period_error(metadata, slowest_period)
    if metadata.mains_column_count not in (1, len(house.channels)):
        raise NilmbenchError(
            f"This model needs {metadata.mains_column_count} mains channels, one for each leg, and the "
            f"source has {len(house.channels)}."
        )


def _build_period_error(metadata: ModelMetadata, source_period: int) -> NilmbenchError:
    return NilmbenchError(
        f"The source has a reading every {source_period / SECOND:g} s, and this model needs one every "
        f"{metadata.period / SECOND:g} s or more often. Train one for it with --set period={source_period / SECOND:g}s."
    )


@dataclasses.dataclass(frozen=True)
class RowFilter:
    """The rows that get no estimate. The default excludes none."""

    period: int = 0  # of the model, in nanoseconds
    coarse_intervals: tuple[Intervals, ...] = ()  # for each leg
    excludes_negative: bool = False
    notes: tuple[str, ...] = ()

    def mask_unusable(self, series: MainsSeries) -> np.ndarray:
        """Return a mask of shape (rows,) that is true for the rows to exclude."""
        is_unusable = self.excludes_negative & (series.mains.sum(axis=1) < 0)
        for intervals in self.coarse_intervals:
            next_index = np.searchsorted(intervals.ends, series.times, "right")
            next_starts = np.r_[intervals.starts, np.iinfo(np.int64).max][next_index]
            is_unusable |= next_starts < series.times + self.period
        return is_unusable


def _find_coarse_intervals(house: House, leg: Channel, period: int) -> Intervals:
    """Return the intervals in which `leg` is sampled too slowly for a model of `period` nanoseconds."""
    starts, ends = [np.empty(0, np.int64)], [np.empty(0, np.int64)]
    if leg.gap_kind != "hold":  # a meter that writes on change has a value at every moment
        for previous_part, part in zip((None, *leg.parts), leg.parts, strict=False):
            times = ChannelSlice(house, leg, previous_part.end if previous_part else part.start, part.end + 1).times
            is_long = np.diff(times) > MAX_SPACING_PERIODS * period
            long_counts = ndimage.convolve1d(is_long.astype(np.int8), np.ones(SPACING_WINDOW))
            coarse_indices = np.flatnonzero(is_long & (long_counts >= MIN_LONG_SPACINGS))
            starts.append(times[coarse_indices])
            ends.append(times[coarse_indices + 1])
    return Intervals(np.concatenate(starts), np.concatenate(ends)).merge_adjacent()


def _check_outages(house: House) -> list[str]:
    """Return a note on the outages, if there are any. Raise if they make up nearly all of the mains."""
    outage_hours = find_outages(house).mains.lengths.sum() / HOUR
    total_hours = max(outage_hours, *(leg.covered_duration / HOUR for leg in house.channels))
    if outage_hours > MAX_OUTAGE_FRACTION * total_hours:
        raise NilmbenchError(
            f"The mains does not change for {outage_hours:,.1f} of its {total_hours:,.1f} hours, so its meter seems "
            f"stuck. {OVERRIDE_HINT}"
        )
    if outage_hours:
        return [f"The mains is stuck for {outage_hours:,.1f} hours, which get no estimate."]
    return []


@dataclasses.dataclass
class _MainsStats:
    """Statistics of the sum of all legs, at the model's period."""

    row_count: int = 0
    coarse_count: int = 0
    negative_count: int = 0
    absolute_sum: float = 0.0  # watts

    @property
    def negative_fraction(self) -> float:
        return self.negative_count / self.row_count


def _compute_mains_stats(metadata: ModelMetadata, house: House, coarse_filter: RowFilter) -> _MainsStats:
    stats = _MainsStats()
    for series, is_in_chunk in iter_mains_chunks(metadata, house):
        watts = series.mains[is_in_chunk].sum(axis=1, dtype=float)
        stats.row_count += len(watts)
        stats.coarse_count += int(coarse_filter.mask_unusable(series)[is_in_chunk].sum())
        stats.negative_count += int((watts < 0).sum())
        stats.absolute_sum += np.abs(watts).sum()
    return stats


def _check_sampling(metadata: ModelMetadata, house: House, stats: _MainsStats) -> list[str]:
    """Return a note on the rows that are sampled too slowly, if any. Raise if nearly all of them are."""
    slowest_period = max(leg.period for leg in house.channels)
    is_mostly_coarse = stats.coarse_count > MAX_COARSE_FRACTION * stats.row_count
    if is_mostly_coarse and slowest_period > MAX_SPACING_PERIODS * metadata.period:
        raise _build_period_error(metadata, slowest_period)
    if not stats.coarse_count:
        return []
    coarse_hours = stats.coarse_count * (metadata.period / HOUR)
    return [
        f"For {coarse_hours:,.1f} hours the readings are further apart than the model's period of "
        f"{metadata.period / SECOND:g} s. Those hours get no estimate."
    ]


def _check_sign_and_scale(stats: _MainsStats, profile: MainsProfile) -> None:
    if stats.negative_fraction > 0.5 + profile.negative:
        raise NilmbenchError(
            f"The mains is negative in {stats.negative_fraction:.0%} of its rows, against {profile.negative:.0%} in "
            f"the model's training. Its clamp may be reversed, or it may be net of solar power. {OVERRIDE_HINT}"
        )
    mean = stats.absolute_sum / stats.row_count
    if not abs(profile.mean) / MAX_MEAN_RATIO <= mean <= abs(profile.mean) * MAX_MEAN_RATIO:
        reference = "a typical house" if profile is DEFAULT_PROFILE else "the model's training"
        raise NilmbenchError(
            f"The mains has a mean of {mean:,.4g} W, against {profile.mean:,.0f} W in {reference}. Check its --unit, "
            f"and that --mains names the whole-house meter. {OVERRIDE_HINT}"
        )


def build_row_filter(metadata: ModelMetadata, house: House) -> RowFilter:
    """Determine which rows of `house`, whose channels are all mains, the model cannot estimate.

    Raises:
        NilmbenchError: If the mains is stuck, too coarse, reversed, or of another scale than the training data.
    """
    saved_profile = metadata.about.get("mains")
    profile = MainsProfile(saved_profile["mean"], saved_profile["negative"]) if saved_profile else DEFAULT_PROFILE
    notes = _check_outages(house)
    coarse_intervals = tuple(_find_coarse_intervals(house, leg, metadata.period) for leg in house.channels)
    stats = _compute_mains_stats(metadata, house, RowFilter(metadata.period, coarse_intervals))
    if not stats.row_count:
        return RowFilter()
    notes += _check_sampling(metadata, house, stats)
    _check_sign_and_scale(stats, profile)
    excludes_negative = bool(stats.negative_fraction > 0.01 + 2 * profile.negative)
    if excludes_negative:
        negative_hours = stats.negative_count * (metadata.period / HOUR)
        notes.append(
            f"The mains is negative for {negative_hours:,.1f} hours, unlike the model's training data. Those hours get "
            "no estimate."
        )
    return RowFilter(metadata.period, coarse_intervals, excludes_negative, tuple(notes))


def check_totals_within_mains(summary: EnergySummary) -> None:
    """Raise NilmbenchError if the predicted energy exceeds the mains' by more than the tolerances.

    A mains that is net of solar power does not bound the consumption, so it is not checked.
    """
    if summary.unexplained is None or summary.has_export:
        return
    explained_kwh = summary.mains - summary.unexplained
    largest_kwh = max(summary.by_appliance.values())
    if explained_kwh > MAX_TOTAL_RATIO * summary.mains or largest_kwh > MAX_APPLIANCE_RATIO * summary.mains:
        breakdown = ", ".join(f"{name} {kwh:,.2f}" for name, kwh in summary.by_appliance.items())
        raise NilmbenchError(
            f"The estimates sum to {explained_kwh:,.2f} kWh ({breakdown}), and the mains to only {summary.mains:,.2f} "
            f"kWh. This model does not suit this source, and nothing was written. {OVERRIDE_HINT}"
        )
