"""Frozen ImageNet networks. A backbone is one module of this package, named after it, that defines these names.

REPOSITORY, REVISION   the location of its model.safetensors on Hugging Face, in timm's layout
TENSOR_PREFIXES        the prefixes of the tensors that it needs
KERAS_APPLICATION      its module and class in keras.applications, for a Keras weights file
forward(ops, images)   its feature maps, from `BackboneOps` and normalized images
"""

import importlib
import pkgutil
from types import ModuleType


def list_backbones() -> list[str]:
    """Return the backbones' names, sorted."""
    return sorted(module.name for module in pkgutil.iter_modules(__path__))


def get_backbone(name: str) -> ModuleType:
    """Import and return the module of the backbone `name`."""
    return importlib.import_module(f"{__name__}.{name}")
