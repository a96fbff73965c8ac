"""Plans the runs of the CNN study and collects its metadata."""

import dataclasses
import itertools
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

from nilmbench.benchmark.result_collection import ScoredRun
from nilmbench.benchmark.study import Study
from nilmbench.benchmark.trial_planner import CompletedRun, CompletedTrials, RunSpec
from nilmbench.core.names import make_slug
from nilmbench.core.timestamps import parse_duration
from nilmbench.data.store.parquet_store import Store
from nilmbench.evaluation.splits import SAME_HOUSE_TEST, TRAIN, TRANSFER_TEST, BlockedConfig
from nilmbench.execution.trial import SharedInput
from nilmbench.models.persistence.saved_model import ModelMetadata, build_model_files, serialize_part
from nilmbench.models.registry import resolve_models
from nilmbench.models.spec import ModelSpec
from nilmbench.models.vision.pretrained_weights import PretrainedWeights
from nilmbench.results.sweep_directory import SweepArtifacts
from nilmbench.studies.cnn_grid.config import SUBMETER_PROTOCOLS, CnnGridConfig
from nilmbench.studies.cnn_grid.ensembles import (
    DEFAULT_COLUMNS,
    GRID_COLUMNS,
    add_selection_scores,
    build_ensembles,
    get_paper_code,
    rank_grid,
)
from nilmbench.studies.cnn_grid.features import make_features_input
from nilmbench.studies.cnn_grid.image_export import build_image_details, iter_image_files
from nilmbench.studies.cnn_grid.images import ImageSource, render_by_appliance, render_by_clock
from nilmbench.studies.cnn_grid.metadata import CnnMetadata
from nilmbench.studies.cnn_grid.models import (
    STATISTICS_MODEL,
    GridPoint,
    build_head_spec,
    build_statistics_spec,
    build_trivial_spec,
)
from nilmbench.studies.cnn_grid.run_lengths import render_matched_test, render_rescaled_validation
from nilmbench.studies.cnn_grid.segments import StudySegments, find_missing_appliances, select_default_appliances
from nilmbench.studies.cnn_grid.task import MATCHED, RESCALED, ImageSet, ImageTask
from nilmbench.tasks.base import InputGetter, make_input
from nilmbench.tasks.house_selection import StudyHouses
from nilmbench.tasks.meter_selection import describe_mains_differences

RESERVED_MODEL_NAMES = ("cnn", "ensemble", STATISTICS_MODEL, "chance", "always on")
PAPER_TRAINING_PROTOCOLS = ("paper", "matched")  # these train on the paper's images


class CnnGridStudy(Study):
    """Trains the grid of heads on each backbone's features, selects a configuration, and builds the ensembles."""

    parameters = (
        "model",
        *GRID_COLUMNS,
        "voting",
        "ensemble",
        "protocol",
        "dataset",
        "house",
        "period",
        "seed",
        "code",
    )
    config: CnnGridConfig

    def __init__(self, config: CnnGridConfig, store: Store) -> None:
        self.protocols = config.all_protocols
        self.study_houses = StudyHouses.from_config(config, store, "ukdale")
        self.missing_appliances = find_missing_appliances(self.study_houses, config)
        self.appliances = config.appliances or select_default_appliances(self.missing_appliances)
        super().__init__(config.model_copy(update={"appliances": self.appliances}), store)
        # The protocol whose full grid selects the configuration for the others. The two share their trials.
        self.grid_protocol = next((name for name in PAPER_TRAINING_PROTOCOLS if name in self.protocols), None)
        self.houses = self.study_houses.roles
        self.models = resolve_models(config.models, "images", {}, RESERVED_MODEL_NAMES)
        self.study_segments = StudySegments.from_config(self.study_houses, config, self.appliances)
        self.weights = {name: PretrainedWeights.from_name(name, config.weights.get(name)) for name in config.backbones}
        self.tasks = {
            (protocol, seed): self._build_task(protocol, seed)
            for protocol, seed in itertools.product(self.protocols, config.seeds)
        }

    def _make_images_input(self, protocol: str, seed: int) -> SharedInput:
        config = self.config
        source = ImageSource(self.appliances, self.study_segments.period, config.on_rule, self.study_segments.roles)
        if protocol in SUBMETER_PROTOCOLS:
            has_common_x_scale = config.x_scale == "common"
            build = partial(render_by_appliance, source, config.images, has_common_x_scale, protocol == "equal")
        else:
            parts = [TRAIN]
            if "blind" in self.protocols:
                parts.append(SAME_HOUSE_TEST)
            if self.study_houses.transfer_house:
                parts.append(TRANSFER_TEST)
            duration = parse_duration(config.blind_window)
            build = partial(render_by_clock, source, duration, config.blind_windows, parts, seed)
        segment_inputs = [segment.input for segment in self.study_segments.segments]
        return make_input("Drawing images", [dataclasses.asdict(source), build.args[1:]], build, *segment_inputs)

    def _make_extra_sets(self, protocol: str, seed: int, base: SharedInput) -> tuple[ImageSet, ...]:
        extra_sets = []
        if protocol in SUBMETER_PROTOCOLS and self._has_full_grid(protocol):
            build = partial(render_rescaled_validation, seed)
            extra_sets.append(ImageSet(RESCALED, make_input("Drawing selection images", build.args, build, base)))
        if protocol in PAPER_TRAINING_PROTOCOLS and "matched" in self.protocols:
            build = partial(render_matched_test, self.appliances)
            extra_sets.append(ImageSet(MATCHED, make_input("Drawing matched test images", build.args, build, base)))
        return tuple(extra_sets)

    def _build_task(self, protocol: str, seed: int) -> ImageTask:
        base_images = self._make_images_input(protocol, seed)
        window = parse_duration(self.config.blind_window)
        test_house = self.study_houses.first
        if protocol == "transfer" and self.study_houses.transfer_house:
            test_house = self.study_houses.transfer_house
        blocks = None
        if protocol == "blocked":  # a window's timestamp is its start, so the gap must also cover its duration
            blocks = BlockedConfig(self.config.blocks.count, self.config.blocks.gap + window)
        return ImageTask(
            name=protocol,
            protocol=protocol,
            images=base_images,
            extra_sets=self._make_extra_sets(protocol, seed, base_images),
            seed=seed,
            appliances=self.appliances,
            training_houses=tuple(self.study_houses.train),
            test_house=test_house,
            row_period=self.study_segments.period,
            window=window,
            blocks=blocks,
        )

    def _attach_features(self, task: ImageTask, backbone: str) -> ImageTask:
        make_features = partial(
            make_features_input,
            source=self.weights[backbone],
            precision=self.config.precision,
            device_kind="cpu" if self.planner.get_network_gpus() == 0 else "gpu",
        )
        extra_sets = tuple(
            dataclasses.replace(image_set, features=make_features(image_set.images)) for image_set in task.extra_sets
        )
        name = f"{task.protocol} on {backbone}"
        return dataclasses.replace(task, name=name, features=make_features(task.images), extra_sets=extra_sets)

    def prepare_inputs(self, get: InputGetter) -> None:
        super().prepare_inputs(get)
        self.study_segments.check_readings(get)
        # All seeds are given the first seed's test set hash, so that their results are averaged.
        self.test_sets = {
            task.protocol: task.build_scorers(get)[0].case.test_set for task in reversed(self.tasks.values())
        }

    def _has_full_grid(self, protocol: str) -> bool:
        grid_setting = self.config.equal_grid if protocol == "equal" else self.config.blind_grid
        return protocol in PAPER_TRAINING_PROTOCOLS or grid_setting == "all" or not self.grid_protocol

    def _count_images(self, task: ImageTask) -> int:
        return self.get_input(task.images).metadata["count"]

    def _build_run(self, task: ImageTask, model: ModelSpec, name: str, **columns: object) -> RunSpec:
        extra_columns = {**DEFAULT_COLUMNS, **columns, "test_set": self.test_sets[task.protocol]}
        memory = 5e8 + self._count_images(task) * 1.2e6
        return RunSpec(task, model, task.seed, memory, name=name, extra_columns=extra_columns)

    def _estimate_seconds(self, task: ImageTask, point: GridPoint, epoch_count: int) -> float:
        layer_types = [name for layer in self.config.head_layers[point.head] for name in layer]
        seconds_per_image = 1e-5
        if any("Conv" in name for name in layer_types):
            seconds_per_image = 5e-4 if point.backbone == "mobilenet_v2" else 2e-4
        return 1 + epoch_count * self._count_images(task) * seconds_per_image

    def _iter_head_runs(
        self, task: ImageTask, point: GridPoint, epochs: list[int], is_repeat: bool = False
    ) -> Iterator[RunSpec]:
        """Yield a run for each count of `epochs`, all from one trial. A repeat trains with an unused seed."""
        model = build_head_spec(point, self.config.head_layers[point.head], epochs, self.config.batch_size)
        task = self._attach_features(task, point.backbone)
        seconds = self._estimate_seconds(task, point, max(epochs))
        seed = task.seed + max(self.config.seeds) + 1 if is_repeat else task.seed
        for epoch_count in epochs:
            name = self._format_head_name(point, [epoch_count], is_repeat)
            code = get_paper_code(point, epoch_count, is_repeat)
            yield dataclasses.replace(
                self._build_run(task, model, name, **dataclasses.asdict(point), epochs=epoch_count, code=code),
                seed=seed,
                split_seed=task.seed if is_repeat else None,
                stage=epoch_count,
                seconds=seconds,
                trial=f"{self._format_head_name(point, epochs, is_repeat)}, {task.protocol}, seed {seed}",
                artifact=self._get_artifact_path(task.protocol, name, epoch_count, seed),
            )

    def _format_head_name(self, point: GridPoint, epochs: list[int], is_repeat: bool) -> str:
        fields = [point.backbone, f"head {point.head}", point.optimizer]
        if len(self.config.learning_rates) > 1:
            fields.append(f"rate {point.learning_rate:g}")
        fields.append(f"{'/'.join(map(str, epochs))} epochs")
        if is_repeat:
            fields.append("second seed")
        return ", ".join(fields)

    def _get_artifact_path(self, protocol: str, name: str, epoch_count: int, seed: int) -> str | None:
        """Return the path of a bare Keras head, or the directory of a complete model that `predict` can use.

        A head whose images are cut with the submeter cannot be deployed. A complete model includes the backbone, so a
        full grid saves one only for the largest epoch count.
        """
        if protocol == "blocked":
            return None
        if protocol == "matched" and self.grid_protocol == "paper":
            return None  # `paper` saves the same head
        stem = make_slug(f"{protocol}-{name.replace(', ', '-')}")
        if protocol in SUBMETER_PROTOCOLS or (self._has_full_grid(protocol) and epoch_count != max(self.config.epochs)):
            return f"heads/{stem}-seed{seed}.keras"
        return self.get_model_directory(stem, seed)

    def _iter_task_runs(self, task: ImageTask, completed_trials: CompletedTrials) -> Iterator[RunSpec]:
        """Yield the runs of one protocol and seed. The trivial baseline is last."""
        config = self.config
        if self._has_full_grid(task.protocol):
            for values in itertools.product(config.backbones, config.heads, config.optimizers, config.learning_rates):
                point = GridPoint(*values)
                yield from self._iter_head_runs(task, point, sorted(config.epochs))
                repeated_epochs = [count for count in config.epochs if get_paper_code(point, count, is_repeat=True)]
                if repeated_epochs and task.protocol in SUBMETER_PROTOCOLS:
                    yield from self._iter_head_runs(task, point, repeated_epochs, is_repeat=True)
        elif selected := self._select_configuration(task.seed, completed_trials):
            *point_values, epoch_count = (selected.extra_columns[key] for key in GRID_COLUMNS)
            yield from self._iter_head_runs(task, GridPoint(*point_values), [epoch_count])
        yield self._build_run(task, build_statistics_spec(), STATISTICS_MODEL)
        for model, backbone in itertools.product(self.models, config.backbones):
            name = f"{model.name} on {backbone}"
            yield self._build_run(self._attach_features(task, backbone), model, name, backbone=backbone)
        baseline_name = "chance" if task.protocol in SUBMETER_PROTOCOLS else "always on"
        yield self._build_run(task, build_trivial_spec(baseline_name), baseline_name)

    def _select_configuration(self, seed: int, completed_trials: CompletedTrials) -> RunSpec | None:
        """Return the selected run of the paper's grid, or None until all its trials have completed."""
        assert self.grid_protocol
        task = self.tasks[self.grid_protocol, seed]
        members = []
        for run in self._iter_task_runs(task, completed_trials):
            completed_run = self.planner.get_completed_run(run, completed_trials)
            if not completed_run:
                return None
            members.append(completed_run)
        ranked = rank_grid(add_selection_scores(members, task, self.get_input))
        return ranked[0].run if ranked else None

    def iter_runs(self, done: CompletedTrials) -> Iterator[RunSpec]:
        for task in self.tasks.values():
            yield from self._iter_task_runs(task, done)

    def add_derived_runs(self, finished: list[CompletedRun]) -> list[CompletedRun]:
        all_runs = []
        for task in self.tasks.values():
            members = [completed_run for completed_run in finished if _is_run_of_task(completed_run.run, task)]
            if task.protocol in SUBMETER_PROTOCOLS:
                members = add_selection_scores(members, task, self.get_input)
                members += build_ensembles(members, members[-1].run, self.config.wecv_centre, self.get_input)
            all_runs += members
        return all_runs

    def package_model(self, run: RunSpec, metadata: ModelMetadata, parts: list[bytes]) -> dict[str, Any]:
        assert run.artifact and isinstance(run.task, ImageTask)
        [head, *_] = parts
        if run.artifact.startswith("heads/"):
            return {run.artifact: head}
        from nilmbench.models.adapters.sklearn import SectionAdapter
        from nilmbench.models.vision.window_classifier import WindowClassifier

        backbone = run.extra_columns["backbone"]
        top = self.get_input(run.task.images).metadata["top"]
        classifier = WindowClassifier(backbone, self.weights[backbone].load(), self.config.precision, top, head)
        return build_model_files(run.artifact, metadata, [serialize_part(SectionAdapter(classifier), compress=False)])

    def collect_study_artifacts(self, results: Sequence[ScoredRun]) -> SweepArtifacts:
        house = self.study_houses.first
        segments = self.study_segments
        metadata = CnnMetadata(
            spans=segments.describe_segments(self.get_input),
            mains_differ=describe_mains_differences((segment.house, segment.mains) for segment in segments.segments),
            weights={backbone: weights.identity for backbone, weights in self.weights.items()},
            period=segments.period,
            coverage=segments.list_coverage(self.get_input),
            missing_appliances=self.missing_appliances,
            house=[house.origin.family, house.origin.house],
            kinds=[house.get_appliance_types(name) for name in self.appliances],
        )
        tasks = list(self.tasks.values())
        files = dict(iter_image_files(tasks, self.get_input)) if self.config.save_images else {}
        return SweepArtifacts([], build_image_details(tasks, self.get_input), files, dict(metadata))


def _is_run_of_task(run: RunSpec, task: ImageTask) -> bool:
    return isinstance(run.task, ImageTask) and (run.task.protocol, run.task.seed) == (task.protocol, task.seed)


STUDY_CLASS = CnnGridStudy
