"""Locating and loading a backbone's ImageNet weights. There is no fallback to random weights."""

import dataclasses
import logging
import os
from pathlib import Path

import numpy as np

from nilmbench.core.errors import NilmbenchError
from nilmbench.core.hashing import hash_file
from nilmbench.models.vision.backbones import get_backbone

WEIGHTS_FILE = "model.safetensors"


@dataclasses.dataclass(frozen=True)
class PretrainedWeights:
    """The location of one backbone's weights."""

    backbone: str
    path: Path | None  # None for a download from Hugging Face
    identity: str  # the revision or the file's hash, for cache keys and provenance

    @classmethod
    def from_name(cls, name: str, user_path: str | None) -> PretrainedWeights:
        """Locate the weights of backbone `name` in the file or directory `user_path`, or on Hugging Face if it is None.

        Raises:
            NilmbenchError: `user_path` contains no weights file.
        """
        backbone = get_backbone(name)
        if user_path is None:
            return cls(name, None, f"{backbone.REPOSITORY} at revision {backbone.REVISION}")
        path = Path(user_path)
        repository_name = backbone.REPOSITORY.split("/")[1]
        for candidate in (path, path / name / WEIGHTS_FILE, path / repository_name / WEIGHTS_FILE, path / WEIGHTS_FILE):
            if candidate.is_file():
                return cls(name, candidate, f"a file with the hash {hash_file(candidate)}")
        raise NilmbenchError(
            f"No weights for {name} at {path}. "
            f"Set weights.{name} to a Keras weights file, a {WEIGHTS_FILE}, or the directory that contains one."
        )

    def load(self) -> dict[str, np.ndarray]:
        """Return timm's tensors by name, or a Keras weights file's bytes keyed by its suffix.

        Raises:
            NilmbenchError: The download failed, or the file is unreadable or holds another network.
        """
        from safetensors import SafetensorError, safe_open

        path = self.path or self._download_weights()
        if path.suffix in (".h5", ".hdf5", ".keras"):
            suffix = ".weights.h5" if path.name.endswith(".weights.h5") else path.suffix
            return {suffix: np.fromfile(path, np.uint8)}
        backbone = get_backbone(self.backbone)
        try:
            with safe_open(path, "numpy") as file:
                names = [name for name in list(file.keys()) if name.startswith(backbone.TENSOR_PREFIXES)]
                weights = {name: file.get_tensor(name) for name in names}
        except SafetensorError as error:
            raise NilmbenchError(f"Cannot read the weights in {path}: {error}") from None
        if len(weights) < 2:
            raise NilmbenchError(
                f"{path} does not contain the tensors of {self.backbone} in the layout of {backbone.REPOSITORY}."
            )
        return weights

    def _download_weights(self) -> Path:
        os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
        import huggingface_hub

        logging.getLogger("huggingface_hub").setLevel(logging.ERROR)
        backbone = get_backbone(self.backbone)
        try:
            return Path(huggingface_hub.hf_hub_download(backbone.REPOSITORY, WEIGHTS_FILE, revision=backbone.REVISION))
        except Exception as error:  # it does not wrap the errors of its HTTP library
            raise NilmbenchError(
                f"Cannot get the ImageNet weights {backbone.REPOSITORY} from Hugging Face ({type(error).__name__}). "
                f"Download its {WEIGHTS_FILE} on another machine, and pass --set weights.{self.backbone}=PATH."
            ) from None
