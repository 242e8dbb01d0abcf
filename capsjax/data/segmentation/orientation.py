"""Whether masks were drawn on photographs as a viewer shows them, or on their stored pixels."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from PIL import ExifTags, Image

from capsjax.data.segmentation.pairing import Pair
from capsjax.errors import CapsjaxError, first_few


def check_orientations(pairs: Sequence[Pair]) -> None:
    """Refuses a set in which every mask fits its image both ways.

    One non-square image with a quarter-turn EXIF tag settles it, since its mask fits only one way.
    """
    unsure = []
    for pair in pairs:
        turn, is_square = _orientation(pair.image)
        if turn != 1 and _orientation(pair.mask)[0] != turn:
            if turn > 4 and not is_square:
                return
            unsure.append(pair.name)
    if unsure:
        raise CapsjaxError(
            f"An EXIF tag turns or mirrors {first_few(unsure, 3)}, and the masks fit with or "
            "without that. If they were drawn on the images as a viewer shows them, save those "
            "upright with PIL.ImageOps.exif_transpose. If not, save them without the tag."
        )


def _orientation(item: Any) -> tuple[int, bool]:
    """A file's EXIF orientation, of which 5 to 8 swap the sides, and whether it is square."""
    if isinstance(item := item[min(item)] if isinstance(item, dict) else item, str):
        with suppress(Exception), Image.open(item) as image:  # a volume has no such tag
            # A PNG's own `getexif` would decode all its pixels.
            turn = Image.Image.getexif(image).get(ExifTags.Base.Orientation, 1)
            if turn in range(2, 9):
                return turn, image.width == image.height
    return 1, False
