"""Plans the runs of a disaggregation study or suite and collects its metadata."""

from collections.abc import Iterator, Sequence
from typing import Any

from nilmbench.benchmark.result_collection import ScoredRun
from nilmbench.benchmark.study import Study
from nilmbench.benchmark.trial_planner import CompletedTrials, RunSpec
from nilmbench.core.errors import NilmbenchError
from nilmbench.core.names import make_file_name
from nilmbench.core.timestamps import SECOND, parse_duration
from nilmbench.data.house import House
from nilmbench.data.store.parquet_store import Store
from nilmbench.models.registry import resolve_models
from nilmbench.results.sweep_directory import SweepArtifacts
from nilmbench.studies.disaggregate.comparability import (
    REASON_SEPARATOR,
    compute_suite_coverage,
    is_comparison_applicable,
    iter_published_scores,
    list_result_reasons,
)
from nilmbench.studies.disaggregate.config import DisaggregateConfig
from nilmbench.studies.disaggregate.metadata import DisaggregateMetadata
from nilmbench.studies.disaggregate.prediction_files import PredictionFiles
from nilmbench.tasks.base import InputGetter
from nilmbench.tasks.disaggregation import DisaggregationTask
from nilmbench.tasks.house_selection import StudyHouses, StudyPeriods
from nilmbench.tasks.meter_selection import OnThresholds, describe_mains_differences
from nilmbench.tasks.suite_resolution import TaskCoverage
from nilmbench.tasks.task_builder import TaskRequest, build_study_tasks, build_suite_tasks
from nilmbench.tasks.task_resolution import SegmentIndex, UnresolvedTask


class DisaggregateStudy(Study):
    """Runs every model on every task: those of a suite, or the protocols of a single house."""

    parameters = ("model", "appliance", "protocol", "dataset", "house", "period", "seed", "on_watts")
    config: DisaggregateConfig

    def __init__(self, config: DisaggregateConfig, store: Store) -> None:
        super().__init__(config, store)
        settings = {"window_rows": config.window_rows, "training": config.training.model_dump()}
        entries = [entry for entry in config.models if entry != "zero"]
        self.models = resolve_models(["zero", *entries], "watts", settings)
        self.coverages = compute_suite_coverage(config, store)
        if config.tasks:
            self.unresolved_tasks = list(_iter_suite_tasks(config, self.coverages))
        else:
            self.unresolved_tasks = list(_iter_protocol_tasks(config, store))
        self.houses = _get_house_roles([unresolved.task for unresolved in self.unresolved_tasks])

    @property
    def resolved_settings(self) -> dict[str, Any]:
        return {} if self.config.tasks else super().resolved_settings

    def prepare_inputs(self, get: InputGetter) -> None:
        super().prepare_inputs(get)
        segment_index = SegmentIndex(self.unresolved_tasks, get)
        self.resolved_tasks = [unresolved.resolve_task(segment_index) for unresolved in self.unresolved_tasks]
        self.tasks = [resolved.task for resolved in self.resolved_tasks if resolved.task]
        if not self.tasks:
            causes = " ".join(self._describe_exclusions())
            raise NilmbenchError(f"No appliance is in both a training house and a test house. {causes}")
        self._single_appliance_tasks = {
            id(task): [task.select_appliance(name) for name in task.appliances] for task in self.tasks
        }
        self.prediction_files = PredictionFiles(self.models, self.tasks, self.config.seeds, get)

    def iter_runs(self, done: CompletedTrials) -> Iterator[RunSpec]:
        saved_task_count = sum(not task.blocks for task in self.tasks)
        for task in self.tasks:
            row_counts = [self.get_input(shared_input).metadata["rows"] for shared_input in task.inputs]
            for model, seed in self.prediction_files.iter_models(task):
                directory_name = make_file_name(f"{model.name}, {task.name}") if saved_task_count > 1 else model.name
                artifact = (
                    None if task.blocks or model.prediction_file else self.get_model_directory(directory_name, seed)
                )
                memory = 5e8 + model.estimate_memory(sum(row_counts), max(row_counts), task.period)
                subtasks = self._single_appliance_tasks[id(task)] if model.is_per_appliance else [task]
                for subtask in subtasks:
                    target = subtask.appliances[0] if model.is_per_appliance else "all appliances"
                    title = f"{model.name}, {target}, {task.name}, seed {seed}"
                    if subtask.tests:
                        yield RunSpec(subtask, model, seed, memory, trial=title, artifact=artifact)

    def collect_results(self, done: CompletedTrials) -> SweepArtifacts:
        """Add the columns of prediction files, and for a suite `comparable` and `not_comparable`."""
        artifacts = super().collect_results(done)
        self.prediction_files.add_result_columns(artifacts.rows)
        self._add_comparability_columns(artifacts)
        return artifacts

    def _add_comparability_columns(self, artifacts: SweepArtifacts) -> None:
        coverages = {task.name: task for task in self.coverages if is_comparison_applicable(self.config, task)}
        if not coverages:
            return
        models = {model.name: model for model in self.models}
        resolved_tasks = {
            (unresolved.task.tests[0].ranking_group, unresolved.task.period / SECOND): resolved
            for unresolved, resolved in zip(self.unresolved_tasks, self.resolved_tasks, strict=True)
        }
        for row in artifacts.rows:
            row |= {"comparable": None, "not_comparable": None}
            if coverage := coverages.get(row["board"]):
                resolved = resolved_tasks[coverage.name, row["period"]]
                reasons = list_result_reasons(self.config, coverage, resolved, models[row["model"]], row)
                row |= {"comparable": not reasons, "not_comparable": REASON_SEPARATOR.join(reasons) or None}

    def _describe_exclusions(self) -> list[str]:
        sentences = [sentence for coverage in self.coverages for sentence in coverage.left_out]
        for resolved in self.resolved_tasks:
            sentences += resolved.left_out
            sentences += [f"{reason}." for reason in resolved.empty]
        return list(dict.fromkeys(sentences))

    def collect_study_artifacts(self, results: Sequence[ScoredRun]) -> SweepArtifacts:
        segments = [segment for task in self.tasks for segment in task.segments]
        metadata = DisaggregateMetadata(
            spans=list(dict.fromkeys(line for resolved in self.resolved_tasks for line in resolved.data)),
            left_out=self._describe_exclusions(),
            skipped={coverage.name: coverage.skip_reason for coverage in self.coverages if coverage.skip_reason},
            published=[score for coverage in self.coverages for score in iter_published_scores(coverage)],
            prediction_warnings=self.prediction_files.list_warnings(),
            mains_differ=describe_mains_differences((segment.house, segment.mains) for segment in segments),
        )
        return SweepArtifacts([], {}, {}, dict(metadata))


def _iter_protocol_tasks(config: DisaggregateConfig, store: Store) -> Iterator[UnresolvedTask]:
    parts = StudyPeriods.from_config(StudyHouses.from_config(config, store), config, config.train, config.test)
    thresholds = OnThresholds(config.on_watts, config.default_on_watts)
    blocks = config.blocks if "blocked" in config.all_protocols else None
    for period in config.period:
        request = TaskRequest(
            config.appliances,
            thresholds,
            parse_duration(period),
            sum_channels=not config.appliances,
            keep_outages=config.outages == "keep",
        )
        name_suffix = f"-{period}" if len(config.period) > 1 else ""
        yield from build_study_tasks(parts, config.mains, request, blocks, name_suffix)


def _iter_suite_tasks(config: DisaggregateConfig, coverages: Sequence[TaskCoverage]) -> Iterator[UnresolvedTask]:
    for coverage in coverages:
        entry = coverage.entry
        inherited_on_watts = {name: watts for name, watts in config.on_watts.items() if name not in entry.on_watts}
        thresholds = OnThresholds(inherited_on_watts | entry.on_watts, config.default_on_watts)
        for period in coverage.periods:
            request = TaskRequest(
                coverage.appliances,
                thresholds,
                period,
                adapt=config.if_missing == "adapt",
                runs=entry.runs,
                keep_outages=config.outages == "keep",
            )
            yield from build_suite_tasks(coverage.name, coverage.roles, config.mains, request)


def _get_house_roles(tasks: Sequence[DisaggregationTask]) -> dict[House, str]:
    roles = {segment.house: "training" for task in tasks for segment in (*task.train, *task.validate)}
    for task in tasks:
        for test in task.tests:
            roles.setdefault(test.house, "test")
    return roles


STUDY_CLASS = DisaggregateStudy
