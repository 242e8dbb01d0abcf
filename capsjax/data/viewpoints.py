"""Each image's camera viewpoint, and which test images have a viewpoint that training lacks."""

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace

import numpy as np

from capsjax.data.classes import NUMBER
from capsjax.data.dataset import Split
from capsjax.data.targets import MISSING

NEW_VIEW = "is_new_view"  # the attribute of a test image whose viewpoint no training one has

View = Mapping[str, str]
"""One image's viewpoint, as table cells keyed by angle name."""

_HEADING = re.compile(r"(?:camera)?(azimuth|elevation|polar|view)(?:point|angle)?(?:deg\w*)?")
_DEGREES = re.compile(rf"({NUMBER.pattern}) *(?:[°º]|deg\w*\.?)?")


def angle_of(heading: str) -> str | None:
    """The angle that a plain heading such as azimuthdeg names, if any."""
    return (found := _HEADING.fullmatch(heading)) and found[1]


def angles_of(split: Split) -> dict[str, np.ndarray]:
    return {name: values for name, values in split.attributes.items() if angle_of(name)}


def view_attributes(
    views: Sequence[View], place: Callable[[int], str]
) -> tuple[dict[str, np.ndarray], list[str]]:
    """Each angle's values, as numbers or else as text, and warnings about unusable columns.

    Args:
        views: each image's viewpoint.
        place: names the image of that row, for a warning.
    """
    found, warnings = {}, []
    for angle in dict.fromkeys(angle for view in views for angle in view):
        cells = [view.get(angle, "").strip() for view in views]
        known = [x for x in dict.fromkeys(cells) if not MISSING.fullmatch(x)]
        directions = _directions(known, angle)
        if not directions:
            continue
        if 2 * len(set(directions.values())) > len(cells):  # nearly every test view would be new
            warnings.append(f"Most values of {angle!r} differ. Round them to score viewpoints.")
        elif gaps := [row for row, cell in enumerate(cells) if cell not in directions]:
            # The other angles alone would make some new views look familiar.
            return {}, [f"Viewpoints will not be scored, as {place(gaps[0])} has no {angle}."]
        else:
            found[angle] = np.array([directions[cell] for cell in cells])
    return found, warnings


def _directions(cells: Iterable[str], angle: str) -> dict[str, float | str]:
    """Each cell's degrees or word. Numbers a whole turn apart, such as -90 and 270, become one."""
    directions, first = {}, {}
    for cell in cells:
        if found := _DEGREES.fullmatch(cell.casefold().replace("−", "-").replace(",", ".")):
            degrees = float(found[1])
            is_serial_number = angle == "view" and degrees > 360
            key = degrees if is_serial_number else round(degrees % 360, 3) % 360
            directions[cell] = first.setdefault(key, degrees)
        else:
            directions[cell] = cell.casefold()
    return directions


def with_new_views(test: Split, train: Split) -> Split:
    """Marks the test images whose combination of angles is in no training image."""
    trained, tested = (
        [*zip(*(values.tolist() for values in angles_of(split).values()), strict=True)]
        for split in (train, test)
    )
    familiar = set(trained)
    is_new = np.array([view not in familiar for view in tested], bool)
    return replace(test, attributes=test.attributes | {NEW_VIEW: is_new}) if is_new.any() else test
