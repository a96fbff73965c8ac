"""`export`: write a stored dataset in NILMTK's format."""

from pathlib import Path

from nilmbench.core.workspace import PathLike, Workspace
from nilmbench.data.nilmtk_export import write_nilmtk
from nilmbench.data.store.parquet_store import Store


def export(
    name: str,
    file: PathLike,
    *,
    house: int | None = None,
    replace: bool = False,
    workspace: PathLike | None = None,
    store: PathLike | None = None,
) -> Path:
    """Write a stored dataset as an HDF5 file that NILMTK opens.

    Args:
        name: The dataset's name.
        file: The output path.
        house: The number of the one house to export. Default: all.
        replace: Overwrite an existing file.
        workspace: The workspace directory. Default: $NILMBENCH_WORKSPACE, else ./nilmbench-workspace.
        store: The store's directory or S3 URL. Default: $NILMBENCH_STORE, else the workspace's store.

    Returns:
        The path of the file.

    Raises:
        NilmbenchError: If the dataset or house is not stored, or `file` exists and `replace` is false.
    """
    dataset_store = Store(Workspace.from_paths(workspace, store).store)
    path = Path(file).expanduser()
    houses = (
        list(dataset_store.find_dataset(name).values()) if house is None else [dataset_store.get_house(name, house)]
    )
    write_nilmtk(houses, path, replace)
    return path
