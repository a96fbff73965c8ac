"""Figures of the CNN study: sample images, confusion matrices and learning curves."""

from functools import partial
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from nilmbench.models.vision.rasterization import IMAGE_SIZE, from_png
from nilmbench.reporting.elements import Figure
from nilmbench.reporting.figures import add_legend, create_panels, get_series_style
from nilmbench.reporting.result_tables import filter_rows
from nilmbench.results.sweep_directory import SweepDirectory
from nilmbench.studies.cnn_grid.models import STATISTICS_MODEL

if TYPE_CHECKING:
    from matplotlib.figure import Figure as Canvas

BORDER_PIXELS = 6
BORDER_GREY = 215


def build_cnn_figures(sweep: SweepDirectory, results: pd.DataFrame, headline_results: pd.DataFrame) -> list[Figure]:
    """Return the figures for the `results` of the main protocol and the `headline_results` of its leading model."""
    appliances, seeds = sweep.config["appliances"], sweep.config["seeds"]
    seed_note = f" Seed {seeds[0]} only; the tables show means over all seeds." if len(seeds) > 1 else ""
    figures = []
    samples = sweep.read_detail("sheet")
    if len(samples):
        note = f"Evenly spaced through the training part. Each spans 0 to {samples['top'].iloc[0]:,.0f} W."
        height = 0.3 + 0.78 * len(appliances)
        figures.append(Figure("images", "Training images", partial(_plot_samples, samples), height, note))

    statistics_results = filter_rows(results, model=STATISTICS_MODEL)
    compared = pd.concat([results[results["selected"]][:1], headline_results[:1], statistics_results[:1]])
    compared = compared[compared["error"].isna()].drop_duplicates("id")
    if len(compared):
        draw = partial(_plot_confusion_matrices, compared, sweep.read_detail("appliances"), appliances)
        note = f"Under “{compared['protocol'].iloc[0]}”.{seed_note}"
        figures.append(Figure("confusion", "Confusion matrices on the test images", draw, 3.2, note))

    heads = (results if len(results) else sweep.results).dropna(subset="head")
    heads = heads[heads["error"].isna() & (heads["seed"] == seeds[0])]
    if len(heads):
        longest_trained = heads[heads["epochs"] == heads["epochs"].max()]
        draw = partial(_plot_learning_curves, longest_trained, sweep.read_detail("curves"))
        note = f"Solid: validation. Dotted: training.{seed_note}"
        figures.append(Figure("curves", "Learning curves", draw, 4.6, note))
    return figures


def _plot_samples(samples: pd.DataFrame, canvas: Canvas) -> None:
    padding = ((BORDER_PIXELS, BORDER_PIXELS), (BORDER_PIXELS, BORDER_PIXELS), (0, 0))
    strips = {}
    for appliance, rows in samples.groupby("appliance", sort=False):
        images = [np.pad(from_png(png), padding, constant_values=BORDER_GREY) for png in rows["png"]]
        strips[str(appliance)] = np.hstack(images)
    axes = canvas.subplots()
    axes.imshow(np.vstack(list(strips.values())))
    axes.set_yticks((np.arange(len(strips)) + 0.5) * (IMAGE_SIZE + 2 * BORDER_PIXELS), list(strips))
    axes.set_xticks([])
    axes.spines[:].set_visible(False)


def _plot_confusion_matrices(results: pd.DataFrame, details: pd.DataFrame, names: list[str], canvas: Canvas) -> None:
    panels = create_panels(canvas, len(results), 3, sharey=True)
    for axes, result in zip(panels, results.to_dict("records"), strict=True):
        frame = filter_rows(details, id=result["id"]).pivot(index="appliance", columns="predicted", values="images")
        counts = frame.reindex(index=names, columns=names).fillna(0).to_numpy(int)
        axes.imshow(counts, "Blues", vmin=0)
        for row, column in np.argwhere(counts):
            colour = "white" if counts[row, column] > counts.max() / 2 else "black"
            axes.text(column, row, counts[row, column], ha="center", va="center", color=colour)
        axes.set_xticks(range(len(names)), names, rotation=40, ha="right")
        axes.set_yticks(range(len(names)), names)
        axes.set(title=result["name"].replace(", head", ",\nhead"), xlabel="Predicted")
    panels[0].set_ylabel("True")


def _plot_learning_curves(results: pd.DataFrame, curves: pd.DataFrame, canvas: Canvas) -> None:
    backbones = results["backbone"].unique()
    panels = canvas.subplots(2, len(backbones), squeeze=False, sharex=True, sharey="row")
    for column, backbone in zip(panels.T, backbones, strict=True):
        for index, result in enumerate(filter_rows(results, backbone=backbone).to_dict("records")):
            history = filter_rows(curves, id=result["id"])
            colour = get_series_style(index)["color"]
            label = ", ".join(result["name"].split(", ")[1:-1])  # without the backbone and the epochs
            for axes, metric in zip(column, ("accuracy", "loss"), strict=True):
                axes.plot(history["epoch"], history[f"val_{metric}"], color=colour, label=label)
                axes.plot(history["epoch"], history[metric], color=colour, linestyle=":", linewidth=1)
        column[0].set_title(backbone)
        column[1].set_xlabel("Epoch")
    panels[0, 0].set_ylabel("Accuracy")
    panels[1, 0].set_ylabel("Loss")
    add_legend(canvas, panels[0, 0])
