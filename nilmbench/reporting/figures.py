"""Renders figures as PNG and PDF in one style, with plotting helpers for the studies."""

import contextlib
import io
import math
import warnings
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any
from unittest import mock

from nilmbench.reporting.elements import Figure

if TYPE_CHECKING:
    import matplotlib.figure
    from matplotlib.axes import Axes

# The Okabe-Ito palette, which stays distinct under the common types of colour blindness.
COLOURS = ["#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000", "#999999"]
MARKERS = "osD^vPX*"
WIDTH_INCHES = 7.0
MAX_HORIZONTAL_LABEL_CHARACTERS = 70  # tick labels that are longer in total are rotated
LEGEND_LINE_CHARACTERS = 100
LEGEND_HANDLE_CHARACTERS = 8
STYLE = {
    "font.size": 9,
    "axes.titlesize": 9,
    "axes.titley": 1.0,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "legend.frameon": False,
    "lines.linewidth": 1.3,
    "lines.markersize": 3.5,
    "pdf.fonttype": 42,  # journals reject Type 3 fonts
    "text.parse_math": False,  # an appliance name may contain $
}


def render_figure(figure: Figure, simulated: bool, formats: Sequence[str] = ("png", "pdf")) -> dict[str, bytes]:
    """Return the file content of `figure` in each of `formats`. If `simulated`, it is labelled "Simulated data"."""
    import matplotlib
    import matplotlib.figure
    import matplotlib.rcsetup
    from matplotlib.backends.backend_agg import FigureCanvasAgg

    style: Any = STYLE | {"axes.prop_cycle": matplotlib.rcsetup.cycler(color=COLOURS)}
    with matplotlib.rc_context(style), warnings.catch_warnings(action="ignore"), _drop_font_layout_tables():
        canvas = matplotlib.figure.Figure((WIDTH_INCHES, figure.height), dpi=150, layout="constrained")
        FigureCanvasAgg(canvas)
        figure.draw(canvas)
        if simulated:
            canvas.suptitle("Simulated data", x=0.99, ha="right", color=COLOURS[1], fontsize=9)
        canvas.get_layout_engine().execute(canvas)  # type: ignore[union-attr]
        canvas.set_layout_engine(None)  # otherwise each format repeats the layout, and draws twice
        contents = {}
        for file_format in formats:
            buffer = io.BytesIO()
            canvas.savefig(buffer, format=file_format)
            contents[file_format] = buffer.getvalue()
    return contents


def _drop_font_layout_tables() -> contextlib.AbstractContextManager[object]:
    """Omit the OpenType layout tables from embedded fonts.

    A PDF's text is already laid out, and subsetting these tables takes longer than drawing the figure.
    """
    from fontTools import subset

    class SubsetOptions(subset.Options):
        def __init__(self, **options: object) -> None:
            super().__init__(**options)
            self.drop_tables: list[str] = [*self.drop_tables, "GDEF", "GPOS", "GSUB", "MATH", "kern"]

    return mock.patch.object(subset, "Options", SubsetOptions)


def create_panels(canvas: matplotlib.figure.Figure, count: int, columns: int, **options: Any) -> list[Axes]:
    """Return `count` axes in rows of up to `columns`. `options` are passed to `Figure.subplots`."""
    columns = min(columns, count)
    panels = list(canvas.subplots(math.ceil(count / columns), columns, squeeze=False, **options).flat)
    for unused_index in range(count, len(panels)):
        panels[unused_index].remove()
        panels[unused_index - columns].tick_params(labelbottom=True)
    return panels[:count]


def get_series_style(index: int) -> dict[str, Any]:
    """Return the `color` and `marker` keywords of a series. The marker distinguishes it in greyscale."""
    cycle_index, colour_index = divmod(index, len(COLOURS))
    return {"color": COLOURS[colour_index], "marker": MARKERS[(index + cycle_index) % len(MARKERS)]}


def plot_grouped_bars(axes: Axes, groups: Sequence[str], series: dict[str, Sequence[float]]) -> None:
    """Draw one bar for each series in each group. `series` maps a legend label to one value per group."""
    bar_width = 0.8 / len(series)
    for index, (label, values) in enumerate(series.items()):
        positions = [group_index - 0.4 + bar_width * (index + 0.5) for group_index in range(len(groups))]
        axes.bar(positions, values, bar_width, label=label, color=get_series_style(index)["color"])
    if sum(map(len, groups)) > MAX_HORIZONTAL_LABEL_CHARACTERS:
        axes.set_xticks(range(len(groups)), groups, rotation=30, ha="right")
    else:
        axes.set_xticks(range(len(groups)), groups, rotation=0, ha="center")


def format_date_axis(axes: Axes) -> None:
    """Label the x axis with concise dates."""
    from matplotlib import dates

    locator = dates.AutoDateLocator()
    axes.xaxis.set_major_locator(locator)
    axes.xaxis.set_major_formatter(dates.ConciseDateFormatter(locator))


def add_legend(canvas: matplotlib.figure.Figure, axes: Axes) -> None:
    """Add one legend below all panels, with the entries of `axes`."""
    handles, labels = axes.get_legend_handles_labels()
    entry_characters = max(map(len, labels), default=0) + LEGEND_HANDLE_CHARACTERS
    column_count = max(1, min(len(labels), LEGEND_LINE_CHARACTERS // entry_characters))
    canvas.legend(handles, labels, loc="outside lower center", ncols=column_count)
