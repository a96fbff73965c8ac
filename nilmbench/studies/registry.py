"""The registry of built-in studies and suites.

A study is conf/studies/NAME.yaml and a package with the modules `config` (CONFIG_CLASS, list_model_names), `study`
(STUDY_CLASS) and `report` (build_report). A suite is only conf/suites/NAME.yaml, which extends `disaggregate`.
"""

import importlib
import re
from types import ModuleType
from typing import Literal

from nilmbench.core.yaml_io import CONF_DIRECTORY

STUDY_PACKAGES = {"cnn-grid": "cnn_grid", "disaggregate": "disaggregate", "redd-opm": "redd_opm"}


def list_suites() -> list[str]:
    """Return the names of the built-in suites, sorted."""
    return sorted(path.stem for path in (CONF_DIRECTORY / "suites").glob("*.yaml"))


def list_studies() -> list[str]:
    """Return the names of the built-in studies, followed by those of the suites."""
    return [*STUDY_PACKAGES, *list_suites()]


def import_study_module(study: str, part: Literal["config", "study", "report"]) -> ModuleType:
    """Import the module `part` of the package that implements `study`. For a suite, that is `disaggregate`."""
    package = STUDY_PACKAGES.get(study, STUDY_PACKAGES["disaggregate"])
    return importlib.import_module(f"nilmbench.studies.{package}.{part}")


def read_study_template(study: str) -> str:
    """Return the commented YAML of the built-in study or suite `study`, as a study file that extends it."""
    if study not in STUDY_PACKAGES:
        suite_yaml = (CONF_DIRECTORY / f"suites/{study}.yaml").read_text("utf-8")
        return re.sub(r"(?m)^extends: .*", f"extends: {study}", suite_yaml)
    study_yaml = (CONF_DIRECTORY / f"studies/{study}.yaml").read_text("utf-8")
    common_yaml = (CONF_DIRECTORY / "common.yaml").read_text("utf-8")
    return f"extends: {study}\n\n{study_yaml}\n{common_yaml}"


def get_study_description(study: str) -> str:
    """Return the first comment line of the YAML file of the built-in study or suite `study`."""
    return next(line[2:] for line in read_study_template(study).splitlines() if line.startswith("# "))
