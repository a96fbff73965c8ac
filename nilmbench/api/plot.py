"""`plot`: predicted against true power, for any model, test house and day of a sweep."""

import functools
from collections.abc import Mapping, Sequence
from pathlib import Path

from nilmbench.core.config_types import ensure_list, match_choice
from nilmbench.core.errors import NilmbenchError
from nilmbench.core.output_directory import OutputDirectory
from nilmbench.core.timestamps import SECOND, TimestampLike, format_time_range, parse_duration, parse_timestamp
from nilmbench.core.workspace import PathLike
from nilmbench.reporting.elements import Figure
from nilmbench.reporting.figures import render_figure
from nilmbench.results.migration import read_sweep
from nilmbench.studies.disaggregate.figures import DAY, find_busiest_start, get_figure_height, plot_power
from nilmbench.studies.disaggregate.stored_predictions import TRUTH, StoredPredictions, list_stored_predictions


def plot(
    folder: PathLike,
    out: PathLike,
    *,
    model: str | Sequence[str] | None = None,
    day: TimestampLike = None,
    dataset: str | None = None,
    house: int | None = None,
    task: str | None = None,
    period: str | float | None = None,
    seed: int | None = None,
    replace: bool = False,
) -> Path:
    """Plot one day of a sweep's predicted and true power.

    `dataset`, `house`, `task` and `period` select the test set, and are needed only if the sweep has several.

    Args:
        folder: The sweep's directory.
        out: The output path, which ends in .png or .pdf.
        model: The names of the models to plot. Default: the two with the lowest MAE.
        day: The UTC date to plot. Default: the day with the highest consumption.
        dataset: The test house's dataset.
        house: The test house's number.
        task: The task's name.
        period: The sampling period: a duration such as "60s", or a number of seconds.
        seed: The seed of the predictions. Default: the sweep's first.
        replace: Overwrite a file at `out` that nilmbench did not write.

    Returns:
        The path of the figure.

    Raises:
        NilmbenchError: If the sweep has no power predictions, the selection matches none or several test sets, `day`
            has no test rows, or `out` cannot be written.
    """
    path = Path(out).expanduser()
    sweep = read_sweep(Path(folder).expanduser())
    file_format = path.suffix.lower().lstrip(".")
    if file_format not in ("png", "pdf"):
        raise NilmbenchError(f"Cannot write {path}. End its name with .png or .pdf.")
    if "mae" not in sweep.results:
        raise NilmbenchError(f"{folder} is a sweep of {sweep.provenance.study}, whose models give no watts.")
    filters = {"dataset": dataset, "house": house, "task": task, "period": period and parse_duration(period) / SECOND}
    seeds = sweep.config["seeds"]
    selected_seed = seeds[0] if seed is None else match_choice("seed", seeds, seed)
    predictions = _select_predictions(list_stored_predictions(sweep, selected_seed), filters)
    model_names = [match_choice("model", predictions.models, name) for name in ensure_list(model)]
    watts = predictions.read(model_names or predictions.models[:2])

    total_true_watts = sum(frame[TRUTH].fillna(0) for frame in watts.values())
    start = parse_timestamp(day) if day else find_busiest_start(total_true_watts, DAY)
    times = next(iter(watts.values())).index
    if not ((times >= start) & (times < start + DAY)).any():
        raise NilmbenchError(
            f"{predictions.title} has no test rows on {day}. They span {format_time_range(times[0], times[-1])}."
        )
    draw_figure = functools.partial(plot_power, watts, dict.fromkeys(watts, start), DAY, predictions.period)
    figure = Figure("", "", draw_figure, get_figure_height(predictions))
    content = render_figure(figure, sweep.provenance.is_simulated, [file_format])[file_format]
    OutputDirectory(path.parent, "plot", replace).write_files({path.name: content})
    return path


def _select_predictions(candidates: list[StoredPredictions], filters: Mapping[str, object]) -> StoredPredictions:
    """Return the one candidate whose attributes match each filter that is not None."""
    for key, value in filters.items():
        if value is not None:
            matched_value = match_choice(key, dict.fromkeys(getattr(candidate, key) for candidate in candidates), value)
            candidates = [candidate for candidate in candidates if getattr(candidate, key) == matched_value]
    if len(candidates) > 1:
        options = ", ".join(
            f"--{key}" for key in filters if len({getattr(candidate, key) for candidate in candidates}) > 1
        )
        raise NilmbenchError(f"Choose with {options} among: {'; '.join(candidate.title for candidate in candidates)}.")
    return candidates[0]
