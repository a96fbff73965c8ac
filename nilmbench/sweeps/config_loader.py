"""Merges a built-in study, the study files that extend it and the user's settings into a validated config."""

import dataclasses
import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from nilmbench.core.config_types import match_choice, parse_list
from nilmbench.core.errors import NilmbenchError, build_unknown_name_error
from nilmbench.core.names import normalize_name
from nilmbench.core.yaml_io import MAX_DEPTH, load_builtin_config, parse_yaml, read_text
from nilmbench.plugins.loader import is_pickled
from nilmbench.studies.registry import import_study_module, list_studies, list_suites
from nilmbench.tasks.config import BaseStudyConfig


@dataclasses.dataclass(frozen=True)
class _ConfigLayer:
    """The settings from one source. A later layer overrides an earlier one."""

    settings: Mapping[str, object]
    path: Path | None = None  # of the user's study file
    text: str = ""

    def locate_key(self, key: str) -> str:
        """Return the prefix of an error message about `key`: its file and line, if it is from a file."""
        if not self.path:
            return ""
        match = re.search(rf"(?m)^[ \t\"']*{re.escape(key)}[\"']?\s*:", self.text)
        line_number = self.text.count("\n", 0, match.start()) + 1 if match else 1
        return f"{self.path}, line {line_number}: "


def parse_settings(settings: Sequence[str]) -> dict[str, object]:
    """Parse `--set` arguments of the form `KEY=VALUE`, where VALUE is YAML. Raise NilmbenchError for any other."""
    values = {}
    for setting in settings:
        key, separator, value = setting.partition("=")
        if not separator:
            raise NilmbenchError(f"--set takes KEY=VALUE, as in --set 'models=[KNN,RF]', not '{setting}'.")
        values[key.strip()] = parse_yaml(value, f"--set {key}")
    return values


def load_config(study: str | os.PathLike[str], settings: Mapping[str, object]) -> tuple[str, BaseStudyConfig]:
    """Load a study's config.

    Args:
        study: The name of a built-in study or suite, or the path of a study file.
        settings: Overrides by key. A dotted key, such as `training.epochs`, sets one entry of a mapping.

    Returns:
        The name of the built-in study or suite at the end of the `extends` chain, and the config.

    Raises:
        NilmbenchError: If a file, key or value is invalid. The message gives the file and line.
    """
    study_name, layers = _read_layers(str(study), Path.cwd(), depth=0)
    config = _validate_layers(study_name, [*layers, _ConfigLayer(settings)])
    if study_name in list_suites():
        config = config.built_on(_validate_layers(study_name, _read_builtin_layers(study_name)))
    return study_name, config


def _read_builtin_layers(study_name: str) -> list[_ConfigLayer]:
    if study_name not in list_suites():
        return [_ConfigLayer(load_builtin_config("common") | load_builtin_config(f"studies/{study_name}"))]
    settings = dict(load_builtin_config(f"suites/{study_name}"))
    base_name = settings.pop("extends")
    return [*_read_builtin_layers(base_name), _ConfigLayer(settings)]


def _read_layers(study: str, base_directory: Path, depth: int) -> tuple[str, list[_ConfigLayer]]:
    """Follow `extends` from `study`. Return the built-in study's name, and the layers from it to `study`."""
    for study_name in list_studies():
        if normalize_name(study_name) == normalize_name(study):
            return study_name, _read_builtin_layers(study_name)
    path = base_directory / Path(study).expanduser()
    if not path.is_file():
        if path.suffix:
            raise NilmbenchError(f"{path} does not exist.")
        raise build_unknown_name_error("study", study, list_studies())
    if depth > MAX_DEPTH:
        raise NilmbenchError(f"{path} extends itself, or more than the limit of {MAX_DEPTH} files.")
    text = read_text(path)
    document = parse_yaml(text, str(path))
    settings = document if isinstance(document, dict) else {}
    base_keys = [key for key in settings if normalize_name(str(key)) in ("extends", "study")]
    if len(base_keys) != 1 or not settings[base_keys[0]]:
        raise NilmbenchError(f"{path} must say once which study it builds on, as in `extends: redd-opm`.")
    study_name, layers = _read_layers(str(settings.pop(base_keys[0])), path.parent, depth + 1)
    return study_name, [*layers, _ConfigLayer(settings, path, text)]


def _validate_layers(study_name: str, layers: Sequence[_ConfigLayer]) -> Any:
    config_class = import_study_module(study_name, "config").CONFIG_CLASS
    values: dict[str, object] = {}
    locations: dict[str, str] = {}  # of each key's last setting
    for layer in layers:
        base_directory = layer.path.parent if layer.path else Path.cwd()
        for dotted_key, value in layer.settings.items():
            top_key, *inner_keys = str(dotted_key).split(".")
            location = layer.locate_key(str(dotted_key))
            try:
                key = match_choice("key", config_class.model_fields, top_key)
            except NilmbenchError as error:
                raise NilmbenchError(f"{location}{error}") from None
            for inner_key in reversed(inner_keys):
                value = {inner_key: value}
            values[key] = _merge_setting(key, values.get(key), value, base_directory)
            locations[key] = location
    try:
        return config_class.model_validate(values)
    except ValidationError as error:
        raise NilmbenchError(_format_validation_error(error, locations)) from None


def _format_validation_error(error: ValidationError, locations: Mapping[str, str]) -> str:
    details = error.errors()[0]
    location = locations.get(str(details["loc"][0]), "") if details["loc"] else ""
    reason = details["msg"].removeprefix("Value error, ")
    # Pydantic's `loc` also holds list indices and the names of union members.
    key = ".".join(part for part in details["loc"] if isinstance(part, str) and re.fullmatch(r"[\w-]+", part))
    if not key:
        return f"{location}{reason}."
    return f"{location}{key}: {reason} (given: {str(details['input'])[:80]})."


def _merge_setting(key: str, old_value: object, new_value: object, base_directory: Path) -> object:
    """A mapping is updated entry by entry. `models`, `metrics` and all other values are replaced."""
    if key in ("models", "metrics"):
        entries = parse_list(new_value) if isinstance(new_value, str) else new_value
        return _resolve_paths(entries, base_directory, is_path=False)
    if key == "weights":
        new_value = _resolve_paths(new_value, base_directory, is_path=True)
    if not (isinstance(old_value, dict) and isinstance(new_value, dict | None)):
        return new_value
    old_keys = {normalize_name(str(name)): name for name in old_value}
    updates = {old_keys.get(normalize_name(str(name)), name): value for name, value in (new_value or {}).items()}
    return old_value | updates


def _resolve_paths(value: object, base_directory: Path, is_path: bool) -> object:
    """Make the paths in `value` absolute. Unless `is_path`, a string is a path only if it names code or a pickle."""
    if isinstance(value, list | tuple):
        return [_resolve_paths(item, base_directory, is_path) for item in value]
    if isinstance(value, dict):
        return {
            key: _resolve_entry_paths(normalize_name(str(key)), item, base_directory, is_path)
            for key, item in value.items()
        }
    if isinstance(value, str | os.PathLike) and (is_path or re.search(r"\.py(:[\w.]+)?$|\.pickle$", str(value))):
        return str(base_directory / Path(value).expanduser())
    if isinstance(value, str) and re.fullmatch(r"\w+(\.\w+)*[.:]\w+", value):
        *module_parts, attribute = re.split("[.:]", value)
        module_path = base_directory.joinpath(*module_parts).with_suffix(".py")
        if module_path.is_file():
            return f"{module_path}:{attribute}"
    return value


def _resolve_entry_paths(key: str, value: object, base_directory: Path, is_path: bool) -> object:
    if key in ("params", "grid") and isinstance(value, dict):
        # A model interprets its parameters itself, except for the pickles that a sweep's config.yaml names.
        return {name: _resolve_pickle_paths(item, base_directory) for name, item in value.items()}
    if key in ("name", "frommodel"):
        return value
    if key == "python" and os.sep not in str(value):  # looked up on the PATH
        return value
    if key == "layout":  # a file, or the name of a built-in layout
        return _resolve_paths(value, base_directory, is_path=str(value).lower().endswith((".yaml", ".yml")))
    return _resolve_paths(value, base_directory, is_path or key in ("python", "predictions"))


def _resolve_pickle_paths(value: Any, base_directory: Path) -> object:
    if type(value) is list:
        return [_resolve_pickle_paths(item, base_directory) for item in value]
    return {"use": str(base_directory / value["use"])} if is_pickled(value) else value
