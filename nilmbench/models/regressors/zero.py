"""Always 0 W: the baseline that skill is measured against."""

from nilmbench.models.spec import BuildContext, Model, ModelSpec


def build_model(context: BuildContext) -> Model:
    """Build a `ConstantRegressor` of 0 W."""
    from nilmbench.models.adapters.sklearn import SectionAdapter
    from nilmbench.models.estimators.baselines import ConstantRegressor

    return SectionAdapter(ConstantRegressor("zero"))


MODEL = ModelSpec("zero", build_model, is_streaming=True, estimated_seconds=0.05)
