"""A backbone's feature maps of a set of images, as a cached input."""

import functools
from collections.abc import Callable, Iterable, Sequence

import numpy as np

from nilmbench.core.errors import NilmbenchError
from nilmbench.core.hashing import hash_module_code
from nilmbench.data.alignment import compute_with_dask
from nilmbench.execution.cache import TrialResult
from nilmbench.execution.trial import SharedInput
from nilmbench.models.vision.backbones import get_backbone
from nilmbench.models.vision.pretrained_weights import PretrainedWeights
from nilmbench.models.vision.rasterization import from_png
from nilmbench.studies.cnn_grid.images import split_png_files
from nilmbench.tasks.base import make_input

BATCH_SIZE = 20  # images per task: about 10 s of VGG16, so that no core idles long at the end of a small image set
_feature_extractors: dict[tuple[str, str, str], Callable[[Iterable[np.ndarray]], np.ndarray]] = {}


def make_features_input(
    images: SharedInput, source: PretrainedWeights, precision: str, device_kind: str
) -> SharedInput:
    """Return the input whose array "maps" has the shape (images, height, width, channels).

    Its cache key covers `images`, the backbone's module and imports, the weights, `precision` and `device_kind`.
    """
    # The backbone is imported by name, so the import graph of this module does not reach it.
    backbone_code = hash_module_code(get_backbone(source.backbone).__name__)
    return make_input(
        f"Embedding images with {source.backbone}",
        [backbone_code, source.identity, precision, device_kind],
        functools.partial(_compute_features, source, precision),
        images,
        gpu=device_kind != "cpu",
    )


def _compute_features(source: PretrainedWeights, precision: str, images: TrialResult) -> TrialResult:
    weights, pngs = source.load(), split_png_files(images)
    batches = [pngs[start : start + BATCH_SIZE] for start in range(0, len(pngs), BATCH_SIZE)]
    maps = compute_with_dask([(_embed_batch, source, weights, precision, batch) for batch in batches])
    return TrialResult({}, {"maps": np.concatenate(maps)})


def _embed_batch(
    source: PretrainedWeights, weights: dict[str, np.ndarray], precision: str, pngs: Sequence[bytes]
) -> np.ndarray:
    from nilmbench.models.vision.feature_extractor import build_feature_extractor

    key = source.backbone, source.identity, precision
    try:
        if key not in _feature_extractors:  # a worker builds the network once, and caches only one
            _feature_extractors.clear()
            _feature_extractors[key] = build_feature_extractor(source.backbone, weights, precision)
        return _feature_extractors[key](map(from_png, pngs))
    except (KeyError, ValueError, OSError) as error:
        reason = " ".join(str(error).split())[-300:]
        raise NilmbenchError(
            f"{source.path} does not hold the weights of {source.backbone} (include_top=False): {reason}"
        ) from None
