"""Translate a model part between its stored form and the classes of the installed nilmbench and scikit-learn.

A part is a skops file: a zip of arrays and a schema.json with a node for each object. No object is constructed here,
so a part is migrated before it is trusted.
"""

import io
import json
import zipfile
from collections.abc import Mapping
from typing import Any

import numpy as np

from nilmbench.models.persistence.saved_classes import LEGACY_PACKAGE, SAVED_CLASSES, STORED_MODULE

SchemaNode = dict[str, Any]
SCHEMA_FILE = "schema.json"

_CLASS_BY_PATH = {entry.path: entry for entry in SAVED_CLASSES}
_CLASS_BY_STORED_PATH = {f"{STORED_MODULE}.{entry.stored_name}": entry for entry in SAVED_CLASSES} | {
    f"{LEGACY_PACKAGE}.{entry.legacy_path}": entry for entry in SAVED_CLASSES if entry.legacy_path
}

# Changes from scikit-learn 1.9 to 1.10.
_TREE_MODULES = ("sklearn.tree._classes", "sklearn.ensemble._forest")
_CATEGORICAL_ATTRIBUTES = (  # all None without categorical features
    "categorical_features",
    "is_categorical_",
    "_categorical_counts",
    "_categorical_encoder",
    "_preprocessor",
)
_REPLACED_CLASSES = {  # the replacements predict the same
    f"sklearn.linear_model._passive_aggressive.PassiveAggressive{estimator_type}": (
        f"sklearn.linear_model._stochastic_gradient.SGD{estimator_type}"
    )
    for estimator_type in ("Classifier", "Regressor")
}
_STR_NODE = {"__class__": "str", "__module__": "builtins"}
_NONE_NODE = _STR_NODE | {"__loader__": "JsonNode", "content": "null", "is_json": True}
_STR_KEY_NODE = _STR_NODE | {"__loader__": "TypeNode"}


def encode_class_names(part: bytes, compression: int) -> bytes:
    """Return `part` with nilmbench's class paths replaced by their stored names, under a zipfile `compression`."""

    def encode_node(node: SchemaNode) -> SchemaNode:
        if entry := _CLASS_BY_PATH.get(_get_class_path(node)):
            _set_class_path(node, f"{STORED_MODULE}.{entry.stored_name}")
        return node

    with zipfile.ZipFile(io.BytesIO(part)) as archive:
        schema = json.loads(archive.read(SCHEMA_FILE), object_hook=encode_node)
        return _rewrite_archive(archive, {SCHEMA_FILE: json.dumps(schema).encode()}, compression)


def migrate_part(part: bytes) -> bytes:
    """Return a part of any format as skops would write it now. A part that needs no change is returned as it is."""
    with zipfile.ZipFile(io.BytesIO(part)) as archive:
        migration = _PartMigration(archive)
        schema = json.loads(archive.read(SCHEMA_FILE), object_hook=migration.migrate_node)
        if not migration.has_changes:
            return part
        changed_files = migration.changed_arrays | {SCHEMA_FILE: json.dumps(schema).encode()}
        return _rewrite_archive(archive, changed_files, zipfile.ZIP_STORED)


class _PartMigration:
    def __init__(self, archive: zipfile.ZipFile) -> None:
        self.archive = archive
        self.has_changes = False
        self.changed_arrays: dict[str, bytes] = {}

    def migrate_node(self, node: SchemaNode) -> SchemaNode:
        class_path, loader = _get_class_path(node), node.get("__loader__")
        if entry := _CLASS_BY_STORED_PATH.get(class_path):
            _set_class_path(node, entry.path)
            if loader == "ObjectNode":
                _rename_attributes(node, entry.renamed_attributes)
        elif class_path in _REPLACED_CLASSES:
            _set_class_path(node, _REPLACED_CLASSES[class_path])
        elif loader == "TreeNode" and len(node["__reduce__"]["args"]["content"]) == 3:
            self._migrate_tree(node["__reduce__"]["args"]["content"], node["content"]["content"]["nodes"])
        elif loader == "ObjectNode" and node["__module__"] in _TREE_MODULES and not _has_categorical_attributes(node):
            node["content"]["content"] |= dict.fromkeys(_CATEGORICAL_ATTRIBUTES, _NONE_NODE)
            node["content"]["key_types"]["content"] += [_STR_KEY_NODE] * len(_CATEGORICAL_ATTRIBUTES)
        else:
            return node
        self.has_changes = True
        return node

    def _migrate_tree(self, constructor_arguments: list[SchemaNode], nodes_array: SchemaNode) -> None:
        """Add what 1.10 requires: a category count for each feature (-1 if numeric), and each node's `split_kind`."""
        from sklearn.tree._tree import NODE_DTYPE

        old_nodes = np.load(io.BytesIO(self.archive.read(nodes_array["file"])))
        new_nodes = np.zeros(len(old_nodes), NODE_DTYPE)
        new_nodes[list(old_nodes.dtype.names)] = old_nodes
        new_nodes["split_kind"] = np.where(old_nodes["left_child"] < 0, -1, 0)  # a leaf, or a threshold
        self._store_array(nodes_array["file"], new_nodes)
        feature_count = int(constructor_arguments[0]["content"])
        file_name = f"categories-{feature_count}.npy"
        self._store_array(file_name, np.full(feature_count, -1, np.intp))
        array_node = {key: value for key, value in nodes_array.items() if key != "__id__"}
        constructor_arguments.append(array_node | {"file": file_name})

    def _store_array(self, file_name: str, array: np.ndarray) -> None:
        buffer = io.BytesIO()
        np.save(buffer, array)
        self.changed_arrays[file_name] = buffer.getvalue()


def _get_class_path(node: SchemaNode) -> str:
    return f"{node.get('__module__')}.{node.get('__class__')}"


def _set_class_path(node: SchemaNode, class_path: str) -> None:
    node["__module__"], _, node["__class__"] = class_path.rpartition(".")


def _rename_attributes(node: SchemaNode, new_names: Mapping[str, str]) -> None:
    if new_names:
        state = node["content"]
        state["content"] = {new_names.get(name, name): value for name, value in state["content"].items()}


def _has_categorical_attributes(node: SchemaNode) -> bool:
    return bool(node["content"]["content"].keys() & _CATEGORICAL_ATTRIBUTES)


def _rewrite_archive(archive: zipfile.ZipFile, changed_files: Mapping[str, bytes], compression: int) -> bytes:
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w", compression, compresslevel=1) as output:
        for name in dict.fromkeys([*archive.namelist(), *changed_files]):
            output.writestr(name, changed_files[name] if name in changed_files else archive.read(name))
    return buffer.getvalue()
