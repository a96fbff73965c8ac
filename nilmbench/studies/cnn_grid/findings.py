"""The text of the CNN study's report. It describes only the protocols that were run."""

from collections.abc import Collection
from typing import cast

import pandas as pd

from nilmbench.core.timestamps import SECOND, format_time_range, parse_time_range
from nilmbench.core.yaml_io import load_builtin_config
from nilmbench.reporting.elements import format_cell
from nilmbench.results.sweep_directory import SweepDirectory
from nilmbench.studies.cnn_grid.config import SUBMETER_PROTOCOLS
from nilmbench.studies.cnn_grid.metadata import CnnMetadata
from nilmbench.studies.data_differences import describe_data_differences

PUBLISHED = load_builtin_config("published/cnn-grid")
SIGNIFICANCE_LEVEL = 0.05
COVERAGE_TOLERANCE = 24 * 3600 * SECOND  # a shorter shortfall at either end of the dates is not reported
PROTOCOL_NOTES = {
    "paper": "cuts its images with the appliance's own submeter, which a deployed model lacks, into a fixed number "
    "of runs. Their density shows how long the appliance was on.",
    "matched": "trains on the paper's images, and cuts the test runs, with the submeter, to the length of the "
    "appliance's training runs.",
    "equal": "cuts with the submeter, and gives every image of every appliance the same number of readings.",
    "blind": "cuts windows at fixed clock times, and uses only the mains.",
    "blocked": "cross-validates windows of the mains alone within the training dates.",
    "transfer": "tests on windows of the mains alone in another house.",
}
SCORE_INTRODUCTIONS = {
    "paper": f"The paper ({PUBLISHED['reference']}) reports an accuracy of {PUBLISHED['table5']['The paper']}. "
    "Under its protocol here:",
    "matched": "With test runs as long as the training runs (“matched”), the accuracy is",
    "equal": "With the same number of readings in every image (“equal”), the accuracy is",
}


def format_headline_title(protocols: Collection[str]) -> str:
    """Return the title of the headline table for the `protocols` that were run."""
    subjects = []
    if "paper" in protocols:
        subjects += ["published", "reproduced"]
    if {"matched", "equal"} & set(protocols):
        subjects.append("at other run lengths")
    if set(protocols) - set(SUBMETER_PROTOCOLS):
        subjects.append("without the submeter")
    title = " and ".join(filter(None, (", ".join(subjects[:-1]), subjects[-1])))
    return f"Scores: {title}"


def describe_protocols(protocols: Collection[str]) -> str:
    """Return a sentence for each of `protocols`."""
    return " ".join(f"“{name}” {note}" for name, note in PROTOCOL_NOTES.items() if name in protocols)


def describe_scores(headline: pd.DataFrame) -> list[str]:
    """Return a sentence for each protocol of the `headline` table, with that table's rounding."""
    sentences = []
    scored = headline.assign(Score=pd.to_numeric(headline["Score"], errors="coerce")).dropna(subset="Score")
    for protocol, rows in scored.groupby("Protocol", sort=False):
        displayed = pd.concat([rows[:-2][:2], rows[-2:]])  # the two baselines come last
        scores = "; ".join(f"{format_cell(float(row.Score))} for {row.Model}" for row in displayed.itertuples())
        default_introduction = f"From the mains alone (“{protocol}”), the appliance F1 is"
        sentences.append(f"{SCORE_INTRODUCTIONS.get(protocol, default_introduction)} {scores}.")
    return sentences


def describe_selection_rule(results: pd.DataFrame) -> str:
    """Return how the sweep that has `results` ranked its configurations."""
    if "selection_accuracy" not in results:  # stored by release 0.2 or earlier
        return "Configurations are ranked by validation accuracy, then loss. No test image is used."
    return (
        "Configurations are ranked by accuracy, then loss, on the selection images: the validation runs at their own, "
        "half and double length. No test image is used."
    )


def describe_selection(results: pd.DataFrame, seeds: list[int]) -> list[str]:
    """Return a sentence on whether the selected configuration among one protocol's `results` beat the others."""
    grid = results[results["head"].notna() & results["error"].isna() & (results["seed"] == seeds[0])]
    if len(grid) < 2 or not grid["selected"].any():
        return []
    selected = grid[grid["selected"]].iloc[0]
    others = grid[~grid["selected"]]
    if "selection_accuracy" in grid:
        tied_count = (others["p_against_selected"] >= SIGNIFICANCE_LEVEL).sum()
        score_text = f"{format_cell(float(selected['selection_accuracy']))} on the selection images"
        criterion = f"sign test over the validation runs, at p < {SIGNIFICANCE_LEVEL}"
    else:
        tied_count = (others["validation_accuracy"] == selected["validation_accuracy"]).sum()
        score_text = f"{format_cell(float(selected['validation_accuracy']))} on the validation images"
        criterion = "by their accuracy"
    seed_label = f" for seed {seeds[0]}" if len(seeds) > 1 else ""
    sentence = f"The selected configuration{seed_label} is {selected['name']}, with {score_text}."
    if not tied_count:
        return [f"{sentence} They separate it from every other ({criterion})."]
    return [
        f"{sentence} They do not separate it from {tied_count} of the other {len(others)} ({criterion}), so none of "
        "these is known to be the best."
    ]


def describe_data(sweep: SweepDirectory, appliance_types: list[str]) -> list[str]:
    """Return sentences on the appliances, dates and mains that the data lacks, and on how it differs from the paper's.

    `appliance_types` has the paper's name of each studied appliance, or "" where the paper has none.
    """
    config = sweep.config
    metadata = cast(CnnMetadata, sweep.study_metadata)
    sentences = []
    missing_by_reason: dict[str, list[str]] = {}
    for name, reason in metadata.get("missing_appliances", {}).items():
        missing_by_reason.setdefault(reason, []).append(name)
    for reason, names in missing_by_reason.items():
        sentences.append(f"Left out of the paper's five appliances: {', '.join(names)} ({reason}).")
    for segment in metadata.get("coverage", []):
        requested = {"Training": config["train"], "Test": config["test"]}.get(segment["role"])
        if requested and all(requested):
            start, end = parse_time_range(*requested)
            first, last = segment["span"]
            if max(first - start, end - last) > COVERAGE_TOLERANCE:
                sentences.append(
                    f"The {segment['role'].lower()} readings cover only {format_time_range(first, last)} of the "
                    f"requested {requested[0]} to {requested[1]}."
                )
    differences = _list_differences(sweep, metadata, appliance_types)
    return sentences + describe_data_differences(sweep, "ukdale", differences)


def _list_differences(sweep: SweepDirectory, metadata: CnnMetadata, appliance_types: list[str]) -> list[str]:
    differences = []
    if sorted(appliance_types) != PUBLISHED["appliances"]:
        differences.append(f"the appliances {', '.join(sweep.config['appliances'])}")
    published_dates = [list(map(str, dates)) for dates in PUBLISHED["dates"]]
    if [sweep.config["train"], sweep.config["test"]] != published_dates:
        differences.append("other dates")
    if metadata["period"] != 6 * SECOND:
        differences.append(f"readings every {metadata['period'] / SECOND:g} s against 6 s")
    if any(segment["ac_type"] == "apparent" for segment in metadata.get("coverage", [])):
        differences.append(
            "apparent power as the mains, where we infer that the paper used the active power of mains.dat"
        )
    return differences


def describe_idle_thresholds(runs: pd.DataFrame) -> list[str]:
    """Return a sentence on the appliances in the table `runs` whose on-threshold is above 0 W, if there are any."""
    phrases = [
        f"{row['Appliance']} above {row['On above (W)']:g} W "
        f"(on {row['On (%)']:.1f}% of the time, against {row['Above 0 W (%)']:.1f}%)"
        for row in runs.to_dict("records")
        if row["Part"] == "training" and row["On above (W)"] > 0
    ]
    if not phrases:
        return []
    return [
        "The paper counts any power above 0 W as on. These appliances idle above 0 W, so they have higher "
        f"thresholds: {', '.join(phrases)}."
    ]
