"""The ported backbones and the heads, on real TensorFlow and real weights."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from nilmbench import NilmbenchError
from nilmbench.models.neural.keras_runtime import import_tensorflow
from nilmbench.models.vision import heads
from nilmbench.models.vision.backbones import vgg16
from nilmbench.models.vision.feature_extractor import build_feature_extractor
from nilmbench.models.vision.pretrained_weights import PretrainedWeights
from nilmbench.models.vision.tensor_ops import BackboneOps
from nilmbench.models.vision.winograd_conv import apply_winograd_conv

ROWS, COLUMNS, CHANNELS = np.mgrid[:300, :300, :3]
IMAGE = ((COLUMNS * 7 + ROWS * 13 + CHANNELS * 50 + (COLUMNS * ROWS) % 31) % 256).astype(np.uint8)
# From timm's `forward_features` on IMAGE, by channel: the mean, the top left and the bottom right.
TIMM_FEATURES = {
    "mobilenet_v2": {1224: (4.4122, 3.8572, 3.1992), 878: (3.6226, 6.0, 4.0949), 916: (2.7718, 3.2648, 0.8423)},
    "vgg16": {63: (7.5401, 0.7628, 3.8088), 253: (4.2233, 2.4581, 0.8389), 45: (3.3678, 0.3365, 6.1477)},
}
LAYERS = [{"Conv2D": {"filters": 4, "kernel_size": 3}}, {"GlobalAveragePooling2D": {}}, {"Dropout": {"rate": 0.2}}]
LABELS = np.arange(30) % 3
TRAIN_COUNT = 24


@pytest.mark.parametrize("name", TIMM_FEATURES)
def test_backbone_matches_timm(name):
    [features] = build_feature_extractor(name, PretrainedWeights.from_name(name, None).load())([IMAGE])
    for channel, expected in TIMM_FEATURES[name].items():
        actual = features[..., channel].mean(), features[0, 0, channel], features[-1, -1, channel]
        assert actual == pytest.approx(expected, abs=1e-3)


@given(height=st.integers(1, 13), width=st.integers(1, 13), seed=st.integers(0, 99))
def test_winograd_conv_matches_tensorflow(height, width, seed):
    rng = np.random.default_rng(seed)
    inputs = rng.standard_normal((1, height, width, 3), np.float32)
    kernel = rng.standard_normal((3, 3, 3, 2), np.float32)
    expected = import_tensorflow()[0].nn.conv2d(inputs, kernel, 1, "SAME")
    np.testing.assert_allclose(apply_winograd_conv(inputs, kernel), expected, atol=1e-4)


def test_vgg16_fast_paths_preserve_features():
    weights = PretrainedWeights.from_name("vgg16", None).load()
    images = [np.where(blank_rows > ROWS, 255, IMAGE).astype(np.uint8) for blank_rows in (31, 160, 288, 300)]
    ops = BackboneOps(weights, "float32")
    expected = ops.normalize_images(np.array(images))  # a batch of several images uses TensorFlow's convolution
    for block in vgg16.BLOCKS:
        expected = ops.nn.max_pool2d(vgg16._apply_block(ops, block, expected), 2, 2, "VALID")
    assert np.abs(build_feature_extractor("vgg16", weights)(images) - expected).max() < 2e-4


def test_keras_weights_file_loads(tmp_path):
    application = import_tensorflow()[1].applications.mobilenet_v2
    model = application.MobileNetV2(include_top=False, weights=None, input_shape=(96, 96, 3))
    model.layers[-2].beta.assign(np.linspace(0, 5, 1280))
    model.save_weights(tmp_path / "custom.weights.h5")
    weights = PretrainedWeights.from_name("mobilenet_v2", str(tmp_path / "custom.weights.h5")).load()
    [features] = build_feature_extractor("mobilenet_v2", weights)([IMAGE[:96, :96]])
    expected = model(application.preprocess_input(IMAGE[None, :96, :96] * 1.0)).numpy()[0]
    assert features == pytest.approx(expected, abs=1e-4)


def test_missing_weights_are_rejected(tmp_path):
    with pytest.raises(NilmbenchError, match="No weights for vgg16"):
        PretrainedWeights.from_name("vgg16", str(tmp_path))


def test_corrupt_weights_are_rejected(tmp_path):
    (tmp_path / "model.safetensors").write_text("invalid")
    with pytest.raises(NilmbenchError, match="Cannot read the weights"):
        PretrainedWeights.from_name("vgg16", str(tmp_path)).load()


def make_features(density):
    features = np.random.default_rng(0).random((len(LABELS), 4, 5, 6), np.float32)
    return features * (features > 1 - density)


def flatten_weights(model):
    return np.concatenate([weights.ravel() for weights in model.get_weights()])


def train_weights(layers, epochs, seed=0, batch_size=8, density=0.1):
    """Return the flattened weights of each checkpoint, by epoch count."""
    split = np.arange(TRAIN_COUNT), np.arange(TRAIN_COUNT, len(LABELS))
    checkpoints = heads.train_head(
        layers, make_features(density), LABELS, split, "adam", 0.01, epochs, batch_size, seed
    )
    return {checkpoint.epochs: flatten_weights(checkpoint.model) for checkpoint in checkpoints}


@pytest.fixture(scope="module")
def checkpoint_weights():
    return train_weights(LAYERS, [2, 5])


@pytest.mark.parametrize("epoch_count", [2, 5])
def test_checkpoint_equals_separate_run(checkpoint_weights, epoch_count):
    assert np.array_equal(checkpoint_weights[epoch_count], train_weights(LAYERS, [epoch_count])[epoch_count])


def test_checkpoints_differ_by_epoch(checkpoint_weights):
    assert not np.array_equal(checkpoint_weights[2], checkpoint_weights[5])


def test_checkpoints_differ_by_seed(checkpoint_weights):
    assert not np.array_equal(checkpoint_weights[2], train_weights(LAYERS, [2], seed=1)[2])


@pytest.mark.parametrize(("layers", "density"), [(LAYERS[:2], 1), (LAYERS[:2], 0.1), (LAYERS[1:2], 1)])
def test_compiled_loop_matches_keras_fit(layers, density):
    actual = train_weights(layers, [5], batch_size=TRAIN_COUNT, density=density)[5]
    keras = import_tensorflow()[1]
    keras.utils.set_random_seed(0)
    features = make_features(density)[:TRAIN_COUNT]
    model = heads.build_head(layers, features.shape[1:], 3, "classes")
    model.compile(keras.optimizers.Adam(0.01), "sparse_categorical_crossentropy")
    model.fit(features, LABELS[:TRAIN_COUNT], TRAIN_COUNT, 5, verbose=0)
    assert actual == pytest.approx(flatten_weights(model), abs=1e-4)
