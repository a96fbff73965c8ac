"""The text of the OPM study's report: findings, assumptions and a description of the data."""

from nilmbench.studies.data_differences import describe_data_differences
from nilmbench.studies.redd_opm.config import PAPER
from nilmbench.studies.redd_opm.result_view import PUBLISHED, ResultView, get_published_macro_f1
from nilmbench.studies.redd_opm.steps import PUBLISHED_MODEL, STEP_DESCRIPTIONS, StepSummary

PROTOCOL_NOTES = {
    "paper": "drops the rare classes, then shuffles the rows and tests on 20% of them. Adjacent rows can fall into "
    "both the training and the test set.",
    "paper-no-time": "is the same split, without the timestamp as a feature.",
    "shuffled": "shuffles in the same way, but drops no test row.",
    "chronological": "trains on the first 80% of the rows and tests on all remaining rows.",
    "blocked": "cross-validates over time blocks of the first 80%, separated by a gap, and never scores the last 20%.",
    "transfer": "trains on whole houses and tests on a different house.",
}
ASSUMPTIONS = [
    f"Published values are from: {PUBLISHED['citation']}.",
    "A class is the set of appliances that are on: above 0 W without windows, and inside the window with them.",
    "The features are the mains channels, never a submeter. “context” also reads the mains before and after each row.",
]
TIMESTAMP_INFERENCE = (
    "The paper does not list its features. We infer that the timestamp was one, because only with it do the scores on "
    "the original REDD House 1 agree with its Table 4. Under a shuffled split, the timestamp lets a model look up a "
    "test row's neighbours in time."
)


def list_findings(view: ResultView, summary: StepSummary) -> list[str]:
    """Return the report's opening paragraphs."""
    findings = []
    features = view.sweep.config["features"]
    if summary.scored_steps:
        scores = "; ".join(f"{step.macro_f1:.2f} {step.description}" for step in summary.scored_steps)
        findings.append(
            f"The paper reports a macro F1 of {summary.published_macro_f1:.2f} for {summary.published_model}. "
            f"Here {summary.model} scores {scores}."
        )
    if features == "auto" and view.uses_timestamp:
        findings.append(TIMESTAMP_INFERENCE)
    findings += _describe_best_models(view)
    findings += describe_data_differences(view.sweep, "redd", _list_size_differences(view))
    findings += _describe_single_mains_limit(view)
    if features == "mains+time":
        findings.append(
            "The timestamp is a feature here, so under a shuffled split a model can memorise the test rows."
        )
    elif view.protocol == PAPER and not view.uses_timestamp:
        findings.append("The paper's scores require the timestamp as a feature, which `features: mains` excludes.")
    return findings


def _describe_best_models(view: ResultView) -> list[str]:
    if not view.held_out_protocol:
        return []
    ranking = view.rank_models("appliance_f1", view.held_out_protocol, view.all_models)
    if ranking.empty:
        return []
    scores = ", then ".join(f"{model} {score:.2f}" for model, score in ranking.iloc[:3].items())
    return [f"Best models: {STEP_DESCRIPTIONS[view.held_out_protocol]}, the highest appliance F1 is {scores}."]


def _list_size_differences(view: ResultView) -> list[str]:
    sizes = [
        ("rows", view.metadata["rows"], PUBLISHED["rows"]),
        ("mains channels", len(view.metadata["mains"]), PUBLISHED["mains"]),
        ("submeters", len(view.metadata["appliances"]), PUBLISHED["submeters"]),
        ("threshold", view.threshold, PUBLISHED["threshold"]),
    ]
    return [f"{name} {actual:,} against {published:,}" for name, actual, published in sizes if actual != published]


def _describe_single_mains_limit(view: ResultView) -> list[str]:
    """Report when a single mains channel makes the published score unreachable, whatever else differs."""
    separability = view.metadata.get("separation")
    has_single_feature = len(view.metadata["mains"]) == 1 and not view.uses_timestamp
    if not separability or not has_single_feature:
        return []
    if separability["macro_f1"] >= get_published_macro_f1(PUBLISHED_MODEL, view.window):
        return []
    return [
        "The decisive difference is the mains. The paper has a meter on each of two legs, and this house has one "
        f"mains channel. Its {view.metadata['rows']:,} rows contain only {separability['readings']:,} distinct "
        "readings, and different classes share them: even a lookup table that maps each reading to its most frequent "
        f"class, built from the test rows too, has a macro F1 of {separability['macro_f1']:.2f}."
    ]


def build_notes(view: ResultView) -> dict[str, list[str]]:
    """Return the report's closing paragraphs by heading."""
    protocol_notes = [f"“{name}” {PROTOCOL_NOTES[name]}" for name in view.protocols]
    return {"Assumptions": ASSUMPTIONS + protocol_notes, "Data": _describe_data(view)}


def _describe_data(view: ResultView) -> list[str]:
    metadata = view.metadata
    sampling = "at the timestamps that all channels share"
    if metadata["grid"]:
        sampling = f"on a grid of {metadata['grid'] / 1e9:g} s"
    paragraphs = [
        f"{metadata['rows']:,} rows {sampling}, {metadata['span']} UTC. Mains: {', '.join(metadata['mains'])}. "
        f"{metadata['dropped']:,} rows with mains lacked a submeter reading and were dropped."
    ]
    if metadata["left_out"]:
        coverage = ", ".join(f"{name} ({fraction:.0%})" for name, fraction in metadata["left_out"].items())
        paragraphs.append(f"Left out because they cover too little of the mains' time range: {coverage}.")
    if metadata["without_window"]:
        lower_bound = view.sweep.config["default_window"][0]
        paragraphs.append(
            f"Labelled with `default_window` (on from {lower_bound:g} W): {', '.join(metadata['without_window'])}."
        )
    if transfer := metadata.get("transfer"):
        paragraphs.append(
            f"“transfer” compares appliance types ({', '.join(transfer['appliances'])}) on a grid of "
            f"{transfer['period'] / 1e9:g} s."
        )
    return paragraphs
