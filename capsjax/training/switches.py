"""Environment variables that turn a speed-up on or off."""

import os


def switch(name: str, *, default: bool) -> bool:
    """Off for 0, false, no or off, and on for any other value."""
    value = os.environ.get(name, "").strip().lower()
    return value not in ("0", "false", "no", "off") if value else default
