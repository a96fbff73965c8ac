"""Plans the runs of the OPM study and collects its metadata."""

import dataclasses
import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import cast

import numpy as np
import pandas as pd

from nilmbench.benchmark.result_collection import ScoredRun
from nilmbench.benchmark.study import Study
from nilmbench.benchmark.trial_planner import CompletedTrials, RunSpec
from nilmbench.core.errors import NilmbenchError
from nilmbench.core.timestamps import parse_time_range
from nilmbench.core.yaml_io import load_builtin_config, to_yaml
from nilmbench.data.house import House
from nilmbench.data.store.parquet_store import Store
from nilmbench.evaluation.metrics import compute_class_scores
from nilmbench.models.estimators.distinct_rows import find_distinct_rows
from nilmbench.models.registry import resolve_models
from nilmbench.models.spec import ModelSpec
from nilmbench.results.sweep_directory import SweepArtifacts
from nilmbench.studies.redd_opm.config import (
    BASELINE_MODEL,
    PAPER_NO_TIME,
    TIME_ORDERED_PROTOCOLS,
    OpmConfig,
    should_use_timestamp,
)
from nilmbench.studies.redd_opm.inputs import LabellingSource, OpmRows, label_across_houses, label_one_house
from nilmbench.studies.redd_opm.metadata import HouseLabelMetadata, OpmMetadata, Separability
from nilmbench.studies.redd_opm.steps import compute_steps, format_for_mlflow
from nilmbench.studies.redd_opm.task import OpmTask, format_variant_title
from nilmbench.tasks.base import InputGetter, make_input
from nilmbench.tasks.house_selection import StudyHouses
from nilmbench.tasks.leakage import HouseRows, build_leakage_arrays, reject_overlaps
from nilmbench.tasks.meter_selection import describe_mains_differences

# Estimated seconds per million rows with 50 classes: for one integer-watt feature, and for several features.
SECONDS_PER_MILLION_ROWS = {
    "CART": (0.2, 0.3),
    "ET": (0.2, 0.3),
    "KNN": (0.1, 0.2),
    "KNN-CB": (0.1, 0.2),
    "LDA": (0.1, 0.1),
    "NB": (0.1, 0.1),
    "RF": (0.6, 3),
    "context": (30, 30),
    "majority": (0.1, 0.1),
}
SKLEARN_SLOWDOWN = {"CART": 10, "KNN": 5, "KNN-CB": 8, "LDA": 4, "NB": 8, "RF": 30}
SKLEARN_BYTES_PER_ROW_AND_CLASS = {"CART": 2, "ET": 2, "RF": 60}  # its trees store a class vector in every node


def _get_implementation(model: ModelSpec) -> str:
    """Return whose code fits `model`: "nilmbench", "sklearn", or "own" for the user's."""
    if not model.builtin:
        return "own"
    if model.builtin == "context":
        return "nilmbench"
    params = {**model.settings, **model.params}
    forest = params.pop("forest", "sklearn")
    has_sklearn_params = model.builtin != "RF" and (params or model.search)
    return "sklearn" if has_sklearn_params else forest


class OpmStudy(Study):
    """Runs each classifier on the variants (windows, threshold) of the labels under each protocol."""

    parameters = ("model", "window", "threshold", "protocol", "dataset", "house", "period", "seed", "features",
                  "implementation")  # fmt: skip
    config: OpmConfig

    def __init__(self, config: OpmConfig, store: Store) -> None:
        super().__init__(config, store)
        self.protocols = config.all_protocols
        study_houses = StudyHouses.from_config(config, store, "redd")
        self.house = study_houses.first
        self.houses = study_houses.roles
        self.models = self._resolve_models()
        main_source = LabellingSource.from_house(self.house, self.house.get_mains(config.mains), config)
        self.mains_by_house = study_houses.get_mains(config.mains)
        transfer_sources = [
            LabellingSource.from_house(house, legs, config, is_main_house=house is self.house)
            for house, legs in self.mains_by_house.items()
        ]
        if study_houses.transfer_house:
            time_range = parse_time_range(*config.transfer_dates or (None, None))
            transfer_sources[-1] = dataclasses.replace(transfer_sources[-1], time_range=time_range)
        for source in (main_source, *transfer_sources):
            source.check_manifest()
        if not config.period:
            self._check_thresholds(study_houses.train)
        self.main_input = make_input(
            "Labelling", main_source.cache_key_fields, functools.partial(label_one_house, main_source)
        )
        self.transfer_input = make_input(
            "Labelling houses",
            [source.cache_key_fields for source in transfer_sources],
            functools.partial(label_across_houses, transfer_sources),
        )

    def _resolve_models(self) -> list[ModelSpec]:
        entries = [entry for entry in self.config.models if entry != BASELINE_MODEL]
        models = resolve_models([*entries, BASELINE_MODEL], "states", {"forest": self.config.forest})
        are_all_contextual = {model.takes for model in models[:-1]} == {"series"}
        if are_all_contextual and set(self.protocols).isdisjoint(TIME_ORDERED_PROTOCOLS):
            raise NilmbenchError(
                f"`{models[0].name}` reads neighbouring rows, so it needs the protocol chronological, blocked or "
                f"transfer, but protocols={self.protocols}."
            )
        return models

    def _check_thresholds(self, training_houses: Sequence[House]) -> None:
        max_row_count = sum(max(channel.row_count for channel in house.channels) for house in training_houses)
        for threshold in self.config.thresholds:
            if isinstance(threshold, int) and threshold > max_row_count:
                raise NilmbenchError(
                    f"The threshold {threshold} leaves no class: {self.house} has at most {max_row_count:,} rows."
                )

    def prepare_inputs(self, get: InputGetter) -> None:
        """Label the rows, and convert each threshold to the minimum row count of a class."""
        super().prepare_inputs(get)
        self.row_count = get(self.main_input).metadata["rows"]
        self.thresholds = list(dict.fromkeys(map(self._to_row_count, self.config.thresholds)))
        published_threshold = load_builtin_config("published/redd-opm")["threshold"]
        self.headline_threshold = max(self.thresholds)
        if published_threshold in self.thresholds:
            self.headline_threshold = published_threshold
        if "transfer" in self.protocols:
            self._reject_overlapping_houses(OpmRows.from_result(get(self.transfer_input)))
        self._get_base_task = functools.cache(self._build_base_task)
        self._get_task = functools.cache(self._build_task)

    def _to_row_count(self, threshold: int | str) -> int:
        if isinstance(threshold, int):
            return threshold
        return round(float(threshold.removesuffix(" opm")) * self.row_count / 1e6)

    def _reject_overlapping_houses(self, rows: OpmRows) -> None:
        house_rows = []
        for index, (house, role) in enumerate(self.houses.items()):
            is_in_house = rows.timeline.houses == index
            arrays = build_leakage_arrays(rows.timeline.times[is_in_house], rows.mains[is_in_house])
            house_rows.append(HouseRows(house, role, arrays))
        reject_overlaps((training_rows, house_rows[-1]) for training_rows in house_rows[:-1])

    def _build_base_task(self, protocol: str, window: bool, seed: int) -> tuple[OpmTask, list[np.ndarray]]:
        """Return the task without a threshold, and for each fold the class sizes that a threshold applies to."""
        is_transfer = protocol == "transfer"
        labels_input = self.transfer_input if is_transfer else self.main_input
        rows = OpmRows.from_result(self.get_input(labels_input))
        task = OpmTask(
            name="",
            labels_input=labels_input,
            houses=tuple(self.houses) if is_transfer else (self.house,),
            row_period=rows.period,
            protocol=protocol,
            window=window,
            threshold=0,
            seed=seed,
            blocks=self.config.blocks if protocol == "blocked" else None,
        )
        labels = rows.labels[window]
        if task.has_paper_split:
            class_sizes = [labels.count_classes()]
        else:
            class_sizes = [labels.count_classes(fold.train) for fold in task.build_unfiltered_folds(rows)]
        largest_class_size = min(int(sizes.max()) for sizes in class_sizes)
        if largest_class_size < max(self.thresholds):
            raise NilmbenchError(
                f"The threshold {max(self.thresholds)} leaves no class under `{protocol}`: the largest class has "
                f"{largest_class_size:,} rows. Set lower `thresholds`."
            )
        return task, class_sizes

    def _build_task(self, protocol: str, window: bool, seed: int, threshold: int, uses_timestamp: bool) -> OpmTask:
        task, class_sizes = self._get_base_task(protocol, window, seed)
        return dataclasses.replace(
            task,
            name=format_variant_title(protocol, window, threshold),
            threshold=threshold,
            class_counts=tuple(int((sizes >= max(threshold, 1)).sum()) for sizes in class_sizes),
            uses_timestamp=uses_timestamp,
        )

    def _list_variants(self, model: ModelSpec, protocol: str) -> list[tuple[bool, int]]:
        """Return the (window, threshold) pairs on which `model` runs under `protocol`."""
        windows = self.config.window
        if model.takes == "series":  # it predicts each appliance separately, so rare classes do not affect it
            return [(max(windows), 0)] if protocol in TIME_ORDERED_PROTOCOLS else []
        headline_variants = [(window, self.headline_threshold) for window in windows]
        if protocol in (PAPER_NO_TIME, "shuffled") and self.config.shuffled_variants == "table":
            return headline_variants
        if model.name == BASELINE_MODEL and False in windows and 0 in self.thresholds:
            return list(dict.fromkeys([(False, 0), *headline_variants]))  # the reference of Tables 5, 7 and 8
        if model.name == BASELINE_MODEL or model.search:
            return headline_variants
        return list(itertools.product(windows, self.thresholds))

    def iter_runs(self, done: CompletedTrials) -> Iterator[RunSpec]:
        for protocol, model, seed in itertools.product(self.protocols, self.models, self.config.seeds):
            uses_timestamp = should_use_timestamp(self.config.features, protocol) and model.takes == "rows"
            shuffle_seed = 0 if protocol in TIME_ORDERED_PROTOCOLS else seed
            for window, threshold in self._list_variants(model, protocol):
                task = self._get_task(protocol, window, shuffle_seed, threshold, uses_timestamp)
                yield self._build_run(task, model, seed)

    def _get_artifact_path(self, task: OpmTask, model: ModelSpec, seed: int) -> str | None:
        """Return the saved model's directory, or None unless this is a headline run that `predict` can use."""
        is_headline = task.window == max(self.config.window) and (
            model.takes == "series" or task.threshold == self.headline_threshold
        )
        is_deployable = task.protocol in ("chronological", "transfer") and not task.uses_timestamp
        if not is_headline or not is_deployable or model.name == BASELINE_MODEL:
            return None
        return self.get_model_directory(f"{model.name}-transfer" if task.protocol == "transfer" else model.name, seed)

    def _estimate_cost(self, task: OpmTask, model: ModelSpec, is_saved: bool) -> tuple[float, int]:
        """Return the run's estimated seconds and bytes of memory."""
        metadata = self.get_input(task.labels_input).metadata
        leg_count = 1 if task.protocol == "transfer" else len(metadata["mains"])
        single_feature_rate, multi_feature_rate = SECONDS_PER_MILLION_ROWS.get(model.builtin, (10, 10))
        rate = multi_feature_rate if task.uses_timestamp or leg_count > 1 else single_feature_rate
        bytes_per_row = 200
        if _get_implementation(model) == "sklearn":
            rate *= SKLEARN_SLOWDOWN.get(model.builtin, 1)
            bytes_per_row += SKLEARN_BYTES_PER_ROW_AND_CLASS.get(model.builtin, 0) * max(task.class_counts)
        seconds = 1.02 if is_saved else 0.02
        seconds += rate * metadata["rows"] / 1e6 * sum((1 + count / 50) / 2 for count in task.class_counts)
        if not model.builtin:  # its cost is unknown, and slow trials estimated as short would all queue on one worker
            seconds = max(seconds, 1.0)
        return seconds, metadata["rows"] * bytes_per_row

    def _build_run(self, task: OpmTask, model: ModelSpec, seed: int) -> RunSpec:
        artifact = self._get_artifact_path(task, model, seed)
        seconds, memory = self._estimate_cost(task, model, is_saved=artifact is not None)
        name = model.name
        if task.threshold and not task.has_paper_split:
            name += f", threshold {task.threshold}"
        return RunSpec(
            task,
            model,
            seed,
            memory=memory,
            seconds=seconds,
            name=name,
            trial=f"{model.name}, {task.name}, seed {seed}",
            artifact=artifact,
            extra_columns={
                "window": task.window,
                "threshold": task.threshold,
                "opm": task.threshold / self.row_count * 1e6,
                "features": "mains+time" if task.uses_timestamp else "mains",
                "implementation": _get_implementation(model),
            },
        )

    def collect_study_artifacts(self, results: Sequence[ScoredRun]) -> SweepArtifacts:
        metadata: OpmMetadata = {
            **cast(HouseLabelMetadata, self.get_input(self.main_input).metadata),
            "headline": self.headline_threshold,
            "house": [self.house.origin.family, self.house.origin.house],
            "separation": self._compute_separability(),
            "contextual": [model.name for model in self.models if model.takes == "series"],
            "mains_differ": describe_mains_differences(self.mains_by_house.items()),
        }
        if "transfer" in self.protocols:
            transfer = self.get_input(self.transfer_input).metadata
            metadata["transfer"] = {"appliances": transfer["appliances"], "period": transfer["period"]}
        metadata["parent_metrics"], metadata["parent_note"] = self._summarize_steps(results)
        windows = {name: list(window) for name, window in zip(metadata["appliances"], metadata["windows"], strict=True)}
        files = {"windows.yaml": to_yaml({"extends": "config.yaml", "windows": windows})}
        return SweepArtifacts([], {"trace": self._build_trace_frame()}, files, dict(metadata))

    def _summarize_steps(self, results: Sequence[ScoredRun]) -> tuple[dict[str, float | list[float]], str]:
        window = max(self.config.window)
        classifiers = [model.name for model in self.models if model.takes != "series"]
        rows = []
        for result in results:
            run = result.completed_run.run
            variant = run.extra_columns["window"], run.extra_columns["threshold"]
            if variant == (window, self.headline_threshold) and run.model.name in classifiers:
                rows.append(result.build_row(None))
        if not rows:
            return {}, ""
        return format_for_mlflow(compute_steps(pd.DataFrame(rows), window, self.headline_threshold))

    def _compute_separability(self) -> Separability:
        """Map each distinct mains reading to its most frequent headline class, and score that on the same rows."""
        rows = OpmRows.from_result(self.get_input(self.main_input))
        labels = rows.labels[max(self.config.window)]
        retained_rows = labels.filter_rare_classes(np.arange(self.row_count), self.headline_threshold)
        classes = labels.classes[retained_rows]
        distinct_readings, reading_ids = find_distinct_rows(*rows.mains[retained_rows].T)
        pair_rows, pair_ids = find_distinct_rows(reading_ids, classes)
        # In ascending frequency, so that the most frequent class of a reading is assigned last.
        ordered_rows = pair_rows[np.argsort(np.bincount(pair_ids), kind="stable")]
        class_by_reading = np.empty(len(distinct_readings), classes.dtype)
        class_by_reading[reading_ids[ordered_rows]] = classes[ordered_rows]
        macro_f1 = compute_class_scores(classes, class_by_reading[reading_ids])["macro_f1"]
        return Separability(readings=len(distinct_readings), macro_f1=macro_f1)

    def _build_trace_frame(self) -> pd.DataFrame:
        result = self.get_input(self.main_input)
        rows = OpmRows.from_result(result)
        trace_rows = result.arrays["trace_rows"]
        is_on = rows.labels[True].states[rows.labels[True].classes[trace_rows]]
        traces = [{"channel": "Mains", "watts": rows.mains[trace_rows].sum(axis=1), "on": False}]
        for column, watts in zip(result.arrays["trace_columns"], result.arrays["trace_watts"], strict=True):
            traces.append({"channel": rows.appliances[column], "watts": watts, "on": is_on[:, column]})
        times = rows.timeline.times[trace_rows]
        return pd.concat(pd.DataFrame(trace | {"panel": panel, "time": times}) for panel, trace in enumerate(traces))


STUDY_CLASS = OpmStudy
