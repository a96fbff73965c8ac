"""Run a NILMTK `Disaggregator`, in the worker process or as a script in the interpreter that `python:` names.

This module therefore imports nothing of nilmbench, and uses only what old releases of Python, NumPy and pandas have.
"""

import hashlib
import importlib
import json
import os
import queue
import random
import sys
import threading
import time
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import TextIO

import numpy as np
import pandas as pd

INPUT_FILE = "inputs.npz"
OUTPUT_FILE = "predictions.npy"
ACCESSES_MODULE = "nilmbench_subprocess_accesses"  # the name of subprocess_accesses.py in the subprocess


class DisaggregatorDriver:
    """Fits one disaggregator, `constructor(params)`, for each group of appliances.

    `arrays` holds `times` (nanoseconds), `houses` and `mains`, of shape (rows,); for `fit`, also `watts`, of shape
    (rows, appliances).
    """

    def __init__(self, constructor: Callable) -> None:
        self.constructor = constructor
        self.fitted_groups: list = []  # (disaggregator, appliance names) pairs

    def fit(self, arrays: dict, appliances: list, params: dict, seed: int) -> None:
        _set_global_seeds(seed)
        # Without these parameters, nilmtk-contrib standardises any mains with a mean of 1,800 W and a deviation of 600.
        mains = arrays["mains"].astype(float)
        scaling_params = {"mains_mean": float(mains.mean()), "mains_std": float(mains.std()) or 1.0}
        model = self.constructor({"seed": seed, **scaling_params, **params})
        submeters = [
            (name, _build_house_frames(arrays, arrays["watts"][:, column])) for column, name in enumerate(appliances)
        ]
        model.partial_fit(_build_house_frames(arrays, arrays["mains"]), submeters)
        self.fitted_groups.append((model, appliances))

    def predict(self, arrays: dict) -> np.ndarray:
        """Return watts of shape (rows, appliances), with the appliances in the order in which they were fitted."""
        columns = []
        for model, appliances in self.fitted_groups:
            mains_frames = _build_house_frames(arrays, arrays["mains"])
            row_counts = [len(frame) for frame in mains_frames]
            frames = list(model.disaggregate_chunk(mains_frames))
            if len(frames) != len(row_counts):
                raise ValueError(f"disaggregate_chunk returned {len(frames)} frames; expected {len(row_counts)}.")
            for name in appliances:
                chunks = [_extract_column(frame, name, row_count) for frame, row_count in zip(frames, row_counts)]
                columns.append(np.concatenate(chunks))
        return np.column_stack(columns)


def _set_global_seeds(seed: int) -> None:
    random.seed(seed)
    np.random.seed(seed)
    if "torch" in sys.modules:
        sys.modules["torch"].manual_seed(seed)
    if hasattr(getattr(sys.modules.get("keras"), "utils", None), "set_random_seed"):
        sys.modules["keras"].utils.set_random_seed(seed)


def _build_house_frames(arrays: dict, watts: np.ndarray) -> list:
    """Return one DataFrame for each house, without rows for gaps, as NILMTK's API passes them."""
    columns = pd.MultiIndex.from_tuples([("power", "active")], names=["physical_quantity", "type"])
    index = pd.DatetimeIndex(arrays["times"].astype("datetime64[ns]"), tz="UTC")
    edges = [0, *(np.flatnonzero(np.diff(arrays["houses"])) + 1), len(index)]
    frame = pd.DataFrame(np.array(watts, np.float32), index, columns)
    return [frame.iloc[start:stop].copy() for start, stop in zip(edges, edges[1:])]


def _extract_column(frame: pd.DataFrame, name: str, row_count: int) -> np.ndarray:
    if name not in frame:
        raise ValueError(f"disaggregate_chunk returned no column '{name}', only {list(frame)}.")
    if len(frame) < row_count:
        raise ValueError(f"disaggregate_chunk returned {len(frame):,} rows; expected {row_count:,}.")
    return np.asarray(frame[name], np.float32).reshape(len(frame))[:row_count]  # some pad the end to a whole window


def _import_disaggregator(reference: str) -> type:
    module_name, _, class_name = reference.rpartition(":" if ":" in reference else ".")
    model_class = getattr(importlib.import_module(module_name), class_name)
    if not (hasattr(model_class, "partial_fit") and hasattr(model_class, "disaggregate_chunk")):
        raise TypeError(f"{class_name} is not a NILMTK Disaggregator: it lacks partial_fit or disaggregate_chunk.")
    return model_class


def _hash_environment(model_class: type) -> str:
    """Hash the installed versions, and the source files of the class's packages and of all uninstalled modules."""
    from importlib import metadata

    versions = sorted(f"{package.metadata['Name']} {package.version}" for package in metadata.distributions())
    digest = hashlib.sha256(json.dumps([sys.version, versions]).encode())
    for path in filter(Path.is_file, _list_source_files(model_class)):
        digest.update(hashlib.sha256(path.read_bytes()).digest())
    return digest.hexdigest()


def _list_source_files(model_class: type) -> list:
    package_names = {base.__module__.partition(".")[0] for base in model_class.__mro__}
    for name, module in list(sys.modules.items()):
        path = Path(getattr(module, "__dict__", {}).get("__file__") or "")
        if path.is_absolute() and "-packages" not in str(path) and Path(os.__file__).parent not in path.parents:
            package_names.add(name.partition(".")[0])
    paths: list = []
    for name in sorted(package_names - {"__main__", "__mp_main__"}):
        attributes = getattr(sys.modules.get(name), "__dict__", {})
        directories = attributes.get("__path__", ())
        package_files = sorted(path for directory in directories for path in Path(directory).rglob("*.py"))
        paths += package_files or [Path(attributes.get("__file__") or "")]
    return paths


def _read_requests(requests: queue.Queue) -> None:
    """Queue the requests on stdin, and exit at its end. So this process ends with its trial, even during training."""
    with os.fdopen(os.dup(0)) as lines:
        for line in lines:
            requests.put(json.loads(line))
    sys.stdout.flush()
    os._exit(0)


def _serve_requests(reference: str, directory: Path, reply_stream: TextIO) -> None:
    """Reply to each line of JSON with a line of JSON. Arrays are exchanged through files in `directory`."""
    accesses = importlib.import_module(ACCESSES_MODULE)
    accesses.install_hooks()
    requests: queue.Queue = queue.Queue()
    threading.Thread(target=_read_requests, args=(requests,), daemon=True).start()
    driver = None
    while True:
        request = requests.get()
        action = request.pop("action")
        reply: dict = {}
        try:
            if driver is None:
                model_class = _import_disaggregator(reference)
                driver = DisaggregatorDriver(model_class)
            if action == "describe":
                reply["environment"] = _hash_environment(model_class)
            elif action != "load":
                reply["seconds"] = _run_method(getattr(driver, action), request, directory)
        except (Exception, SystemExit) as error:
            reply = {"error": f"{type(error).__name__}: {error}", "traceback": traceback.format_exc()}
        reply["accesses"] = accesses.pop_accesses()
        print(json.dumps(reply), file=reply_stream, flush=True)


def _run_method(method: Callable, arguments: dict, directory: Path) -> float:
    """Call the driver's `fit` or `predict` on INPUT_FILE, write OUTPUT_FILE, and return the CPU seconds."""
    start_seconds = time.process_time()
    with np.load(directory / INPUT_FILE) as arrays:
        predictions = method(dict(arrays), **arguments)
    np.save(directory / OUTPUT_FILE, np.zeros(0) if predictions is None else predictions)
    return time.process_time() - start_seconds


if __name__ == "__main__":
    _serve_requests(sys.argv[1], Path(sys.argv[2]), os.fdopen(int(sys.argv[3]), "w"))
