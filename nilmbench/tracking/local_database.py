"""Creation and schema migration of the workspace's SQLite database, both done by `mlflow db upgrade`."""

import shutil
from pathlib import Path
from urllib.parse import quote

import filelock
import mlflow.db
import sqlalchemy
from alembic.migration import MigrationContext

from nilmbench.core.atomic_io import write_atomically
from nilmbench.core.errors import NilmbenchError
from nilmbench.core.user_cache import get_user_cache_directory
from nilmbench.core.workspace import Workspace


def get_artifact_root(workspace: Workspace) -> Path:
    """Return the directory of the workspace's MLflow artifacts."""
    return workspace.root / "mlflow" / "artifacts"


def get_write_lock(workspace: Workspace) -> filelock.BaseFileLock:
    """Return the lock that serializes writes to the workspace's database."""
    return filelock.FileLock(workspace.ensure_directory("mlflow") / ".nilmbench.lock")


def prepare_database(workspace: Workspace) -> str:
    """Create the database, or back it up and migrate it to the installed MLflow's schema. Return its tracking URI.

    Raise NilmbenchError, and leave the file unchanged, if it is damaged or cannot be migrated.
    """
    path = workspace.root / "mlflow" / "mlflow.db"
    template = get_user_cache_directory() / f"mlflow-schema-{mlflow.__version__}.db"
    if not template.exists():
        with write_atomically(template) as temp_path:
            _migrate_schema(temp_path)
    with get_write_lock(workspace):
        if not path.exists():
            with write_atomically(path) as temp_path:
                shutil.copyfile(template, temp_path)
        elif (revision := _read_revision(path)) != _read_revision(template):
            with write_atomically(path) as temp_path:  # migrations are not transactional
                shutil.copyfile(path, temp_path)
                _migrate_schema(temp_path)
                shutil.copyfile(path, path.with_name(f"mlflow-{revision}.db.backup"))
    return _format_uri(path)


def _format_uri(path: Path) -> str:
    return f"sqlite:///{quote(str(path))}"


def _migrate_schema(path: Path) -> None:
    try:
        mlflow.db.commands.main(["upgrade", _format_uri(path)], standalone_mode=False)
    except Exception as error:  # migration scripts raise any type
        raise NilmbenchError(
            f"MLflow {mlflow.__version__} cannot migrate the database in {path.parent}: {error}"
        ) from None


def _read_revision(path: Path) -> str:
    cause = "it has no MLflow schema"
    try:
        with sqlalchemy.create_engine(_format_uri(path), poolclass=sqlalchemy.NullPool).connect() as connection:
            if revision := MigrationContext.configure(connection).get_current_revision():
                return revision
    except sqlalchemy.exc.OperationalError as error:  # locked or unreadable
        raise NilmbenchError(f"Cannot open {path}: {error.orig}") from None
    except sqlalchemy.exc.DatabaseError as error:
        cause = str(error.orig)
    raise NilmbenchError(f"{path} is damaged: {cause}. Move it away: `nilmbench report DIR` then logs to a new one")
