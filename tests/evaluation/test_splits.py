"""Train/test splits, sections and clock windows."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.model_selection import train_test_split

from nilmbench import NilmbenchError
from nilmbench.core.timestamps import SECOND
from nilmbench.evaluation import splits
from nilmbench.models.inputs import MainsSeries

MINUTE = 60 * SECOND
TIMELINE = splits.Timeline(
    np.arange(200) * SECOND, np.repeat([splits.TRAIN, splits.SAME_HOUSE_TEST], [160, 40]), np.zeros(200)
)


def build_blocked_folds(block_count, gap_seconds):
    return splits.build_folds("blocked", TIMELINE, splits.BlockedConfig(block_count, gap_seconds * SECOND))


@given(st.integers(5, 500), st.integers(0, 9999))
def test_shuffled_split_matches_sklearn(row_count, seed):
    expected_train, expected_test = train_test_split(np.arange(row_count), test_size=0.2, random_state=seed)
    fold = splits.split_shuffled(np.arange(row_count), seed)
    assert fold.train.tolist() == expected_train.tolist()
    assert fold.test.tolist() == sorted(expected_test)


@given(st.integers(2, 6), st.integers(0, 9))
def test_blocks_partition_training_rows(block_count, gap_seconds):
    folds = build_blocked_folds(block_count, gap_seconds)
    assert np.concatenate([fold.test for fold in folds]).tolist() == list(range(160))
    assert all(fold.train.max() < 160 for fold in folds)


@given(st.integers(2, 6), st.integers(0, 9))
def test_gap_separates_block_from_training_rows(block_count, gap_seconds):
    for fold in build_blocked_folds(block_count, gap_seconds):
        assert np.abs(fold.train[:, None] - fold.test).min() == gap_seconds + 1


def test_oversized_gap_error_names_parameters():
    with pytest.raises(NilmbenchError, match="row_count=160 cannot be split into folds=2 with gap=100s"):
        build_blocked_folds(2, 100)


def test_sections_end_at_gaps_and_houses():
    minutes = np.array([0, 2, 3, 9, 10, 11])
    house_indices = np.array([0, 0, 0, 0, 0, 1])
    series = MainsSeries(minutes * MINUTE, np.ones((6, 1)), house_indices, ("a", "b"), MINUTE, ())
    assert series.sections.tolist() == [0, 1, 1, 2, 2, 3]


def test_incomplete_clock_windows_are_dropped():
    minutes = np.delete(np.arange(5, 45), 20)  # starts late, lacks minute 25, ends early
    windows = splits.find_clock_windows(minutes * MINUTE, MINUTE, 10 * MINUTE)
    assert [minutes[start:stop].tolist() for start, stop in windows] == [list(range(10, 20)), list(range(30, 40))]
