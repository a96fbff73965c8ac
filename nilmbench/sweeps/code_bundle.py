"""Copies the user's models and metrics into the sweep directory, so that it can be repeated without the originals."""

import dataclasses
import json
from pathlib import Path
from typing import Any, Self

import xxhash

from nilmbench.core.names import make_slug
from nilmbench.models.adapters.prediction_file import resolve_entry_keys
from nilmbench.models.config import ModelEntry, is_builtin, is_primitive
from nilmbench.plugins.import_graph import collect_imported_sources
from nilmbench.plugins.loader import (
    PICKLE_SUFFIX,
    PackedObject,
    is_pickled,
    load_user_object,
    locate_object,
    pack_object,
)
from nilmbench.tasks.config import BaseStudyConfig, MetricEntry

CODE_DIRECTORY = "code"


@dataclasses.dataclass
class CodeBundle:
    """The user's files, and the config entries that refer to them. Paths are relative to the sweep directory."""

    config_entries: dict[str, list[object]]  # the values of `models` and `metrics` in config.yaml
    files: dict[str, bytes]

    @classmethod
    def from_config(cls, config: BaseStudyConfig) -> Self:
        """Collect the sources, pickles and prediction files that the config's models and metrics need."""
        bundle = cls({}, {})
        bundle.config_entries["models"] = [
            entry if isinstance(entry, str) else bundle._add_model(entry) for entry in config.models
        ]
        bundle.config_entries["metrics"] = [bundle._add_metric(entry) for entry in config.metrics]
        return bundle

    def _add_model(self, entry: ModelEntry) -> dict[str, object]:
        values = entry.model_dump(exclude_unset=True, exclude_none=True, exclude={"use", "params", "grid"})
        if entry.predictions:
            values |= resolve_entry_keys(entry)
            layout = values["reader"].get("layout")
            if layout and Path(layout).is_file():
                values["reader"] = values["reader"] | {"layout": self._add_file(Path(layout))}
            return values | {"predictions": self._add_file(Path(entry.predictions))}
        if entry.params:
            values["params"] = {name: self._add_parameter(value) for name, value in entry.params.items()}
        if entry.grid:
            values["grid"] = {name: list(map(self._add_parameter, choices)) for name, choices in entry.grid.items()}
        if is_builtin(entry.use):
            return {"use": entry.use} | values
        if entry.python:  # the sources are copied, but not that interpreter's environment
            reference, module_names, roots = locate_object(entry.use)
            sources = collect_imported_sources(module_names, roots, roots_only=True)
            packed = PackedObject(entry.use, sources.key, sources, reference)
        else:
            _, packed = load_user_object(entry.use, "model")
        return {"use": self._add_object(packed)} | values

    def _add_metric(self, entry: MetricEntry) -> dict[str, object]:
        _, packed = load_user_object(entry.use, "metric")
        return {"use": self._add_object(packed)} | entry.model_dump(exclude={"use"})

    def _add_parameter(self, value: Any) -> object:
        """Return `value` if JSON preserves it, and otherwise a reference to its pickle."""
        if is_pickled(value):
            _, packed = load_user_object(value["use"], "parameter")
        elif is_primitive(value) and json.loads(json.dumps(value)) == value:
            return value
        else:
            packed = pack_object(value)
        return {"use": self._add_object(packed)}

    def _add_file(self, path: Path) -> str:
        content = path.read_bytes()
        name = f"{CODE_DIRECTORY}/{xxhash.xxh3_64_hexdigest(content)[:8]}/{path.name}"
        self.files[name] = content
        return name

    def _add_object(self, packed: PackedObject) -> str:
        """Return its `use` value. Each object has a directory, since two may have different files of one name."""
        sources = packed.sources
        key = sources.key if packed.reference else packed.key
        directory = f"{CODE_DIRECTORY}/{key[:8]}"
        self.files |= {f"{directory}/{name}": content for name, content in sources.files.items()}
        if not packed.reference:
            pickle_name = f"{directory}/{make_slug(packed.label)[:40]}{PICKLE_SUFFIX}"
            self.files[pickle_name] = packed.payload
            return pickle_name
        module, colon, attribute = packed.reference.partition(":")
        while not colon and module and module not in sources.modules:  # split `a.b.c` at its longest module prefix
            module, _, last_part = module.rpartition(".")
            attribute = f"{last_part}.{attribute}".rstrip(".")
        if module not in sources.modules:  # an installed library's
            return packed.reference
        return f"{directory}/{sources.get_module_path(module)}:{attribute}"
