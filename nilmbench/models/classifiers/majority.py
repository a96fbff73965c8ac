"""Always the most frequent class: the trivial baseline."""

from nilmbench.models.spec import BuildContext, Model, ModelSpec


def build_model(context: BuildContext, **params: object) -> Model:
    """Build scikit-learn's `DummyClassifier` with `params`."""
    from sklearn.dummy import DummyClassifier

    from nilmbench.models.estimators.deduplication import build_deduplicating_classifier

    classifier = DummyClassifier().set_params(**params)
    return build_deduplicating_classifier(classifier)


MODEL = ModelSpec("majority", build_model, "rows")
