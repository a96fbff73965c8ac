"""Naive Bayes: a Gaussian of the mains for each state, as in the OPM paper."""

from nilmbench.models.spec import BuildContext, Model, ModelSpec


def build_model(context: BuildContext, forest: str = "nilmbench", **params: object) -> Model:
    """Build `NaiveBayes`, or scikit-learn's class if `forest` is "sklearn" or `params` are set."""
    from sklearn.naive_bayes import GaussianNB

    from nilmbench.models.estimators.deduplication import build_deduplicating_classifier
    from nilmbench.models.estimators.gaussians import NaiveBayes

    if forest == "sklearn" or params:
        return build_deduplicating_classifier(GaussianNB().set_params(**params))
    return build_deduplicating_classifier(NaiveBayes())


MODEL = ModelSpec("NB", build_model, "rows")
