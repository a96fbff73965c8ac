"""A training set of many houses that stays on disk, and is read one house or one shard at a time."""

import dataclasses
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from nilmbench.models.inputs import MainsSeries

SHARD_ROWS = 1 << 22
BLOCK_ROWS = 1 << 12  # the approximate number of consecutive rows that go into the same shard


@dataclasses.dataclass(frozen=True)
class LazyTrainingSet:
    """Each iteration reads the houses again. A house that the caller drops is freed before the next is read."""

    readers: Sequence[Callable[[], MainsSeries]]  # one for each house
    row_count: int
    appliances: tuple[str, ...]

    @classmethod
    def from_series(cls, train: MainsSeries | LazyTrainingSet) -> LazyTrainingSet:
        """Wrap an in-memory series. A `LazyTrainingSet` is returned unchanged."""
        return train if isinstance(train, LazyTrainingSet) else cls([lambda: train], len(train), train.appliances)

    def __len__(self) -> int:
        return self.row_count

    def __iter__(self) -> Iterator[MainsSeries]:
        return (read_house() for read_house in self.readers)

    def load_all(self) -> MainsSeries:
        """Read all houses into one series."""
        return MainsSeries.concatenate(list(self))

    @property
    def shard_count(self) -> int:
        """The number of shards of about SHARD_ROWS rows or fewer."""
        return max(-(-self.row_count // SHARD_ROWS), 1)

    def load_shard(self, shard_index: int, margin_rows: int) -> MainsSeries:
        """Return interleaved blocks from the whole length of every house. Each row's targets are in exactly one shard.

        Each block has `margin_rows` rows of context on either side, with NaN targets, so that no window is truncated.
        """
        if self.shard_count == 1:
            return self.load_all()
        return MainsSeries.concatenate([self._select_blocks(house, shard_index, margin_rows) for house in self])

    def _select_blocks(self, house: MainsSeries, shard_index: int, margin_rows: int) -> MainsSeries:
        min_block_rows = max(BLOCK_ROWS, 8 * margin_rows)  # so that the margins of a shard's blocks never overlap
        block_count = self.shard_count * max(len(house) // (self.shard_count * min_block_rows), 1)
        row_indices, margin_masks = [], []
        for block_index in range(shard_index, block_count, self.shard_count):
            start = block_index * len(house) // block_count
            stop = (block_index + 1) * len(house) // block_count
            rows = np.arange(max(start - margin_rows, 0), min(stop + margin_rows, len(house)))
            row_indices.append(rows)
            margin_masks.append((rows < start) | (rows >= stop))
        blocks = house.take(np.concatenate(row_indices))
        blocks.targets[np.concatenate(margin_masks)] = np.nan
        return blocks
