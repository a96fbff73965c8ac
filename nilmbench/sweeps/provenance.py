"""Builds a sweep's provenance: its data, code and versions, and the command that repeats it."""

import importlib.metadata
import json
import platform
import re
import shlex
from collections.abc import Mapping

from nilmbench.benchmark.study import Study
from nilmbench.core.errors import NilmbenchError
from nilmbench.core.hashing import hash_json, hash_package_code
from nilmbench.data.house import House
from nilmbench.reporting.dataset_summary import format_house_summary
from nilmbench.results.provenance import HouseProvenance, Provenance
from nilmbench.sweeps.code_bundle import CodeBundle
from nilmbench.sweeps.config_loader import load_config
from nilmbench.tasks.config import BaseStudyConfig
from nilmbench.version import __version__

LIBRARIES = ("ray", "dask", "pyarrow", "numpy", "pandas", "scikit-learn", "numba", "keras", "mlflow")
BUNDLED_COMMAND = "nilmbench sweep --study config.yaml  # the one in this directory, which names the files in code/"


def check_data_hashes(study: Study) -> None:
    """Raise NilmbenchError if a house's stored readings differ from the config's `data_hashes`."""
    for house in study.houses:
        if study.config.data_hashes.get(str(house), house.hash) != house.hash:
            raise NilmbenchError(
                f"The stored readings of {house} are not those that this sweep ran on, so its scores would differ. "
                "Convert the same source with the same options, or delete `data_hashes` from the study file."
            )


def build_provenance(study_name: str, study: Study, code_bundle: CodeBundle) -> Provenance:
    """Return the part of the provenance that is known before any trial runs."""
    config = {**_serialize_config(study.config, code_bundle), **study.resolved_settings}
    data_hashes = {str(house): house.hash for house in study.houses}
    code_hash = hash_package_code()
    code_hashes = code_hash, [model.key for model in study.models], [metric.code for metric in study.metrics]
    versions = {"nilmbench": __version__, "python": platform.python_version()}
    versions |= {library: importlib.metadata.version(library) for library in LIBRARIES}
    return Provenance(
        id=hash_json(study_name, config, [house.hash for house in study.houses], code_hashes),
        study=study_name,
        config={"extends": study_name, **config, "data_hashes": data_hashes},
        command=BUNDLED_COMMAND if code_bundle.files else _format_command(study_name, config),
        parameter_columns=study.parameters,
        is_simulated=any(house.origin.simulated for house in study.houses),
        houses=[_describe_house(house, role) for house, role in study.houses.items()],
        code_hash=code_hash,
        versions=versions,
    )


def _describe_house(house: House, role: str) -> HouseProvenance:
    return HouseProvenance(
        name=str(house),
        origin=str(house.origin),
        role=role,
        hash=house.hash,
        summary=format_house_summary(house),
        notes=house.notes,
        store=re.sub(r"(?<=://).*@|\?.*", "", house.store),  # without any credentials
    )


def _serialize_config(config: BaseStudyConfig, code_bundle: CodeBundle) -> dict[str, object]:
    values = config.model_dump(exclude={"models", "metrics", "data_hashes"})
    return json.loads(json.dumps(values, default=str)) | code_bundle.config_entries


def _format_command(study_name: str, config: Mapping[str, object]) -> str:
    """The command has a `--set` for each value that differs from the built-in study's."""
    _, builtin_config = load_config(study_name, {})
    defaults = _serialize_config(builtin_config, CodeBundle.from_config(builtin_config))
    arguments = ["nilmbench", "sweep", "--study", study_name]
    if config["dataset"]:
        arguments += ["--dataset", str(config["dataset"]), "--house", str(config["house"])]
    for key, value in config.items():
        if value != defaults[key] and key not in ("dataset", "house"):
            arguments += ["--set", f"{key}={json.dumps(value, ensure_ascii=False)}"]
    return shlex.join(arguments)
