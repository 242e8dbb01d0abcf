"""From stored images to a network's input, in JAX."""

import math
from collections.abc import Iterable
from dataclasses import asdict, dataclass, replace
from typing import Any, get_args

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray, Real

from capsjax.config.schema import CLASS_TASKS, AugmentConfig, DataConfig, Normalization
from capsjax.data.dataset import Dataset, sample_rows
from capsjax.data.images.formats import PictureFormat, check_crop
from capsjax.data.images.stacks import Images, ImageStack, chunks, reshaped, take
from capsjax.data.segmentation.formats import CaseFormat, format_from_json
from capsjax.data.transforms.augmentation import augment
from capsjax.data.transforms.scale import Scale
from capsjax.data.transforms.statistics import (
    LEAST_STD,
    Bounds,
    marker_bounds,
    pixel_moments,
    raw_moments,
    separability,
)
from capsjax.errors import CapsjaxError, unknown

ImageBatch = Real[Array | np.ndarray, "batch height width channels"]
Inputs = Float[Array, "batch rows columns channels"]

_DEVIATIONS = 6  # standard deviations of raw values that span 0 to 1 when shown or reconstructed
_TOP_OF_12_BITS = 16  # once 16 bits are scaled to 8
_LOCAL_SHARE = 0.1  # the local Gaussian window's sigma, as a share of the side
_TELLING = 0.6  # the separability from which brightness is what the classes differ in
_NOISE_FLOOR = 0.01  # below this, a logarithm would amplify the sensor's noise


@dataclass(frozen=True)
class Preprocessing:
    """Everything done to an image before the network. A run stores it, for use in prediction.

    Attributes:
        picture_format: The shape of the stored images.
        crop_size: The side of the square that the network sees, or None for the whole image.
        normalize: "unit" leaves pixels in 0 to 1. "per_image" gives each image mean 0 and deviation
            1, "local" does so for each neighbourhood, and "local_log" for each neighbourhood of the
            log pixels. "per_channel" uses `mean` and `std`, measured on training pixels in 0 to 1.
            Raw values always use "per_channel".
        scale: The range of the training values, or None if the run did not record it.
        bounds: What raw values are clipped to, if the training data has a marker such as -9999.
    """

    picture_format: PictureFormat
    crop_size: int | None = None
    normalize: Normalization = "per_image"
    mean: tuple[float, ...] = ()
    std: tuple[float, ...] = ()
    scale: Scale | None = None
    bounds: Bounds = ()

    def __post_init__(self) -> None:
        height, width, channels = self.picture_format.shape
        check_crop(self.crop_size, height, width)
        if self.normalize not in (rules := get_args(Normalization)):
            raise unknown("data.normalize", self.normalize, rules)
        # Three-channel statistics broadcast grey images to colour, as pretrained weights need.
        fits = len(self.mean) == len(self.std) and len(self.mean) in (channels, 3)
        if (self.normalize == "per_channel" or self.picture_format.is_raw) and not fits:
            raise CapsjaxError(f"per_channel needs a mean and a std for {channels} channels.")

    @classmethod
    def fit(cls, config: DataConfig, dataset: Dataset) -> "Preprocessing":
        """The preprocessing for `dataset`. Its statistics come from the training split alone."""
        if isinstance(form := dataset.picture_format, CaseFormat):
            return WindowPreprocessing(form, normalize="per_channel" if form.mean else "per_image")
        images = dataset.train.sample.images
        if form.is_volume and form.is_raw:  # its slices measure one quantity
            images = reshaped(images, (form.height, form.width * form.channels, 1))
        scale = Scale.of(images)
        for name, split in (("validation", dataset.validation), ("test", dataset.test)):
            try:
                if split is not None:  # not strict: one outlier in a split is just part of the data
                    scale.check(split.sample.images, is_strict=False)
            except CapsjaxError as error:
                raise CapsjaxError(f"In the {name} split, {error}") from None
        if form.is_raw:
            bounds = marker_bounds(images, scale.low, scale.high)
            mean, std = (x * (form.channels // len(x)) for x in raw_moments(images, bounds))
            return cls(form, config.crop_size, "per_channel", mean, std, scale, bounds)
        # A named dataset has 8 bits too, although no survey of its images has said so.
        form = replace(form, is_8_bit=form.is_8_bit or not config.values)
        if not form.is_8_bit and 1 < scale.high[0] <= _TOP_OF_12_BITS:
            raise CapsjaxError(
                f"As pixels, the images reach only {scale.high[0]:g} of 255, as 12-bit values in "
                "16-bit files do. Scale them to their type's range, or unset data.values and "
                "start from random weights."
            )
        rule = config.normalize or ("per_channel" if _needs_brightness(dataset) else "per_image")
        mean, std = pixel_moments(images) if rule == "per_channel" else ((), ())
        return cls(form, config.crop_size, rule, mean, std, scale)

    def to_json(self) -> dict[str, Any]:
        scale = self.scale and {name: list(x) for name, x in self.scale._asdict().items()}
        return asdict(self) | {"mean": list(self.mean), "std": list(self.std), "scale": scale}

    @classmethod
    def from_json(cls, saved: dict[str, Any]) -> "Preprocessing":
        scale, form = saved.get("scale"), format_from_json(saved["picture_format"])
        return (WindowPreprocessing if isinstance(form, CaseFormat) else cls)(
            form,
            saved["crop_size"],
            saved["normalize"],
            tuple(saved["mean"]),
            tuple(saved["std"]),
            Scale(*(tuple(scale[name]) for name in Scale._fields)) if scale else None,
            tuple(map(tuple, saved.get("bounds", ()))),
        )

    @property
    def network_shape(self) -> tuple[int, int, int]:
        height, width, channels = self.picture_format.shape
        return (min(self.crop_size or height, height), self.crop_size or width, channels)

    def pixels(self, images: ImageBatch) -> Inputs:
        """The central crop, in 0 to 1. Raw values have their mean at 0.5, and may lie outside."""
        height, width, _ = self.picture_format.shape
        rows, columns, _ = self.network_shape
        top, left = (height - rows) // 2, (width - columns) // 2
        return self._unit(self._floats(images)[..., top : top + rows, left : left + columns, :])

    def augment(self, keys: PRNGKeyArray, images: ImageBatch, config: AugmentConfig) -> Inputs:
        """A random crop with the config's changes, in 0 to 1. Each image has its own key."""
        size = self.network_shape[:2]
        zero = -np.divide(self.mean, self.std, dtype="f") if self.picture_format.is_raw else None
        changed = jax.vmap(lambda key, one: augment(key, one, size, config, zero))
        return self._unit(changed(keys, self._floats(images)))

    def standardize(self, pixels: Inputs) -> Inputs:
        """Normalises pixels in 0 to 1 into the network's input."""
        pixels = jnp.asarray(pixels, jnp.float32)
        if self.picture_format.is_raw:
            return (pixels - 0.5) * _DEVIATIONS
        if self.normalize == "unit":
            return pixels
        if self.normalize == "per_channel":
            mean, std = (jnp.array(part, ndmin=pixels.ndim) for part in (self.mean, self.std))
            return (pixels - mean) / std
        if self.normalize == "local_log":
            pixels = _logarithms(pixels)
        mean = _image_mean if self.normalize == "per_image" else _local_mean
        centred = pixels - mean(pixels)
        variance = mean(jnp.square(centred))
        return centred * jax.lax.rsqrt(jnp.maximum(variance, LEAST_STD**2))

    def restored(self, pixels: Any) -> Any:
        """Undoes the scaling of raw values in `pixels`, which gives them in their own units."""
        if not self.picture_format.is_raw:
            return pixels
        mean, std = (np.array(x, np.float32, ndmin=pixels.ndim) for x in (self.mean, self.std))
        return (pixels - 0.5) * (_DEVIATIONS * std) + mean

    @property
    def known_scale(self) -> Scale | None:
        """`scale`, or for an older run an estimate from its mean and deviation."""
        if self.scale or not self.mean:
            return self.scale
        return Scale.from_moments(self.mean, self.std, not self.picture_format.is_raw)

    def check_scale(self, images: ImageStack) -> None:
        """Refuses images on another scale than the training data, which would go unnoticed."""
        if scale := self.known_scale:
            scale.check(images)

    def checking_scale(self, batches: Iterable[Images]) -> Iterable[Images]:
        """Like `check_scale`, for streamed batches. Any error is raised after the last batch."""
        return scale.checking(batches) if (scale := self.known_scale) else batches

    def _floats(self, images: ImageBatch) -> Float[Array, "batch height width channels"]:
        """Pixels in 0 to 1, or raw values standardised."""
        shape, dtype = self.picture_format.shape, self.picture_format.dtype
        if images.dtype != dtype or images.shape[-3:] != shape:
            raise CapsjaxError(
                f"Expected {dtype} images of shape {shape}, not {images.dtype} "
                f"of {images.shape[-3:]}. capsjax.data.as_pictures converts them."
            )
        if self.picture_format.is_raw:
            values = jnp.clip(images, *jnp.array(self.bounds)) if self.bounds else images
            return (jnp.asarray(values) - jnp.array(self.mean)) / jnp.array(self.std)
        return jnp.asarray(images, jnp.float32) / 255

    def _unit(self, values: Inputs) -> Inputs:
        return 0.5 + values / _DEVIATIONS if self.picture_format.is_raw else values


class WindowPreprocessing(Preprocessing):
    """Does nothing: a segmenter's windows are cut, augmented and standardised on the host."""

    def __post_init__(self) -> None:
        pass

    @property
    def network_shape(self) -> Any:
        return self.picture_format.shape

    def pixels(self, images: ImageBatch) -> Inputs:
        return jnp.asarray(images)

    def augment(self, keys: PRNGKeyArray, images: ImageBatch, config: AugmentConfig) -> Inputs:
        return jnp.asarray(images)

    def standardize(self, pixels: Inputs) -> Inputs:
        return pixels


def _needs_brightness(dataset: Dataset) -> bool:
    """Whether the targets may depend on an image's mean and deviation, which "per_image" hides."""
    if dataset.task not in CLASS_TASKS:
        return True
    sample = dataset.train.sample
    rows = sample_rows(len(sample), 1024)
    pixels = (x.reshape(len(x), -1) for x in chunks(take(sample.images, rows)))
    levels = np.concatenate([np.c_[x.mean(1), x.std(1)] for x in pixels])
    columns = sample.labels[rows].reshape(len(rows), -1).T  # one for each of several labels
    cases = rows if sample.groups is None else sample.groups[rows]
    return any(separability(levels, classes, cases) > _TELLING for classes in columns)


def _logarithms(pixels: Inputs) -> Inputs:
    """Log pixels. Lighting multiplies, so a pattern gets the same contrast in shade and in sun.

    The result runs from 0 to 1, as pixels do, so that `LEAST_STD` still applies.
    """
    # A caller's noise may go below black. `maximum` would halve the gradient at black itself.
    pixels = jnp.where(pixels < 0, 0, pixels)
    return jnp.log1p(pixels / _NOISE_FLOOR) / math.log1p(1 / _NOISE_FLOOR)


def _image_mean(values: Inputs) -> Float[Array, "batch 1 1 1"]:
    return values.mean((-3, -2, -1), keepdims=True)


def _local_mean(values: Inputs) -> Float[Array, "batch rows columns 1"]:
    """The mean over channels and over a Gaussian window, renormalised at the image's edges."""

    def window(length: int) -> np.ndarray:
        distances = np.subtract.outer(np.arange(length), np.arange(length))
        weights = np.exp(-0.5 * (distances / (_LOCAL_SHARE * length)) ** 2)
        return (weights / weights.sum(1, keepdims=True)).astype(np.float32)

    down, across = map(window, values.shape[-3:-1])
    # At lower precision, an accelerator's rounding would look like contrast in a flat region.
    blurred = jnp.einsum("ry,...yx,cx->...rc", down, values.mean(-1), across, precision="highest")
    return blurred[..., None]
