"""The OPM paper's random forest of 100 trees: implemented in Numba, or by scikit-learn."""

from nilmbench.models.spec import BuildContext, Model, ModelSpec


def build_model(context: BuildContext, forest: str = "nilmbench", **params: object) -> Model:
    """Build the Numba forest, or scikit-learn's if `forest` is "sklearn". `params` are passed to it."""
    from nilmbench.models.estimators.deduplication import build_deduplicating_classifier, wrap_compiled_classifier

    if forest == "sklearn":
        from sklearn.ensemble import RandomForestClassifier

        return build_deduplicating_classifier(
            RandomForestClassifier(100, random_state=context.seed).set_params(**params)
        )
    from nilmbench.models.forest import FastForestClassifier

    return wrap_compiled_classifier(FastForestClassifier(100, context.seed).set_params(**params))


MODEL = ModelSpec("RF", build_model, "rows")
