"""One decision tree on each row's mains, as in the OPM paper."""

from nilmbench.models.spec import BuildContext, Model, ModelSpec


def build_model(context: BuildContext, forest: str = "nilmbench", **params: object) -> Model:
    """Build the Numba tree, or scikit-learn's if `forest` is "sklearn" or `params` are set."""
    from nilmbench.models.estimators.deduplication import build_deduplicating_classifier, wrap_compiled_classifier

    if forest == "sklearn" or params:
        from sklearn.tree import DecisionTreeClassifier

        return build_deduplicating_classifier(
            DecisionTreeClassifier(random_state=context.seed).set_params(**params), merge=not params
        )
    from nilmbench.models.forest import FastTreeClassifier

    return wrap_compiled_classifier(FastTreeClassifier("best", context.seed))


MODEL = ModelSpec("CART", build_model, "rows")
