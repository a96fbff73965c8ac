"""Saved class names, the allow list, and the validation of a loaded model's indices."""

import importlib.util
import io
import pkgutil
import subprocess
import sys
import zipfile

import numpy as np
import pytest
import skops.io
from conftest import BASE_ENVIRONMENT
from model_helpers import build_model, make_fridge_series
from sklearn.dummy import DummyRegressor
from sklearn.ensemble import (
    GradientBoostingRegressor,
    HistGradientBoostingRegressor,
    RandomForestRegressor,
    VotingRegressor,
)
from sklearn.linear_model import Ridge
from sklearn.model_selection import GridSearchCV, KFold
from sklearn.neighbors import KNeighborsRegressor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import PolynomialFeatures
from sklearn.tree import DecisionTreeRegressor

import nilmbench
from nilmbench import NilmbenchError
from nilmbench.models.estimators.baselines import ConstantRegressor
from nilmbench.models.persistence import migration, saved_model
from nilmbench.models.persistence.saved_classes import SAVED_CLASSES
from nilmbench.models.persistence.trust import TrustPolicy

FEATURES = np.random.default_rng(0).random((200, 2))
ESTIMATORS = {
    "tree": DecisionTreeRegressor(max_depth=3),
    "forest": make_pipeline(PolynomialFeatures(), RandomForestRegressor(2, max_depth=3)),
    "boosting": GradientBoostingRegressor(n_estimators=2),
    "histogram": HistGradientBoostingRegressor(max_iter=2),
    "kd_tree": KNeighborsRegressor(algorithm="kd_tree"),
    "ball_tree": KNeighborsRegressor(algorithm="ball_tree"),
}


def write_model(directory, part):
    metadata = saved_model.ModelMetadata("watts", ["fridge"], 10**9, {})
    for name, content in saved_model.build_model_files("model", metadata, [part]).items():
        (directory / name).parent.mkdir(exist_ok=True)
        (directory / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return directory / "model"


def replace_root_field(part, field, value):
    """Return `part` with `field` of every tree's root set to `value`."""
    buffer = io.BytesIO()
    with zipfile.ZipFile(io.BytesIO(part)) as archive, zipfile.ZipFile(buffer, "w") as edited:
        for name in archive.namelist():
            array = np.load(io.BytesIO(archive.read(name))) if name.endswith(".npy") else None
            if array is not None and field in (array.dtype.names or ()):
                array[field][0] = value
                with edited.open(name, "w") as stream:
                    np.save(stream, array)
            else:
                edited.writestr(name, archive.read(name))
    return buffer.getvalue()


@pytest.mark.parametrize(
    ("estimator", "field", "value"),
    [
        ("tree", "left_child", 10**9),
        ("tree", "right_child", 0),
        ("tree", "feature", 2),
        ("forest", "right_child", -7),
        ("boosting", "feature", -5),
        ("histogram", "left", 10**9),
        ("histogram", "feature_idx", 10**9),
        ("kd_tree", "idx_end", 10**9),
        ("ball_tree", "idx_start", -1),
    ],
)
def test_edited_tree_index_is_rejected(tmp_path, estimator, field, value):
    part = saved_model.serialize_part(ESTIMATORS[estimator].fit(FEATURES, FEATURES.sum(axis=1)))
    assert nilmbench.load_model(write_model(tmp_path, part)).appliances == ["fridge"]
    with pytest.raises(NilmbenchError, match=r"corrupt: a tree has the .* index"):
        nilmbench.load_model(write_model(tmp_path, replace_root_field(part, field, value)))


@pytest.mark.parametrize("entry", SAVED_CLASSES, ids=lambda entry: entry.stored_name)
def test_saved_class_is_defined_at_its_path(entry):
    if "torch" in entry.stored_name:
        pytest.importorskip("torch")
    saved_class = pkgutil.resolve_name(entry.path)
    assert f"{saved_class.__module__}.{saved_class.__name__}" == entry.path


def test_part_stores_no_class_path():
    with zipfile.ZipFile(io.BytesIO(saved_model.serialize_part(ConstantRegressor()))) as archive:
        schema = archive.read("schema.json").decode()
    assert '"constant"' in schema and ConstantRegressor.__module__ not in schema


def test_unlisted_class_is_not_trusted():
    assert TrustPolicy().is_allowed(f"{ConstantRegressor.__module__}.{ConstantRegressor.__name__}")
    assert not TrustPolicy().is_allowed(f"{saved_model.ModelMetadata.__module__}.{saved_model.ModelMetadata.__name__}")


@pytest.mark.parametrize(
    "name", ["nilmbench.plugins.loader.PackedObject", "nilmbench.models.persistence.saved_model.SourceBundle"]
)
def test_code_loader_is_not_trusted(name):
    pkgutil.resolve_name(name)  # raises if the class has moved
    assert not TrustPolicy().is_allowed(name)


@pytest.mark.parametrize(
    "estimator",
    [
        VotingRegressor([("ridge", Ridge()), ("dummy", DummyRegressor())]),
        GridSearchCV(Ridge(), {"alpha": [1, 2]}, cv=KFold(2), scoring="neg_mean_absolute_error"),
        GridSearchCV(Ridge(), {"alpha": [1, 2]}),
    ],
    ids=["voting", "search_with_scorer", "search"],
)
def test_sklearn_meta_estimator_is_trusted(estimator):
    part = saved_model.serialize_part(build_model(estimator).fit(make_fridge_series(), None), check=True)
    type_names = skops.io.get_untrusted_types(data=migration.migrate_part(part))
    assert [name for name in type_names if not TrustPolicy().is_allowed(name)] == []


def test_saving_defers_pytorch_import():
    if not importlib.util.find_spec("torch"):
        pytest.skip("PyTorch is not installed")
    script = """
import sys
from nilmbench.models.persistence.saved_model import serialize_part

serialize_part([1], check=True)
print("torch" in sys.modules)
import sklearn.externals.array_api_compat.torch
print("torch" in sys.modules)
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True, env=BASE_ENVIRONMENT).split() == [
        "False",
        "True",
    ]
