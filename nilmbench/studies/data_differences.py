"""Describes how the data of a sweep differs from the data of the paper that it reproduces."""

from collections.abc import Sequence
from typing import TypedDict

from nilmbench.core.yaml_io import load_builtin_config
from nilmbench.results.sweep_directory import SweepDirectory


class PaperStudyMetadata(TypedDict):
    """The stored metadata that every reproduction of a paper has."""

    house: list[str | int | None]  # the public dataset's family and house number
    mains_differ: list[str]  # warnings about mains of different AC types


def describe_data_differences(sweep: SweepDirectory, family: str, differences: Sequence[str]) -> list[str]:
    """Return a sentence listing the deviations from the paper's data, if any, and the warnings about the mains.

    Args:
        sweep: A sweep with `PaperStudyMetadata`.
        family: The public dataset whose House 1 the paper used.
        differences: A phrase for each deviation other than the house.
    """
    if sweep.study_metadata["house"] != [family, 1] or sweep.provenance.is_simulated:
        dataset_title = load_builtin_config("datasets")[family]["title"]
        differences = [f"{sweep.provenance.houses[0].origin} against {dataset_title} House 1", *differences]
    sentences = []
    if differences:
        sentences.append(f"This data differs from the paper's, so the scores need not agree: {'; '.join(differences)}.")
    return sentences + sweep.study_metadata["mains_differ"]
