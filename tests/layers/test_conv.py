import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

from capsjax.errors import CapsjaxError
from capsjax.layers.conv import Conv

IMAGES = np.random.default_rng(0).normal(size=(2, 9, 8, 4)).astype(np.float32)


def test_it_computes_what_flax_does():
    ours = Conv(4, 6, 3, stride=2, padding=1, groups=2, rngs=nnx.Rngs(0))
    theirs = nnx.Conv(4, 6, (3, 3), 2, padding=1, feature_group_count=2, rngs=nnx.Rngs(1))
    ours.bias[...] = jnp.arange(6.0)
    nnx.update(theirs, nnx.state(ours))
    np.testing.assert_allclose(ours(IMAGES), theirs(IMAGES), atol=1e-5)


def test_dtype_is_the_outputs_and_not_the_weights():
    conv = Conv(4, 6, 1, use_bias=False, dtype=jnp.bfloat16, rngs=nnx.Rngs(0))
    assert (conv(IMAGES).dtype, conv.kernel[...].dtype) == (jnp.bfloat16, jnp.float32)
    assert conv.bias is None


def test_the_method_reaches_the_function():
    with pytest.raises(CapsjaxError, match="Did you mean 'lax'"):
        Conv(4, 6, 3, method="lux", rngs=nnx.Rngs(0))(IMAGES)
