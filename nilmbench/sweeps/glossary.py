"""Defines each term and built-in model where a report first uses it."""

import dataclasses
import inspect
import re
from collections.abc import Iterable

from nilmbench.core.yaml_io import load_builtin_config
from nilmbench.models.registry import ModelTarget, get_builtin_spec, list_builtin_models
from nilmbench.reporting.elements import Report, Table

type Definitions = dict[str, tuple[str, str]]  # a term and its definition, by the regular expression that matches it


def add_definitions(report: Report, target: ModelTarget, model_names: Iterable[str]) -> Report:
    """Return `report` with the definitions of the terms and built-in models that it uses.

    Those of the findings and the headline table go into `terms`. Any other goes into the note of its first table.
    """
    remaining = _load_definitions(target, model_names)
    terms = _extract_used_terms(remaining, [*report.findings, *_list_table_texts(report.headline)])
    tables = []
    for table in report.tables:
        table_terms = _extract_used_terms(remaining, _list_table_texts(table))
        sentences = [f"{term}: {definition}" for term, definition in table_terms.items()]
        tables.append(dataclasses.replace(table, note=" ".join([table.note, *sentences]).strip()))
    return dataclasses.replace(report, terms=terms, tables=tables)


def _load_definitions(target: ModelTarget, model_names: Iterable[str]) -> Definitions:
    """A built-in model's definition is the first line of its module's docstring."""
    definitions = {}
    for pattern, entry in load_builtin_config("terms").items():
        definitions[rf"(?i)\b({pattern})\b"] = next(iter(entry.items()))
    for name in dict.fromkeys(model_name.split(" (")[0] for model_name in model_names):
        if name in list_builtin_models(target):
            docstring = inspect.getdoc(inspect.getmodule(get_builtin_spec(target, name, {}).make)) or ""
            definitions[rf"(?<![\w-]){re.escape(name)}(?![\w-])"] = name, docstring.split("\n")[0]
    return definitions


def _extract_used_terms(definitions: Definitions, texts: list[str]) -> dict[str, str]:
    """Remove from `definitions`, and return, those whose terms occur in `texts`."""
    text = " ".join(texts)
    return dict(definitions.pop(pattern) for pattern in list(definitions) if re.search(pattern, text))


def _list_table_texts(table: Table | None) -> list[str]:
    if table is None or table.frame.empty:
        return []
    values = {value for value in table.frame.to_numpy(object).ravel().tolist() if isinstance(value, str)}
    return [table.title, *map(str, table.frame.columns), *values]
