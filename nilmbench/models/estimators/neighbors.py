"""Exact k-nearest-neighbor classification for few features and many classes, with a k-d tree in Numba.

scikit-learn's classifier splits at medians, which are slow to find, and its weighted vote visits every class.
"""

from typing import Literal, NamedTuple, Self

import numpy as np
from numba import njit
from numpy.typing import ArrayLike
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_is_fitted, validate_data

LEAF_SIZE = 30  # affects the speed only
LEAF, CONSTANT_LEAF = -1, -2  # stored as a leaf's feature; all rows of a constant leaf are equal


class _KdTree(NamedTuple):
    columns: np.ndarray  # float64 (features, rows); a node's rows are consecutive
    training_rows: np.ndarray  # the original index of each row
    feature: np.ndarray  # by node: a column, LEAF or CONSTANT_LEAF
    threshold: np.ndarray  # rows above it are in the right child
    left_child: np.ndarray  # the right child follows it
    start: np.ndarray
    end: np.ndarray


class FastNeighborsClassifier(ClassifierMixin, BaseEstimator):
    """`KNeighborsClassifier`, except for the choice among neighbors at equal distances.

    `fit` stores the rows and `predict` builds the tree, so a saved model holds no index that would need validation.

    Args:
        n_neighbors: The number of training rows that vote.
        weights: "uniform", or "distance" for 1 / distance. If any neighbor is at distance 0, only those vote.
        metric: "euclidean" or "cityblock".
    """

    def __init__(
        self,
        n_neighbors: int = 5,
        weights: Literal["uniform", "distance"] = "uniform",
        metric: Literal["euclidean", "cityblock"] = "euclidean",
    ) -> None:
        self.n_neighbors = n_neighbors
        self.weights = weights
        self.metric = metric

    def fit(self, X: ArrayLike, y: np.ndarray) -> Self:
        """Store `X` of shape (rows, features) and the classes `y` of shape (rows,)."""
        self.rows_, y = validate_data(self, X, y, dtype=np.float64)
        check_classification_targets(y)
        self.classes_ = np.unique(y)
        self.targets_ = y
        return self

    def predict(self, X: ArrayLike) -> np.ndarray:
        """Return the class with the most votes for each row of `X`. Equal votes go to the lowest class."""
        check_is_fitted(self)
        queries = validate_data(self, X, dtype=np.float64, order="C", reset=False)
        self.validate_structure()
        columns = np.array(self.rows_.T, np.float64, order="C")
        tree = _build_tree(columns, np.arange(len(self.rows_), dtype=np.uint32))
        distances, rows = _find_neighbors(tree, queries, int(self.n_neighbors), self.metric == "euclidean")
        labels = np.searchsorted(self.classes_, self.targets_.take(rows))
        if self.weights == "uniform":
            weights = np.ones_like(distances)
        else:
            with np.errstate(divide="ignore"):
                weights = np.where(distances[:, :1] == 0, distances == 0, 1 / distances)
        return self.classes_[_count_votes(labels, weights, len(self.classes_) + 1)]

    def validate_structure(self) -> None:
        """Check the parameters and the training rows, which may come from a file.

        Raises:
            ValueError: A parameter is invalid, or the training rows are not finite or do not match in shape.
        """
        if self.weights not in ("uniform", "distance") or self.metric not in ("euclidean", "cityblock"):
            raise ValueError(f"weights={self.weights!r} with metric={self.metric!r} is not supported.")
        expected_shape = (len(self.targets_), self.n_features_in_)
        if np.shape(self.rows_) != expected_shape or np.ndim(self.targets_) != 1 or not np.isfinite(self.rows_).all():
            raise ValueError(f"The training rows must be finite and of shape {expected_shape}.")
        if not 1 <= self.n_neighbors <= len(self.rows_):
            raise ValueError(f"n_neighbors={self.n_neighbors} must be from 1 to the {len(self.rows_)} training rows.")


@njit(cache=True, nogil=True)
def _build_tree(columns: np.ndarray, training_rows: np.ndarray) -> _KdTree:
    """Reorder `columns` and `training_rows` in place. Each split halves the max_range range of the node's rows."""
    feature_count, row_count = columns.shape
    features, thresholds = np.empty(2 * row_count, np.int32), np.empty(2 * row_count, np.float64)
    left_children = np.empty(2 * row_count, np.uint32)
    starts, ends = np.empty(2 * row_count, np.uint32), np.empty(2 * row_count, np.uint32)
    swap_rows = np.empty(row_count + 1, np.uint32)
    stack = np.empty(row_count + 1, np.uint32)  # depth first, so that a subtree's rows stay in the cache
    starts[0], ends[0], stack[0] = 0, row_count, 0
    node_count, stack_size = 1, 1
    while stack_size:
        stack_size -= 1
        node = stack[stack_size]
        start, end = np.uint64(starts[node]), np.uint64(ends[node])
        if ends[node] - starts[node] <= LEAF_SIZE:
            features[node] = LEAF
            continue
        features[node], max_range = CONSTANT_LEAF, 0.0
        # A sample of the rows estimates the ranges. Only if it is constant are all rows needed.
        for step in (np.uint64((ends[node] - starts[node]) // 8), np.uint64(1)):
            for feature in range(feature_count):
                low = high = columns[feature, start]
                for row in range(start, end, step):
                    low, high = min(low, columns[feature, row]), max(high, columns[feature, row])
                if high - low > max_range:
                    middle = low / 2 + high / 2
                    features[node], thresholds[node], max_range = feature, middle if middle < high else low, high - low
            if max_range > 0:
                break
        if features[node] == CONSTANT_LEAF:
            continue

        # List the rows that are on the wrong side without a branch, then swap them in pairs.
        split_feature, threshold, middle_row = np.uint32(features[node]), thresholds[node], start
        for row in range(start, end):
            middle_row += np.uint64(columns[split_feature, row] <= threshold)
        count = np.uint64(0)
        for row in range(start, middle_row):
            swap_rows[count] = row
            count += np.uint64(columns[split_feature, row] > threshold)
        pair_count = count
        for row in range(middle_row, end):
            swap_rows[count] = row
            count += np.uint64(columns[split_feature, row] <= threshold)
        for feature in range(feature_count):
            for pair in range(pair_count):
                left, right = swap_rows[pair], swap_rows[pair_count + pair]
                columns[feature, left], columns[feature, right] = columns[feature, right], columns[feature, left]
        for pair in range(pair_count):
            left, right = swap_rows[pair], swap_rows[pair_count + pair]
            training_rows[left], training_rows[right] = training_rows[right], training_rows[left]

        left_children[node] = node_count
        starts[node_count], ends[node_count] = start, middle_row
        starts[node_count + 1], ends[node_count + 1] = middle_row, end
        stack[stack_size], stack[stack_size + 1] = node_count + 1, node_count
        node_count += 2
        stack_size += 2
    return _KdTree(columns, training_rows, features[:node_count], thresholds, left_children, starts, ends)


@njit(cache=True, nogil=True)
def _find_neighbors(
    tree: _KdTree, queries: np.ndarray, neighbor_count: int, is_euclidean: bool
) -> tuple[np.ndarray, np.ndarray]:
    """Return the distances and the training rows of each query's neighbors, nearest first."""
    columns, training_rows, features, thresholds, left_children, starts, ends = tree
    distances = np.full((len(queries), neighbor_count), np.inf)
    neighbors = np.zeros((len(queries), neighbor_count), np.uint32)
    # Subtrees still to search, each with a lower bound on its distance. Euclidean distances are squared until the end.
    stack_nodes, stack_bounds = np.empty(len(features), np.uint32), np.empty(len(features), np.float64)
    leaf_distances = np.empty(max(LEAF_SIZE, neighbor_count), np.float64)
    for query in range(len(queries)):
        stack_nodes[0], stack_bounds[0], stack_size, radius = 0, 0.0, 1, np.inf
        while stack_size:
            stack_size -= 1
            node, bound = stack_nodes[stack_size], stack_bounds[stack_size]
            if bound >= radius:
                continue
            while features[node] >= 0:
                difference = queries[query, np.uint32(features[node])] - thresholds[node]
                is_right = difference > 0
                stack_nodes[stack_size] = left_children[node] + (1 - is_right)
                stack_bounds[stack_size] = max(bound, difference * difference if is_euclidean else abs(difference))
                stack_size += 1
                node = np.uint32(left_children[node] + is_right)
            start = np.uint64(starts[node])
            size = np.uint64(ends[node] - starts[node])
            if size > len(leaf_distances):  # a constant leaf
                size = np.uint64(len(leaf_distances))
            for index in range(size):
                leaf_distances[index] = 0.0
            for feature in range(len(columns)):
                value = queries[query, feature]
                for index in range(size):
                    difference = columns[feature, start + index] - value
                    leaf_distances[index] += difference * difference if is_euclidean else abs(difference)
            for index in range(size):
                distance = leaf_distances[index]
                if distance < radius:
                    rank = neighbor_count - 1
                    while rank > 0 and distances[query, rank - 1] > distance:
                        distances[query, rank] = distances[query, rank - 1]
                        neighbors[query, rank] = neighbors[query, rank - 1]
                        rank -= 1
                    distances[query, rank], neighbors[query, rank] = distance, training_rows[start + index]
                    radius = distances[query, neighbor_count - 1]
        if is_euclidean:
            for rank in range(neighbor_count):
                distances[query, rank] = np.sqrt(distances[query, rank])
    return distances, neighbors


@njit(cache=True, nogil=True)
def _count_votes(labels: np.ndarray, weights: np.ndarray, label_count: int) -> np.ndarray:
    """Return the label with the highest total weight in each row of `labels`, and the lowest of equal ones."""
    winners, totals = np.empty(len(labels), np.int64), np.zeros(label_count, np.float64)
    for query in range(len(labels)):
        for rank in range(labels.shape[1]):
            totals[labels[query, rank]] += weights[query, rank]
        winner = labels[query, 0]
        for rank in range(labels.shape[1]):
            label = labels[query, rank]
            if totals[label] > totals[winner] or (totals[label] == totals[winner] and label < winner):
                winner = label
        winners[query] = winner
        for rank in range(labels.shape[1]):
            totals[labels[query, rank]] = 0.0
    return winners
