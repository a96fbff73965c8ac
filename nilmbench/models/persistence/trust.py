"""Decide which code a saved model may run when it is loaded, and check that it has not changed since training."""

import importlib
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from nilmbench.core.errors import NilmbenchError
from nilmbench.models.persistence.saved_classes import SAVED_CLASSES
from nilmbench.plugins.import_graph import collect_imported_sources
from nilmbench.plugins.loader import collect_importable_sources, get_module_name, wrap_user_errors
from nilmbench.plugins.object_hash import ObjectHasher
from nilmbench.plugins.source_importer import SourceBundle

# In addition to what skops trusts: classes that only hold data or compute on it.
TRUSTED_NILMBENCH_CLASSES = frozenset(entry.path for entry in SAVED_CLASSES)
TRUSTED_CLASS_PREFIXES = (
    "sklearn._loss.",
    "sklearn.ensemble._hist_gradient_boosting.",
    "sklearn.metrics._dist_metrics.",
    "sklearn.metrics._scorer.",
    "sklearn.model_selection._split.",
    "sklearn.neighbors._ball_tree.BallTree",
    "sklearn.neighbors._kd_tree.KDTree",
    "sklearn.neural_network._stochastic_optimizers.",
    "sklearn.tree._tree.Tree",
    "sklearn.utils._bunch.Bunch",
    "sklearn.gaussian_process.kernels.",
    "numpy.dtype",
)
# A fitted hyperparameter search holds its score function.
TRUSTED_FUNCTION_PREFIXES = ("sklearn.metrics._regression.", "sklearn.metrics._classification.")
SCRIPT_PREFIX = "__main__."


@dataclass(frozen=True)
class TrustPolicy:
    """The modules that the user trusts in addition to the allow lists, and their sources."""

    modules: tuple[str, ...] = ()
    sources: SourceBundle = field(default_factory=SourceBundle)

    @classmethod
    def from_names(cls, names: Sequence[str], model_directory: Path, saved_hashes: Mapping[str, str]) -> TrustPolicy:
        """Return the policy for the values of `--trust`.

        Args:
            names: Python files and packages.
            model_directory: The saved model, for error messages.
            saved_hashes: The result of `hash_user_code` when the model was saved.

        Raises:
            NilmbenchError: If the code cannot be read, or differs from `saved_hashes`.
        """
        if not names:
            return cls()
        packages = [name for name in names if not name.endswith(".py")]
        with wrap_user_errors(f"the code in {', '.join(names)}"):
            paths = [Path(name).expanduser().resolve() for name in names if name not in packages]
            root_by_module = dict(map(get_module_name, paths))
            import_roots = list(root_by_module.values())
            trusted_sources = collect_importable_sources([*root_by_module, *packages], import_roots)
        saved_modules = [_to_module_name(path) for path in saved_hashes if path.endswith(".py")]
        required_sources = collect_imported_sources(saved_modules, import_roots)
        sources = SourceBundle({**required_sources.modules, **trusted_sources.modules})
        _reject_changed_code(sources, saved_hashes, model_directory)
        return cls((*trusted_sources.modules, *packages), sources)

    def is_allowed(self, name: str) -> bool:
        """Return whether a part may contain the class or function with the qualified `name`."""
        if name in TRUSTED_NILMBENCH_CLASSES or name.startswith(tuple(f"{module}." for module in self.modules)):
            return True
        if not name.startswith((*TRUSTED_CLASS_PREFIXES, *TRUSTED_FUNCTION_PREFIXES)):
            return False
        # A module's attributes include its imports, so check where the object is defined.
        module_name, _, attribute = name.rpartition(".")
        value = getattr(importlib.import_module(module_name), attribute, None)
        defining_path = f"{getattr(value, '__module__', '')}.{getattr(value, '__name__', '')}"
        allowed_prefixes = TRUSTED_CLASS_PREFIXES if isinstance(value, type) else TRUSTED_FUNCTION_PREFIXES
        return defining_path.startswith(allowed_prefixes)


def hash_user_code(sources: SourceBundle) -> dict[str, str]:
    """Return the hash of each source file, and of each class or function that the running script defines."""
    return sources.hashes | {name: key for name, key in sources.libraries.items() if name.startswith(SCRIPT_PREFIX)}


def _to_module_name(relative_path: str) -> str:
    return relative_path.removesuffix(".py").removesuffix("/__init__").replace("/", ".")


def _reject_changed_code(sources: SourceBundle, saved_hashes: Mapping[str, str], model_directory: Path) -> None:
    current_hashes = dict(sources.hashes)
    for name, value in list(vars(sys.modules["__main__"]).items()):
        if SCRIPT_PREFIX + name in saved_hashes:
            current_hashes[SCRIPT_PREFIX + name] = ObjectHasher(value).key
    for name, saved_hash in saved_hashes.items():
        if current_hashes.get(name, saved_hash) != saved_hash:
            message = f"{name} has changed since the model in {model_directory} was trained."
            if name.endswith(".py"):
                message += f" The model's copy is in {model_directory / 'code'}: pass the file there to --trust."
            raise NilmbenchError(message)
