"""Layers along one, two and three axes."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

from capsjax import CapsjaxError, routing
from capsjax.layers import ClassCapsules, ConvCapsules, TypeCapsules
from capsjax.layers.conv import VolumeConv
from capsjax.layers.methods import METHODS


def normal(*shape):
    return np.random.default_rng(0).standard_normal(shape, np.float32)


def routed(method, poses, **window):
    layer = ConvCapsules(method, 2, 4, 3, 4, **window, rngs=nnx.Rngs(0))
    return nnx.jit(ConvCapsules.__call__)(layer, poses)


@pytest.mark.slow
@pytest.mark.parametrize("method", METHODS)
def test_an_axis_of_one_cell_changes_nothing(method):
    poses = normal(2, 7, 2, 4)
    line = routed(method, poses, window=(3,), stride=2, padding=1)
    volume = routed(method, poses[:, :, None, None], window=(3, 1, 1), stride=2, padding=(1, 0, 0))
    for one, other in zip(line, volume, strict=True):
        np.testing.assert_allclose(one, other[:, :, 0, 0], atol=1e-5)


def test_a_volume_s_window_has_its_cells_in_order():
    layer = ConvCapsules(
        "dynamic", 2, 4, 3, 4, window=(2, 3, 1), stride=(1, 2, 3), rngs=nnx.Rngs(0)
    )
    poses = normal(1, 3, 5, 4, 2, 4)
    out = layer(poses).poses
    assert out.shape == (1, 2, 2, 2, 3, 4)
    alone = layer.layer(poses[:, 1:3, 2:5, 3].reshape(1, -1, 4)).poses
    np.testing.assert_allclose(out[:, 1, 1, 1], alone, atol=1e-6)


@pytest.mark.parametrize("method", ["modified", "prototype"])
def test_upsampling_repeats_each_cell(method):
    poses, window = normal(1, 2, 3, 2, 4), {"window": 3, "padding": 1}
    expected = routed(method, poses.repeat(2, 1).repeat(3, 2), **window).poses
    found = routed(method, poses, upsample=(2, 3), **window).poses
    np.testing.assert_allclose(found, expected, atol=1e-5)


@pytest.mark.parametrize(
    ("method", "options", "window"),
    [
        ("modified", {"gain": 3.0}, {"window": (3, 3), "padding": 1}),
        ("modified", {"reading": "sum"}, {"window": (3, 2), "stride": 2, "upsample": (1, 2)}),
        ("modified", {"squash": jnp.tanh}, {"window": (3, 3), "padding": (1, 0)}),
        ("modified", {"shared": True}, {"window": (2, 2)}),
        ("modified", {}, {"window": (3, 3, 3), "padding": 1}),
        ("uniform", {"gain": 0.5}, {"window": (1, 2, 3), "stride": 2, "padding": 1}),
    ],
)
def test_summing_windows_by_a_convolution_gives_the_equations(method, options, window):
    poses = normal(2, *(6, 7, 5)[: len(window["window"])], 2, 4)
    mask = poses[..., 0] > -1

    def results(path):
        given = {"options": options | {"path": path}, "rngs": nnx.Rngs(0)}
        layer = ConvCapsules(method, 2, 4, 3, 4, **window, **given)

        def total(layer, poses):
            out = layer(jnp.where(mask[..., None], poses, jnp.nan), mask=mask)
            return sum(jnp.cos(3 * x).sum() for x in out), out

        return nnx.jit(nnx.grad(total, argnums=(0, 1), has_aux=True))(layer, poses)

    for found, expected in zip(
        *(jax.tree.leaves(results(x)) for x in ("auto", "plain")), strict=True
    ):
        assert found.shape == expected.shape
        assert np.linalg.norm(found - expected) <= 2e-5 * np.linalg.norm(expected)


@pytest.mark.parametrize(("built", "given"), [("uniform", "modified"), ("modified", "dynamic")])
def test_a_replaced_layer_runs_its_own_equations(built, given):
    one, other = (ConvCapsules(x, 2, 4, 3, 4, window=2, rngs=nnx.Rngs(0)) for x in (built, given))
    one.layer, poses = other.layer, normal(1, 3, 3, 2, 4)
    np.testing.assert_array_equal(one(poses).poses, other(poses).poses)


def test_a_volume_of_capsules_is_classified():
    layer = ClassCapsules("modified", (2, 3, 4, 2), 4, 5, 4, rngs=nnx.Rngs(0))
    assert layer(normal(1, 2, 3, 4, 2, 4)).couplings.shape == (1, 48, 5)


def test_tuples_must_agree_on_the_axes():
    with pytest.raises(CapsjaxError, match="same length"):
        routing.Window((3, 3), (1, 1, 1))
    with pytest.raises(CapsjaxError, match="depth, height, width"):
        routed("modified", normal(1, 4, 4, 2, 4), window=(3, 3, 3))


@pytest.mark.parametrize("stride", [1, 2])
def test_stacked_slices_make_a_3d_convolution(stride):
    layer = VolumeConv(2, 3, 3, stride=stride, padding=1, rngs=nnx.Rngs(0))
    volumes, kernel = normal(2, 5, 6, 7, 2), layer.kernel[...].reshape(3, 3, 3, 2, 3)
    axes = ("NDHWC", "HWDIO", "NDHWC")
    expected = jax.lax.conv_general_dilated(
        volumes, kernel, (stride,) * 3, [(1, 1)] * 3, dimension_numbers=axes
    )
    np.testing.assert_allclose(layer(volumes), expected, atol=1e-5)


def test_type_capsules_route_each_position_s_votes_dynamically():
    layer = TypeCapsules(4, 3, 5, window=1, rngs=nnx.Rngs(0))
    layer.bias[...] = jnp.zeros((3, 5))
    poses = normal(2, 3, 4, 6, 4)
    expected = routing.dynamic_routing(poses, layer.votes.kernel[...].reshape(4, 3, 5))
    for found, wanted in zip(layer(poses), expected, strict=True):
        np.testing.assert_allclose(found, wanted, atol=1e-5)


def test_type_capsules_upsample_by_a_transposed_convolution():
    layer = TypeCapsules(4, 1, 5, upsample=True, rngs=nnx.Rngs(0))
    poses, corners = normal(2, 3, 4, 1, 4), layer.votes.kernel[...].reshape(2, 2, 4, 2, 2, 5)
    kernel = corners[:, :, :, ::-1, ::-1].transpose(0, 3, 1, 4, 2, 5).reshape(4, 4, 4, 5)
    votes = jax.lax.conv_transpose(poses[..., 0, :], kernel, (2, 2), [(2, 2)] * 2)
    np.testing.assert_allclose(
        layer(poses).poses[..., 0, :], routing.squash(votes + 0.1), atol=1e-5
    )


@pytest.mark.parametrize("axes", [2, 3])
def test_upsampled_poses_and_couplings_lie_at_their_own_corner(axes):
    layer = TypeCapsules(4, 3, 5, upsample=True, axes=axes, rngs=nnx.Rngs(0))
    layer.bias[...] = jnp.zeros((3, 5))
    poses = normal(1, *(2, 3, 4)[:axes], 6, 4)
    out = nnx.jit(lambda layer: layer(poses))(layer)
    votes = layer.votes(np.moveaxis(poses[0], -2, 0))
    # Pixel p is corner (p + 1) % 2 of cell (p + 1) // 2, along each axis.
    pixel = np.array((1, 2, 5)[:axes])
    votes = votes.reshape(*votes.shape[:-1], *[2] * axes, 3, 5)[
        :, *(pixel + 1) // 2, *(pixel + 1) % 2
    ]
    expected = routing.dynamic_routing(jnp.ones((6, 1)), votes[:, None])
    for found, wanted in zip(out, expected, strict=True):
        np.testing.assert_allclose(found[0, *pixel], wanted, atol=1e-5)


@pytest.mark.parametrize(
    ("kind", "options", "cause"),
    [
        (TypeCapsules, {"upsample": 1}, "True or False"),
        (TypeCapsules, {"window": (3, 5)}, "an odd window"),
        (ConvCapsules, {"window": routing.Window(3), "stride": 2}, "its own stride"),
        (ConvCapsules, {"window": 3, "convolution": "fast"}, "convolution method"),
    ],
)
def test_no_option_is_ignored_or_misread(kind, options, cause):
    sizes = (4, 3, 4) if kind is TypeCapsules else ("dynamic", 2, 4, 3, 4)
    with pytest.raises(CapsjaxError, match=cause):
        kind(*sizes, **options, rngs=nnx.Rngs(0))
