"""The limit on a sweep's size, checked from the config before any data is read."""

import math
from collections.abc import Sequence

from nilmbench.core.errors import NilmbenchError
from nilmbench.models.config import ModelEntry

MAX_TRIALS = 100_000


def count_models(entries: Sequence[str | ModelEntry]) -> int:
    """Count each point of a grid as a model."""
    grids = ({} if isinstance(entry, str) else entry.grid for entry in entries)
    return sum(math.prod(map(len, grid.values())) for grid in grids)


def check_trial_count(**factors: int) -> None:
    """Raise NilmbenchError if the product of `factors`, a lower bound on the trial count, exceeds MAX_TRIALS."""
    trial_count = math.prod(factors.values())
    if trial_count > MAX_TRIALS:
        product = " x ".join(f"{count:,} {name}" for name, count in factors.items() if count > 1)
        raise NilmbenchError(
            f"This sweep has at least {trial_count:,} trials ({product}), over the limit of {MAX_TRIALS:,}. "
            "Split it into smaller sweeps."
        )
