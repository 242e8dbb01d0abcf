"""The versions that pyproject.toml and Colab name. Run, it prints the oldest set's pins."""

import tomllib
from collections import defaultdict
from pathlib import Path

from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet
from packaging.utils import canonicalize_name
from packaging.version import Version

ROOT = Path(__file__).parents[1]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]


def by_name(lines, **platform):
    """What the lines ask for on this platform, or on one that differs by those markers."""
    specifiers = defaultdict(SpecifierSet)
    for each in (Requirement(line) for line in lines if not line.startswith("#")):
        if not each.marker or each.marker.evaluate(platform):
            specifiers[canonicalize_name(each.name)] &= each.specifier
    return dict(specifiers)


def versions(specifiers, operator):
    """Each package's highest version that follows `operator`."""
    found = {n: [x.version for x in s if x.operator == operator] for n, s in specifiers.items()}
    return {name: max(each, key=Version) for name, each in found.items() if each}


def write_metadata(folder, **packages):
    """Makes those versions look installed, once `folder` is on the path."""
    for name, version in packages.items():
        (info := folder / f"{name}-{version}.dist-info").mkdir()
        (info / "METADATA").write_text(f"Name: {name}\nVersion: {version}\n")


REQUIRED = by_name(PROJECT["dependencies"])
EXTRAS = by_name(line for extra in PROJECT["optional-dependencies"].values() for line in extra)
LOWEST = versions(EXTRAS | by_name(PROJECT["dependencies"], python_version="3.11"), ">=")
COLAB = versions(by_name((ROOT / "tests/colab-packages.txt").read_text().splitlines()), "==")

if __name__ == "__main__":
    print(*(f"{name}=={version}" for name, version in LOWEST.items()), sep="\n")
