"""A factorial hidden Markov model: the most likely sequence of the appliances' power levels, given the mains.

After Ghahramani and Jordan (1997), which Kim et al. (2011) applied to NILM.
"""

from nilmbench.models.spec import BuildContext, Model, ModelSpec


def build_model(context: BuildContext, states: int = 3, rest_states: int = 6) -> Model:
    """Build a `FactorialHmm`, which documents the parameters."""
    from nilmbench.models.estimators.fhmm import FactorialHmm

    return FactorialHmm(states, rest_states, context.seed)


MODEL = ModelSpec("fhmm", build_model, is_streaming=True, estimated_seconds=3)
