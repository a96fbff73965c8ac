"""Parsing of numeric fields with decimal commas, thousands separators and unit suffixes."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from nilmbench.data.store.parquet_store import to_numpy_view
from nilmbench.ingestion.readers.tabular.header_parser import WATTS, Unit, parse_unit
from nilmbench.ingestion.unit_conversion import scale_values

MISSING_PATTERN = r"(?i)^(|-+|\?|nan|nat|null|none|#?n/?a|\\N|unavailable|unknown)$"
COMMON_MISSING_VALUES = (
    "", "?", "-", "nan", "NaN", "NA", "N/A", "n/a", "null", "NULL", "None", "unavailable", "unknown"
)  # fmt: skip
# A thousands separator precedes three digits and follows one to three. Any other use of mark M proves that it is the
# decimal mark. O is the other mark.
_DECIMAL_MARK_TEMPLATE = r"^\W*(\d*M(\d\d?|\d{4,})|(0?|\d{4,}|[\dO ]+[O ]\d{3})M\d+)(\D{1,4}|[eE].*)?$"


class DecimalMarkResult(NamedTuple):
    """The detected decimal mark, or the index of a row such as "1,234" that is ambiguous, or neither."""

    mark: str | None = None
    ambiguous_row: int | None = None


def is_text(column: pa.Array) -> bool:
    """Return whether `column` has a string type."""
    return pa.types.is_string(column.type) or pa.types.is_large_string(column.type)


def trim_text(column: pa.Array) -> pa.Array:
    """Cast `column` to strings without surrounding whitespace or quotes.

    Nulls become empty strings. NFKC normalization replaces full-width digits and non-breaking spaces.
    """
    return pc.utf8_trim(pc.utf8_normalize(pc.fill_null(column.cast(pa.string()), ""), "NFKC"), " \t'\"\x1a")


def match_pattern(column: pa.Array, pattern: str) -> np.ndarray:
    """Return a boolean mask of the fields that contain a match of the regular expression `pattern`."""
    return pc.fill_null(pc.match_substring_regex(column, pattern), False).to_numpy(zero_copy_only=False)


def detect_decimal_mark(columns: Iterable[pa.Array], separator: str, is_sample: bool = False) -> DecimalMarkResult:
    """Detect the decimal mark of `columns`. With `is_sample`, only conclusive evidence counts."""
    columns = [column for column in columns if is_text(column) and _has_point_or_comma(column)]
    conclusive_counts = {}
    for mark, other_mark in (".,", ",."):
        pattern = _DECIMAL_MARK_TEMPLATE.replace("M", f"[{mark}]").replace("O", other_mark)
        conclusive_counts[mark] = sum(match_pattern(column, pattern).sum() for column in columns)
    if any(conclusive_counts.values()):
        return DecimalMarkResult(max(conclusive_counts, key=lambda mark: conclusive_counts[mark]))
    for mark in ",.":
        masks = [match_pattern(column, rf"^\W*\d+[{mark}]\d{{3}}$") for column in columns]
        if not any(mask.any() for mask in masks):
            continue
        if separator == ",":
            return DecimalMarkResult(".")
        if not is_sample:
            # A format with three decimals applies to every number, but thousands are separated only from 1,000 up.
            for column, mask in zip(columns, masks, strict=True):
                if mask.any() and match_pattern(column, r"^\W*\d{1,3}$").any():
                    return DecimalMarkResult(ambiguous_row=int(mask.argmax()))
            return DecimalMarkResult(mark)
    return DecimalMarkResult()


def _has_point_or_comma(column: pa.Array) -> bool:
    data = bytes(column.buffers()[2] or b"")
    return b"." in data or b"," in data


def parse_numbers(
    column: pa.Array, decimal: str, unit: Unit | None, missing: Sequence[str]
) -> tuple[np.ndarray, np.ndarray]:
    """Return `column` as float64 with NaN for missing values, and the indices of the unparsable rows.

    The values are in `unit` (default W). A field with a unit suffix, such as "2.24 kW", is converted to it.
    """
    if not is_text(column) or decimal == ".":
        try:
            column.slice(0, 10).cast(pa.float64(), safe=False)  # a failing cast is slow, so test a few rows first
            return _to_float_array(column.cast(pa.float64(), safe=False)), np.empty(0, int)
        except pa.ArrowException:
            pass
    encoded = pc.dictionary_encode(pc.fill_null(column.cast(pa.string()), ""))  # readings repeat: parse each text once
    texts = trim_text(encoded.dictionary)
    codes = encoded.indices.to_numpy()
    values, is_valid = _parse_number_texts(texts, decimal, unit or WATTS)
    is_user_missing = pc.is_in(pc.utf8_lower(texts), pa.array([text.lower() for text in missing], pa.string()))
    is_unparsable = ~is_valid & ~match_pattern(texts, MISSING_PATTERN) & ~is_user_missing.to_numpy(zero_copy_only=False)
    return np.where(is_valid, values, np.nan)[codes], np.flatnonzero(is_unparsable[codes])


def _parse_number_texts(texts: pa.Array, decimal: str, unit: Unit) -> tuple[np.ndarray, np.ndarray]:
    """Return the values in `unit`, and a mask of the valid ones."""
    thousands = "[,' \u2019]" if decimal == "." else "[.' \u2019]"
    number = rf"(?i)^[-+\x{{2212}}]?((\d+|\d{{1,3}}({thousands}\d{{3}})+)([{decimal}]\d*)?|[{decimal}]\d+)(e[-+]?\d+)?"
    is_valid = match_pattern(texts, number + r"( ?[a-z]+)?$")
    parts = pc.extract_regex(pc.if_else(is_valid, texts, "0"), r"^(?P<number>.*?) ?(?P<unit>[a-zA-Z]*)$")
    normalized = pc.replace_substring_regex(parts.field("number"), thousands, "")
    normalized = pc.replace_substring(pc.replace_substring(normalized, ",", "."), "\u2212", "-")
    values = _to_float_array(normalized.cast(pa.float64()))
    for suffix in filter(None, pc.unique(parts.field("unit")).to_pylist()):
        has_suffix = match_pattern(parts.field("unit"), f"^{suffix}$")
        suffix_unit = parse_unit(suffix)
        if suffix_unit and suffix_unit.is_energy == unit.is_energy:
            values = np.where(has_suffix, scale_values(values, suffix_unit.scale / unit.scale), values)
        else:
            is_valid &= ~has_suffix
    return values, is_valid


def _to_float_array(column: pa.Array) -> np.ndarray:
    if not len(column):
        return np.empty(0)
    return to_numpy_view(pc.fill_null(column, np.nan) if column.null_count else column, np.float64)
