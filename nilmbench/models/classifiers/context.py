"""Boosted trees on features of the mains around each row, trained separately for each appliance."""

from nilmbench.models.spec import BuildContext, Model, ModelSpec


def build_model(context: BuildContext, trees: int = 120, max_rows: int = 6_000) -> Model:
    """Build a `ContextClassifier`, which documents the parameters."""
    from nilmbench.models.adapters.sklearn import SectionAdapter
    from nilmbench.models.context.estimators import ContextClassifier

    return SectionAdapter(ContextClassifier(context.period / 1e9, context.seed, trees, max_rows))


MODEL = ModelSpec("context", build_model, estimated_seconds=30)
