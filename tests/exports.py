"""A simulated house, helpers that write it as devices export it, and checks of what `convert` stores or rejects."""

import re
import shlex

import numpy as np
import pandas as pd
import pytest
import typer

import nilmbench
from nilmbench import NilmbenchError, cli


def make_house(seed=0, rows=120, period="60s", start="2024-03-14"):
    rng = np.random.default_rng(seed)
    index = pd.date_range(start, periods=rows, freq=period, tz="UTC", name="time").as_unit("ns")
    fridge = ((np.arange(rows) + 7 * seed) % 47 < 18) * rng.integers(85, 95, rows)
    kettle = 2400 * ((np.arange(rows) + seed) % 29 > 25)
    mains = fridge + kettle + rng.integers(300, 340, rows) / 2
    return pd.DataFrame({"mains": mains, "fridge": fridge, "kettle": kettle}, index, dtype=float)


def to_long_format(frame, key="sensor", value="value"):
    return frame.reset_index().melt("time", var_name=key, value_name=value).set_index("time")


def split_by_meter(frame, path_template, column="power", **other_columns):
    """Return one table per meter, by the path that `path_template` gives for its name."""
    return {path_template.format(name): frame[name].rename(column).to_frame().assign(**other_columns) for name in frame}


def write_files(directory, files):
    """Write `files`, a mapping from relative path to text, or to a frame for a CSV or Parquet file."""
    for name, content in files.items():
        path = directory / name
        path.parent.mkdir(parents=True, exist_ok=True)
        if isinstance(content, str):
            path.write_text(content)
        elif ".parquet" in name:
            pd.DataFrame(content).to_parquet(path)
        else:
            content.to_csv(path)
    return directory


def get_error_message(source, **options):
    """Return the error message of `convert`, after checking that a suggested command cannot run unedited."""
    with pytest.raises(NilmbenchError) as error:
        nilmbench.convert(source, name="d", **options)
    last_line = str(error.value).splitlines()[-1].strip()
    if last_line.startswith("nilmbench convert "):
        assert re.search(r"<[A-Z]+>", last_line)
        with pytest.raises((NilmbenchError, typer.BadParameter)):
            typer.main.get_command(cli.app).main(shlex.split(last_line)[1:], standalone_mode=False)
    return str(error.value)


def convert_with_required_options(source, **options):
    """Convert `source` as dataset `d`. Without `options`, it must fail with a message that names them: return it."""
    message = get_error_message(source) if options else ""
    for option in options:
        assert f"--{option.replace('_', '-')}" in message
    nilmbench.convert(source, name="d", replace=True, **options)
    return message


def load_stored(house=None, period=None, **load_options):
    """Load dataset `d`, with the mains as "mains" and each other channel named by its appliance type."""
    from nilmbench.core.workspace import Workspace
    from nilmbench.data.store.parquet_store import Store

    channels = Store(Workspace.from_paths(load_options.get("workspace")).store).get_house("d", house).channels
    names = {
        channel.name: "mains" if channel.is_mains else channel.appliance for channel in channels if not channel.disabled
    }
    return nilmbench.load("d", house, list(names), period=period, **load_options).rename(columns=names)


def assert_readings_equal(actual, expected):
    pd.testing.assert_frame_equal(actual, expected, check_freq=False, check_like=True, rtol=0, atol=1e-3)
