"""Read text and YAML: the files in conf/, users' study files and `--set` values."""

import functools
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import yaml

from nilmbench.core.errors import NilmbenchError

# conf/ is inside the package in a wheel, and next to it in a checkout.
CONF_DIRECTORY = next(parent / "conf" for parent in Path(__file__).parents if (parent / "conf").is_dir())
MAX_FILE_BYTES = 200_000
MAX_DEPTH = 20
MAX_VALUES = 100_000


def detect_encoding(head: bytes) -> str:
    """Return the encoding of a file that starts with `head`, among those that editors and spreadsheets write."""
    from charset_normalizer import from_bytes

    match = from_bytes(head, cp_isolation=["ascii", "utf_8", "utf_16", "cp1252"], threshold=1).best()
    return match.encoding if match and match.encoding != "ascii" else "utf_8"


def read_text(path: Path) -> str:
    """Decode a small user file in its detected encoding. Raise NilmbenchError if it exceeds MAX_FILE_BYTES."""
    with path.open("rb") as file:
        content = file.read(MAX_FILE_BYTES + 1)
    if len(content) > MAX_FILE_BYTES:
        raise NilmbenchError(f"{path} is over the limit of {MAX_FILE_BYTES:,} bytes for a file of settings or labels.")
    return content.decode(detect_encoding(content), errors="replace").lstrip("\ufeff")


@functools.cache
def load_builtin_config(name: str) -> Any:
    """Return the parsed content of conf/<name>.yaml. It is cached, so callers must not mutate it."""
    return yaml.load((CONF_DIRECTORY / f"{name}.yaml").read_bytes(), getattr(yaml, "CSafeLoader", yaml.SafeLoader))


def parse_yaml(text: str, source: str) -> Any:
    """Parse a user's YAML. Raise NilmbenchError, naming `source` and the line, if it is invalid or over a limit."""
    try:
        loader = _StringDateLoader(text.replace("\xa0", " "))  # non-breaking spaces, pasted from a page or a PDF
        root = loader.get_single_node()
        if root is None:
            return None
        _validate_node_tree(root, source)
        return loader.construct_document(root)
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        hint = " Indent with spaces, not tabs." if "\\t" in str(error.problem) else ""
        raise NilmbenchError(f"{source}, line {line}: not valid YAML: {error.problem}.{hint}") from None
    except (yaml.YAMLError, ValueError) as error:
        raise NilmbenchError(f"{source}: not valid YAML: {error}") from None
    except RecursionError:
        raise NilmbenchError(f"{source} is nested deeper than the limit of {MAX_DEPTH} levels.") from None


def to_yaml(values: Mapping[str, object]) -> str:
    """Serialize `values` in insertion order, with lists of scalars on one line."""
    return yaml.safe_dump(values, sort_keys=False, allow_unicode=True, default_flow_style=None)


class _StringDateLoader(yaml.SafeLoader):
    """Leaves dates as strings, so that only `parse_timestamp` interprets them."""


_StringDateLoader.add_constructor("tag:yaml.org,2002:timestamp", lambda loader, node: node.value)


def _validate_node_tree(root: yaml.Node, source: str) -> None:
    """Reject duplicate keys, which PyYAML would silently overwrite, and aliases that expand past the limits."""
    stack = [(root, 1)]
    for _ in range(MAX_VALUES):
        if not stack:
            return
        node, depth = stack.pop()
        if depth > MAX_DEPTH:
            raise RecursionError
        if isinstance(node, yaml.SequenceNode):
            stack += [(item, depth + 1) for item in node.value]
        elif isinstance(node, yaml.MappingNode):
            seen_keys = set()
            for key, value in node.value:
                name = str(key.value).casefold() if isinstance(key, yaml.ScalarNode) else id(key)
                if name in seen_keys:
                    raise NilmbenchError(f"{source}, line {key.start_mark.line + 1}: '{key.value}' is given twice.")
                seen_keys.add(name)
                stack += [(key, depth + 1), (value, depth + 1)]
    raise NilmbenchError(f"{source} holds more than the limit of {MAX_VALUES:,} values.")
