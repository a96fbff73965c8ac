"""The classes of nilmbench that a saved model may contain.

This table is the allow list of the trust check, and decouples the format from the code: a file stores a class under
its `stored_name`. To move or rename a class, change its `path`. To rename an attribute that is saved, add it to
`renamed_attributes`. Never change a `stored_name` or a `legacy_path`.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field

STORED_MODULE = "nilmbench"  # the module that a file gives for every `stored_name`
LEGACY_PACKAGE = "nilmbench.models"


@dataclass(frozen=True)
class SavedClass:
    """One class that is loaded without `--trust`, because it only holds data and computes on it."""

    stored_name: str  # from format 3
    legacy_path: str | None  # in formats 1 and 2, relative to LEGACY_PACKAGE
    path: str  # where the class is defined now
    renamed_attributes: Mapping[str, str] = field(default_factory=dict)  # name in an earlier file: current name


_WINDOW_NETWORK_ATTRIBUTES = {
    "rows": "window_rows",
    "clock": "has_time_features",
    "net_": "network_",
    "mains_": "mains_scaler_",
    "watts_": "target_scaler_",
}

SAVED_CLASSES = (
    SavedClass(
        "section_adapter",
        "adapters.Sectioned",
        "nilmbench.models.adapters.sklearn.SectionAdapter",
    ),
    SavedClass(
        "class_adapter",
        "adapters.ByClass",
        "nilmbench.models.adapters.sklearn.ClassAdapter",
    ),
    SavedClass(
        "window_adapter",
        "regressors.OnWindows",
        "nilmbench.models.adapters.regression.WindowAdapter",
        {"rows": "window_rows"},
    ),
    SavedClass(
        "series_adapter",
        "regressors.OnSeries",
        "nilmbench.models.adapters.regression.SeriesAdapter",
    ),
    SavedClass(
        "constant",
        "disaggregators.Constant",
        "nilmbench.models.estimators.baselines.ConstantRegressor",
    ),
    SavedClass(
        "combinatorial_optimization",
        "disaggregators.Combinatorial",
        "nilmbench.models.estimators.baselines.CombinatorialOptimization",
    ),
    SavedClass(
        "factorial_hmm",
        "markov.Factorial",
        "nilmbench.models.estimators.fhmm.FactorialHmm",
    ),
    SavedClass(
        "markov_chain",
        "markov.Chain",
        "nilmbench.models.estimators.fhmm.MarkovChain",
    ),
    SavedClass(
        "deduplicating_classifier",
        "classifiers.Distinct",
        "nilmbench.models.estimators.deduplication.DeduplicatingClassifier",
    ),
    SavedClass(
        "random_forest",
        "forest.FastForestClassifier",
        "nilmbench.models.forest.FastForestClassifier",
    ),
    SavedClass(
        "decision_tree",
        None,
        "nilmbench.models.forest.FastTreeClassifier",
    ),
    SavedClass(
        "nearest_neighbors",
        None,
        "nilmbench.models.estimators.neighbors.FastNeighborsClassifier",
    ),
    SavedClass(
        "linear_discriminant",
        "gaussians.Discriminant",
        "nilmbench.models.estimators.gaussians.LinearDiscriminant",
    ),
    SavedClass(
        "naive_bayes",
        "gaussians.NaiveBayes",
        "nilmbench.models.estimators.gaussians.NaiveBayes",
    ),
    SavedClass(
        "context_classifier",
        "context.estimators.ContextClassifier",
        "nilmbench.models.context.estimators.ContextClassifier",
    ),
    SavedClass(
        "context_regressor",
        "context.estimators.ContextRegressor",
        "nilmbench.models.context.estimators.ContextRegressor",
        {"resting_": "median_watts_"},
    ),
    SavedClass(
        "activity_detector",
        "context.trees.Detector",
        "nilmbench.models.context.boosted_trees.ActivityDetector",
        {
            "trees": "tree_count",
            "max_cut": "max_screen_logit",
            "constant_": "constant_logit_",
            "cut_": "screen_threshold_",
            "judge_": "classifier_",
            "offset_": "logit_offset_",
        },
    ),
    SavedClass(
        "boosted_trees",
        "context.trees.Forest",
        "nilmbench.models.context.boosted_trees.BoostedTrees",
        {"trees": "tree_count", "rate": "learning_rate", "splits_": "thresholds_"},
    ),
    SavedClass(
        "anyhome",
        "anyhome.estimator.AnyHome",
        "nilmbench.models.anyhome.estimator.AnyHome",
        {
            "typical_": "typical_watts_",
            "idle_": "standby_watts_",
            "centre_": "feature_mean_",
            "spread_": "feature_scale_",
        },
    ),
    SavedClass(
        "window_network",
        "neural.regressor.WindowNetwork",
        "nilmbench.models.neural.regressor.WindowNetwork",
        _WINDOW_NETWORK_ATTRIBUTES,
    ),
    SavedClass(
        "sliding_network",
        "neural.sliding.SlidingNetwork",
        "nilmbench.models.neural.fft_inference.SlidingNetwork",
        _WINDOW_NETWORK_ATTRIBUTES,
    ),
    SavedClass(
        "array_network",
        "neural.classifier.ArrayNetwork",
        "nilmbench.models.neural.classifier.ArrayNetwork",
        {"net_": "network_"},
    ),
    SavedClass(
        "output_layout",
        "neural.regressor.Layout",
        "nilmbench.models.neural.regressor.OutputLayout",
    ),
    SavedClass(
        "standardizer",
        "neural.regressor.Scale",
        "nilmbench.models.neural.regressor.Standardizer",
    ),
    SavedClass(
        "keras_network",
        "neural.in_keras.KerasNet",
        "nilmbench.models.neural.keras_backend.KerasNetwork",
    ),
    SavedClass(
        "torch_network",
        "neural.in_torch.TorchNet",
        "nilmbench.models.neural.torch_backend.TorchNetwork",
    ),
    SavedClass(
        "image_classifier",
        "windows.WindowClassifier",
        "nilmbench.models.vision.window_classifier.WindowClassifier",
    ),
    SavedClass(
        "format_1_classifier",
        "classifiers.Decoder",
        "nilmbench.models.persistence.legacy_v1.LegacyClassifier",
    ),
    SavedClass(
        "format_1_regressor",
        "disaggregators.Windowed",
        "nilmbench.models.persistence.legacy_v1.LegacyWindowRegressor",
    ),
    SavedClass(
        "format_1_network",
        "networks.Network",
        "nilmbench.models.persistence.legacy_v1.LegacyNetwork",
    ),
)
