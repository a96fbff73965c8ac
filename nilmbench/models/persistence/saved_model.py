"""Save and load a trained model as files that run no code when they are loaded. docs/formats.md has the format."""

import dataclasses
import functools
import importlib.metadata
import json
import sys
import warnings
import zipfile
from collections.abc import Iterable, Sequence
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np

from nilmbench.core.errors import NilmbenchError
from nilmbench.core.workspace import check_format_version
from nilmbench.data.house import House
from nilmbench.data.labelling import StateLabels
from nilmbench.models.inputs import MainsSeries, to_watts_array
from nilmbench.models.persistence.migration import encode_class_names, migrate_part
from nilmbench.models.persistence.structure_checks import validate_model_structure
from nilmbench.models.persistence.trust import SCRIPT_PREFIX, TrustPolicy, hash_user_code
from nilmbench.models.spec import Model
from nilmbench.plugins.source_importer import SourceBundle

FORMAT = 3
METADATA_FILE = "model.json"
ARRAY_API_MODULES = [f"sklearn.externals.array_api_compat.{library}" for library in ("cupy", "dask", "torch")]


@dataclasses.dataclass(frozen=True)
class ModelMetadata:
    """The content of model.json."""

    output: str  # "watts" or "states"
    appliances: list[str]
    period: int  # nanoseconds
    about: dict[str, Any]  # provenance and test scores, which users read as `LoadedModel.about`
    mains_column_count: int = 1  # 1: the sum of all legs
    window: int | None = None  # if set, the model predicts once for each clock window of so many nanoseconds

    @staticmethod
    def describe_training_houses(houses: Iterable[House]) -> dict[str, object]:
        """Return the keys `trained_on` and `simulated` of `about`."""
        houses = list(dict.fromkeys(houses))
        return {"trained_on": list(map(str, houses)), "simulated": any(house.origin.simulated for house in houses)}

    @staticmethod
    def merge_appliances(parts: Sequence[ModelMetadata]) -> ModelMetadata:
        """Combine the metadata of per-appliance models into that of one saved model."""
        about = parts[0].about | {
            "trained_on": list(dict.fromkeys(house for part in parts for house in part.about["trained_on"])),
            "simulated": any(part.about["simulated"] for part in parts),
        }
        appliances = [name for part in parts for name in part.appliances]
        return dataclasses.replace(parts[0], appliances=appliances, about=about)


@dataclasses.dataclass(frozen=True)
class SavedModel:
    """A loaded model: one part for all its appliances, or one part for each."""

    metadata: ModelMetadata
    parts: list[Model]
    code: SourceBundle = dataclasses.field(default_factory=SourceBundle)  # the user's modules, which parts may import

    @property
    def reach(self) -> int | None:
        """The receptive field in rows on either side of a prediction, or None if it is unbounded."""
        receptive_fields = [getattr(part, "reach", 0) for part in self.parts]
        return None if None in receptive_fields else max(receptive_fields)

    def predict(self, series: MainsSeries) -> np.ndarray:
        """Return watts or states, with a column for each of `metadata.appliances`."""
        names = self.metadata.appliances
        part_appliances = [names] if len(self.parts) == 1 else [[name] for name in names]
        columns = []
        for part, appliances in zip(self.parts, part_appliances, strict=True):
            with self.code.install_importer():
                y_pred = part.predict(dataclasses.replace(series, appliances=tuple(appliances)))
            if self.metadata.output == "watts":
                y_pred = to_watts_array(y_pred, len(series), len(appliances))
            elif isinstance(y_pred, StateLabels):
                y_pred = y_pred.states[y_pred.classes]
            columns.append(y_pred)
        return np.hstack(columns)


@functools.cache
def _import_skops() -> ModuleType:
    """Import skops.io without PyTorch, which it would load by importing every subpackage of scikit-learn."""
    blocked_modules = [name for name in ARRAY_API_MODULES if name not in sys.modules]
    sys.modules.update(dict.fromkeys(blocked_modules))  # type: ignore[arg-type]  # None makes an import fail
    try:
        return importlib.import_module("skops.io")
    finally:
        for name in blocked_modules:
            del sys.modules[name]


def serialize_part(model: object, compress: bool = True, check: bool = False) -> bytes:
    """Return a fitted model as the content of a .skops file.

    Raises:
        ValueError: If `check` is true and the result cannot be loaded.
    """
    part = _import_skops().dumps(model)
    if check:
        _check_round_trip(part)
    return encode_class_names(part, zipfile.ZIP_DEFLATED if compress else zipfile.ZIP_STORED)


def _check_round_trip(part: bytes) -> None:
    skops = _import_skops()
    type_names = skops.get_untrusted_types(data=part)
    if any(name.startswith(SCRIPT_PREFIX) for name in type_names):  # a worker's __main__ is not the user's script
        return
    try:
        skops.loads(part, trusted=type_names)
    except Exception as error:
        raise ValueError(f"it could not be loaded again: {error}") from None


def build_model_files(
    directory: str, metadata: ModelMetadata, parts: Sequence[bytes], code: SourceBundle | None = None
) -> dict[str, str | bytes]:
    """Return a saved model's files as a mapping from path to content.

    Args:
        directory: The model's directory, relative to the sweep's.
        metadata: For model.json. The library versions and the hashes of `code` are added to its `about`.
        parts: The results of `serialize_part`.
        code: The user's source files, which are copied to code/.
    """
    versions = {name: importlib.metadata.version(name) for name in ("scikit-learn", "skops", "keras")}
    code = code or SourceBundle()
    about = metadata.about | {"versions": versions, "code": hash_user_code(code)}
    fields = _serialize_metadata(dataclasses.replace(metadata, about=about))
    return {
        f"{directory}/{METADATA_FILE}": json.dumps({"format": FORMAT, **fields, "parts": len(parts)}, indent=1),
        **{f"{directory}/part-{index}.skops": part for index, part in enumerate(parts)},
        **{f"{directory}/code/{name}": source for name, source in code.files.items()},
    }


def _serialize_metadata(metadata: ModelMetadata) -> dict[str, object]:
    return {
        "output": metadata.output,
        "appliances": metadata.appliances,
        "period": metadata.period,
        "about": metadata.about,
        "mains": metadata.mains_column_count,
        "window": metadata.window,
    }


def _deserialize_metadata(fields: dict[str, Any]) -> ModelMetadata:
    return ModelMetadata(
        output=fields["output"],
        appliances=fields["appliances"],
        period=fields["period"],
        about=fields["about"],
        mains_column_count=fields.get("mains", 1),
        window=fields.get("window"),
    )


def open_saved_model(path: Path, trust: Sequence[str]) -> SavedModel:
    """Load a saved model of any format.

    Args:
        path: The model's directory, or a file in it.
        trust: The Python files and packages whose code the model may run.

    Raises:
        NilmbenchError: If `path` is not a saved model, or the model is corrupt or needs untrusted or changed code.
    """
    directory = path.parent if path.is_file() else path
    if not (directory / METADATA_FILE).exists():
        raise _build_missing_model_error(directory)
    code_hashes = {}
    try:
        fields = json.loads((directory / METADATA_FILE).read_bytes())
        format_version = fields["format"]
        check_format_version(directory, format_version, FORMAT)
        code_hashes = dict(fields["about"]).get("code", {})
        policy = TrustPolicy.from_names(trust, directory, code_hashes)
        with policy.sources.install_importer():
            parts = [_load_part(directory / f"part-{index}.skops", policy) for index in range(fields["parts"])]
        if format_version == 1:  # its parts are estimators of arrays
            from nilmbench.models.adapters.sklearn import SectionAdapter

            parts = [SectionAdapter(part) for part in parts]
        return SavedModel(_deserialize_metadata(fields), parts, policy.sources)
    except (OSError, ValueError, KeyError, TypeError, AttributeError, ImportError, zipfile.BadZipFile) as error:
        message = f"Cannot load the model in {directory}: {error}"
        if code_hashes and not trust:
            message += f"\nIt may need the code in {directory / 'code'}: pass the file there to --trust."
        raise NilmbenchError(message) from None


def _build_missing_model_error(directory: Path) -> NilmbenchError:
    candidates = []
    for pattern in ("*", "models/*"):
        candidates += [str(path.parent) for path in sorted(directory.glob(f"{pattern}/{METADATA_FILE}"))]
    hint = f"Choose one of: {', '.join(candidates)}." if candidates else "A sweep saves them in its models/ directory."
    return NilmbenchError(f"{directory} is not a saved model. {hint}")


def _load_part(path: Path, policy: TrustPolicy) -> Model:
    skops = _import_skops()
    part = migrate_part(path.read_bytes())
    type_names = skops.get_untrusted_types(data=part)
    if untrusted_names := [name for name in type_names if not policy.is_allowed(name)]:
        message = (
            f"{path} needs code that is not trusted by default: {', '.join(untrusted_names)}. If you trust it, pass "
            "its Python file or package to --trust."
        )
        if (path.parent / "code").is_dir():
            message += f" The code that it was trained with is in {path.parent / 'code'}."
        raise NilmbenchError(message)
    with warnings.catch_warnings(action="ignore"):
        model = skops.loads(part, trusted=type_names)
    validate_model_structure(model)
    return model
