"""Ranks the trained configurations and combines them into ensembles."""

import dataclasses
from collections.abc import Iterator, Sequence

import numpy as np

from nilmbench.benchmark.fit_predict import build_derived_result
from nilmbench.benchmark.trial_planner import CompletedRun, RunSpec
from nilmbench.core.yaml_io import load_builtin_config
from nilmbench.evaluation.uncertainty import compute_mcnemar_p
from nilmbench.execution.trial import build_failure
from nilmbench.studies.cnn_grid.models import GridPoint
from nilmbench.studies.cnn_grid.task import VALIDATION, ImageTask
from nilmbench.studies.cnn_grid.voting import compute_average_vote, compute_wecv_vote
from nilmbench.tasks.base import InputGetter

GRID_COLUMNS = ("backbone", "head", "optimizer", "learning_rate", "epochs")
# The study's result columns, with their values for a model to which they do not apply.
DEFAULT_COLUMNS = {
    **dict.fromkeys((*GRID_COLUMNS, "voting", "ensemble", "code")),
    "selected": False,
    "p_against_selected": np.nan,
}


def get_paper_code(point: GridPoint, epochs: int, is_repeat: bool) -> int | None:
    """Return the configuration's code in the paper's Table 2, or None."""
    published = load_builtin_config("published/cnn-grid")
    for code, model in published["models"].items():
        published_point = GridPoint(model["backbone"], model["head"], model["optimizer"], published["learning_rate"])
        if (point, epochs, is_repeat) == (published_point, model["epochs"], model.get("repeat", False)):
            return code
    return None


def format_member_codes(codes: Sequence[int]) -> str:
    """Return the name of the published ensemble whose members have `codes`."""
    return f"codes {', '.join(map(str, codes))}"


def _add_columns(completed_run: CompletedRun, **columns: object) -> CompletedRun:
    run = dataclasses.replace(completed_run.run, extra_columns={**completed_run.run.extra_columns, **columns})
    return dataclasses.replace(completed_run, run=run)


def add_selection_scores(members: Sequence[CompletedRun], task: ImageTask, get: InputGetter) -> list[CompletedRun]:
    """Return `members` with their validation and selection scores, and the first of `rank_grid` marked `selected`.

    The selection images are the validation runs at their own, half and double length. `p_against_selected` is a sign
    test over the validation runs, because the images of one run are not independent.
    """
    selection = task.to_tuning_task().build_class_scorer(get)
    run_count = len(task.build_folds(get)[0].validation)
    validation = dataclasses.replace(selection, parts=(VALIDATION,), classes=selection.classes[:run_count])
    scored = []
    for member in members:
        columns = {}
        for prefix, scorer in (("validation", validation), ("selection", selection)):
            columns[f"{prefix}_accuracy"] = columns[f"{prefix}_loss"] = np.nan
            if not member.error:
                predictions = member.prediction.get_predictions(scorer.parts)
                columns[f"{prefix}_accuracy"] = scorer.mask_correct(predictions).mean()
                columns[f"{prefix}_loss"] = scorer.compute_loss(predictions)
        scored.append(_add_columns(member, **columns))

    def count_correct_by_run(member: CompletedRun) -> np.ndarray:
        return (
            selection.mask_correct(member.prediction.get_predictions(selection.parts))
            .reshape(-1, run_count)
            .sum(axis=0)
        )

    ranked = rank_grid(scored)
    comparisons: dict[int, dict[str, object]] = {id(member): {"selected": True} for member in ranked[:1]}
    for member in ranked[1:]:
        difference = count_correct_by_run(ranked[0]) - count_correct_by_run(member)
        comparisons[id(member)] = {"p_against_selected": compute_mcnemar_p(difference > 0, difference < 0)}
    return [_add_columns(member, **comparisons.get(id(member), {})) for member in scored]


def rank_grid(members: Sequence[CompletedRun]) -> list[CompletedRun]:
    """Return the grid's successful members by descending selection accuracy, then ascending selection loss."""
    grid = [
        member
        for member in members
        if member.run.extra_columns["head"] is not None and member.run.split_seed is None and not member.error
    ]
    return sorted(
        grid,
        key=lambda member: (
            -member.run.extra_columns["selection_accuracy"],
            member.run.extra_columns["selection_loss"],
        ),
    )


def _list_ensembles(members: Sequence[CompletedRun]) -> list[tuple[str, str, list[CompletedRun]]]:
    """Return the name, voting rule and members of each ensemble."""
    ranked = rank_grid(members)
    ensembles = []
    for size in (3, 5):
        if size <= len(ranked):
            ensembles += [(f"best {size}", voting, ranked[:size]) for voting in ("average", "wecv")]
    members_by_code = {member.run.extra_columns["code"]: member for member in members}
    for published in load_builtin_config("published/cnn-grid")["ensembles"]:
        codes = published["codes"]
        if set(codes) <= set(members_by_code):
            ensembles.append(
                (format_member_codes(codes), published["voting"], [members_by_code[code] for code in codes])
            )
    return ensembles


def build_ensembles(
    members: Sequence[CompletedRun], baseline_run: RunSpec, wecv_centre: str, get: InputGetter
) -> Iterator[CompletedRun]:
    """Yield the best 3 and 5 `members` under both voting rules, and the paper's ensembles that the grid contains.

    `baseline_run` is the run of the trivial baseline on the same task, which serves as a template.
    """
    assert isinstance(baseline_run.task, ImageTask)
    scorer = baseline_run.task.build_class_scorer(get)
    [part] = scorer.parts
    ranked = rank_grid(members)
    model = dataclasses.replace(baseline_run.model, name="ensemble")
    for name, voting, voters in _list_ensembles(members):
        columns = DEFAULT_COLUMNS | {
            "test_set": baseline_run.extra_columns["test_set"],
            "voting": voting,
            "ensemble": name,
            "members": "; ".join(voter.run.name for voter in voters),
        }
        run = dataclasses.replace(baseline_run, model=model, name=f"{voting} of {name}", extra_columns=columns)
        if any(voter.error for voter in voters):
            yield CompletedRun(run, build_failure("A member failed."))
            continue
        probabilities = np.array([voter.prediction.get_predictions(scorer.parts)[part] for voter in voters])
        if voting == "average":
            predictions = {part: compute_average_vote(probabilities)}
        else:
            centre = 1 / probabilities.shape[2] if wecv_centre == "classes" else None
            predictions = {part: compute_wecv_vote(probabilities, centre)}
        # The test labels are used only for this paired test against the selected model.
        selected_predictions = ranked[0].prediction.get_predictions(scorer.parts)
        p_value = compute_mcnemar_p(scorer.mask_correct(predictions), scorer.mask_correct(selected_predictions))
        yield _add_columns(CompletedRun(run, build_derived_result(predictions)), p_against_best=p_value)
