"""Random training windows. One affine map samples both the image and its mask."""

from typing import Any

import numpy as np
from jaxtyping import Float, Int

from capsjax.config.schema import AugmentConfig
from capsjax.data.segmentation.cases import Case
from capsjax.data.segmentation.formats import CaseFormat
from capsjax.data.segmentation.masks import IGNORED

CHANGES = ("flip", "rotation", "zoom", "brightness", "contrast")  # the supported data.augment keys
_ON_FOREGROUND = 0.5  # the share of windows that are aimed at the foreground


def random_window(
    random: np.random.RandomState, case: Case, to: CaseFormat, changes: AugmentConfig
) -> tuple[Float[np.ndarray, "*window channels"], Int[np.ndarray, "*window"]]:
    """A random augmented window and its mask. Each class in the case is aimed at equally often."""
    scan, window = case.scan, np.array(to.window)
    sides = np.array(scan.values.shape[:-1])
    centre = random.uniform(0, sides)
    if case.points and random.rand() < _ON_FOREGROUND:
        points = case.points[random.randint(len(case.points))]
        centre = (points[random.randint(len(points))] + 0.5) * sides / case.mask.shape
        centre += random.uniform(-0.4, 0.4, len(window)) * window
    spare = sides - window
    start = np.rint(centre - window / 2).clip(np.minimum(spare, 0), np.maximum(spare, 0))

    flip, rotation, zoom, brightness, contrast = random.uniform(-1, 1, 5)
    matrix = np.eye(len(window))
    if random.rand() < 0.5:  # interpolation blurs, so half the windows stay as sharp as test inputs
        angle, spacing = np.radians(changes.rotation * rotation), np.multiply(to.spacing, to.shrink)
        matrix[:2, :2] = [[np.cos(angle), -np.sin(angle)], [np.sin(angle), np.cos(angle)]]
        matrix *= spacing / spacing[:, None] / (1 + changes.zoom * zoom)
    if changes.flip and flip > 0:
        matrix[:, 0 if len(window) == 3 else 1] *= -1  # left and right
    offset = start + (window - 1) / 2 - matrix @ (window - 1) / 2

    planes = np.moveaxis(scan.values, -1, 0)
    pairs = zip(planes, np.resize(scan.mean, len(planes)), strict=True)
    values = np.stack([_sampled(x, matrix, offset, to, 1, mean) for x, mean in pairs], -1)
    values = (values - scan.mean) / scan.deviation * (1 + changes.contrast * contrast)
    values = np.broadcast_to(values + changes.brightness * brightness, to.shape)
    return values.astype(np.float32), mask_window(case, matrix, offset, to)


def mask_window(
    case: Case, matrix: np.ndarray, offset: np.ndarray, to: CaseFormat
) -> Int[np.ndarray, "*window"]:
    """Each pixel's nearest label, and -1 for one that is ignored or lies outside the case."""
    ratio = np.divide(case.mask.shape, case.scan.values.shape[:-1])
    matrix, offset = ratio[:, None] * matrix, ratio * (offset + 0.5) - 0.5
    labels = _sampled(case.mask, matrix, offset, to, 0, IGNORED)
    return np.where(labels == IGNORED, -1, labels).astype(np.int32)


def _sampled(
    plane: np.ndarray, matrix: np.ndarray, offset: Any, to: CaseFormat, order: int, outside: float
) -> Any:
    from scipy.ndimage import affine_transform  # slow to import

    return affine_transform(plane, matrix, offset, to.window, "f", order, "grid-constant", outside)
