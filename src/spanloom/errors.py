"""Errors that are shown to the user as a message without a traceback, and helpers for writing such messages."""

import difflib
from collections.abc import Iterable
from typing import Any


class SpanloomError(Exception):
    """A failure that its message fully explains."""

    exit_code = 1


class InputError(SpanloomError):
    """A recipe, an argument or a file is invalid."""

    exit_code = 2


class SettingError(InputError):
    """One key of the recipe is invalid. A caller that has the recipe can add the key's file and line."""

    def __init__(self, key: str, problem: str) -> None:
        super().__init__(f"{key}: {problem}")
        self.key = key
        self.problem = problem


class Stopped(SpanloomError):
    """The run was asked to stop. Running the same command resumes it."""

    exit_code = 75


class SweepFailed(SpanloomError):
    """Some members of a sweep failed. `results` holds the results of the others."""

    def __init__(self, failures: dict[str, Exception], results: dict[str, Any]) -> None:
        summary = f"{len(failures)} of {len(results['members'])} members failed. Run the same command to retry them."
        super().__init__(summary + "".join(f"\n  {name}: {error}" for name, error in failures.items()))
        self.results = results
        self.exit_code = min(getattr(error, "exit_code", 1) for error in failures.values())


def suggest(name: str, known: Iterable[str], max_listed: int | None = 24) -> str:
    """Return a sentence that suggests the closest of the `known` names, or lists them if none is close.

    With `max_listed=None` all are listed, as suits a fixed set of names, such as a section's keys.
    """
    names = list(dict.fromkeys(known))
    by_casefold = {candidate.casefold(): candidate for candidate in names}
    if matches := difflib.get_close_matches(name.casefold()[:200], by_casefold, n=1):
        return f"Did you mean {by_casefold[matches[0]]!r}?"
    listed = names[:max_listed]
    ending = f", and {len(names) - len(listed):,} more." if len(names) > len(listed) else "."
    return f"Choose from: {', '.join(listed)}{ending}" if listed else ""


def quote(text: str, max_length: int = 60) -> str:
    """Shorten, escape and quote a user's text for a one-line message."""
    return repr(text if len(text) <= max_length else text[: max_length - 1] + "…")
