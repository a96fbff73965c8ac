"""Runs of mains readings as images, and the summary statistics of the baseline that uses no image."""

import io
from collections.abc import Iterable, Iterator

import numpy as np

IMAGE_SIZE = 300


def render_images(runs: Iterable[np.ndarray], top: float, width: int | None = None) -> Iterator[np.ndarray]:
    """Yield a line plot without axes for each run, as uint8 (IMAGE_SIZE, IMAGE_SIZE, 3).

    Args:
        runs: Watts, each of shape (rows,).
        top: The watts at the top edge. The bottom edge is 0 W.
        width: The number of rows that spans the image. By default each run is scaled to span it.
    """
    import matplotlib.style
    from matplotlib.backends.backend_agg import FigureCanvasAgg
    from matplotlib.figure import Figure

    with matplotlib.style.context("default"):  # a user's own style must not change the images
        canvas = FigureCanvasAgg(Figure((3, 3), dpi=IMAGE_SIZE / 3))
        axes = canvas.figure.add_axes((0.02, 0.02, 0.96, 0.96), ylim=(0, top))
        axes.set_axis_off()
        (line,) = axes.plot([], [], color="#1f77b4", linewidth=1.5)
        for run in runs:
            line.set_data(np.arange(len(run)), run)
            axes.set_xlim(0, max(1, (width or len(run)) - 1))
            canvas.draw()
            yield np.array(canvas.buffer_rgba())[..., :3]


def to_png(image: np.ndarray) -> bytes:
    """Encode a uint8 RGB image as PNG."""
    from PIL import Image

    buffer = io.BytesIO()
    Image.fromarray(image).save(buffer, "png", compress_level=3)
    return buffer.getvalue()


def from_png(content: bytes) -> np.ndarray:
    """Decode the result of `to_png`."""
    from PIL import Image

    return np.asarray(Image.open(io.BytesIO(content)))


def compute_summary_statistics(run: np.ndarray) -> list[float]:
    """Return nine statistics of `run`. Its length is excluded: it leaks the class, and no image shows it."""
    changes = np.abs(np.diff(run, append=run[-1]))
    return [run.mean(), run.std(), *np.quantile(run, [0, 0.25, 0.5, 0.75, 1]), changes.mean(), changes.max()]
