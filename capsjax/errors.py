"""The exceptions for errors that the caller can fix."""

import difflib
from collections.abc import Iterable

__all__ = ["CapsjaxError"]


class CapsjaxError(ValueError):
    """Bad input: a config, a file or a run folder. The command line shows only its message."""


class NotApplicable(CapsjaxError):
    """A figure or table has no meaning for this run. A report prints the message in its place."""


def unknown(what: str, given: object, choices: Iterable[str]) -> CapsjaxError:
    """The error for a name outside `choices`, which points to the nearest of them."""
    choices = list(choices)
    nearest = difflib.get_close_matches(str(given), choices, n=1, cutoff=0.5)
    hint = f" Did you mean {nearest[0]!r}?" if nearest else ""
    # A long list buries a good guess.
    listed = f" Choose from: {', '.join(choices)}." if len(choices) <= 12 or not nearest else ""
    return CapsjaxError(f"Unknown {what} {given!r}.{hint}{listed if choices else ''}")


def first_few(names: Iterable[object], limit: int = 5) -> str:
    """The first few names, and how many more there are."""
    names = list(names)
    more = f" and {len(names) - limit:,} more" if len(names) > limit else ""
    return ", ".join(map(str, names[:limit])) + more
