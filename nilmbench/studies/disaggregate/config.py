"""The keys of conf/studies/disaggregate.yaml."""

import functools
from typing import Annotated, Any, Self

from pydantic import Field, PrivateAttr, model_validator

from nilmbench.benchmark.limits import check_trial_count, count_models
from nilmbench.core.config_types import (
    AsList,
    ConfigSection,
    Count,
    Dates,
    Names,
    Unique,
    build_choice_validator,
    match_choice,
)
from nilmbench.core.errors import NilmbenchError
from nilmbench.data.house import is_known_type
from nilmbench.models.config import build_models_validator
from nilmbench.models.registry import list_builtin_models
from nilmbench.models.training_config import TrainingConfig
from nilmbench.tasks.config import BaseStudyConfig, Periods, Positive, TaskEntry, Threshold

list_model_names = functools.partial(list_builtin_models, "watts")
ProtocolName = Annotated[str, build_choice_validator("protocol", "chronological", "blocked", "transfer")]
SINGLE_TASK_KEYS = ("dataset", "house", "train", "test", "protocols", "test_dataset", "test_house", "train_houses")


class SuiteMetadata(ConfigSection):
    """The description of a suite in its report."""

    title: str
    version: Count = 1
    source: str = ""
    notes: list[str] = Field(default_factory=list)  # its rules, and their deviations from its source


class DisaggregateConfig(BaseStudyConfig):
    """The settings of the study `disaggregate` and of every suite."""

    models: Annotated[list[Any], build_models_validator(list_model_names), Field(min_length=1)]
    protocols: Annotated[list[ProtocolName], AsList, Unique] | None
    appliances: Names | None
    train: Dates | None
    test: Dates | None
    period: Periods
    tasks: Annotated[list[TaskEntry], AsList]
    suite: SuiteMetadata | None
    only: Names | None
    if_missing: Annotated[str, build_choice_validator("answer to missing data", "stop", "adapt")]
    copies: Names | None
    outages: Annotated[str, build_choice_validator("handling of outages", "gaps", "keep")]
    on_watts: dict[str, Threshold]
    default_on_watts: Positive
    window_rows: Annotated[int, Field(gt=0, le=2000)]
    training: TrainingConfig
    _original: DisaggregateConfig | None = PrivateAttr(None)

    @property
    def original(self) -> DisaggregateConfig | None:
        """The unmodified built-in suite that this config extends, if any."""
        return self._original

    def built_on(self, original: DisaggregateConfig) -> Self:
        """Return a copy that records `original` as the built-in suite that it extends."""
        copy = self.model_copy()
        copy._original = original
        return copy

    @property
    def named_tasks(self) -> dict[str, TaskEntry]:
        return {task.name or f"task {number}": task for number, task in enumerate(self.tasks, 1)}

    @property
    def selected_tasks(self) -> dict[str, TaskEntry]:
        tasks = self.named_tasks
        names = [match_choice("task", tasks, name) for name in self.only or tasks]
        return {name: tasks[name] for name in names}

    @model_validator(mode="before")
    @classmethod
    def _move_dataset_to_copies(cls, values: dict[str, object]) -> dict[str, object]:
        """Interpret `--dataset` as the stored copy that a built-in suite runs on."""
        if values.get("tasks") and values.get("suite") and values.get("dataset") and not values.get("copies"):
            return values | {"dataset": None, "copies": [values["dataset"]]}
        return values

    @model_validator(mode="after")
    def _check_appliance_names(self) -> Self:
        """Reject a misspelt name, whose published figures or warning would otherwise be ignored."""
        for name, task in self.named_tasks.items():
            scored = task.appliances or self.appliances
            if not scored:
                continue
            referenced = [*task.differs, *(appliance for table in task.published for appliance in table.appliances)]
            for appliance in referenced:
                if not is_known_type(appliance):
                    match_choice(f"appliance of “{name}”", scored, appliance)
        return self

    @model_validator(mode="after")
    def _check_key_conflicts(self) -> Self:
        if self.tasks and (
            ineffective_keys := [key for key in SINGLE_TASK_KEYS if getattr(self, key) not in (None, [])]
        ):
            raise NilmbenchError(
                f"`{ineffective_keys[0]}` has no effect together with `tasks`, which name their own houses and dates."
            )
        if not self.tasks and (ineffective_keys := [key for key in ("only", "copies") if getattr(self, key)]):
            raise NilmbenchError(f"`{ineffective_keys[0]}` has no effect without `tasks`.")
        if self.tasks and self.appliances and all(task.appliances for task in self.selected_tasks.values()):
            raise NilmbenchError("`appliances` has no effect, as each task names its own. Choose tasks with `only`.")
        if len(self.named_tasks) < len(self.tasks):
            raise NilmbenchError("Two tasks have the same `name`.")
        return self

    @model_validator(mode="after")
    def _check_trial_count(self) -> Self:
        period_count = sum(len(task.period or self.period) for task in self.selected_tasks.values())
        check_trial_count(
            seeds=len(self.seeds),
            periods=period_count or len(self.period),
            models=count_models([model for model in self.models if model != "zero"]) + 1,  # zero always runs
        )
        return self


CONFIG_CLASS = DisaggregateConfig
