"""Boosted trees on features of the mains around each row."""

from nilmbench.models.spec import BuildContext, Model, ModelSpec


def build_model(context: BuildContext, trees: int = 150, max_rows: int = 20_000) -> Model:
    """Build a `ContextRegressor`, which documents the parameters."""
    from nilmbench.models.adapters.sklearn import SectionAdapter
    from nilmbench.models.context.estimators import ContextRegressor

    return SectionAdapter(ContextRegressor(context.period / 1e9, context.seed, trees, max_rows))


MODEL = ModelSpec("context", build_model, is_streaming=True, estimated_seconds=20)
