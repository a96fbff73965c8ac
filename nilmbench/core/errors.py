"""The exception for user errors, which the command line prints without a traceback."""

import difflib
import sys
from collections.abc import Iterable


class NilmbenchError(Exception):
    """An error that the user can fix. The message names the cause and the fix."""


def build_unknown_name_error(description: str, value: object, choices: Iterable[object]) -> NilmbenchError:
    """Return the error "Unknown `description` '`value`'", with the closest match and all of `choices`."""
    names = {str(choice).casefold(): str(choice) for choice in choices}
    matches = difflib.get_close_matches(str(value).casefold(), names, n=1)
    hint = f" Did you mean '{names[matches[0]]}'?" if matches else ""
    return NilmbenchError(f"Unknown {description} '{value}'.{hint} Available: {', '.join(names.values()) or 'none'}.")


def check_platform() -> None:
    """Raise NilmbenchError on native Windows, which lacks the file locks and signals that nilmbench uses."""
    if sys.platform == "win32":
        raise NilmbenchError("nilmbench runs on Linux, macOS or WSL, not on native Windows.")
