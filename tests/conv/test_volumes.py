from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import AxisType, NamedSharding, PartitionSpec

from capsjax.conv.volumes import conv3d
from tests.conv.test_conv2d import assert_close, operands, with_gradients
from tests.platforms import as_for_cuda

TILED = ((2, 9, 6, 7, 8), (3, 3, 3, 8, 5))


def stock(volumes, kernel, stride=1, padding=0):
    axes, edges = ("NDHWC", "DHWIO", "NDHWC"), [(padding, padding)] * 3
    return lax.conv_general_dilated(volumes, kernel, (stride,) * 3, edges, dimension_numbers=axes)


@pytest.mark.parametrize(
    ("shapes", "stride", "padding"),
    [
        (TILED, 1, 1),
        (((3, 12, 7, 11, 8), TILED[1]), 1, 0),
        (((16, 1, 2, 1, 8), TILED[1]), 1, 2),
        (TILED, 2, 1),
        (((2, 5, 6, 7, 2), (2, 1, 3, 2, 3)), 1, 1),
    ],
)
def test_values_and_gradients(shapes, stride, padding):
    both, options = operands(*shapes), {"stride": stride, "padding": padding}
    expected = with_gradients(stock, **options)(*both)
    assert_close(with_gradients(conv3d, **options)(*both), expected)


def test_only_a_cpu_takes_216_products_of_a_tile():
    conv, both = partial(conv3d, padding=1), operands((2, 8, 8, 8, 8), TILED[1])
    traced = jax.jit(conv).trace(*both)
    assert "216x16x8xf32" in traced.lower(lowering_platforms=("cpu",)).as_text()
    assert "216x" not in traced.lower(lowering_platforms=("cuda",)).as_text()
    assert_close(as_for_cuda(conv)(*both), stock(*both, padding=1))


def test_bfloat16_is_transformed_in_float32():
    both = operands(*TILED, dtype=jnp.bfloat16)
    found = conv3d(*both, padding=1)
    assert found.dtype == jnp.bfloat16
    expected = stock(*(x.astype("f") for x in both), padding=1)
    np.testing.assert_allclose(found.astype("f"), expected, rtol=2**-8, atol=1e-3)


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
def test_a_sharded_batch_is_never_gathered(kind):
    mesh = jax.make_mesh((2,), ("batch",), axis_types=(kind,))
    volumes, kernel = operands(*TILED)
    split = jax.device_put(volumes, NamedSharding(mesh, PartitionSpec("batch")))
    compiled = jax.jit(partial(conv3d, padding=1)).lower(split, kernel).compile()
    for collective in "all-gather", "all-to-all", "collective-permute":
        assert collective not in compiled.as_text()
    assert_close(compiled(split, kernel), stock(volumes, kernel, padding=1))
