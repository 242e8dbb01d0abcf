"""Notices where bringing pictures to a format loses much of what they hold."""

import numpy as np
from PIL import ExifTags, Image

from capsjax.data.images.formats import FormatRequest, PictureFormat, Resizing
from capsjax.data.images.stacks import Picture

_FEW_LEVELS = 65  # grey levels: a 14-bit sensor in a 16-bit file gives no more
_MUCH = 0.4  # of a picture: a square keeps enough of 4:3 and 3:2, but not of 16:9

DIM = "more than 8 bits and a narrow or unclear range, of which 8-bit pixels keep little"
ALPHA = "a further channel, which is taken for opacity or dropped"
PAGES = "several pages, of which only the first is read"


class Doubts:
    """Collects, from any thread, what `warnings` then says once for a whole source."""

    def __init__(self, wanted: FormatRequest, picture_format: PictureFormat) -> None:
        self._format = picture_format
        # What the config says is the user's choice.
        self._of_values = isinstance(wanted, Resizing) and wanted.values is None
        self._of_crops = isinstance(wanted, Resizing) and wanted.resize is None
        self._losses: dict[str, set[str]] = {}
        self._crops: list[tuple[float, int]] = []
        self.odd_metadata: list[str] = []

    def note_size(self, height: int, width: int, count: int = 1) -> None:
        self._crops.append((_cropped_share(height, width, self._format), count))

    def note_file(self, name: str, image: Image.Image, is_deep: bool, pixels: Picture) -> None:
        tags = getattr(image, "tag_v2", {})  # a TIFF's
        bands = tags.get(ExifTags.Base.SamplesPerPixel, 1)
        if is_deep and (image.mode == "I" or np.ptp(pixels) < _FEW_LEVELS):
            self._note(DIM, name)
        if (bands not in (1, 3) and image.mode != "CMYK") or _is_mostly_translucent(image):
            self._note(ALPHA, name)
        if tags and getattr(image, "n_frames", 1) > 1:
            self._note(PAGES, name)

    def note_arrays(self, name: str, values: np.ndarray) -> None:
        """`values` is a sample [count, height, width, channels] of arrays that are pixels."""
        is_16_bit = values.dtype.kind == "u" and values.dtype.itemsize == 2
        white = 65535 if is_16_bit else 1 if values.dtype.kind in "fb" else 255
        if white != 255 and float(values.max()) - float(values.min()) < white * _FEW_LEVELS / 255:
            self._note(DIM, name)
        if values.shape[-1] == 4 and (values[..., 3] < white).any():
            self._note(ALPHA, name)

    def warnings(self) -> list[str]:
        found = [
            f"{min(names)}{f' (and {len(names) - 1:,} more)' * (len(names) > 1)} has {loss}. To "
            "keep every channel and value, set data.values=raw; data.values=pixels accepts this."
            for loss, names in sorted(self._losses.items())
        ]
        cut = [(share, count) for share, count in self._crops if share > _MUCH]
        if (
            self._of_crops
            and (count := sum(x for _, x in cut)) > sum(x for _, x in self._crops) / 10
        ):
            found.append(
                f"Cropping to {self._format.height}x{self._format.width} cuts off "
                f"{sum(share * x for share, x in cut) / count:.0%} of {count:,} pictures. To keep "
                "all, set data.resize to pad or stretch, or data.image_size to their proportions."
            )
        return found

    def _note(self, loss: str, name: str) -> None:
        if self._of_values:
            self._losses.setdefault(loss, set()).add(name)


def _is_mostly_translucent(image: Image.Image) -> bool:
    """Real opacity is 0 or full nearly everywhere, and a measured band is not."""
    if image.mode not in ("RGBA", "LA"):
        return False
    return sum(image.getchannel("A").histogram()[1:255]) > image.width * image.height / 2


def _cropped_share(height: int, width: int, to: PictureFormat) -> float:
    """How much of a picture of that size is cut off."""
    ratio = (height * to.width) / (width * to.height)
    return 1 - min(ratio, 1 / ratio) if to.resize == "crop" else 0
