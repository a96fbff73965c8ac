"""The OPM study's report, with the paper's Tables 1 and 3 to 9."""

import math

import numpy as np
import pandas as pd

from nilmbench.reporting.elements import FAILED, Report, Table
from nilmbench.reporting.result_tables import build_ranking_table, compute_mean_score, filter_rows
from nilmbench.results.sweep_directory import SweepDirectory
from nilmbench.studies.redd_opm.config import BASELINE_MODEL, TIME_ORDERED_PROTOCOLS
from nilmbench.studies.redd_opm.figures import build_opm_figures
from nilmbench.studies.redd_opm.findings import build_notes, list_findings
from nilmbench.studies.redd_opm.result_view import (
    PUBLISHED,
    ReferenceVariant,
    ResultView,
    get_published_macro_f1,
    get_published_value,
)
from nilmbench.studies.redd_opm.steps import build_steps_table, compute_steps
from nilmbench.studies.redd_opm.submeter_statistics import TABLE1_NOTE, build_table1_frame

# These three are in the order of the values in conf/published/redd-opm.yaml.
MACRO_COLUMNS = {"precision": "macro_precision", "recall": "macro_recall", "F1": "macro_f1"}
REFERENCE_VARIANTS: tuple[ReferenceVariant, ...] = ("baseline", "no windows")
TABLE6_COLUMNS = (  # title, column of the results, title of the published value
    ("Accuracy", "accuracy", "Published accuracy"),
    ("Macro precision", "macro_precision", "Published precision"),
    ("Weighted F1", "weighted_f1", "Published F1"),
)
MIN_TIMED_SECONDS = 0.02
IMPLEMENTATION_TITLES = {"sklearn": "scikit-learn", "nilmbench": "nilmbench", "own": "your own"}


def build_report(sweep: SweepDirectory) -> Report:
    """Build the report of a stored `redd-opm` sweep."""
    view = ResultView(sweep)
    results = filter_rows(sweep.results, window=view.window)
    is_headline = (results["threshold"] == view.threshold) | results["model"].isin(view.contextual_models)
    ranked_results = results[is_headline & results["protocol"].isin([view.protocol, *TIME_ORDERED_PROTOCOLS])]
    classifier_results = filter_rows(results[results["model"].isin(view.models)], threshold=view.threshold)
    step_summary = compute_steps(classifier_results, view.window, view.threshold)
    ranking_title = "Appliance F1 with intervals and paired tests"
    tables = [
        _build_summary_table(view),
        build_ranking_table("ranking", ranking_title, ranked_results, sweep.read_detail("draws"), False),
        _build_table1(view),
        _build_table3(view),
        _build_table4(view),
        _build_table5(view),
        _build_table6(view),
        _build_table7(view),
        _build_table8(view),
        _build_table9(view),
    ]
    return Report(
        "Which appliances are on: power windows and thresholds",
        list_findings(view, step_summary),
        build_steps_table(step_summary),
        tables,
        build_opm_figures(sweep, view.protocol, view.models[:-1]),
        build_notes(view),
    )


def _compute_mean_count(rows: pd.DataFrame, column: str) -> float | str:
    mean = compute_mean_score(rows, column)
    return mean if isinstance(mean, str) or not math.isfinite(mean) else round(mean)


def _build_summary_table(view: ResultView) -> Table:
    rows = []
    for model in view.all_models:
        row = {"Model": model, "Published macro F1": get_published_macro_f1(model, view.window)}
        for protocol in view.protocols:
            row[f"Macro F1, {protocol}"] = compute_mean_score(view.get_rows(model, protocol), "macro_f1")
        for protocol in view.protocols:
            if protocol in (view.protocol, *TIME_ORDERED_PROTOCOLS):
                row[f"Appliance F1, {protocol}"] = compute_mean_score(view.get_rows(model, protocol), "appliance_f1")
        rows.append(row)
    title = f"Published, reproduced and on unseen data: {view.variant}"
    return Table("summary", title, pd.DataFrame(rows), _format_summary_note(view))


def _format_summary_note(view: ResultView) -> str:
    sentences = ["Macro F1 is over combinations of appliances; appliance F1 is the mean F1 of each appliance being on."]
    if view.held_out_protocol and "unseen_share" in view.results:
        baseline_rows = view.get_rows(BASELINE_MODEL, view.held_out_protocol)
        unseen_fraction, ceiling = baseline_rows[["unseen_share", "macro_f1_ceiling"]].mean()
        sentences.append(
            f"Under {view.held_out_protocol}, {unseen_fraction:.1%} of the test rows have a class that is absent from "
            f"training, which limits a perfect classifier of combinations to a macro F1 of {ceiling:.2f}."
        )
    for protocol in view.protocols:
        sentences += list(view.get_rows(BASELINE_MODEL, protocol)["remark"].dropna()[:1])
    sentences.append(f"“{BASELINE_MODEL}” is the trivial baseline.")
    return " ".join(dict.fromkeys(sentences))


def _build_table1(view: ResultView) -> Table:
    """Return an empty table for a sweep that was stored without the statistics."""
    frame = build_table1_frame(view.metadata.get("table1", {}), view.metadata["house"] == ["redd", 1])
    return Table("table1", "Table 1. Appliance parameters", frame, TABLE1_NOTE)


def _build_table3(view: ResultView) -> Table:
    lower, upper = np.array(view.metadata["windows"], float).T
    is_exclusive = np.isin(view.metadata["appliances"], view.metadata.get("exclusive_windows", []))
    columns = {
        "Channel": view.metadata["numbers"],
        "Appliance": view.metadata["appliances"],
        "Lower (W)": np.where(is_exclusive, lower.round(), lower),
        "Upper (W)": np.where(is_exclusive, upper.round(), upper),
        "Bounds": np.where(is_exclusive, "excluded", "included"),
    }
    note = "To change the windows, edit windows.yaml and pass it to --study."
    return Table("table3", "Table 3. The power windows used", pd.DataFrame(columns), note, show_in_terminal=False)


def _build_table4(view: ResultView) -> Table:
    opm = round(view.threshold / view.metadata["rows"] * 1e6)
    other_protocols = [protocol for protocol in view.protocols if protocol != view.protocol]
    rows = []
    for model in view.models:
        for window in sorted(view.sweep.config["window"]):
            results = view.get_rows(model, window=window)
            row = {"Algorithm": model, "Power window": window, "OPM": opm}
            for index, (name, column) in enumerate(MACRO_COLUMNS.items()):
                row[f"Macro {name}"] = compute_mean_score(results, column)
                row[f"Published {name}"] = get_published_value("table4", model, int(window), index)
            for protocol in other_protocols:
                row[f"Macro F1, {protocol}"] = compute_mean_score(view.get_rows(model, protocol, window), "macro_f1")
            row["Training rows"] = _compute_mean_count(results, "train_rows")
            row["Test rows"] = _compute_mean_count(results, "test_rows")
            rows.append(row)
    note = "Published: OPM 123, with {:,} training and {:,} test rows without windows, and {:,} and {:,} with them."
    title = f"Table 4. Scores at threshold {view.threshold}, protocol {view.protocol}"
    return Table("table4", title, pd.DataFrame(rows), note.format(*np.ravel(PUBLISHED["table4_rows"])))


def _build_table5(view: ResultView) -> Table:
    rows = []
    for model in view.models:
        for reference_index, reference in enumerate(REFERENCE_VARIANTS):
            row = {"Algorithm": model, "Against": reference}
            for metric_index, (name, column) in enumerate(MACRO_COLUMNS.items()):
                row[f"Macro {name} (%)"] = view.compute_change(model, column, reference)
                row[f"Published {name} (%)"] = get_published_value("table5", model, reference_index, metric_index)
            rows.append(row)
    note = (
        "The baseline has neither windows nor a threshold; “no windows” has only the threshold. Blank: not run. "
        "On the original REDD House 1, the published gains imply a baseline near the scores at threshold 5."
    )
    return Table("table5", f"Table 5. Gain from windows with threshold {view.threshold}", pd.DataFrame(rows), note)


def _compute_appliance_means(view: ResultView, protocols: list[str]) -> dict[tuple[str, str, str], dict]:
    """Return the mean of each score over seeds, by model, protocol and appliance."""
    details = view.sweep.read_detail("appliances")
    if details.empty:
        return {}
    means = {}
    for model in view.all_models:
        for protocol in protocols:
            rows = details[details["id"].isin(view.get_rows(model, protocol)["id"])]
            for appliance, scores in rows.groupby("appliance").mean(numeric_only=True).to_dict("index").items():
                means[model, protocol, str(appliance)] = scores
    return means


def _build_table6(view: ResultView) -> Table:
    protocols = list(dict.fromkeys([view.protocol, view.held_out_protocol or view.protocol]))
    means = _compute_appliance_means(view, protocols)
    rows = []
    for appliance, appliance_type in zip(view.metadata["appliances"], view.metadata["types"], strict=True):
        for model in view.all_models:
            scores_by_protocol = {
                protocol: means.get((model, protocol, appliance_type if protocol == "transfer" else appliance), {})
                for protocol in protocols
            }
            missing_value = FAILED if view.get_rows(model)["error"].notna().any() else np.nan
            row = {"Appliance": appliance, "Algorithm": model}
            for index, (title, column, published_title) in enumerate(TABLE6_COLUMNS):
                row[title] = scores_by_protocol[view.protocol].get(column, missing_value)
                row[published_title] = get_published_value("table6", appliance_type, model, index)
            for protocol, scores in scores_by_protocol.items():
                row[f"F1 of on, {protocol}"] = scores["f1"] if scores.get("on_share") else np.nan
            rows.append(row)
    note = (
        "The paper names five appliance types but no channel, so its values are repeated for every channel of that "
        "type. Its values for LDA and NB are consistent with a binary classifier for each appliance; here the states "
        "are decoded from the predicted class. F1 of on is blank for an appliance that is never on."
    )
    title = f"Table 6. Each appliance's state, with {view.variant}"
    frame = pd.DataFrame(rows)
    best_model = view.rank_models("macro_f1", view.protocol, view.models).index[:1]
    summary_note = f"Only the best model is shown; tables/table6.csv has all models. {note}"
    summary_table = Table("table6", title, frame[frame["Algorithm"].isin(best_model)], summary_note)
    return Table("table6", title, frame, note, summary_table=summary_table)


def _compute_decreases(view: ResultView, model: str, column: str, table: str, *keys: str) -> dict[str, float | str]:
    row = {}
    for index, reference in enumerate(REFERENCE_VARIANTS):
        row[f"Against {reference} (%)"] = view.compute_change(model, column, reference, sign=-1)
        row[f"Published, {reference} (%)"] = get_published_value(table, *keys, index)
    return row


def _build_table7(view: ResultView) -> Table:
    rows = []
    for model in view.models:
        row = {
            "Algorithm": model,
            "Implementation": IMPLEMENTATION_TITLES[filter_rows(view.results, model=model)["implementation"].iloc[0]],
            "CPU seconds": compute_mean_score(view.get_rows(model), "seconds"),
            **_compute_decreases(view, model, "seconds", "table7", model),
        }
        for reference in REFERENCE_VARIANTS:
            reference_seconds = compute_mean_score(view.get_reference_rows(model, reference), "seconds")
            if not isinstance(reference_seconds, str) and reference_seconds < MIN_TIMED_SECONDS:
                row[f"Against {reference} (%)"] = np.nan
        rows.append(row)
    note = (
        f"Fit plus predict, timed once per seed. A decrease is blank if its reference time is under "
        f"{MIN_TIMED_SECONDS} s, which is mostly noise. Built-in models predict each distinct row once, and the trees "
        "merge equal rows into one weighted row."
    )
    processors = filter_rows(view.results, protocol=view.protocol)["hardware"].dropna().unique()
    if len(processors) > 1:
        note = f"NOT COMPARABLE: these times come from different processors ({', '.join(processors)}). {note}"
    return Table("table7", "Table 7. Decrease in processing time", pd.DataFrame(rows), note)


def _build_table8(view: ResultView) -> Table:
    # All models have the same classes, and the baseline cannot fail.
    row = {"Algorithm": "all", "Classes": _compute_mean_count(view.get_rows(BASELINE_MODEL), "classes")}
    frame = pd.DataFrame([row | _compute_decreases(view, BASELINE_MODEL, "classes", "table8")])
    note = "On the original REDD House 1, the published values fit if the counts with and without windows are swapped."
    return Table("table8", "Table 8. Decrease in classes", frame, note)


def _build_table9(view: ResultView) -> Table:
    rows = [
        {"Work": work, "Published accuracy": accuracy, "Published precision": precision, "Published F1": f1}
        for work, (accuracy, precision, f1) in PUBLISHED["table9"].items()
    ]
    entries = []
    for protocol in view.protocols:
        entries += [(model, protocol) for model in view.rank_models("macro_f1", protocol, view.all_models).index[:1]]
    entries.append((BASELINE_MODEL, view.protocol))
    columns = {"Accuracy": "accuracy", "Precision": "macro_precision", "F1": "macro_f1"}
    for model, protocol in dict.fromkeys(entries):
        results = view.get_rows(model, protocol)
        scores = {title: compute_mean_score(results, column) for title, column in columns.items()}
        rows.append({"Work": f"Ours: {model}, {protocol}", **scores})
    note = (
        "The published works differ from each other and from this sweep in data, task and protocol, so the table is "
        "not a ranking. References are numbered as in the paper."
    )
    return Table("table9", "Table 9. Comparison with other work", pd.DataFrame(rows), note)
