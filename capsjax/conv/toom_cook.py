"""The constant matrices that turn a short 1-D correlation into a few elementwise products.

Correlation is the transpose of polynomial multiplication, and a product of polynomials with n
coefficients is fixed by its values at n points (Toom and Cook). So for a tile d and a kernel g,

    correlation(d, g) = Aᵀ((B d) ⊙ (G g)),

where the rows of A and G are the powers of the points, and B interpolates. Real points give
Winograd's algorithm: one product each, but rounding errors grow exponentially with their number.
Roots of unity give the Fourier transform: no such growth, but three real products for a conjugate
pair. Here the first eight or ten points are real, and the others lie on the unit circle.
"""

from functools import cache
from typing import NamedTuple

import numpy as np


class Transforms(NamedTuple):
    """B, G and Aᵀ."""

    tile: np.ndarray  # [products, outputs + taps - 1]
    kernel: np.ndarray  # [products, taps]
    output: np.ndarray  # [outputs, products]


def product_count(outputs: int, taps: int) -> int:
    """The real multiplications for `outputs` results, where the direct form has outputs * taps."""
    return len(_powers(outputs + taps - 1, 1))


@cache
def transforms(outputs: int, taps: int) -> Transforms:
    """The matrices for `outputs` results of a kernel with `taps` weights, in float64."""
    points = outputs + taps - 1
    kernel, output = _powers(points, taps), _powers(points, outputs)
    # Output i must see weight j times input i + j and nothing else: a linear system for B.
    seen = np.einsum("pi,pj->ijp", output, kernel).reshape(outputs * taps, -1)
    wanted = np.eye(points)[np.add.outer(np.arange(outputs), np.arange(taps)).ravel()]
    return Transforms(np.linalg.lstsq(seen, wanted)[0], kernel, output.T)


def _pair_count(points: int) -> int:
    """The fewest conjugate pairs that keep a 2-D result within about 1e-5 in float32."""
    return 0 if points <= 8 else 1 if points <= 12 else (points - 7) // 2


@cache
def _powers(points: int, length: int) -> np.ndarray:
    """Evaluates a polynomial with `length` coefficients: one row of norm 1 per real product."""
    pairs, exponents = _pair_count(points), np.arange(length)
    count = (points - 2 * pairs - 1) // 2
    # Geometric around 1, and closer for higher powers: near the least error that a search finds.
    sizes = np.exp(6 / points * (np.arange(count) - (count - 1) / 2))
    rows = [point**exponents for point in (0.0, *sizes, *-sizes)]
    if points % 2 == 0:
        rows.append(np.eye(length)[-1])  # the point at infinity
    for pair in range(pairs):
        angles = np.pi * (pair + 1) / (pairs + 1) * exponents
        rows += [np.cos(angles + phase) for phase in (0, np.pi / 3, -np.pi / 3)]
    return rows / np.linalg.norm(rows, axis=1, keepdims=True)
