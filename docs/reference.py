"""Writes reference.md from the docstrings: `python docs/reference.py`."""

import ast
import inspect
import re
import textwrap
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import capsjax
from capsjax.runs.classifier import Classifier

PAGE = Path(__file__).with_suffix(".md")

_MODULES = ("routing", "layers", "losses", "conv", "data", "analysis", "testing")
_METHODS = ("predict", "capsules", "evaluate", "split", "calibrate")
_INTRODUCTION = """# Reference

These are the public functions and layers, with their arguments. [The public API](api.md) says which names are stable.
`python docs/reference.py` writes this page from the docstrings."""  # noqa: E501


def _call(subject: Any) -> str | None:
    """From the source, whose text does not depend on the packages. None for a mere record."""
    tree: Any = ast.parse(textwrap.dedent(inspect.getsource(subject))).body[0]
    if inspect.isclass(subject):
        tree = next((x for x in tree.body if getattr(x, "name", "") == "__init__"), None)
        if tree is None:
            return None
    for argument in ast.walk(tree.args):
        if isinstance(argument, ast.arg):
            argument.annotation = None
    return ast.unparse(tree.args).removeprefix("self, ")


def _entry(name: str, subject: Any) -> Iterator[str]:
    subject = inspect.unwrap(subject)
    if not (inspect.isfunction(subject) or inspect.isclass(subject)):
        return
    if (arguments := _call(subject)) is None:
        return
    text = inspect.cleandoc(subject.__doc__ or "")
    text = re.sub(r"\n {8}", " ", text)
    text = re.sub(r"^ {4}([\w, ]+): ", r"- `\1`: ", text, flags=re.MULTILINE)
    text = re.sub(r"^Args:\n", "", text, flags=re.MULTILINE)
    text = re.sub(r"^(Returns|Raises):\n((?: {4}.*\n?)+)", _sentence, text, flags=re.MULTILINE)
    yield f"### `{name}`\n\n`{name}({arguments})`\n\n{text}".strip()


def _sentence(section: re.Match[str]) -> str:
    return f"**{section[1]}:** {' '.join(section[2].split())}"


def page() -> str:
    parts = [_INTRODUCTION, "## capsjax"]
    for name in capsjax.__all__:
        parts += _entry(name, getattr(capsjax, name))
    for name in _METHODS:
        parts += _entry(f"classifier.{name}", getattr(Classifier, name))
    for title in _MODULES:
        parts.append(f"## capsjax.{title}")
        module = getattr(capsjax, title)
        for name in module.__all__:
            parts += _entry(name, getattr(module, name))
    return "\n\n".join(parts) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page())
