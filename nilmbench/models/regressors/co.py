"""Combinatorial optimisation: for each row, the appliances' power levels whose sum is nearest the mains."""

from nilmbench.models.spec import BuildContext, Model, ModelSpec


def build_model(context: BuildContext) -> Model:
    """Build a `CombinatorialOptimization`."""
    from nilmbench.models.adapters.sklearn import SectionAdapter
    from nilmbench.models.estimators.baselines import CombinatorialOptimization

    return SectionAdapter(CombinatorialOptimization(context.seed))


MODEL = ModelSpec("co", build_model, is_streaming=True)
