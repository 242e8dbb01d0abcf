"""`data.pattern`: which part of a file's path is its split, its class and its group."""

import fnmatch
import re
from collections.abc import Callable

from capsjax.errors import CapsjaxError, unknown

_FIELDS = ("{split}", "{class}", "{classes}", "{group}")
_WILDCARDS = {"**/": "(?:.*/)?", "**": ".*", "*": "[^/]*", "?": "[^/]"}
_PIECES = re.compile(r"\{\w*\}|\*\*/?|\[[^]]+\]|.", re.DOTALL)


def parts_of(pattern: str) -> tuple[str, Callable[[str], bool]]:
    """Splits a pattern into its layout, and a test for paths that its `!` terms exclude."""
    layout, *texts = re.split(r"(?:^| +)!", pattern.replace("\\", "/"))
    banned = re.compile("|".join(fnmatch.translate(f"*{x}*") for x in texts) or "(?!)", re.I)
    return layout.removeprefix("./"), lambda path: bool(banned.match(f"/{path}"))


def matcher(layout: str) -> re.Pattern[str]:
    """Compiles a layout. Fields match as little as possible, and a final field is a folder.

    A second {class} repeats the first, or else is captured as "subclass". {classes} matches as much
    as possible, over any number of folders.
    """
    regex = ""
    for piece in _PIECES.findall(layout.rstrip("/") + "/**" * layout.endswith(("}", "/"))):
        name = piece[1:-1]
        if name == "class" and "<class>" in regex and "<subclass>" not in regex:
            regex += "(?:(?P=class)|(?P<subclass>[^/]+?))"
        elif piece == "{classes}":
            regex += "(?P<class>.+)"
        elif piece in _FIELDS:
            regex += f"(?P={name})" if f"<{name}>" in regex else f"(?P<{name}>[^/]+?)"
            # Unpacking often leaves a split's classes in a second folder of its name.
            regex += "(?:/(?P=split))?" * (name == "split")
        elif piece[0] == "{" and len(piece) > 1:
            raise unknown("field of data.pattern", piece, _FIELDS)
        elif piece[0] == "[" and len(piece) > 1:
            regex += piece.replace("[!", "[^")
        else:
            regex += _WILDCARDS.get(piece) or re.escape(piece)
    if "<class>" not in regex:
        raise CapsjaxError(f"data.pattern {layout!r} needs {{class}}, as in {{class}}/*.png.")
    try:
        return re.compile(regex, re.IGNORECASE | re.DOTALL)
    except re.error as error:
        raise CapsjaxError(f"Cannot read data.pattern {layout!r}: {error.msg}.") from None
