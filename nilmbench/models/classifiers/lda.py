"""Linear discriminant analysis: a Gaussian of the mains per state, with one covariance, as in the OPM paper."""

from nilmbench.models.spec import BuildContext, Model, ModelSpec


def build_model(context: BuildContext, forest: str = "nilmbench", **params: object) -> Model:
    """Build `LinearDiscriminant`, or scikit-learn's class if `forest` is "sklearn" or `params` are set."""
    from sklearn.discriminant_analysis import LinearDiscriminantAnalysis

    from nilmbench.models.estimators.deduplication import build_deduplicating_classifier
    from nilmbench.models.estimators.gaussians import LinearDiscriminant

    if forest == "sklearn" or params:
        return build_deduplicating_classifier(LinearDiscriminantAnalysis().set_params(**params))
    return build_deduplicating_classifier(LinearDiscriminant())


MODEL = ModelSpec("LDA", build_model, "rows")
