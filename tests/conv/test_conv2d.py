import re
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import export, lax
from jax.sharding import AxisType, NamedSharding, PartitionSpec

from capsjax.conv import METHODS, conv2d
from capsjax.errors import CapsjaxError
from tests.platforms import as_for_cuda

# The images' shape, the kernel's, stride, padding and groups.
CASES = {
    "primary capsules": ((2, 24, 20, 3), (9, 9, 3, 4), 2, 0, 1),
    "several ragged tiles": ((2, 45, 31, 2), (9, 7, 2, 3), 2, 1, 1),
    "long kernel": ((1, 40, 16, 2), (15, 2, 2, 3), 1, 0, 1),
    "3x3": ((3, 9, 14, 5), (3, 3, 5, 4), 1, 1, 1),
    "strided 3x3": ((3, 10, 7, 5), (3, 3, 5, 4), 2, 1, 1),
    "stride beyond the kernel": ((2, 11, 9, 3), (2, 1, 3, 4), 3, 0, 1),
    "padding beyond the kernel": ((2, 1, 2, 3), (3, 3, 3, 2), 2, 4, 1),
    "one output": ((2, 5, 6, 3), (5, 5, 3, 2), 4, 0, 1),
    "pointwise": ((2, 5, 6, 3), (1, 1, 3, 4), 2, 1, 1),
    "grouped": ((2, 8, 7, 6), (3, 3, 2, 9), 1, 1, 3),
    "depthwise": ((2, 9, 2, 4), (3, 5, 1, 8), 2, 2, 4),
    "depthwise, in unequal parts of a batch": ((35, 5, 6, 2), (3, 2, 1, 2), 3, 1, 2),
    "depthwise, padded beyond the kernel": ((2, 4, 3, 2), (2, 3, 1, 2), 2, 5, 2),
}
OWN = ("fourier", "winograd", "patches")
FOR_TENSOR_CORES = ("dft", "gathered")
# Large enough for "auto" to choose the Fourier form.
LARGE = ((32, 14, 12, 8), (9, 9, 8, 5))


def operands(*shapes, dtype=np.float32):
    rng = np.random.default_rng(0)
    return [rng.normal(0.3, 1, shape).astype(dtype) for shape in shapes]


def stock(images, kernel, stride=1, padding=0, groups=1):
    return lax.conv_general_dilated(
        images,
        kernel,
        (stride, stride),
        [(padding, padding)] * 2,
        dimension_numbers=("NHWC", "HWIO", "NHWC"),
        feature_group_count=groups,
    )


def with_gradients(conv, **options):
    def results(images, kernel):
        out, backward = jax.vjp(lambda *both: conv(*both, **options), images, kernel)
        weights = np.cos(np.arange(out.size)).astype(out.dtype).reshape(out.shape)
        return out, *backward(weights)

    return jax.jit(results)


def assert_close(found, expected, tolerance=3e-5):
    """Within `tolerance` of the largest expected value."""
    for one, other in zip(*map(jax.tree.leaves, (found, expected)), strict=True):
        assert (one.shape, one.dtype) == (other.shape, other.dtype)
        one, other = np.asarray(one, np.float64), np.asarray(other, np.float64)
        np.testing.assert_allclose(one, other, rtol=0, atol=tolerance * np.abs(other).max())


@pytest.mark.parametrize("case", CASES)
def test_values_and_gradients_are_those_of_lax(case):
    *shapes, stride, padding, groups = CASES[case]
    options = {"stride": stride, "padding": padding, "groups": groups}
    expected = with_gradients(stock, **options)(*operands(*shapes))
    for method in OWN:
        assert_close(with_gradients(conv2d, method=method, **options)(*operands(*shapes)), expected)


@pytest.mark.parametrize("case", CASES)
def test_so_are_those_of_the_forms_for_tensor_cores(case):
    *shapes, stride, padding, groups = CASES[case]
    options = {"stride": stride, "padding": padding, "groups": groups}
    expected = with_gradients(stock, **options)(*operands(*shapes))
    for method in FOR_TENSOR_CORES:
        assert_close(with_gradients(conv2d, method=method, **options)(*operands(*shapes)), expected)


@pytest.mark.parametrize("method", FOR_TENSOR_CORES)
def test_they_multiply_bfloat16_on_cuda_and_lose_little_by_it(method):
    both = operands((2, 24, 24, 8), (9, 9, 8, 4), dtype=jnp.bfloat16)
    both_ways = with_gradients(conv2d, stride=2, method=method)
    program = both_ways.trace(*both).lower(lowering_platforms=("cuda",)).as_text()
    products = re.findall(r"stablehlo\.(?:dot_general|convolution).*", program)
    assert len(products) >= 3
    assert not any("f32" in line or "HIGHEST" in line for line in products)
    assert_close(both_ways(*both), with_gradients(stock, stride=2)(*both), 0.02)


@pytest.mark.parametrize(
    ("images", "kernel", "stride", "padding", "form"),
    [
        ((32, 24, 24, 16), (9, 9, 16, 4), 2, 0, "dft"),
        ((2, 24, 24, 16), (9, 9, 16, 4), 2, 0, "gathered"),  # too few images to pay for the DFT
        ((2, 13, 12, 3), (7, 7, 3, 4), 2, 3, "gathered"),
        ((2, 1, 20, 3), (1, 9, 3, 4), 2, 0, "gathered"),
        ((2, 12, 12, 3), (3, 3, 3, 16), 1, 1, "gathered"),  # a first layer
        ((32, 16, 16, 16), (5, 5, 16, 4), 1, 0, "lax"),
        ((16, 26, 26, 16), (15, 15, 16, 1), 1, 0, "lax"),  # the DFT's matrix would be too large
        ((2, 28, 28, 3), (9, 9, 3, 4), 2, 0, "lax"),
        ((2, 12, 12, 3), (9, 9, 3, 4), 1, 0, "lax"),
    ],
)
def test_the_default_on_cuda(images, kernel, stride, padding, form):
    both, options = operands(images, kernel), {"stride": stride, "padding": padding}

    def products(method):
        traced = with_gradients(conv2d, method=method, **options).trace(*both)
        program = traced.lower(lowering_platforms=("cuda",)).as_text()
        return sorted(re.findall(r"stablehlo\.(?:dot_general|convolution).* : (.*)", program))

    assert products("auto") == products(form) != []
    found = as_for_cuda(with_gradients(conv2d, **options))(*both)
    assert_close(found, with_gradients(stock, **options)(*both))


@pytest.mark.parametrize(("channels", "form"), [(63, "patches"), (64, "winograd")])
def test_a_kernel_of_four_taps_is_transformed_only_if_it_is_wide(channels, form):
    both = operands((8, 32, 32, channels), (2, 2, channels, 4))

    def products(method):
        program = jax.jit(partial(conv2d, method=method)).lower(*both).as_text()
        return re.findall(r"stablehlo\.dot_general.* : (.*)", program)

    assert products("auto") == products(form) != []


@pytest.mark.parametrize("method", ["auto", "lax"])
def test_the_default_and_the_override(method):
    expected = with_gradients(stock)(*operands(*LARGE))
    assert_close(with_gradients(conv2d, method=method)(*operands(*LARGE)), expected)


def test_float64_keeps_its_precision():
    with jax.enable_x64():
        both = operands(*LARGE, dtype=np.float64)
        assert_close(with_gradients(conv2d)(*both), with_gradients(stock)(*both), 1e-12)


@pytest.mark.parametrize("method", OWN)
def test_bfloat16_is_rounded_only_once(method):
    both = operands((2, 14, 12, 8), (5, 5, 8, 5), dtype=jnp.bfloat16)
    found = jax.jit(partial(conv2d, method=method))(*both)
    assert found.dtype == jnp.bfloat16
    expected = stock(*(x.astype(np.float32) for x in both))
    np.testing.assert_allclose(np.float32(found), expected, rtol=2**-8, atol=1e-3)


def test_float16_does_not_overflow_in_the_dft():
    images, (kernel,) = np.full((1, 20, 20, 2), 255, np.float16), operands((9, 9, 2, 3))
    found = conv2d(images, kernel.astype(np.float16), method="dft")
    assert_close(np.float32(found), stock(np.float32(images), kernel), 2e-3)


def test_integer_images_become_floats():
    images, (kernel,) = np.full((1, 4, 4, 1), 200, np.uint8), operands((3, 3, 1, 2))
    assert_close(jax.jit(conv2d)(images, kernel), stock(images.astype(np.float32), kernel))


@pytest.mark.parametrize("method", METHODS)
def test_an_empty_batch(method):
    out = jax.jit(partial(conv2d, method=method))(*operands((0, 6, 5, 2), (3, 3, 2, 4)))
    assert out.shape == (0, 4, 3, 4)


@pytest.mark.parametrize("groups", [1, 4])
def test_an_empty_batch_has_no_gradient(groups):
    both = operands((0, 6, 5, 4), (3, 3, 4 // groups, 4))
    _, _, kernel_bar = with_gradients(conv2d, groups=groups)(*both)
    np.testing.assert_array_equal(kernel_bar, np.zeros_like(both[1]))


@pytest.mark.parametrize("transform", [jax.vmap, jax.pmap])
def test_gradients_under_a_mapped_axis(transform):
    images, kernels = operands(*((2, *shape) for shape in LARGE))
    found = transform(with_gradients(conv2d))(images, kernels)
    assert_close(
        [x[1] for x in jax.device_get(found)], with_gradients(stock)(images[1], kernels[1])
    )


@pytest.mark.parametrize("method", OWN + FOR_TENSOR_CORES)
def test_a_sharded_batch_is_never_gathered(method):
    mesh = jax.make_mesh((2,), ("batch",), axis_types=(AxisType.Auto,))
    images, kernel = operands((4, 13, 11, 3), (3, 3, 3, 5))
    split = jax.device_put(images, NamedSharding(mesh, PartitionSpec("batch")))
    compiled = with_gradients(conv2d, method=method).lower(split, kernel).compile()
    for collective in "all-gather", "all-to-all", "collective-permute":
        assert collective not in compiled.as_text()
    assert_close(compiled(split, kernel), with_gradients(stock)(images, kernel))


@pytest.mark.parametrize("case", ["primary capsules", "several ragged tiles", "depthwise"])
def test_an_explicit_mesh_keeps_the_batch_split(case):
    mesh = jax.make_mesh((2,), ("batch",), axis_types=(AxisType.Explicit,))
    *shapes, stride, padding, groups = CASES[case]
    images, kernel = operands(*shapes)
    split = jax.device_put(images, NamedSharding(mesh, PartitionSpec("batch")))

    def total(images, kernel, method):
        out = conv2d(images, kernel, stride=stride, padding=padding, groups=groups, method=method)
        assert jax.typeof(out).sharding.spec[0] == "batch"
        return out.sum()

    for method in OWN + FOR_TENSOR_CORES:
        jax.jit(jax.grad(total, (0, 1)), static_argnums=2).trace(split, kernel, method)


@pytest.mark.parametrize("kernel_shape", [(9, 9, 8, 5), (3, 3, 8, 5), (2, 1, 8, 5), (3, 3, 1, 8)])
def test_export_with_a_free_batch(kernel_shape):
    images, kernel = operands(LARGE[0], kernel_shape)
    groups = 8 // kernel_shape[2]
    function = jax.jit(lambda images: conv2d(images, kernel, groups=groups))
    spec = jax.ShapeDtypeStruct(export.symbolic_shape("batch, 14, 12, 8"), jnp.float32)
    exported = export.export(function, platforms=["cpu", "cuda"])(spec)
    assert_close(exported.call(images[:3]), stock(images[:3], kernel, groups=groups))


@pytest.mark.parametrize(
    ("side", "channels", "dtype", "own"),
    [
        (9, 256, "float32", {"cpu", "cuda"}),
        (9, 256, "bfloat16", {"cpu", "cuda"}),
        (9, 8, "float32", {"cpu"}),
        (3, 256, "float32", {"cpu"}),
    ],
)
def test_which_platforms_leave_the_stock_convolution(side, channels, dtype, own):
    shapes = (128, 14, 12, channels), (side, side, channels, 5)
    traced = with_gradients(conv2d).trace(*(jax.ShapeDtypeStruct(each, dtype) for each in shapes))
    for platform in ("cpu", "cuda", "tpu"):
        program = traced.lower(lowering_platforms=(platform,)).as_text()
        assert ("dot_general" in program) == (platform in own)
        assert ("stablehlo.convolution" in program) == (platform not in own)


@pytest.mark.parametrize(("side", "stride"), [(9, 2), (9, 1), (3, 2), (3, 1)])
def test_a_cpu_never_takes_the_stock_gradient_which_is_slow_on_small_maps(side, stride):
    shapes = (1, 10, 10, 256), (side, side, 256, 256)
    both_ways = with_gradients(conv2d, stride=stride)
    traced = both_ways.trace(*(jax.ShapeDtypeStruct(each, "float32") for each in shapes))
    assert "stablehlo.convolution" not in traced.lower(lowering_platforms=("cpu",)).as_text()


def test_an_export_for_cuda_keeps_the_stock_convolution():
    images = jax.ShapeDtypeStruct(export.symbolic_shape("batch, 14, 12, 256"), jnp.float32)
    kernel = jax.ShapeDtypeStruct((9, 9, 256, 5), jnp.float32)
    program = export.export(jax.jit(conv2d), platforms=["cuda"])(images, kernel).mlir_module()
    assert "stablehlo.convolution" in program


@pytest.mark.parametrize("method", METHODS)
def test_forward_mode_alone_and_over_reverse_mode(method):
    both = operands((2, 6, 5, 3), (3, 3, 3, 4))

    def forward(conv):
        gradient = jax.grad(lambda *both: jnp.sum(conv(*both) ** 2), (0, 1))
        return jax.jit(lambda *both: [jax.jvp(x, both, both) for x in (conv, gradient)])(*both)

    assert_close(forward(partial(conv2d, method=method)), forward(stock))


def multiply_adds(side):
    """Of the products that the default makes on a CPU, for Hollósi et al.'s primary capsules."""
    shapes = [(128, side, side, 256), (9, 9, 256, 256)]
    traced = jax.jit(lambda *both: conv2d(*both, stride=2)).trace(
        *(jax.ShapeDtypeStruct(shape, jnp.float32) for shape in shapes)
    )
    return traced.lower().cost_analysis()["flops"] / 2


def test_the_cost_is_a_fraction_of_the_direct_one_and_linear_in_the_pixels():
    per_output = [multiply_adds(side) / ((side - 8) // 2) ** 2 for side in (24, 72, 264)]
    assert per_output[0] < 0.2 * 128 * 81 * 256 * 256
    assert max(per_output[1:]) <= per_output[0]


@pytest.mark.parametrize(
    ("images", "kernel", "options", "message"),
    [
        ((6, 6, 2), (3, 3, 2, 4), {}, r"axes \[batch, height, width, channels\]"),
        ((1, 6, 6, 3), (3, 3, 2, 4), {}, "have 3 channels, but .* reads 2"),
        ((1, 6, 6, 4), (3, 3, 2, 3), {"groups": 2}, r"groups \(2\) must divide the 3"),
        ((1, 6, 2, 2), (3, 3, 2, 4), {}, "6x2 with padding 0 are smaller than the 3x3"),
        ((1, 6, 6, 2), (3, 3, 2, 4), {"stride": 0}, "stride must be one integer of at least 1"),
        ((1, 6, 6, 2), (3, 3, 2, 4), {"padding": "SAME"}, "padding must be one integer"),
        ((1, 6, 6, 2), (3, 3, 2, 4), {"method": "fourer"}, "Did you mean 'fourier'"),
    ],
)
def test_bad_arguments_are_named(images, kernel, options, message):
    with pytest.raises(CapsjaxError, match=message):
        conv2d(*operands(images, kernel), **options)
