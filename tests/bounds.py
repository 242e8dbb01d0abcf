"""The versions that pyproject.toml and Colab name. Run, it prints the oldest set's pins."""

import tomllib
from importlib import metadata
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

ROOT = Path(__file__).parents[1]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]


def by_name(lines):
    requirements = (Requirement(line) for line in lines if not line.startswith("#"))
    return {canonicalize_name(each.name): each.specifier for each in requirements}


def versions(specifiers, operator):
    pairs = ((name, each) for name, specifier in specifiers.items() for each in specifier)
    return {name: each.version for name, each in pairs if each.operator == operator}


REQUIRED = by_name(PROJECT["dependencies"])
EXTRAS = by_name(line for extra in PROJECT["optional-dependencies"].values() for line in extra)
LOWEST = versions(REQUIRED, ">=") | versions(EXTRAS, ">=")
COLAB = versions(by_name((ROOT / "tests/colab-packages.txt").read_text().splitlines()), "==")

if __name__ == "__main__":
    # Colab's stay as the install left them, so that a test sees any that it replaced.
    pins = LOWEST | {name: metadata.version(name) for name in COLAB}
    print(*(f"{name}=={version}" for name, version in pins.items()))
