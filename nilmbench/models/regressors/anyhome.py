"""A small U-Net, trained on augmented mixtures of the training houses, and self-trained on each unseen house."""

from collections.abc import Sequence

from nilmbench.models.spec import BuildContext, Model, ModelSpec


def build_model(
    context: BuildContext,
    steps: int | None = None,
    width: int | None = None,
    same_home: bool | None = None,
    without: Sequence[str] = (),
) -> Model:
    """Build an `AnyHome`, which documents the parameters."""
    from nilmbench.models.anyhome.estimator import AnyHome

    return AnyHome(context.period, context.seed, steps, width, same_home, without)


MODEL = ModelSpec("anyhome", build_model, is_streaming=True, estimated_seconds=15, test_data_access="mains")
