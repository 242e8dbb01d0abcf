"""The error for a question that has no answer."""

from capsjax.errors import CapsjaxError


class NotApplicable(CapsjaxError):
    """A figure or table has no meaning for this run. A report prints the message in its place."""
