"""The options that nilmbench reads from any model's `params`: the window length and the training settings."""

from collections.abc import Iterable, Mapping
from typing import Annotated, Any

from pydantic import Field

from nilmbench.core.config_types import ConfigSection, Count, Period, build_choice_validator
from nilmbench.core.timestamps import parse_duration

MAX_WINDOW_ROWS = 20_000

Params = Mapping[str, Any]  # keyword arguments from a study file, whose types only the model knows


class TrainingConfig(ConfigSection):
    """A network's training settings. None selects the default in `neural.trainer`."""

    epochs: Count = 20
    patience: Count = 5  # epochs without a lower validation loss before early stopping
    batch_size: Count | None = None
    epoch_rows: Count | None = None
    learning_rate: Annotated[float, Field(gt=0, allow_inf_nan=False)] | None = None
    loss: Annotated[str, build_choice_validator("loss", "mse", "mae")] = "mse"


class ModelOptions(TrainingConfig):
    """The training settings, the window length, and the limit on training rows."""

    window_rows: Annotated[int, Field(gt=0, le=MAX_WINDOW_ROWS)] = 1
    window: Period | None = None  # a duration, which overrides `window_rows`
    max_rows: Count | None = None  # the size of a random sample of the training rows. None: all rows

    def get_window_rows(self, period: int) -> int:
        """Return the window length at `period` nanoseconds. A duration gives an odd length, which has a centre row.

        Raises:
            ValueError: If the length exceeds MAX_WINDOW_ROWS.
        """
        if self.window is None:
            return self.window_rows
        row_count = parse_duration(self.window) // period // 2 * 2 + 1
        if row_count > MAX_WINDOW_ROWS:
            raise ValueError(f"window={self.window} is {row_count:,} rows, over the limit of {MAX_WINDOW_ROWS:,}.")
        return row_count


WINDOW_KEYS = ("window_rows", "window")
TRAINING_KEYS = tuple(TrainingConfig.model_fields)


def split_options(params: Params, option_names: Iterable[str], defaults: Params) -> tuple[ModelOptions, Params]:
    """Split `params` into the options in `option_names`, which override `defaults`, and the model's parameters.

    Raises:
        pydantic.ValidationError: If an option's value is invalid.
    """
    option_values = {name: params[name] for name in option_names if name in params}
    model_params = {name: value for name, value in params.items() if name not in option_values}
    return ModelOptions.model_validate({**defaults, **option_values}), model_params
