"""Determines which tasks of a suite the stored data covers, and whether a result is comparable with others' results."""

import json
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from nilmbench.core.timestamps import SECOND, parse_duration
from nilmbench.core.yaml_io import load_builtin_config
from nilmbench.data.house import get_appliance_type
from nilmbench.data.store.parquet_store import Store
from nilmbench.models.spec import DEFAULT_OPTIONS_KEY, ModelSpec
from nilmbench.models.training_config import TrainingConfig
from nilmbench.studies.disaggregate.config import DisaggregateConfig
from nilmbench.studies.disaggregate.metadata import PublishedScoreRecord
from nilmbench.tasks.house_lookup import HouseLookup, format_download_hint
from nilmbench.tasks.suite_resolution import CoverageResolver, TaskCoverage, raise_if_all_skipped
from nilmbench.tasks.task_resolution import ResolvedTask

REASON_SEPARATOR = "; "
MAX_PRINTED_REASONS = 2
MEASUREMENT_KEYS = ("on_watts", "default_on_watts", "mains", "outages")  # config keys that change what a task measures
BUDGET_KEYS = ("epochs", "epoch_rows")  # their product bounds a network's training
SCOPE_REASONS = {
    "smoke": "the published figures are smoke runs, which support no benchmark claim",
    "historical": "the published figures are from an earlier form of the task",
}


def compute_suite_coverage(config: DisaggregateConfig, store: Store) -> list[TaskCoverage]:
    """Match each selected task of `config` to the houses in `store`, using only their manifests.

    Returns:
        The coverage of each task, including skipped tasks. It is empty if `config` has no `tasks`.

    Raises:
        NilmbenchError: No task can run.
    """
    tasks = config.selected_tasks
    requested_datasets = frozenset(
        segment.dataset for task in tasks.values() for role in task.roles for segment in role
    )
    lookup = HouseLookup(store, requested_datasets, config.copies)
    resolver = CoverageResolver(lookup, adapt=config.if_missing == "adapt")
    coverages = []
    for name, task in tasks.items():
        periods = [parse_duration(period) for period in task.period or config.period]
        coverages.append(resolver.resolve_coverage(name, task, task.appliances or config.appliances, periods))
    raise_if_all_skipped(coverages)
    return coverages


def is_comparison_applicable(config: DisaggregateConfig, task: TaskCoverage) -> bool:
    """Return False for a user's task that runs on the stored data as written, and so has no reference."""
    return bool(config.suite or config.if_missing == "adapt" or task.entry.published)


def _list_task_reasons(config: DisaggregateConfig, task: TaskCoverage, appliance: str, seconds: float) -> list[str]:
    """Return how the task at a period of `seconds` deviates from the suite's definition, judging by the manifests."""
    appliance_type = get_appliance_type(appliance)
    reasons = [*_iter_config_changes(config, task), *_iter_period_changes(config, task, round(seconds * SECOND))]
    reasons += [deviation.text for deviation in task.deviations if deviation.applies_to(appliance)]
    reasons += [text for name, text in task.entry.differs.items() if get_appliance_type(name) == appliance_type]
    for score in iter_published_scores(task):
        if score["scope"] != "full" and (score["period"], score["appliance"]) == (seconds, appliance_type):
            reasons.append(SCOPE_REASONS[score["scope"]])
    return list(dict.fromkeys(reasons))


def list_result_reasons(
    config: DisaggregateConfig, task: TaskCoverage, resolved: ResolvedTask, model: ModelSpec, row: Mapping[str, Any]
) -> list[str]:
    """Return why a `row` of the results is not comparable, including reasons that depend on the readings or `model`.

    `resolved` is `task` at the row's period, or any one fold of it: all folds have the same segments.
    """
    appliance = row["appliance"]
    reasons = _list_task_reasons(config, task, appliance, row["period"])
    reasons += resolved.empty
    reasons += [deviation.text for deviation in resolved.deviations if deviation.applies_to(appliance)]
    if row["on_watts"] != row["configured_on_watts"]:
        reasons.append(f"the threshold is raised to {row['on_watts']:g} W, above the standby power of the {appliance}")
    if model.is_network:
        params = json.loads(row["parameters"] or "{}")  # including those that a search chose
        training = {**model.settings.get("training", {}), **model.settings.get(DEFAULT_OPTIONS_KEY, {}), **params}
        reasons += _list_budget_excesses(config, model.name, training)
    return list(dict.fromkeys(reasons))


def _get_training_budget(config: DisaggregateConfig) -> TrainingConfig | None:
    """Return the suite's `training`, or None if that is the default, which the suite's source does not prescribe."""
    training = (config.original or config).training
    return None if training == TrainingConfig(**load_builtin_config("studies/disaggregate")["training"]) else training


def _list_budget_excesses(config: DisaggregateConfig, name: str, training: Mapping[str, object]) -> list[str]:
    budget = _get_training_budget(config)
    if budget is None:
        return []
    excesses = []
    for key in BUDGET_KEYS:
        limit, value = getattr(budget, key), training.get(key)
        if limit is not None and (not isinstance(value, int) or value > limit):
            excesses.append(f"{name} trains with {key}={value or 'unset'}, and the suite allows {limit}")
    return excesses


def _iter_config_changes(config: DisaggregateConfig, task: TaskCoverage) -> Iterator[str]:
    original = config.original
    if not original:
        return
    if original.named_tasks.get(task.name) != task.entry:
        yield "the task is not the built-in one"
    for key in MEASUREMENT_KEYS:
        if getattr(config, key) != getattr(original, key):
            yield f"`{key}` is not the suite's"
    yield from _list_budget_excesses(config, "the study", config.training.model_dump())


def _iter_period_changes(config: DisaggregateConfig, task: TaskCoverage, period: int) -> Iterator[str]:
    suite_periods = [table.period for table in task.entry.published]
    if config.original:
        suite_periods += task.entry.period or config.original.period
    requested_period = task.periods[period]
    if requested_period != period:
        yield f"the readings allow only {period / SECOND:g} s, not {requested_period / SECOND:g} s"
    elif suite_periods and period not in map(parse_duration, suite_periods):
        yield f"{period / SECOND:g} s is not a period of the suite"


def iter_published_scores(task: TaskCoverage) -> Iterator[PublishedScoreRecord]:
    """Yield the published scores at the requested periods of `task`, each under the period that actually runs."""
    for period, requested_period in task.periods.items():
        for table in task.entry.published:
            if parse_duration(table.period) != requested_period:
                continue
            for model, values in table.models.items():
                for appliance, value in zip(table.appliances, values, strict=True):
                    yield PublishedScoreRecord(
                        board=task.name,
                        period=period / SECOND,
                        appliance=get_appliance_type(appliance),
                        model=model,
                        metric=table.metric,
                        value=value,
                        source=table.source,
                        scope=table.scope,
                    )


def describe_suite_coverage(config: DisaggregateConfig, coverages: Sequence[TaskCoverage]) -> list[str]:
    """Return the lines to print before a suite runs: a heading and a line per task, or none if nothing is compared."""
    if not any(is_comparison_applicable(config, task) for task in coverages):
        return []
    running_count = sum(not task.skip_reason for task in coverages)
    noun = "tasks" if len(coverages) > 1 else "task"
    heading = f"The stored data covers {running_count} of {len(coverages)} {noun}."
    return [heading, *(f"  {task.name}: {_describe_task(config, task)}" for task in coverages)]


def _describe_task(config: DisaggregateConfig, task: TaskCoverage) -> str:
    if task.skip_reason:
        return f"skipped, as {task.skip_reason}"
    datasets = ", ".join(dict.fromkeys(selection.house.dataset for role in task.roles for selection in role))
    reasons_by_case = [
        _list_task_reasons(config, task, appliance, period / SECOND)
        for appliance in task.appliances or [""]
        for period in task.periods
    ]
    reasons = list(dict.fromkeys(reason for case_reasons in reasons_by_case for reason in case_reasons))
    if not reasons:
        return f"runs on {datasets}."
    if len(reasons) > MAX_PRINTED_REASONS:
        reasons = [*reasons[:MAX_PRINTED_REASONS], f"and {len(reasons) - MAX_PRINTED_REASONS} more"]
    status = "not comparable" if all(reasons_by_case) else "in part not comparable"
    hint = format_download_hint(task.missing_houses)
    return f"runs on {datasets}, {status}: {REASON_SEPARATOR.join(reasons)}. {hint}".strip()
