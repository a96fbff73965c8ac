"""The contents of a sweep's provenance.json. The keys in `to_dict` and `from_dict` are the stored format."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Self

from nilmbench.execution.cache import JsonObject

FORMAT = 2


@dataclass(frozen=True)
class HouseProvenance:
    """One house that a sweep has read."""

    name: str  # as in "redd house 1"
    role: str  # as in "training" or "test"
    hash: str  # of its stored readings
    store: str  # path or URL, without credentials
    origin: str = ""
    summary: str = ""
    notes: Sequence[str] = ()

    def to_dict(self) -> dict[str, object]:
        """Return its entry in the `data` list of provenance.json."""
        return {
            "name": self.name,
            "origin": self.origin,
            "role": self.role,
            "hash": self.hash,
            "summary": self.summary,
            "notes": list(self.notes),
            "store": self.store,
        }

    @classmethod
    def from_dict(cls, entry: JsonObject) -> Self:
        """Parse the output of `to_dict`."""
        return cls(
            name=entry["name"],
            origin=entry["origin"],
            role=entry["role"],
            hash=entry["hash"],
            summary=entry["summary"],
            notes=entry["notes"],
            store=entry["store"],
        )


@dataclass(frozen=True)
class Provenance:
    """The data, code and versions that produced a sweep, and the files in its directory."""

    id: str  # a hash of the study, config, data and code
    study: str
    config: JsonObject  # as in config.yaml
    command: str = ""  # repeats the sweep
    parameter_columns: Sequence[str] = ()  # the result columns that MLflow gets as parameters
    is_simulated: bool = False
    houses: Sequence[HouseProvenance] = ()
    code_hash: str = ""
    versions: Mapping[str, str] = field(default_factory=dict)  # by library
    seconds: float | None = None  # wall-clock time until the last trial ended
    trial_results_hash: str = ""  # with `id`, it tells whether the directory is up to date
    hardware: Sequence[str] = ()
    created: str = ""  # ISO 8601, in UTC
    study_metadata: JsonObject = field(default_factory=dict)  # what the study's report needs beside its tables
    earlier_model_files: Sequence[str] = ()  # retained from an earlier sweep, because this one had failures
    files: Sequence[str] = ()  # relative paths, without provenance.json
    format: int = FORMAT

    def to_dict(self) -> dict[str, object]:
        """Return the contents of provenance.json."""
        return {
            "format": self.format,
            "id": self.id,
            "study": self.study,
            "config": self.config,
            "command": self.command,
            "parameters": list(self.parameter_columns),
            "simulated": self.is_simulated,
            "data": [house.to_dict() for house in self.houses],
            "code": self.code_hash,
            "versions": dict(self.versions),
            "seconds": self.seconds,
            "outcomes": self.trial_results_hash,
            "hardware": list(self.hardware),
            "created": self.created,
            "facts": self.study_metadata,
            "earlier_models": list(self.earlier_model_files),
            "files": list(self.files),
        }

    @classmethod
    def from_dict(cls, document: JsonObject) -> Self:
        """Parse a provenance.json of format 1 or 2.

        Raises:
            KeyError, TypeError, ValueError: If a required key is missing or has the wrong type.
        """
        return cls(
            format=document["format"],
            id=document["id"],
            study=document["study"],
            config=dict(document["config"]),
            command=document["command"],
            parameter_columns=document["parameters"],
            is_simulated=document["simulated"],
            houses=[HouseProvenance.from_dict(entry) for entry in document["data"]],
            code_hash=document.get("code", ""),
            versions=document["versions"],
            seconds=document.get("seconds"),
            trial_results_hash=document.get("outcomes", ""),
            hardware=document["hardware"],
            created=document["created"],
            study_metadata=document["facts"],
            earlier_model_files=document.get("earlier_models", []),
            files=[str(name) for name in document["files"]],
        )
