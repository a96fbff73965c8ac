"""Maps the columns that are specific to prediction tables to those that the tabular reader supports."""

import dataclasses
import functools
import re
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Self

import pyarrow as pa
import pyarrow.compute as pc

from nilmbench.core.errors import NilmbenchError, build_unknown_name_error
from nilmbench.core.names import normalize_name
from nilmbench.ingestion.readers.tabular.number_parser import trim_text
from nilmbench.ingestion.readers.tabular.table_source import ColumnRequest, FieldBlock, TableSource

TRUTH_MODEL = "truth"  # a sweep's predictions file has the columns "truth: APPLIANCE" and "MODEL: APPLIANCE"
KEY_HEADER = "house_id"  # the reader partitions a table by a column of this name
KEY_SEPARATOR = "\x1f"
KEY_FIELDS = ("dataset", "house", "seed")


@dataclasses.dataclass(frozen=True)
class PartitionKey:
    """The values of a row's `dataset`, `house` and `seed` columns. None where the table has no such column."""

    dataset: str | None = None
    house: int | None = None
    seed: int | None = None

    @classmethod
    def from_string(cls, text: str) -> Self:
        """Parse a value of the column KEY_HEADER. Raise NilmbenchError if the house or seed is not an integer."""
        dataset, house, seed = text.split(KEY_SEPARATOR)[1:-1]
        return cls(dataset or None, _parse_integer("house", house), _parse_integer("seed", seed))

    def __str__(self) -> str:
        """Format the key like the name of a stored house."""
        if self.house is None:
            return self.dataset or ""
        return f"{self.dataset or ''} house {self.house}".strip()


@dataclasses.dataclass
class ColumnMapper:
    """A `transform_table` for the reader, which also records whether the table is a sweep's predictions file.

    Attributes:
        model: The model to keep from a sweep's predictions file. None keeps the first.
        key_headers: The header for each of KEY_FIELDS. These columns are merged into the column KEY_HEADER.
        model_names: Set by `transform` to the models in a sweep's predictions file.
    """

    model: str | None
    key_headers: Mapping[str, str]
    model_names: list[str] = dataclasses.field(default_factory=list)

    def transform(self, table: TableSource) -> TableSource:
        """Return the table with one model's columns, named as their appliances, and at most one key column."""
        counts = Counter(header for header in table.header if header)
        for header, count in counts.items():
            if count > 1:
                raise NilmbenchError(f"{table.path} has {count} columns named '{header}'. Rename or add them up.")
        normalized = [normalize_name(header) for header in table.header]
        key_indices = {
            field: normalized.index(normalize_name(header))
            for field, header in self.key_headers.items()
            if normalize_name(header) in normalized
        }
        for index in key_indices.values():
            if table.sample and not any(table.get_sample_column(index)):
                raise NilmbenchError(f"{table.path}: the column '{table.header[index]}' is empty. Fill or remove it.")
        headers = {
            index: header for index, header in self._select_model(table).items() if index not in key_indices.values()
        }
        indices = list(headers)
        sample = [[row[index] for index in indices] for row in table.sample]
        new_header = list(headers.values())
        if key_indices:
            new_header.append(KEY_HEADER)
            columns = {
                field: pa.array(table.get_sample_column(index), pa.string()) for field, index in key_indices.items()
            }
            for row, key in zip(sample, _merge_keys(columns).to_pylist(), strict=True):
                row.append(key)
        blocks = functools.partial(_iter_blocks, table, indices, key_indices)
        return dataclasses.replace(table, header=new_header, sample=sample, blocks=blocks)

    def _select_model(self, table: TableSource) -> dict[int, str]:
        """Return the new header of each retained column, by its index."""
        prefix = f"{TRUTH_MODEL}: "
        appliances = [header.removeprefix(prefix) for header in table.header if header.startswith(prefix)]
        if not appliances:
            # `predict` escapes a header that a spreadsheet would evaluate.
            return {index: re.sub(r"^'(?=\s*[=+\-@])", "", header) for index, header in enumerate(table.header)}
        headers: dict[int, str] = {}
        by_model: dict[str, dict[int, str]] = {}
        for index, header in enumerate(table.header):
            appliance = next((name for name in appliances if header.endswith(f": {name}")), None)
            if appliance is None:
                headers[index] = header
            else:
                by_model.setdefault(header.removesuffix(f": {appliance}"), {})[index] = appliance
        self.model_names = [name for name in by_model if name != TRUTH_MODEL] or [TRUTH_MODEL]
        model = self.model or self.model_names[0]
        if model not in by_model:
            raise build_unknown_name_error(f"model in {table.path}", model, self.model_names)
        return headers | by_model[model]


def _iter_blocks(
    table: TableSource, indices: Sequence[int], key_indices: Mapping[str, int], request: ColumnRequest
) -> Iterator[Callable[[], FieldBlock]]:
    key_position = len(indices)
    positions = [position for position in request.types if position != key_position]
    types = {indices[position]: request.types[position] for position in positions}
    if key_position in request.types:
        types |= dict.fromkeys(key_indices.values(), pa.string())

    def map_block(parse_block: Callable[[], FieldBlock]) -> FieldBlock:
        block = parse_block()
        columns = {position: block.columns[indices[position]] for position in positions}
        if key_position in request.types:
            columns[key_position] = _merge_keys({field: block.columns[index] for field, index in key_indices.items()})
        return dataclasses.replace(block, columns=columns)

    for parse_block in table.blocks(dataclasses.replace(request, types=types)):
        yield functools.partial(map_block, parse_block)


def _merge_keys(columns: Mapping[str, pa.Array]) -> pa.Array:
    """Return one string for each row, which is empty if a key column is. "House 01" and "1.0" both become "1"."""
    fields: dict[str, pa.Array | str] = dict.fromkeys(KEY_FIELDS, "")
    is_complete = True
    for field, column in columns.items():
        encoded = pc.dictionary_encode(pc.fill_null(column.cast(pa.string()), ""))
        values = pc.utf8_lower(trim_text(encoded.dictionary))
        if field != "dataset":
            values = pc.replace_substring_regex(values, rf"^(?:{field}[ _-]?)?0*(\d+)(?:[.,]0+)?$", r"\1")
        fields[field] = values.take(encoded.indices)
        is_complete = pc.and_(is_complete, pc.not_equal(fields[field], ""))
    return pc.if_else(is_complete, pc.binary_join_element_wise("key", *fields.values(), "end", KEY_SEPARATOR), "")


def _parse_integer(field: str, text: str) -> int | None:
    if not text:
        return None
    if not text.isdecimal():
        raise NilmbenchError(f"The column `{field}` must hold integers, and has the value '{text}'.")
    return int(text)
