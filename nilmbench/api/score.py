"""`score`: evaluate external power predictions with the metrics of a sweep."""

import dataclasses
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Unpack

import numpy as np
import pandas as pd

from nilmbench.core.errors import NilmbenchError, build_unknown_name_error
from nilmbench.core.names import format_list
from nilmbench.core.timestamps import SECOND, UNBOUNDED_TIME_RANGE, format_time_range, parse_duration, parse_time_range
from nilmbench.core.workspace import PathLike, Workspace
from nilmbench.data.alignment import get_grid_period
from nilmbench.data.house import Channel, House
from nilmbench.data.store.parquet_store import Store
from nilmbench.evaluation.power_signal import Grid, PowerSignal
from nilmbench.evaluation.prediction_alignment import MAX_PERIOD_RATIO, ScoredRows, align_predictions
from nilmbench.evaluation.prediction_checks import is_copy_of_truth
from nilmbench.evaluation.scorers import EvaluationCase, PowerScorer, UserMetric, count_scored_rows, raise_above_standby
from nilmbench.ingestion.options import ReaderOptions, parse_reader_options
from nilmbench.ingestion.power_source import PowerSource, is_predict_output, read_predictions, read_truth
from nilmbench.ingestion.source import ReaderConfig
from nilmbench.ingestion.store_writer import create_conversion_directory
from nilmbench.sweeps.config_loader import load_config
from nilmbench.tasks.meter_selection import OnThresholds, get_appliance_meters, has_appliance
from nilmbench.tasks.user_metrics import resolve_user_metrics

# Every zone's offset is a multiple of a shorter period, so only from this one on can a zone displace a grid.
MIN_ZONED_PERIOD = 600 * SECOND


@dataclasses.dataclass(frozen=True)
class _GroundTruth:
    name: str
    house: House
    is_stored: bool
    has_timezone: bool
    notes: Sequence[str] = ()


def score(
    truth: object,
    predicted: object,
    *,
    model: str | None = None,
    period: str | float | None = None,
    on_watts: float | Mapping[str, float] | None = None,
    metrics: object = (),
    allow_missing: bool = False,
    truth_options: ReaderOptions | None = None,
    workspace: PathLike | None = None,
    store: PathLike | None = None,
    **reader_options: Unpack[ReaderOptions],
) -> pd.DataFrame:
    """Score each appliance's predicted watts against its submeter.

    Args:
        truth: A DataFrame or path that `convert` reads, a sweep's predictions file, or the name of a stored dataset.
            A stored house is scored over the time range of the predictions, and any other truth in full.
        predicted: A DataFrame or path that `convert` reads, the output of `predict`, or a sweep's predictions file.
        model: The one model to score from a sweep's predictions file. None scores all.
        period: The length of a scored row, such as "15min", or in seconds. None takes the coarser of the two spacings.
        on_watts: The power in W from which an appliance is on: one value for all, or by appliance.
        metrics: Custom metrics, as in a study.
        allow_missing: Count true rows without a prediction in `missing_rows` instead of rejecting them. It is implied
            for the unchanged output of `predict`.
        truth_options: The reader's options for `truth`.
        workspace: The workspace directory. Default: $NILMBENCH_WORKSPACE, else ./nilmbench-workspace.
        store: The store's directory or S3 URL. Default: $NILMBENCH_STORE, else the workspace's store.
        **reader_options: The reader's options for `predicted`. `house`, `timezone` and `date_order` apply to
            `truth` too.

    Returns:
        A row for each appliance, indexed by `appliance`, after `model` and `seed` if the predictions have several.
        `attrs["notes"]` lists what the reader skipped or assumed.

    Raises:
        NilmbenchError: If a source cannot be read, the two cannot be aligned, or the predictions fail a check.
    """
    options = parse_reader_options(reader_options)
    settings: dict[str, object] = {"metrics": metrics, "on_watts": on_watts if isinstance(on_watts, Mapping) else {}}
    if on_watts is not None and not isinstance(on_watts, Mapping):
        settings["default_on_watts"] = on_watts
    config: Any = load_config("disaggregate", settings)[1]
    thresholds = OnThresholds({} if "default_on_watts" in settings else config.on_watts, config.default_on_watts)
    custom_metrics = resolve_user_metrics(config.metrics)
    requested_period = parse_duration(period) if period else None
    allow_missing = allow_missing or is_predict_output(predicted)
    resolved_workspace = Workspace.from_paths(workspace, store)

    results: dict[tuple[str | None, int | None, str], dict[str, object]] = {}
    with create_conversion_directory(resolved_workspace) as temp_directory:
        sources = _select_house(read_predictions(predicted, options, temp_directory, model), truth, options.house)
        if options.house is None:
            options = dataclasses.replace(options, house=sources[0].key.house)
        ground_truth = _open_truth(truth, options, truth_options or {}, Store(resolved_workspace.store), temp_directory)
        thresholds.check_names(
            [ground_truth.house], [channel.name for source in sources for channel in source.house.submeters]
        )
        time_range = _get_time_range(predicted, sources, requested_period)
        for source in sources:
            for channel in _list_appliances(source, ground_truth):
                row_key = source.model, source.key.seed, channel.name
                if not has_appliance(ground_truth.house, channel.name):
                    results[row_key] = {"rows": 0, "remark": f"{ground_truth.name} has no submeter for it."}
                    continue
                rows = _select_rows(ground_truth, source, channel, time_range, requested_period)
                y_pred = align_predictions(source, channel, rows, allow_missing)
                threshold = thresholds.get_threshold(channel.name, rows.submeter.channels, rows.grid.period)
                results[row_key] = _score_rows(rows, y_pred, threshold, custom_metrics)
    scores = _build_frame(results)
    scores.attrs["notes"] = _collect_notes(ground_truth, sources, time_range)
    return scores


def _select_house(sources: list[PowerSource], truth: object, house: int | None) -> list[PowerSource]:
    name = sources[0].name
    if isinstance(truth, str):
        sources = [source for source in sources if source.key.dataset == truth.casefold()] or sources
    numbers = sorted({source.key.house for source in sources if source.key.house is not None})
    if house is not None and numbers:
        if house not in numbers:
            raise build_unknown_name_error(f"house in {name}", house, numbers)
        sources = [source for source in sources if source.key.house == house]
    elif len(numbers) > 1:
        raise NilmbenchError(f"{name} holds houses {format_list(list(map(str, numbers)))}. Choose one with --house.")
    datasets = sorted({source.key.dataset or "" for source in sources})
    if len(datasets) > 1:
        raise NilmbenchError(f"{name} holds the datasets {format_list(datasets)}. Name one of them as the truth.")
    return sources


def _open_truth(
    truth: object, options: ReaderConfig, truth_options: ReaderOptions, store: Store, temp_directory: Path
) -> _GroundTruth:
    """A string names a stored dataset if there is one of that name, or if it cannot be meant as a path."""
    if isinstance(truth, str):
        is_dataset = truth.casefold() in map(str.casefold, store.list_datasets())
        path = Path(truth).expanduser()
        if is_dataset or not (path.exists() or path.suffix or os.sep in truth):
            if truth_options:
                raise NilmbenchError(f"`truth_options` has no effect on the stored dataset '{truth}'.")
            house = store.get_house(truth, options.house)
            return _GroundTruth(str(house), house, is_stored=True, has_timezone=True)
    truth_config = parse_reader_options(truth_options)
    truth_config = dataclasses.replace(
        truth_config,
        house=options.house if truth_config.house is None else truth_config.house,
        timezone=truth_config.timezone or options.timezone,
        date_order=truth_config.date_order or options.date_order,
    )
    try:
        source = read_truth(truth, truth_config, temp_directory)
    except NilmbenchError as error:
        if "--" not in str(error):
            raise
        raise NilmbenchError(
            f"{error}\nThe truth takes the reader's options from --truth-layout FILE (`truth_options` in Python). "
            "Or convert it, and give the dataset's name."
        ) from None
    return _GroundTruth(source.name, source.house, False, source.has_timezone, source.house.notes)


def _get_time_range(predicted: object, sources: Sequence[PowerSource], period: int | None) -> tuple[int, int]:
    """Return [start, end) over all columns and seeds, so that none can shorten its own test."""
    if is_predict_output(predicted) and isinstance(predicted, pd.DataFrame | pd.Series):
        start, end = predicted.attrs["prediction"].get("span", (None, None))
        if start and end:  # it includes rows that `predict` declined at either end
            return parse_time_range(start, end)
    channels = [channel for source in sources for channel in source.house.channels]
    if period is None and all(channel.row_count == 1 for channel in channels):
        raise NilmbenchError(f"{sources[0].name} has one row, and so no spacing. Give its --period.")
    ends = [channel.parts[-1].end + (channel.period if channel.row_count > 1 else period or 1) for channel in channels]
    return min(channel.start for channel in channels), max(ends)


def _list_appliances(source: PowerSource, truth: _GroundTruth) -> list[Channel]:
    channels = source.house.submeters
    if not any(has_appliance(truth.house, channel.name) for channel in channels):
        predicted_names = format_list([channel.name for channel in channels]) or "none"
        true_names = format_list([channel.name for channel in truth.house.submeters], 30) or "none"
        notes = "".join(f" {note}" for note in truth.notes)
        raise NilmbenchError(
            f"No appliance of {source.name} ({predicted_names}) has a submeter with numbers in {truth.name} "
            f"({true_names}). Match them with --rename COLUMN=APPLIANCE.{source.format_notes()}{notes}"
        )
    return channels


def _select_rows(
    truth: _GroundTruth, source: PowerSource, channel: Channel, time_range: tuple[int, int], period: int | None
) -> ScoredRows:
    """Return the rows that a sweep would score: those with the submeter, and with the mains if there is one."""
    house, description = truth.house, f"{channel.name} of {truth.name}"
    if not truth.is_stored:
        time_range = UNBOUNDED_TIME_RANGE
    submeter = PowerSignal(
        house, get_appliance_meters(house, channel.name, sum_channels=True), truth.is_stored, time_range
    )
    grid = _choose_grid(submeter, PowerSignal(source.house, [channel], is_stored=False), period)
    _check_truth_grid(description, submeter, grid)
    start, end = time_range
    row_times, y_true = submeter.resample(grid, start, end)
    is_scored = row_times + grid.period <= end
    mains = None
    if any(meter.is_mains and not meter.disabled for meter in house.channels):
        mains = PowerSignal(house, house.get_mains(), truth.is_stored, time_range)
        is_scored &= np.isin(row_times, mains.resample(grid, start, end)[0])
    if not is_scored.any():
        raise NilmbenchError(
            f"{description} has no row of {grid.period / SECOND:g} s to score against {source.name}, which covers "
            f"{format_time_range(*source.house.time_range)} UTC. "
            f"The truth covers {format_time_range(*house.time_range)} UTC."
        )
    return ScoredRows(description, grid, row_times[is_scored], y_true[is_scored], submeter, mains, truth.has_timezone)


def _choose_grid(truth: PowerSignal, predictions: PowerSignal, period: int | None) -> Grid:
    """Return the grid of the coarser side. Its origin is kept, so that hours in a zone at +05:30 stay whole."""
    if len(predictions.times) == 1 and period:
        return Grid(period, int(predictions.times[0] % period))
    if predictions.grid and (not truth.grid or predictions.period >= truth.period):
        multiple = max(1, round(truth.period / predictions.period))
        grid = Grid(multiple * predictions.period, predictions.grid.origin)
    elif truth.grid and truth.period >= predictions.period:
        grid = truth.grid
    else:
        grid = Grid(get_grid_period([*truth.channels, *predictions.channels]))
    if period is None and predictions.grid and truth.grid and not truth.holds_samples:
        return predictions.grid.find_common_grid(truth.grid) or grid
    if period is None or period == grid.period:
        return grid
    return Grid(period, grid.origin if grid.period >= MIN_ZONED_PERIOD else 0)


def _check_truth_grid(description: str, truth: PowerSignal, grid: Grid) -> None:
    """Reject a grid whose rows would split the truth's intervals."""
    if truth.fills_gaps or len(truth.times) < 2:
        return
    if truth.period > grid.period * (1 if truth.grid else MAX_PERIOD_RATIO):
        raise NilmbenchError(
            f"{description} has a reading every {truth.period / SECOND:g} s, so it cannot be scored at "
            f"period={grid.period / SECOND:g}s. Give a longer --period."
        )
    if not truth.grid or truth.grid.is_subdivision_of(grid):
        return
    is_multiple = grid.period % truth.period == 0
    is_split = truth.period >= MIN_ZONED_PERIOD if is_multiple else not truth.holds_samples
    if is_split:
        raise NilmbenchError(
            f"{description} has a reading {truth.grid}, and the scored rows are {grid}, so the readings cross the "
            "edges of the rows. Give a --period that both spacings divide, or check --timezone."
        )


def _score_rows(
    rows: ScoredRows, y_pred: np.ndarray, on_watts: float, custom_metrics: Sequence[UserMetric]
) -> dict[str, object]:
    is_predicted = ~np.isnan(y_pred)
    row_times, y_true = rows.times[is_predicted], rows.y_true[is_predicted]
    on_watts = raise_above_standby(rows.y_true, on_watts)
    scorer = PowerScorer(
        case=EvaluationCase("", "", "", 0, rows.grid.period / SECOND, "", ""),
        parts=("",),
        appliance=rows.description,
        column_index=0,
        on_watts=on_watts,
        read=lambda: (row_times, y_true),
    )
    result = scorer.score({"": y_pred[is_predicted, None]}, custom_metrics)
    if "error" in result.values:
        raise NilmbenchError(result.values["error"])
    counts = count_scored_rows(y_true, on_watts)
    missing_count = len(y_pred) - len(y_true)
    remarks = [counts["remark"]]
    if missing_count:
        remarks.append(f"{missing_count:,} of its {len(y_pred):,} rows have no prediction, and are not scored.")
    if is_copy_of_truth(rows.y_true, y_pred):
        remarks.append("The predictions equal the truth.")
    counts["remark"] = " ".join(filter(None, remarks)) or None
    alignment = {"period": rows.grid.period / SECOND, "missing_rows": missing_count}
    return result.values | result.user_scores | {"on_watts": on_watts} | alignment | counts


def _build_frame(results: Mapping[tuple[str | None, int | None, str], dict[str, object]]) -> pd.DataFrame:
    columns = max(results.values(), key=len)
    index = pd.MultiIndex.from_tuples(list(results), names=["model", "seed", "appliance"])
    constant_levels = [level for level in ("model", "seed") if index.get_level_values(level).nunique() <= 1]
    frame = pd.DataFrame(list(results.values()), index.droplevel(constant_levels), list(columns))
    return frame.fillna({"missing_rows": 0, "on_rows": 0}).astype({"missing_rows": int, "on_rows": int})


def _collect_notes(truth: _GroundTruth, sources: Sequence[PowerSource], time_range: tuple[int, int]) -> list[str]:
    notes = [f"Truth: {note}" for note in truth.notes]
    notes += [f"Predictions: {note}" for source in sources for note in source.house.notes]
    if truth.is_stored:
        notes.append(
            f"The predictions cover {format_time_range(*time_range)} UTC, and {truth.name} covers "
            f"{format_time_range(*truth.house.time_range)} UTC. Only the overlap is scored."
        )
    return list(dict.fromkeys(notes))
