"""Lazy, deterministic import of TensorFlow, and serialization of Keras models."""

import functools
import os
import tempfile
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import keras

CLASSIFICATION_LOSSES = {"classes": "sparse_categorical_crossentropy", "states": "binary_crossentropy"}
STDERR_DESCRIPTOR = 2


@functools.cache
def import_tensorflow() -> tuple[ModuleType, ModuleType]:
    """Return the modules `tensorflow` and `keras`, with logging suppressed and deterministic operations enabled."""
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    # Otherwise the first worker reserves all of a GPU's memory, leaving none for concurrent or later workers.
    os.environ.setdefault("TF_FORCE_GPU_ALLOW_GROWTH", "true")
    os.environ["KERAS_BACKEND"] = "tensorflow"
    # TensorFlow writes its first log lines before it reads TF_CPP_MIN_LOG_LEVEL.
    saved_stderr = os.dup(STDERR_DESCRIPTOR)
    try:
        with Path(os.devnull).open("w") as null_device:
            os.dup2(null_device.fileno(), STDERR_DESCRIPTOR)
            import keras
            import tensorflow as tf

            tf.config.list_physical_devices()
    finally:
        os.dup2(saved_stderr, STDERR_DESCRIPTOR)
        os.close(saved_stderr)
    tf.get_logger().setLevel("ERROR")
    tf.config.experimental.enable_op_determinism()
    tf.config.experimental.enable_tensor_float_32_execution(False)  # full float32 precision on a GPU too
    return tf, keras


def serialize_keras_model(model: keras.Model) -> bytes:
    """Return `model` as the content of a .keras file."""
    with tempfile.TemporaryDirectory() as temp_directory:
        path = Path(temp_directory, "model.keras")
        model.save(path)
        return path.read_bytes()


def deserialize_keras_model(content: bytes) -> keras.Model:
    """Load an uncompiled model from the content of a .keras file, in safe mode, which runs no stored code."""
    with tempfile.TemporaryDirectory() as temp_directory:
        path = Path(temp_directory, "model.keras")
        path.write_bytes(content)
        return import_tensorflow()[1].saving.load_model(path, compile=False, safe_mode=True)
