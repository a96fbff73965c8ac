"""The CNN study's report, with the paper's Tables 2 to 5."""

import dataclasses
from collections.abc import Mapping
from typing import TypedDict, cast

import numpy as np
import pandas as pd

from nilmbench.core.yaml_io import load_builtin_config
from nilmbench.reporting.elements import Report, Table
from nilmbench.reporting.result_tables import (
    build_ranking_table,
    compute_interval,
    compute_mean_score,
    filter_rows,
    select_ranked_results,
)
from nilmbench.results.sweep_directory import SweepDirectory
from nilmbench.studies.cnn_grid.config import SUBMETER_PROTOCOLS
from nilmbench.studies.cnn_grid.ensembles import format_member_codes
from nilmbench.studies.cnn_grid.figures import build_cnn_figures
from nilmbench.studies.cnn_grid.findings import (
    describe_data,
    describe_idle_thresholds,
    describe_protocols,
    describe_scores,
    describe_selection,
    describe_selection_rule,
    format_headline_title,
)
from nilmbench.studies.cnn_grid.metadata import CnnMetadata
from nilmbench.studies.cnn_grid.models import STATISTICS_MODEL

PUBLISHED = load_builtin_config("published/cnn-grid")
INTERVAL_NOTE = "Intervals are 95% Wilson intervals, widened by the variance between seeds if there are several."
OVERLAP_NOTE = "Runs overlap if the on-time is too short for all of them, which makes the intervals too narrow."
ASSUMPTIONS = [
    f"Published values are from: {PUBLISHED['citation']}.",
    "The paper shows its heads only as diagrams. Those used here are “head_layers” in config.yaml. The backbones are "
    "frozen.",
    "Images share one y-scale, fixed from the training part, and have no ticks or dates.",
    "10% of the training images are held out for validation.",
]
SELECTED_MODEL = "selected single model"
CONFIGURATION_COLUMNS = ["Base network", "Head", "LR", "Epochs", "Optimizer"]

type _Row = dict[str, object]


class _PublishedModel(TypedDict, total=False):
    """A model or ensemble in conf/published/cnn-grid.yaml. It is empty for one that the paper lacks."""

    accuracy: float
    rates: list[float]  # true positive rates, in the order of the paper's appliances


def _to_optional_int(value: float) -> int | None:
    return None if pd.isna(value) else int(value)


def _find_published_type(appliance_types: list[str]) -> str:
    return next((name for name in appliance_types if name in PUBLISHED["appliances"]), "")


class _CnnTableBuilder:
    """Builds the tables of one protocol in `SUBMETER_PROTOCOLS`, and those of the protocols that use only the mains."""

    def __init__(self, sweep: SweepDirectory, protocol: str) -> None:
        self.sweep = sweep
        self.protocol = protocol
        self.appliances = sweep.config["appliances"]
        self.published_types = [_find_published_type(types) for types in sweep.study_metadata["kinds"]]
        self.appliance_details = sweep.read_detail("appliances")
        self.bootstrap_samples = sweep.read_detail("draws")
        self.results = filter_rows(sweep.results, protocol=protocol)
        self.blind_results = select_ranked_results(sweep.results[~sweep.results["protocol"].isin(SUBMETER_PROTOCOLS)])
        self.selected_results = self.results[self.results["selected"]]
        # The same trained models on test runs of the training length, which are shown next to the paper's protocol.
        self.matched_results = (
            filter_rows(sweep.results, protocol="matched") if protocol == "paper" else self.results[:0]
        )
        self.headline_results = self._select_headline_results()
        self.headline_name = self._get_name(self.headline_results)
        self.baselines = []
        for name in (STATISTICS_MODEL, "chance"):
            if len(results := filter_rows(self.results, model=name)):
                self.baselines.append((name, results))

    def _select_headline_results(self) -> pd.DataFrame:
        for size in (5, 3):
            if len(results := filter_rows(self.results, name=f"wecv of best {size}")):
                return results
        return self.selected_results

    @staticmethod
    def _get_name(results: pd.DataFrame) -> str:
        """Return the model's name, or a generic one if the seeds selected different configurations."""
        return results["name"].iloc[0] if results["name"].nunique() == 1 else SELECTED_MODEL

    def _format_score(self, results: pd.DataFrame, title: str = "Accuracy", metric: str = "accuracy") -> _Row:
        interval = compute_interval(results, self.bootstrap_samples)
        return {title: compute_mean_score(results, metric), "95% interval": interval}

    def _format_matched_score(self, results: pd.DataFrame) -> _Row:
        """Return the score under `matched` of the model in `results`."""
        if self.matched_results.empty:
            return {}
        matched = self.matched_results.merge(results[["name", "seed"]])
        return {
            "Matched accuracy": compute_mean_score(matched, "accuracy"),
            "Matched 95% interval": compute_interval(matched, self.bootstrap_samples),
        }

    def _describe_columns(self) -> str:
        protocols = f"Accuracy is under “{self.protocol}”."
        if len(self.matched_results):
            protocols += " Matched accuracy is that of the same models on test runs as long as the training runs."
        return f"{protocols} {describe_selection_rule(self.results)}"

    def _get_appliance_details(self, results: pd.DataFrame, appliance: str) -> pd.DataFrame:
        details = self.appliance_details
        return filter_rows(details[details["id"].isin(results["id"])], appliance=appliance)

    def _compute_true_positive_rates(self, results: pd.DataFrame, published: _PublishedModel) -> _Row:
        published_rates = dict(zip(PUBLISHED["appliances"], published.get("rates", ()), strict=False))
        row: _Row = {}
        for appliance, published_type in zip(self.appliances, self.published_types, strict=True):
            details = self._get_appliance_details(results, appliance)
            correct_count = filter_rows(details, predicted=appliance)["images"].sum()
            row[f"TPR {appliance}"] = correct_count / details["images"].sum() if len(details) else np.nan
            if published_type:
                row[f"Published {appliance}"] = published_rates.get(published_type, np.nan)
        return row

    def _list_single_models(self) -> list[tuple[object, pd.DataFrame, _PublishedModel]]:
        """Return names, results and published values: the paper's models first, in its order, the baselines last."""
        singles = self.results[self.results["backbone"].notna()].sort_values("code", kind="stable")
        models = [*singles.groupby("name", sort=False), *self.baselines]
        return [(name, results, PUBLISHED["models"].get(results["code"].iloc[0], {})) for name, results in models]

    def _build_table2_row(self, name: object, results: pd.DataFrame, published: _PublishedModel) -> _Row:
        first = results.iloc[0]
        row = {
            "Code": _to_optional_int(first["code"]),
            "Model": name,
            **self._format_score(results),
            "Published accuracy": published.get("accuracy"),
            **self._format_matched_score(results),
            "Validation accuracy": compute_mean_score(results, "validation_accuracy"),
        }
        if "selection_accuracy" in results:
            row["Selection accuracy"] = compute_mean_score(results, "selection_accuracy")
            row["p against selected"] = compute_mean_score(results, "p_against_selected")
        has_head = pd.notna(first["head"])
        return row | {
            "Base network": first["backbone"] if has_head else name,
            "Head": _to_optional_int(first["head"]),
            "LR": f"{first['learning_rate']:g}" if has_head else None,
            "Epochs": _to_optional_int(first["epochs"]),
            "Optimizer": first["optimizer"],
        }

    def build_table2(self) -> Table:
        frame = pd.DataFrame([self._build_table2_row(*model) for model in self._list_single_models()], dtype=object)
        note = "Codes are the paper's."
        if (self.results["code"] == 9).any():
            note += " Code 9 repeats code 2 with a second seed."
        note += f" {self._describe_columns()}"
        if "selection_accuracy" in self.results:
            note += " p is a sign test over the validation runs (the mean over seeds)."
        table = Table("table2", "Table 2. Accuracy of the single models", frame, f"{note} {INTERVAL_NOTE}")
        terminal_frame = frame.drop(columns=[*CONFIGURATION_COLUMNS, "Matched 95% interval"], errors="ignore")
        return dataclasses.replace(table, summary_table=dataclasses.replace(table, frame=terminal_frame))

    def build_table3(self) -> Table:
        rows = [
            {
                "Code": _to_optional_int(results["code"].iloc[0]),
                "Model": name,
                **self._format_score(results),
                **self._compute_true_positive_rates(results, published),
            }
            for name, results, published in self._list_single_models()
        ]
        frame = pd.DataFrame(rows, dtype=object)
        return Table("table3", "Table 3. True positive rate by appliance", frame, INTERVAL_NOTE, show_in_terminal=False)

    def build_table4(self) -> Table:
        published_by_name: Mapping[object, _PublishedModel] = {
            f"{ensemble['voting']} of {format_member_codes(ensemble['codes'])}": ensemble
            for ensemble in PUBLISHED["ensembles"]
        }
        models = []
        if self.baselines:  # without them the protocol was not run
            ensembles = self.results[self.results["voting"].notna()].groupby("name", sort=False)
            models = [*ensembles, (SELECTED_MODEL, self.selected_results), *self.baselines]
        rows = []
        for name, results in models:
            published = published_by_name.get(name, {})
            rows.append(
                {
                    "Ensemble": name,
                    **self._format_score(results),
                    "Published accuracy": published.get("accuracy"),
                    **self._format_matched_score(results),
                    "p against selected": results.get("p_against_best", pd.Series()).dropna().median(),
                    **self._compute_true_positive_rates(results, published),
                }
            )
        note = (
            f"{self._describe_columns()} “best 3” and “best 5” are the paper's terms for the top of that ranking. p is "
            f"McNemar's exact test on the same test images (the median over seeds). {INTERVAL_NOTE}"
        )
        return Table("table4", "Table 4. Ensembles", pd.DataFrame(rows), note)

    def build_table5(self) -> Table:
        rows = [{"Work": work, "Published accuracy": accuracy} for work, accuracy in PUBLISHED["table5"].items()]
        for name, results in [(self.headline_name, self.headline_results), *self.baselines]:
            rows.append({"Work": f"Ours: {name}", **self._format_score(results), **self._format_matched_score(results)})
        note = (
            "The published works differ from each other and from this sweep in task and data, so the table is not a "
            "ranking."
        )
        frame = pd.DataFrame(rows if self.baselines else [])
        return Table("table5", "Table 5. Comparison with other work on UK-DALE", frame, note)

    def build_blind_table(self) -> Table:
        rows = []
        for (protocol, name), results in self.blind_results.groupby(["protocol", "name"], sort=False):
            row = {"Protocol": protocol, "Model": name, **self._format_score(results, "Appliance F1", "appliance_f1")}
            for appliance in self.appliances:
                details = self._get_appliance_details(results, appliance)
                if len(details):
                    row[f"F1 {appliance}" if details["counted"].all() else f"F1 {appliance} *"] = details["f1"].mean()
            rows.append(row)
        note = (
            "Windows are cut at fixed clock times. * Excluded from the mean: on in fewer than 30 training or test "
            "windows, or in 99% of them. Intervals are from a block bootstrap over the windows."
        )
        return Table("blind", "Which appliances were used in a window of mains", pd.DataFrame(rows), note)

    @property
    def has_ensemble(self) -> bool:
        return self.headline_results is not self.selected_results

    def _list_headline_rows(self, include_selected: bool) -> list[_Row]:
        if not self.baselines:
            return []
        user_results = select_ranked_results(
            self.results[self.results["backbone"].notna() & self.results["head"].isna()]
        )
        models = [
            (self.headline_name, self.headline_results),
            *user_results.groupby("name", sort=False),
            *self.baselines,
        ]
        if include_selected and self.has_ensemble:
            models.insert(1, (self._get_name(self.selected_results), self.selected_results))
        return [
            {"Protocol": self.protocol, "Model": name, "Metric": "accuracy", **self._format_score(results, "Score")}
            for name, results in models
        ]

    def build_headline_table(self) -> Table:
        protocols = set(self.sweep.results["protocol"])
        builders = [_CnnTableBuilder(self.sweep, protocol) for protocol in SUBMETER_PROTOCOLS if protocol in protocols]
        # If one protocol ran only the selected configuration, the others show that configuration too.
        include_selected = not all(builder.has_ensemble for builder in builders)
        rows = [row for builder in builders for row in builder._list_headline_rows(include_selected)]
        if self.protocol == "paper" and rows:
            rows[0]["Published"] = PUBLISHED["table5"]["The paper"]
        for (protocol, name), results in self.blind_results.groupby(["protocol", "name"], sort=False):
            score = self._format_score(results, "Score", "appliance_f1")
            rows.append({"Protocol": protocol, "Model": name, "Metric": "appliance F1", **score})
        return Table("summary", format_headline_title(protocols), pd.DataFrame(rows), describe_protocols(protocols))


def _list_assumptions(metadata: CnnMetadata, results: pd.DataFrame) -> list[str]:
    assumptions = list(ASSUMPTIONS)
    for backbone, identity in metadata["weights"].items():
        assumptions.append(f"The weights of {backbone}: {identity}.")
    for name, rows in results.dropna(subset="voting").groupby("ensemble"):
        if str(name).startswith("best"):
            assumptions.append(f"The members of “{name}”: {rows['members'].iloc[0]}.")
    return assumptions


def build_report(sweep: SweepDirectory) -> Report:
    """Build the report of a stored `cnn-grid` sweep."""
    metadata = cast(CnnMetadata, sweep.study_metadata)
    protocols = set(sweep.results["protocol"])
    builder = _CnnTableBuilder(sweep, next((name for name in SUBMETER_PROTOCOLS if name in protocols), "equal"))
    runs, matched_runs, equal_runs = (sweep.read_detail(name) for name in ("runs", "runs-matched", "runs-equal"))
    headline = builder.build_headline_table()
    idle_notes = describe_idle_thresholds(runs if len(runs) else equal_runs)
    findings = [
        *describe_scores(headline.frame),
        *describe_selection(builder.results, sweep.config["seeds"]),
        *describe_data(sweep, builder.published_types),
        *idle_notes,
    ]
    ranking_title = "Paired tests between the models on fixed clock windows"
    tables = [
        builder.build_table2(),
        builder.build_table3(),
        builder.build_table4(),
        builder.build_table5(),
        builder.build_blind_table(),
        Table("runs", "On-time and run lengths", runs, "".join(idle_notes), show_in_terminal=False),
        Table("runs-matched", "The test runs under “matched”", matched_runs, OVERLAP_NOTE, show_in_terminal=False),
        Table("runs-equal", "The runs under “equal”", equal_runs, OVERLAP_NOTE, show_in_terminal=False),
        build_ranking_table("ranking", ranking_title, builder.blind_results, builder.bootstrap_samples, False),
    ]
    return Report(
        "Which appliance an image of the mains shows",
        findings,
        headline,
        tables,
        build_cnn_figures(sweep, builder.results, builder.headline_results),
        {"Assumptions": _list_assumptions(metadata, builder.results), "Data": metadata["spans"]},
    )
