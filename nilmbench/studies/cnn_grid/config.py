"""The keys of conf/studies/cnn-grid.yaml."""

from typing import Annotated, Any, Self

from pydantic import Field, model_validator

from nilmbench.core.config_types import AsList, Count, Dates, Names, Period, Unique, build_choice_validator
from nilmbench.core.errors import NilmbenchError, build_unknown_name_error
from nilmbench.core.yaml_io import load_builtin_config
from nilmbench.models.config import build_models_validator
from nilmbench.models.vision.backbones import list_backbones
from nilmbench.tasks.config import BaseStudyConfig

list_model_names = list_backbones
BackboneName = Annotated[str, build_choice_validator("backbone", *list_model_names())]
CountPair = Annotated[list[Count], AsList, Field(min_length=2, max_length=2)]
MAX_IMAGES = 20_000
SUBMETER_PROTOCOLS = ("paper", "matched", "equal")  # the protocols whose images are cut with the submeter


class CnnGridConfig(BaseStudyConfig):
    """The settings of the study `cnn-grid`."""

    appliances: Names | None
    train: Dates | None
    test: Dates | None
    protocols: Annotated[
        list[
            Annotated[
                str, build_choice_validator("protocol", "paper", "matched", "equal", "blind", "blocked", "transfer")
            ]
        ],
        AsList,
        Unique,
    ]
    backbones: Annotated[list[BackboneName], AsList, Unique]
    heads: Annotated[list[int], AsList, Unique]
    optimizers: Annotated[
        list[Annotated[str, build_choice_validator("optimizer", "adam", "sgd", "rmsprop", "adamw")]], AsList, Unique
    ]
    learning_rates: Annotated[list[Annotated[float, Field(gt=0, allow_inf_nan=False)]], AsList, Unique]
    epochs: Annotated[list[Count], AsList, Unique]
    batch_size: Count
    models: Annotated[list[Any], build_models_validator(list)]
    head_layers: dict[int, list[dict[str, dict[str, Any] | None]]]
    weights: dict[BackboneName, str]
    precision: Annotated[str, build_choice_validator("precision", "float32", "bfloat16")]
    period: Period | None
    on_rule: Annotated[str, build_choice_validator("on_rule", "idle", "zero")]
    images: CountPair
    x_scale: Annotated[str, build_choice_validator("x_scale", "own", "common")]
    save_images: bool
    wecv_centre: Annotated[str, build_choice_validator("wecv_centre", "models", "classes")]
    equal_grid: Annotated[str, build_choice_validator("equal_grid", "best", "all")]
    blind_window: Period
    blind_windows: CountPair
    blind_grid: Annotated[str, build_choice_validator("blind_grid", "best", "all")]

    @model_validator(mode="after")
    def _check_heads_and_image_counts(self) -> Self:
        for head in self.heads:
            if head not in self.head_layers:
                raise build_unknown_name_error("head", head, self.head_layers)
        appliance_count = len(self.appliances or load_builtin_config("published/cnn-grid")["appliances"])
        if set(SUBMETER_PROTOCOLS) & set(self.protocols) and (appliance_count < 2 or self.images[0] < 2):
            raise NilmbenchError(
                "The protocols `paper`, `matched` and `equal` need at least two appliances and two training images of "
                f"each, but there are {appliance_count} appliances and images={self.images}."
            )
        image_count = max(sum(self.images) * appliance_count, sum(self.blind_windows))
        if image_count > MAX_IMAGES:
            raise NilmbenchError(
                f"images={self.images} and blind_windows={self.blind_windows} request {image_count:,} images, which is "
                f"more than the limit of {MAX_IMAGES:,} images."
            )
        return self


CONFIG_CLASS = CnnGridConfig
