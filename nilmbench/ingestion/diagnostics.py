"""Ambiguities in a source, which only the user can resolve."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from nilmbench.core.errors import NilmbenchError


class Placeholder(NamedTuple):
    """An option whose value the user must supply. It never holds a suggested value."""

    option: str  # a field of `ReaderConfig`. Empty if the user must also choose the option
    value: str  # such as "UNIT", displayed as <UNIT>
    meter: str = ""


ANY_OPTION = Placeholder("", "OPTION")


@dataclass(frozen=True)
class ValidationIssue:
    """One ambiguity in a source, with the options that resolve it."""

    text: str  # the cause, the evidence for each answer, and the options that resolve it
    placeholders: Sequence[Placeholder] = ()  # empty if no option resolves it


class AmbiguousInputError(NilmbenchError):
    """Raised with one or more `ValidationIssue` arguments."""

    @property
    def issues(self) -> list[ValidationIssue]:
        """The issues that the error was raised with."""
        # Ray wraps a worker's exception in its own.
        return list(getattr(self, "cause", self).args)

    def __str__(self) -> str:
        return "\n".join(issue.text for issue in self.issues)
