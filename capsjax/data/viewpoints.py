"""Each image's camera viewpoint, and which test images have a viewpoint that training lacks."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from capsjax.data.dataset import Split
from capsjax.data.targets import MISSING, is_numeric

NEW_VIEW = "is_new_view"  # the attribute of a test image whose viewpoint no training one has

View = Mapping[str, str]
"""One image's viewpoint, as table cells keyed by angle name."""

_HEADING = re.compile(r"(?:camera)?(azimuth|elevation|polar|view)(?:point|angle)?(?:deg\w*)?")


def angle_of(heading: str) -> str | None:
    """The angle that a plain heading such as azimuthdeg names, if any."""
    return (found := _HEADING.fullmatch(heading)) and found[1]


def angles_of(split: Split) -> dict[str, np.ndarray]:
    return {name: values for name, values in split.attributes.items() if angle_of(name)}


def view_attributes(views: Sequence[View]) -> dict[str, np.ndarray]:
    """Each angle's values, as numbers or else as text. Empty if any image lacks a value.

    Viewpoints recur. A column in which most values differ is a measurement, and is left out.
    """
    found = {}
    for angle in views[0]:
        cells = [view.get(angle, "").removesuffix("°").strip() for view in views]
        if any(map(MISSING.fullmatch, names := set(cells))):
            return {}
        if 2 * len(names) > len(cells):
            continue
        if is_numeric({name.lstrip("0") or "0" for name in names}):
            found[angle] = np.array([float(cell.replace(",", ".")) for cell in cells])
        else:
            found[angle] = np.array([cell.casefold() for cell in cells])
    return found


def with_new_views(test: Split, train: Split) -> Split:
    """Marks the test images whose combination of angles is in no training image."""
    trained, tested = (
        [*zip(*(values.tolist() for values in angles_of(split).values()), strict=True)]
        for split in (train, test)
    )
    familiar = set(trained)
    is_new = np.array([view not in familiar for view in tested], bool)
    return replace(test, attributes=test.attributes | {NEW_VIEW: is_new}) if is_new.any() else test
