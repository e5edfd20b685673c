"""Exceptions that the command line turns into a message and an exit status, and their formatting."""

from collections.abc import Iterable
from difflib import get_close_matches


class InvalidInputError(Exception):
    """The user's input is invalid. The message names the cause; the exit status is 2."""


class MissingDataError(InvalidInputError):
    """A dataset's files were not found. A suite can be planned without them."""


class TrialError(Exception):
    """A trial cannot continue. The message explains why, so no traceback is shown."""


class DeviceFaultError(Exception):
    """This process's device state is unreliable. The trial may resume in another process."""


def suggest_name(name: str, known_names: Iterable[str]) -> str:
    """Return a sentence that suggests the closest of `known_names`, or lists all if none is close."""
    names = sorted(known_names)
    matches = get_close_matches(name.lower(), names, n=1)
    return f"Did you mean {matches[0]}?" if matches else f"Known: {', '.join(names) or 'none'}."


def format_list(items: list[str], max_count: int = 20) -> str:
    """Format the first `max_count` of `items` as indented lines, and count the rest."""
    remainder = [f"and {len(items) - max_count:,} more"] if len(items) > max_count else []
    return "".join(f"\n  {item}" for item in items[:max_count] + remainder)


def abbreviate_names(names: list[str], max_count: int = 24) -> str:
    """Join the first `max_count` of `names` with commas, and count the rest."""
    rest = f" and {len(names) - max_count:,} more" if len(names) > max_count else ""
    return ", ".join(names[:max_count]) + rest


def format_error(error: BaseException) -> str:
    """Return the first line of `error`, prefixed with its type unless it is a harness error."""
    lines = str(error).strip().splitlines()
    first_line = lines[0] if lines else ""
    if isinstance(error, InvalidInputError | TrialError | DeviceFaultError):
        return first_line
    return f"{type(error).__name__}: {first_line}".removesuffix(": ")
