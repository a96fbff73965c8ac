"""Validate the index arrays of a loaded model. Compiled code follows them without bounds checks."""

from collections.abc import Iterator
from types import ModuleType
from typing import TYPE_CHECKING

import numpy as np

from nilmbench.models.persistence.saved_classes import SAVED_CLASSES

if TYPE_CHECKING:
    from sklearn.base import BaseEstimator
    from sklearn.neighbors import BallTree, KDTree
    from sklearn.tree._tree import Tree

_SAVED_CLASS_PATHS = {entry.path for entry in SAVED_CLASSES}
_NETWORK_LIBRARIES = ("keras.", "tensorflow.", "torch.")  # large object graphs that hold no trees
_LEAF = -1  # a leaf's child index in a scikit-learn tree


def validate_model_structure(model: object) -> None:
    """Raise ValueError if a tree anywhere in `model` has a child, feature or row index out of range."""
    for component in _iter_components(model):
        class_path = f"{type(component).__module__}.{type(component).__name__}"
        if class_path in _SAVED_CLASS_PATHS and hasattr(component, "validate_structure"):
            component.validate_structure()
        for ancestor in type(component).__mro__:
            if ancestor.__module__.startswith("sklearn.") and ancestor.__name__ in _VALIDATORS:
                _VALIDATORS[ancestor.__name__](component)


def _iter_components(model: object) -> Iterator[object]:
    pending, visited_ids = [model], set()
    while pending:
        component = pending.pop()
        if id(component) in visited_ids or isinstance(component, type | ModuleType):
            continue
        visited_ids.add(id(component))
        if isinstance(component, dict):
            pending.extend(component.values())
        elif isinstance(component, list | tuple | set):
            pending.extend(component)
        elif isinstance(component, np.ndarray):
            pending.extend(component.flat if component.dtype == object else ())
        elif not type(component).__module__.startswith(_NETWORK_LIBRARIES):
            yield component
            pending.extend(getattr(component, "__dict__", {}).values())


def _check_range(name: str, indices: np.ndarray, minimum: int | np.ndarray, stop: int) -> None:
    is_invalid = (indices < minimum) | (indices >= stop)
    if is_invalid.any():
        raise ValueError(f"it is corrupt: a tree has the {name} index {indices[is_invalid][0]}, which is out of range")


def _check_splits(
    is_split: np.ndarray, left: np.ndarray, right: np.ndarray, features: np.ndarray, feature_count: int
) -> None:
    """A child must follow its parent, which also rules out cycles."""
    _check_range("root", np.zeros(1, int), 0, len(is_split))
    for children in (left, right):
        _check_range("child", children[is_split], np.flatnonzero(is_split) + 1, len(is_split))
    _check_range("feature", features[is_split], 0, feature_count)


def _validate_tree(tree: Tree, feature_count: int) -> None:
    _check_range("last node", np.array([tree.node_count - 1]), tree.capacity - 1, tree.capacity)
    is_split = tree.children_left != _LEAF
    _check_splits(is_split, tree.children_left, tree.children_right, tree.feature, min(feature_count, tree.n_features))


def _validate_decision_tree(estimator: BaseEstimator) -> None:
    if hasattr(estimator, "tree_"):
        _validate_tree(estimator.tree_, estimator.n_features_in_)


def _validate_gradient_boosting(estimator: BaseEstimator) -> None:
    """Its trees are read directly, so their own `n_features_in_` is never compared with the input."""
    for member in np.ravel(getattr(estimator, "estimators_", ())):
        _validate_tree(member.tree_, estimator.n_features_in_)


def _validate_histogram_boosting(estimator: BaseEstimator) -> None:
    for predictors in getattr(estimator, "_predictors", ()):
        for predictor in predictors:
            nodes = predictor.nodes
            is_split = nodes["is_leaf"] == 0
            _check_splits(is_split, nodes["left"], nodes["right"], nodes["feature_idx"], estimator.n_features_in_)
            categorical_splits = nodes[is_split & (nodes["is_categorical"] != 0)]
            _check_range("bitset", categorical_splits["bitset_idx"], 0, len(predictor.raw_left_cat_bitsets))


def _validate_neighbor_tree(tree: BallTree | KDTree) -> None:
    """The children of node i are 2i + 1 and 2i + 2, and a node holds a range of `row_order`."""
    rows, row_order, nodes, bounds = tree.get_arrays()
    _check_range("row", row_order, 0, len(rows))
    _check_range("root", np.zeros(1, int), 0, len(nodes))
    _check_range("child", 2 * np.flatnonzero(nodes["is_leaf"] == 0) + 2, 0, len(nodes))
    for boundary in ("idx_start", "idx_end"):
        _check_range("row", nodes[boundary], 0, len(row_order) + 1)
    if bounds.shape[1:] != (len(nodes), rows.shape[1]):
        raise ValueError(f"it is corrupt: a tree of {len(nodes)} nodes has bounds of shape {bounds.shape}")


_VALIDATORS = {  # by the name of a scikit-learn base class
    "BaseDecisionTree": _validate_decision_tree,
    "BaseGradientBoosting": _validate_gradient_boosting,
    "BaseHistGradientBoosting": _validate_histogram_boosting,
    "KDTree": _validate_neighbor_tree,
    "BallTree": _validate_neighbor_tree,
}
