"""`demo`: simulate a house, convert it, and run a small sweep on it."""

import dataclasses
import tempfile
from collections.abc import Iterator, Mapping

from nilmbench.api.convert import convert
from nilmbench.api.sweep import sweep
from nilmbench.core.workspace import PathLike, Workspace
from nilmbench.data.simulation import simulate
from nilmbench.sweeps.pipeline import Sweep

SMALL_GRID = {"backbones": "mobilenet_v2", "optimizers": "adam", "epochs": [5, 20], "images": [30, 10]}


@dataclasses.dataclass(frozen=True)
class _Demo:
    """A study, the simulated house that it runs on, and the config overrides that keep the sweep small."""

    study: str
    layout: str
    days: int
    channel_count: int
    overrides: Mapping[str, object]


OPM_DEMO = _Demo("redd-opm", "redd", days=2, channel_count=11, overrides={"thresholds": [0, 10, 25, 50]})
CNN_DEMO = _Demo(
    "cnn-grid",
    "ukdale",
    days=30,
    channel_count=12,
    overrides=SMALL_GRID | {"train": None, "test": None, "protocols": "paper"},
)


def run_demo(workspace: PathLike | None, cnn: bool, replace: bool = False) -> Iterator[Sweep]:
    """Run the demo studies on simulated houses, into the workspace's results/demo-STUDY.

    Args:
        workspace: The workspace directory. None uses the default.
        cnn: Also run the CNN study, after the OPM study.
        replace: Overwrite files in the output directories that nilmbench did not write.

    Yields:
        Each sweep as it finishes.

    Raises:
        NilmbenchError: If a conversion or a sweep fails.
    """
    root = Workspace.from_paths(workspace).root
    for demo in [OPM_DEMO, CNN_DEMO] if cnn else [OPM_DEMO]:
        with tempfile.TemporaryDirectory() as temp_directory:
            source = simulate(temp_directory, layout=demo.layout, days=demo.days, channels=demo.channel_count)
            dataset = convert(source, name=f"demo-{demo.layout}", workspace=root).name
        output_directory = root / "results" / f"demo-{demo.study}"
        yield sweep(demo.study, dataset, set=demo.overrides, workspace=root, out=output_directory, replace=replace)
