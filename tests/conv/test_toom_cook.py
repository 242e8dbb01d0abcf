import numpy as np
import pytest

from capsjax.conv.toom_cook import product_count, transforms


@pytest.mark.parametrize("taps", [2, 3, 4, 5, 7, 9, 11, 17])
def test_every_tile_length_is_exact_and_well_conditioned(taps):
    rng = np.random.default_rng(0)
    for outputs in range(1, max(12, taps) + 1):
        tile, kernel = rng.normal(size=outputs + taps - 1), rng.normal(size=taps)
        matrices = transforms(outputs, taps)
        found = matrices.output @ ((matrices.tile @ tile) * (matrices.kernel @ kernel))
        np.testing.assert_allclose(found, np.correlate(tile, kernel), atol=1e-11)
        assert len(matrices.tile) == product_count(outputs, taps)

        # How much larger the products are than the result: the growth of rounding errors in 2-D.
        squares = np.square(matrices.tile).sum(1) * np.square(matrices.kernel).sum(1)
        assert (np.square(matrices.output) @ squares).mean() / taps < 60
