"""The versions that pyproject.toml and Colab name. Run, it prints the pins that Colab lacks."""

import tomllib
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
    print(*(f"{name}=={version}" for name, version in LOWEST.items() if name not in COLAB))
