"""The check that every node of a cluster can access the store."""

from nilmbench.data.cluster_access import connect_to_cluster
from nilmbench.data.store.parquet_store import Store


def test_joining_cluster_for_sweep_writes_nothing_to_store(run_ray_sweep, populated_workspace):
    """File permissions do not bind root, so the directory's modification time is checked instead."""
    store_directory = populated_workspace / "store"
    modification_time = store_directory.stat().st_mtime_ns
    with connect_to_cluster("auto", None, Store(str(store_directory))):
        assert store_directory.stat().st_mtime_ns == modification_time
