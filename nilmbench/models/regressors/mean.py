"""Always the appliance's mean power in the training rows."""

from nilmbench.models.spec import BuildContext, Model, ModelSpec


def build_model(context: BuildContext) -> Model:
    """Build a `ConstantRegressor` of the training mean."""
    from nilmbench.models.adapters.sklearn import SectionAdapter
    from nilmbench.models.estimators.baselines import ConstantRegressor

    return SectionAdapter(ConstantRegressor("mean"))


MODEL = ModelSpec("mean", build_model, is_streaming=True, estimated_seconds=0.05)
