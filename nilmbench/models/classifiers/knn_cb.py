"""The most frequent state among the training rows nearest in mains by city-block distance, as in the OPM paper."""

from nilmbench.models.spec import BuildContext, Model, ModelSpec


def build_model(context: BuildContext, forest: str = "nilmbench", **params: object) -> Model:
    """Build the Numba classifier, or scikit-learn's if `forest` is "sklearn" or `params` are set."""
    from nilmbench.models.estimators.deduplication import build_deduplicating_classifier, wrap_compiled_classifier

    if forest == "sklearn" or params:
        from sklearn.neighbors import KNeighborsClassifier

        return build_deduplicating_classifier(
            KNeighborsClassifier(10, weights="distance", metric="cityblock").set_params(**params)
        )
    from nilmbench.models.estimators.neighbors import FastNeighborsClassifier

    return wrap_compiled_classifier(FastNeighborsClassifier(10, weights="distance", metric="cityblock"))


MODEL = ModelSpec("KNN-CB", build_model, "rows")
