"""Atomic changes to a stored dataset, which are safe against concurrent writers and against a kill at any point.

New parts go into new directories, and the manifest is then replaced under a lock. Each writer lists the directories
that it may orphan in a claim file. A directory is deleted only if a claim lists it, that claim's writer has ended,
and the manifest does not list it. Absence from the manifest alone is never enough.
"""

import contextlib
import json
import re
import uuid
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path

import filelock

from nilmbench.core.errors import NilmbenchError
from nilmbench.data.house import House
from nilmbench.data.store.filesystem import lock_directory
from nilmbench.data.store.manifest import encode_manifest
from nilmbench.data.store.parquet_store import (
    HOUSE_DIRECTORY_PATTERN,
    HOUSE_ENTRY_FILE,
    MANIFEST_FILE,
    DatasetListing,
    Store,
)

WRITERS_DIRECTORY = ".writers"  # in a dataset's directory: the lock, and each writer's claim
CLAIM_TIMEOUT_SECONDS = 24 * 3600  # after which the writer of a claim on S3 is presumed dead


def should_repair(store: Store, dataset: str, listing: DatasetListing) -> bool:
    """Return whether an empty transaction is worthwhile: the manifest needs rebuilding, or a claim remains."""
    writer_files = (store.get_path(dataset) / WRITERS_DIRECTORY).list_entries()
    return not listing.is_intact or any(name.endswith(".claim") for name in writer_files)


class StoreTransaction:
    """Adds or replaces the houses `numbers` of a dataset.

    Inside `start_transaction`, write the parts, and then call `commit_houses` inside `lock_dataset`.

    Attributes:
        directories: The new directory of each house, by number, relative to the dataset's directory.
    """

    def __init__(self, store: Store, dataset: str, numbers: Iterable[int]) -> None:
        self._store = store
        self._dataset = dataset
        self._writer_id = uuid.uuid4().hex[:12]
        self._dataset_path = store.get_path(dataset)
        self._writers_path = self._dataset_path / WRITERS_DIRECTORY
        self._claim_path = self._writers_path / f"{self._writer_id}.claim"
        self.directories = {number: f"house={number}/version={self._writer_id}" for number in numbers}

    @contextlib.contextmanager
    def start_transaction(self) -> Iterator[StoreTransaction]:
        """Claim `directories`. On exit, delete the uncommitted and the replaced directories."""
        with self._lock_writer(self._writer_id):
            try:
                self._write_claim()
                yield self
            finally:
                # If the cleanup fails, the claim remains for the next writer.
                with contextlib.suppress(OSError, NilmbenchError), self.lock_dataset() as listing:
                    self._clean_up_claims(listing)

    @contextlib.contextmanager
    def lock_dataset(self) -> Iterator[DatasetListing]:
        """Yield the dataset's current listing. No other writer changes it during the block."""
        with lock_directory(self._writers_path, self._writer_id) as self._write_fenced:
            yield self._store.read_listing(self._dataset)

    def commit_houses(self, listing: DatasetListing, new_houses: dict[int, House]) -> None:
        """Add or replace `new_houses`, inside the `lock_dataset` block that yielded `listing`.

        Raises:
            NilmbenchError: The claim or the lock has expired. Nothing is changed.
        """
        houses = listing.houses | new_houses
        replaced_directories = _get_directories(listing.houses) - _get_directories(houses)
        if not self._claim_path.exists():
            raise NilmbenchError(
                f"This conversion's claim on {self._dataset} expired, and another writer deleted its files. Nothing "
                "was changed. Run it again."
            )
        if replaced_directories:
            self._write_claim(replaced_directories)
        if listing.corrupt_manifest is not None:
            backup_path = self._dataset_path / f"manifest.damaged-{self._writer_id}.json"
            backup_path.write_atomically(listing.corrupt_manifest)
        self._write_fenced(self._dataset_path / MANIFEST_FILE, encode_manifest(houses))
        self._write_house_entries(houses, overwrite=new_houses)

    def _write_claim(self, replaced_directories: Iterable[str] = ()) -> None:
        self._claim_path.write_atomically(json.dumps([*self.directories.values(), *replaced_directories]).encode())

    def _write_house_entries(self, houses: dict[int, House], overwrite: Collection[int] = ()) -> None:
        """Copy each house's manifest entry next to its parts, so that a lost manifest can be rebuilt."""
        with contextlib.suppress(OSError):  # the commit has succeeded, and the next one adds the missing entries
            for number, house in houses.items():
                entry_path = self._dataset_path / house.directory / HOUSE_ENTRY_FILE
                if number in overwrite or not entry_path.exists():
                    entry_path.write_atomically(encode_manifest({number: house}))

    def _clean_up_claims(self, listing: DatasetListing) -> None:
        """Release this writer's claim, and those of killed writers."""
        claim_mtimes = {
            name.removesuffix(".claim"): entry.mtime.timestamp()
            for name, entry in self._writers_path.list_entries().items()
            if re.fullmatch(r"[0-9a-f]{12}\.claim", name)
        }
        for writer_id, mtime in claim_mtimes.items():
            if writer_id == self._writer_id:
                self._release_claim(writer_id, listing)
            elif self._dataset_path.is_local or claim_mtimes.get(self._writer_id, 0) - mtime > CLAIM_TIMEOUT_SECONDS:
                with contextlib.suppress(filelock.Timeout), self._lock_writer(writer_id):
                    self._release_claim(writer_id, listing)

    def _release_claim(self, writer_id: str, listing: DatasetListing) -> None:
        claim_path = self._writers_path / f"{writer_id}.claim"
        claimed_directories = _parse_claim(claim_path.read_bytes())
        # Its writer may have been killed between writing the manifest and the entries.
        self._write_house_entries(
            {number: house for number, house in listing.houses.items() if house.directory in claimed_directories}
        )
        for directory in claimed_directories - _get_directories(listing.houses):
            # The entry goes first, so that a partly deleted directory is never recovered as a house.
            (self._dataset_path / directory / HOUSE_ENTRY_FILE).delete_file()
            (self._dataset_path / directory).delete_directory()
        claim_path.delete_file()

    @contextlib.contextmanager
    def _lock_writer(self, writer_id: str) -> Iterator[None]:
        """Hold a local writer's liveness lock, which a kill releases. Raise filelock.Timeout if it is still running."""
        if not self._dataset_path.is_local:
            yield
            return
        lock_path = Path(self._writers_path.path, f"{writer_id}.lock")
        with filelock.FileLock(lock_path, blocking=False):
            try:
                yield
            finally:
                lock_path.unlink(missing_ok=True)


def _get_directories(houses: dict[int, House]) -> set[str]:
    return {house.directory for house in houses.values()}


def _parse_claim(content: bytes | None) -> set[str]:
    try:
        return {directory for directory in json.loads(content or b"") if HOUSE_DIRECTORY_PATTERN.fullmatch(directory)}
    except ValueError, TypeError:
        return set()
