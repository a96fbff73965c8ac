"""One decision tree with random splits on each row's mains. The OPM paper's Table 2 gives no tree count."""

from nilmbench.models.spec import BuildContext, Model, ModelSpec


def build_model(context: BuildContext, forest: str = "nilmbench", **params: object) -> Model:
    """Build the Numba tree, or scikit-learn's if `forest` is "sklearn" or `params` are set."""
    from nilmbench.models.estimators.deduplication import build_deduplicating_classifier, wrap_compiled_classifier

    if forest == "sklearn" or params:
        from sklearn.tree import ExtraTreeClassifier

        return build_deduplicating_classifier(
            ExtraTreeClassifier(random_state=context.seed).set_params(**params), merge=not params
        )
    from nilmbench.models.forest import FastTreeClassifier

    return wrap_compiled_classifier(FastTreeClassifier("random", context.seed))


MODEL = ModelSpec("ET", build_model, "rows")
