"""Converts a sweep of an earlier format in memory. Its directory is not modified."""

import dataclasses
from pathlib import Path

import numpy as np
import pandas as pd

from nilmbench.core.errors import NilmbenchError
from nilmbench.core.timestamps import SECOND, parse_duration
from nilmbench.evaluation.metrics import compute_skill
from nilmbench.evaluation.scorers import count_scored_rows
from nilmbench.results.sweep_directory import SweepDirectory
from nilmbench.tasks.disaggregation import hash_test_set


def read_sweep(directory: Path) -> SweepDirectory:
    """Return the sweep in `directory`, with the columns, tables and metadata of the current format.

    Raises:
        NilmbenchError: If `directory` holds no sweep, a damaged one, or one of a later format.
    """
    sweep = SweepDirectory.read(directory)
    return _migrate_format_1(sweep) if sweep.provenance.format == 1 else sweep


@dataclasses.dataclass(frozen=True)
class _MigratedSweep(SweepDirectory):
    added_details: dict[str, pd.DataFrame] = dataclasses.field(default_factory=dict)  # tables that the directory lacks

    def read_detail(self, name: str) -> pd.DataFrame:
        return self.added_details[name] if name in self.added_details else super().read_detail(name)


def _migrate_format_1(sweep: SweepDirectory) -> SweepDirectory:
    """Scores are unchanged. Format 1 did not validate grids, so all their points are ranked."""
    provenance = sweep.provenance
    default_metadata: dict[str, object] = {"metrics": [], "unsaved": {}, "left_out": [], "mains_differ": []}
    provenance = dataclasses.replace(provenance, study_metadata=default_metadata | provenance.study_metadata)
    results = sweep.results.assign(grid=None, chosen=True, validation=np.nan, trained=None, remark=None)
    test_houses = [provenance.houses[-1 if protocol == "transfer" else 0].name for protocol in results["protocol"]]
    results["dataset"] = [name.rpartition(" house ")[0] for name in test_houses]
    results["house"] = [int(name.rpartition(" house ")[2]) for name in test_houses]
    added_details = {}
    if provenance.study == "disaggregate":
        results, added_details["draws-skill"] = _add_leaderboard_columns(sweep, results)
    return _MigratedSweep(sweep.path, provenance, results, added_details)


def _add_leaderboard_columns(sweep: SweepDirectory, results: pd.DataFrame) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Return `results` with the columns that follow from the stored ground truth, and skill's bootstrap samples."""
    mae_samples = sweep.read_detail("draws")
    skill_samples: dict[str, np.ndarray] = {}
    groups = []
    for (protocol, appliance), rows in results.groupby(["protocol", "appliance"], sort=False):
        y_true = _read_ground_truth(sweep, str(protocol), str(appliance))
        zero_mae = float(np.nanmean(np.abs(y_true), dtype=float)) or np.nan
        skill_samples |= _compute_skill_samples(rows[rows["error"].isna()], mae_samples)
        row_counts = count_scored_rows(y_true, rows["on_watts"].iloc[0])
        group = rows.assign(**row_counts, skill=1 - rows["mae"] / zero_mae, board=protocol)
        group["predictions"] = [f"predictions/{protocol}-seed{seed}.parquet" for seed in rows["seed"]]
        group["test_set"] = hash_test_set(rows["test_set"].iloc[0], str(appliance))
        if not row_counts["on_rows"]:  # format 1 stored these undefined scores as 0
            group[["precision", "recall", "f1", "mcc"]] = np.nan
        groups.append(group)
    period_seconds = parse_duration(sweep.config["period"]) / SECOND
    return pd.concat(groups).sort_index().assign(period=period_seconds), pd.DataFrame(skill_samples)


def _read_ground_truth(sweep: SweepDirectory, protocol: str, appliance: str) -> np.ndarray:
    path = sweep.path / "predictions" / f"{protocol}-seed{sweep.config['seeds'][0]}.parquet"
    try:
        return pd.read_parquet(path, columns=[f"truth: {appliance}"]).iloc[:, 0].to_numpy()
    except (OSError, ValueError) as error:
        raise NilmbenchError(f"Cannot read {path}, which the report needs: {error}") from None


def _compute_skill_samples(rows: pd.DataFrame, mae_samples: pd.DataFrame) -> dict[str, np.ndarray]:
    """Return them by result id, relative to the `zero` model. Without that model there are none."""
    baseline_ids = rows["id"][rows["model"] == "zero"]
    if baseline_ids.empty:
        return {}
    errors = {
        result_id: np.r_[mae, mae_samples[result_id]] for result_id, mae in zip(rows["id"], rows["mae"], strict=True)
    }
    baseline_errors = errors[baseline_ids.iloc[0]]
    return {result_id: compute_skill(values, baseline_errors)[1:] for result_id, values in errors.items()}
