"""Connect to a Ray cluster, and verify that each node has the same code and can access the store."""

import contextlib
import functools
import uuid
from collections.abc import Iterator
from pathlib import Path

from nilmbench.core.errors import NilmbenchError
from nilmbench.core.hashing import hash_package_code
from nilmbench.data.store.parquet_store import Store
from nilmbench.execution.ray_cluster import connect_ray, run_on_each_node


@contextlib.contextmanager
def connect_to_cluster(
    address: str | None, cpus: int | None, store: Store, writes_store: bool = False
) -> Iterator[None]:
    """Start a private cluster, or join the one at `address`, for the duration of the block.

    Args:
        address: The address of an existing cluster, or None.
        cpus: The CPU count of the private cluster. None: all.
        store: The store that every node must be able to access.
        writes_store: Whether the nodes will write to `store`. If false, it may be read-only.

    Raises:
        NilmbenchError: Both `address` and `cpus` are set, or a node has other code or cannot access `store`.
    """
    if address and cpus:
        raise NilmbenchError("--cpus sizes a local cluster, so it cannot go with --address.")
    with connect_ray(address, cpus):
        if address:
            with _get_probe_paths(store, writes_store) as probe_paths:
                _check_nodes(store, probe_paths)
        yield


@contextlib.contextmanager
def _get_probe_paths(store: Store, writes_store: bool) -> Iterator[list[Path]]:
    """Yield randomly named paths in a directory store. A node that sees one of them sees that store."""
    if "://" in store.url:
        yield []
    elif writes_store:
        # A copy of the store on a node's own disk would receive the new parts, which the driver could not read.
        marker = Path(store.url, f".probe-{uuid.uuid4().hex}")
        marker.parent.mkdir(parents=True, exist_ok=True)
        marker.touch()
        try:
            yield [marker]
        finally:
            marker.unlink(missing_ok=True)
    else:
        yield list(Path(store.url).glob("*/house=*/version=*"))


def _check_nodes(store: Store, probe_paths: list[Path]) -> None:
    probe_results = run_on_each_node(functools.partial(_probe_node, store, probe_paths))
    for node, result in probe_results.items():
        if isinstance(result, BaseException):
            raise NilmbenchError(f"Node {node} cannot run nilmbench, or cannot reach the store: {result}")
        code_hash, has_store_access = result
        if code_hash != hash_package_code():
            raise NilmbenchError(
                f"Node {node} has another version of nilmbench or its libraries. Install the same on all."
            )
        if not has_store_access:
            raise NilmbenchError(
                f"Node {node} cannot see the store {store.url}. Pass a shared directory or an S3 URL as --store."
            )


def _probe_node(store: Store, probe_paths: list[Path]) -> tuple[str, bool]:
    """Return this node's code version, and whether it sees `store`. An unreachable S3 store raises."""
    if probe_paths:
        return hash_package_code(), any(path.exists() for path in probe_paths)
    store.list_datasets()
    return hash_package_code(), True
