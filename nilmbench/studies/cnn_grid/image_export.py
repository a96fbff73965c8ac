"""Exports the images, for the report and for `save_images`."""

from collections.abc import Iterator, Sequence

import numpy as np
import pandas as pd

from nilmbench.core.names import make_slug
from nilmbench.evaluation.splits import SAME_HOUSE_TEST, TRAIN, TRANSFER_TEST
from nilmbench.studies.cnn_grid.config import SUBMETER_PROTOCOLS
from nilmbench.studies.cnn_grid.images import split_png_files
from nilmbench.studies.cnn_grid.task import MATCHED, ImageTask
from nilmbench.tasks.base import InputGetter

SAMPLES_PER_APPLIANCE = 8
PART_DIRECTORIES = {TRAIN: "train", SAME_HOUSE_TEST: "test", TRANSFER_TEST: "transfer"}


def build_image_details(tasks: Sequence[ImageTask], get: InputGetter) -> dict[str, pd.DataFrame]:
    """Return sample training images, and the run lengths under each protocol in `SUBMETER_PROTOCOLS`."""
    tasks_by_protocol = {task.protocol: task for task in tasks if task.protocol in SUBMETER_PROTOCOLS}
    details = {}
    for protocol, task in tasks_by_protocol.items():
        details["runs-equal" if protocol == "equal" else "runs"] = pd.DataFrame(get(task.images).metadata["runs"])
        if matched := task.get_extra_images(MATCHED):
            details["runs-matched"] = pd.DataFrame(get(matched).metadata["runs"])
    if tasks_by_protocol:
        details["sheet"] = _sample_training_images(next(iter(tasks_by_protocol.values())), get)
    return details


def _sample_training_images(task: ImageTask, get: InputGetter) -> pd.DataFrame:
    images = get(task.images)
    pngs = split_png_files(images)
    count_per_appliance = (images.arrays["parts"] == TRAIN).sum() // len(task.appliances)
    offsets = np.unique(np.linspace(0, count_per_appliance - 1, SAMPLES_PER_APPLIANCE).astype(int))
    return pd.DataFrame(
        {"appliance": name, "png": pngs[label * count_per_appliance + offset], "top": images.metadata["top"]}
        for label, name in enumerate(task.appliances)
        for offset in offsets
    )


def iter_image_files(tasks: Sequence[ImageTask], get: InputGetter) -> Iterator[tuple[str, bytes]]:
    """Yield the path within the sweep directory and the PNG file of every image."""
    for task in tasks:
        matched = task.get_extra_images(MATCHED) if task.protocol == "matched" else None
        images = get(matched or task.images)
        labels = images.arrays["y"]
        parts = np.full(len(labels), SAME_HOUSE_TEST) if matched else images.arrays["parts"]
        for index, (png, part, label) in enumerate(zip(split_png_files(images), parts, labels, strict=True)):
            if task.protocol in SUBMETER_PROTOCOLS:
                directory = f"{task.protocol}/{PART_DIRECTORIES[part]}/{label}-{make_slug(task.appliances[label])}"
            else:
                directory = f"blind-seed{task.seed}/{PART_DIRECTORIES[part]}"
            yield f"images/{directory}/{index:04}.png", png
