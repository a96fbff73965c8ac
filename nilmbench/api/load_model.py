"""`load_model`: open a model that a sweep saved."""

from collections.abc import Sequence
from pathlib import Path

from nilmbench.api.predict import LoadedModel
from nilmbench.core.config_types import ensure_list
from nilmbench.core.timestamps import SECOND
from nilmbench.core.workspace import PathLike
from nilmbench.models.persistence.saved_model import open_saved_model


def load_model(folder: PathLike, *, trust: str | Sequence[str] | None = None) -> LoadedModel:
    """Load a saved model for repeated predictions.

    Args:
        folder: The model's directory, under a sweep's models/.
        trust: The Python files or packages that define your custom classes. Loading executes their code.

    Returns:
        The model, with its `appliances`, `output` ("watts" or "states"), `period` in seconds, training metadata in
        `about`, and a `predict` method.

    Raises:
        NilmbenchError: If `folder` holds no readable model, or the model uses a class that `trust` does not cover.
    """
    model = open_saved_model(Path(folder).expanduser(), ensure_list(trust))
    metadata = model.metadata
    return LoadedModel(metadata.appliances, metadata.output, metadata.period / SECOND, metadata.about, model)
