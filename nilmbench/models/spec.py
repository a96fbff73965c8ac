"""The model protocol, and `ModelSpec`: the description of a built-in or user model from which a worker builds it."""

import dataclasses
import functools
import json
import os
from collections.abc import Callable, Iterator
from typing import Any, Literal, Protocol

from nilmbench.core.hashing import hash_json
from nilmbench.models.config import SearchConfig
from nilmbench.models.training_config import Params, split_options
from nilmbench.plugins.loader import PackedObject
from nilmbench.plugins.object_hash import ObjectHasher
from nilmbench.plugins.source_importer import SourceBundle

DEFAULT_OPTIONS_KEY = "nilmbench_defaults"  # the key in `settings` of a user model's default `ModelOptions`
InputType = Literal["rows", "windows", "series", "features"]


class Model(Protocol):
    """What a trial trains and evaluates.

    Optional attributes are `history_` (the losses by epoch) and `reach` (the receptive field in rows on either side,
    or None if it is unbounded). A model that is scored at several checkpoints has, instead of `fit`, a generator
    `stages` with the same arguments, which yields each stage's number when the model is ready to predict.
    """

    def fit(self, train: Any, validation: Any) -> object:
        """Train on a `ModelInput` or `LazyTrainingSet`. `validation` is None unless the task holds rows out."""

    def predict(self, examples: Any) -> Any:
        """Return one row for each example of a `ModelInput`, and one column for each appliance or class."""


@dataclasses.dataclass(frozen=True)
class BuildContext:
    """The trial's values that a model needs at construction."""

    seed: int
    period: int  # nanoseconds


@dataclasses.dataclass(frozen=True)
class ModelSpec:
    """A picklable description of a model: its factory, parameters, cache key and resource needs."""

    name: str
    make: Callable[..., Model]  # called as make(context, **settings, **params), outside the timed training
    takes: InputType = "series"
    is_per_appliance: bool = False  # whether one model is trained for each appliance
    is_streaming: bool = False  # whether `fit` accepts a `LazyTrainingSet`
    is_network: bool = False  # whether it can use a GPU
    framework: str = "keras"  # of a network: also "torch", or "subprocess" for one in another environment
    estimated_seconds: float = 1.0  # of one training; long trials are scheduled first
    params: Params = dataclasses.field(default_factory=dict)  # from the entry: primitives or `PackedObject`s
    settings: Params = dataclasses.field(default_factory=dict)  # from the study
    accepts: tuple[str, ...] = ()  # the parameters that `make` accepts through `**params`
    code: str = ""  # the hash of all code that `make` runs
    builtin: str = ""  # the name in the registry; empty for a user model
    grid: str = ""  # the name of the grid that this spec is a point of, if any
    search: SearchConfig | None = None
    user_code: PackedObject | None = None  # None for a built-in model
    default_paths: tuple[str, ...] = ()  # `iter_paths` of the user's object's attributes and default arguments
    test_data_access: Literal["none", "mains"] = "none"  # "mains" if it learns from an unseen test house's mains
    prediction_file: Any = None  # the `PredictionFile` of a `predictions:` entry

    @functools.cached_property
    def key(self) -> str:
        """The model's part of the cache key. Specs with equal keys make equal predictions."""
        parameter_hashes = {name: _hash_parameter(value) for name, value in self.params.items()}
        return hash_json(self.code, self.settings, parameter_hashes)

    @property
    def sources(self) -> SourceBundle:
        """The user's source files. Build, train and use the model inside `sources.install_importer()`."""
        sources = SourceBundle()
        for value in (self.user_code, *self.params.values()):
            if isinstance(value, PackedObject):
                sources = sources | value.sources
        return sources

    @property
    def max_rows(self) -> int | None:
        """The user's limit on the number of training rows, if any."""
        return self.params.get("max_rows") if "max_rows" in self.accepts else None

    @property
    def parameters(self) -> str:
        """`params` as JSON, for the results table."""
        return json.dumps(self.params, sort_keys=True, default=repr, ensure_ascii=False)

    def estimate_memory(self, row_count: int, max_house_rows: int, period: int) -> int:
        """Return an estimate of the peak bytes of one training.

        Args:
            row_count: The training rows of all houses.
            max_house_rows: The training rows of the largest house.
            period: The sampling period in nanoseconds.
        """
        byte_count = 200 * max_house_rows + self._estimate_window_bytes(row_count, period)
        if not self.is_streaming:
            byte_count += 100 * (row_count - max_house_rows)
        return byte_count

    def _estimate_window_bytes(self, row_count: int, period: int) -> int:
        """Return the size of the float32 window matrix, for an estimator that needs all windows at once."""
        if self.takes != "windows" or self.is_network:
            return 0
        options, _ = split_options(self.params, self.accepts, self.settings.get(DEFAULT_OPTIONS_KEY, {}))
        return 4 * min(row_count, options.max_rows or row_count) * options.get_window_rows(period)

    def replace_params(self, params: Params) -> ModelSpec:
        """Return the spec of one sample of the search, with `params` overriding this spec's."""
        return dataclasses.replace(self, params={**self.params, **params}, search=None)

    def list_path_parameters(self) -> list[str]:
        """Return a user model's parameter values that can name a path. Call inside `sources.install_importer()`."""
        if self.user_code is None:
            return []
        return [*self.default_paths, *iter_paths(self._load_params())]

    def build(self, context: BuildContext) -> Model:
        """Return a new, unfitted model."""
        return self.make(context, **{**self.settings, **self._load_params()})

    def _load_params(self) -> dict[str, object]:
        return {name: value.load() if isinstance(value, PackedObject) else value for name, value in self.params.items()}


def iter_paths(value: object) -> Iterator[str]:
    """Yield the strings and paths in a nested parameter value, whether or not such a file exists."""
    if isinstance(value, str | os.PathLike):
        path = os.fsdecode(value)
        if path.strip("./") and path.isprintable() and "://" not in path:  # not a separator, a text or a URL
            yield os.path.expanduser(path)  # noqa: PTH111 (`Path.expanduser` raises for an unknown user)
    elif isinstance(value, dict):
        yield from iter_paths(list(value.values()))
    elif isinstance(value, list | tuple | set):
        for item in value:
            yield from iter_paths(item)
    elif hasattr(value, "get_params") and not isinstance(value, type):
        yield from iter_paths(value.get_params(deep=False))


def _hash_parameter(value: object) -> str:
    return value.key if isinstance(value, PackedObject) else ObjectHasher(value).key
