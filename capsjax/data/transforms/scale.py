"""The range of a run's training values, used to detect input on another scale."""

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple, Self

import numpy as np

from capsjax.data.images.portable import check_scale, scale_faults
from capsjax.data.images.stacks import Images, ImageStack, chunks

_FAINTEST = 1 / 90  # of the mean peak: 3 levels of 255 is a dark image, but 1 is the wrong scale
_DIM = 8  # grey levels; if training images are this dark, accept images of only 0 and 1
_DEEP = 1023  # if training images have over 10 bits, an 8-bit copy of one is on another scale


class Scale(NamedTuple):
    """Value ranges by channel, or over all channels for pixels and volumes. See `scale_faults`."""

    low: tuple[float, ...]
    high: tuple[float, ...]
    floor: tuple[float, ...]

    @classmethod
    def of(cls, images: ImageStack) -> Self:
        is_pixels = images.dtype == np.uint8
        ranges = 1 if is_pixels else images.shape[-1]
        rows = (x.reshape(len(x), -1, ranges) for x in chunks(images))
        least, most = np.concatenate([(x.min(1), x.max(1)) for x in rows], 1, dtype=float)
        peaks = np.maximum(-least, most)[(least != most).any(1)]
        scale = cls._from(least.min(0), most.max(0), peaks, is_pixels)
        is_deep = len(peaks) and np.quantile(peaks.max(1), 0.01, method="lower") > _DEEP
        if is_deep and images.shape[1] > 1:  # a signal may well be that much quieter
            return scale._replace(floor=tuple(max(x, 255.0) for x in scale.floor))
        return scale

    @classmethod
    def from_moments(cls, mean: Sequence[float], std: Sequence[float], is_pixels: bool) -> Self:
        """An estimate, for a run that recorded only the mean and the deviation."""
        centre, spread = np.array([mean, std]) * (255 if is_pixels else 1)
        low, high, peak = centre - 3 * spread, centre + 3 * spread, np.abs(centre) + 2 * spread
        if is_pixels:
            high, peak = np.minimum(high.max(keepdims=True), 255), peak.max(keepdims=True)
        return cls._from(low, high, peak[None], is_pixels)

    @classmethod
    def _from(cls, low: np.ndarray, high: np.ndarray, peaks: np.ndarray, is_pixels: bool) -> Self:
        """`peaks` [images, channels] holds the largest magnitudes of the non-blank images."""
        floor = np.zeros_like(high)
        if len(peaks):
            usual = peaks.mean(0)
            loudness = (peaks / np.where(usual > 0, usual, 1)).max(1)
            quiet = np.quantile(loudness, 0.01, method="lower")
            floor = 1.0 * (quiet * usual > _DIM) if is_pixels else usual * min(quiet / 2, _FAINTEST)
        return cls(*(tuple(x.tolist()) for x in (0 * high if is_pixels else low, high, floor)))

    def checking(self, batches: Iterable[Images], *, is_strict: bool = True) -> Iterator[Images]:
        """Passes the batches on, and after the last refuses them if they are on another scale."""
        faults = [np.zeros(0, int)]
        for batch in batches:
            faults.extend(scale_faults(chunk, *self) for chunk in chunks(batch))
            yield batch
        check_scale(np.concatenate(faults), self.low, self.high, is_strict=is_strict)

    def check(self, images: ImageStack, *, is_strict: bool = True) -> None:
        for _ in self.checking(chunks(images), is_strict=is_strict):
            pass
