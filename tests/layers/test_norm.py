import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

from capsjax import CapsjaxError
from capsjax.layers import ClassCapsules, ConvCapsules, VBRouting
from capsjax.layers.norm import BatchNorm

INPUTS = np.random.default_rng(0).normal(2, 3, (4, 3, 2, 5)).astype(np.float32)


def layer(kind=BatchNorm):
    norm = kind(5, rngs=nnx.Rngs(0))
    norm.scale[...], norm.bias[...] = jnp.arange(1.0, 6.0), jnp.arange(5.0)
    return norm


@nnx.jit
def trained(norm, inputs):
    """The output, and the gradients of the parameters and the inputs."""

    def loss(norm, inputs):
        out = norm(inputs)
        return jnp.sin(out).sum(), out

    gradients, out = nnx.grad(loss, argnums=(0, 1), has_aux=True)(norm, inputs)
    return [out, *jax.tree.leaves(gradients)]


@pytest.mark.parametrize("inputs", [INPUTS, INPUTS[:, 0, 0]], ids=["maps", "vectors"])
def test_values_and_gradients_are_those_of_flax(inputs):
    both = (trained(layer(kind), inputs) for kind in (BatchNorm, nnx.BatchNorm))
    for found, expected in zip(*both, strict=True):
        np.testing.assert_allclose(found, expected, rtol=1e-4, atol=1e-4)


def test_evaluation_uses_the_running_statistics_and_keeps_them():
    norm = layer()
    trained(norm, INPUTS)
    mean, variance = 0.1 * INPUTS.mean((0, 1, 2)), 0.9 + 0.1 * INPUTS.var((0, 1, 2), ddof=1)
    norm.eval()
    expected = (INPUTS - mean) / np.sqrt(variance + 1e-5) * np.arange(1, 6) + np.arange(5)
    np.testing.assert_allclose(trained(norm, INPUTS)[0], expected, atol=1e-4)
    np.testing.assert_allclose([norm.mean[...], norm.var[...]], [mean, variance], rtol=1e-5)


def test_an_axis_name_pools_the_devices_statistics():
    def call(inputs, axis_name=None):
        norm = layer()
        norm.train(axis_name=axis_name)
        return norm(inputs), norm.var[...]

    out, variance = jax.pmap(lambda x: call(x, "i"), "i")(INPUTS.reshape(2, 2, 3, 2, 5))
    expected = jax.jit(call)(INPUTS)
    np.testing.assert_allclose(np.reshape(out, INPUTS.shape), expected[0], atol=1e-5)
    np.testing.assert_allclose(np.asarray(variance)[0], expected[1], rtol=1e-5)


def test_bfloat16_has_float32_statistics():
    norm, inputs = BatchNorm(5, dtype="bfloat16", rngs=nnx.Rngs(0)), INPUTS.astype(jnp.bfloat16)
    assert trained(norm, inputs)[0].dtype == jnp.bfloat16
    expected = 0.1 * inputs.astype(np.float32).mean((0, 1, 2))
    np.testing.assert_allclose(norm.mean[...], expected, rtol=1e-5)


@pytest.mark.parametrize("shape", [(2, 5), (7, 5)])
def test_constant_inputs_stay_finite(shape):
    norm = BatchNorm(5, affine=False, rngs=nnx.Rngs(0))
    results = trained(norm, np.full(shape, 1000.1, np.float32))
    assert all(np.isfinite(x).all() for x in (*results, norm.var[...]))


@pytest.mark.parametrize("kind", [ClassCapsules, ConvCapsules])
def test_examples_that_are_only_padding_do_not_move_vb_s_statistics(kind):
    poses = np.random.default_rng(0).standard_normal((5, 3, 3, 2, 4), np.float32)
    mask = np.broadcast_to((np.arange(5) < 3)[:, None, None, None], poses.shape[:-1])
    types, options = (2, {"window": 3, "padding": 1}) if kind is ConvCapsules else ((3, 3, 2), {})

    @nnx.jit
    def results(poses, mask):
        capsules = kind("vb", types, 4, 3, 4, **options, rngs=nnx.Rngs(0))
        out = capsules(poses, mask=mask)
        return jax.tree.leaves([out.poses[:3], out.activations[:3], nnx.state(capsules)])

    for padded, alone in zip(results(poses, mask), results(poses[:3], None), strict=True):
        np.testing.assert_allclose(padded, alone, atol=1e-4)


def test_an_empty_batch_leaves_the_running_statistics():
    (norm := layer())(INPUTS[:0])
    assert (norm.mean[...].tolist(), norm.var[...].tolist()) == ([0] * 5, [1] * 5)


@pytest.mark.parametrize("batch", [(), (1,)])
def test_vb_does_not_train_on_one_example_whose_scores_would_all_be_a_half(batch):
    vb, poses = VBRouting(6, 4, 3, 4, rngs=nnx.Rngs(0)), jnp.ones((*batch, 6, 4))
    with pytest.raises(CapsjaxError, match="larger batch"):
        nnx.eval_shape(lambda vb: vb(poses), vb)
    vb.eval()
    assert nnx.eval_shape(lambda vb: vb(poses), vb).activations.shape == (*batch, 3)
