"""What XLA's GPU compiler makes of our programs. `make test-compiled` installs it."""

from functools import partial

import jax
import jax.numpy as jnp
import pytest

from benchmarks import compiled
from benchmarks.cards import CARDS, cost_on
from benchmarks.segmenters import Segmenter
from benchmarks.trainer import Trainer
from capsjax import routing
from capsjax.conv import conv2d

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not compiled.has_compiler(), reason="for `make test-compiled`"),
]
on_h100 = partial(cost_on, "H100")

# The most FLOPs, bytes and launches. Each leaves the compiler a little room.
LIMITS = {
    "gtsrb_modified": (115e9, 3.6e9, 80),
    "gtsrb_modified_bfloat16": (115e9, 2.2e9, 80),
    "gtsrb_dynamic_bfloat16": (115e9, 8.5e9, 90),
    "cifar10_protocaps": (9e9, 0.7e9, 290),
    "fashion_mnist_em": (8e9, 0.9e9, 220),
    "cifar10_fast": (255e9, 3.1e9, 400),
}


def array(*shape, dtype="float32"):
    return jax.ShapeDtypeStruct(shape, dtype)


def counts(cost):
    return cost.flops, cost.bytes, cost.launches


def with_gradients(function):
    def run(bar, *arguments):
        out, backward = jax.vjp(function, *arguments)
        return out, backward(bar)

    return run


@pytest.mark.parametrize(("dtype", "size"), [("float32", 4), ("bfloat16", 2)])
def test_a_fused_loop_reads_and_writes_each_array_once(dtype, size):
    x = array(300, 70, dtype=dtype)
    assert counts(on_h100(lambda x, y: jnp.sin(x) * y + x, x, x)) == (0, 3 * 300 * 70 * size, 1)


@pytest.mark.parametrize("card", CARDS)
def test_a_product_counts_alike_from_triton_and_from_cublas(card):
    cost = cost_on(card, jnp.matmul, array(3, 2048, 128), array(3, 128, 1024))
    numbers = 3 * (2048 * 128 + 128 * 1024 + 2048 * 1024)
    assert counts(cost) == (2 * 3 * 2048 * 128 * 1024, 4 * numbers, 1)


def test_a_convolution_and_its_two_gradients_cost_the_same():
    convolve = partial(conv2d, stride=2, method="lax")
    bar, images, kernel = array(4, 15, 10, 24), array(4, 31, 23, 16), array(3, 5, 16, 24)
    flops = 2 * (4 * 15 * 10 * 24) * (3 * 5 * 16)
    assert on_h100(convolve, images, kernel).flops == flops
    assert on_h100(with_gradients(convolve), bar, images, kernel).flops == 3 * flops


def test_only_what_is_sliced_or_updated_counts():
    x, row = array(1000, 64), 4 * 64
    assert on_h100(lambda x: x[10:20] * 2, x).bytes == 2 * 10 * row
    update = on_h100(lambda x, y: x.at[3:8].set(2 * y), x, array(5, 64), donate_argnums=0)
    assert 2 * 5 * row <= update.bytes < 3 * 5 * row


def test_loops_count_each_round_and_one_of_unknown_length_is_refused():
    def repeated(count, function):
        return lambda x: jax.lax.fori_loop(0, count, lambda _, x: function(x), x)

    x = array(256, 256)
    assert on_h100(repeated(5, repeated(7, lambda x: x @ x)), x).flops == 35 * 2 * 256**3
    with pytest.raises(ValueError, match="depend on the data"):
        on_h100(lambda x: jax.lax.while_loop(lambda x: x.sum() < 9, jnp.exp, x), x)


def test_scratch_memory_holds_what_passes_between_kernels():
    cost = on_h100(lambda x: (x @ x.T) @ x, array(2048, 64))
    assert cost.scratch_bytes >= 4 * 2048**2 > on_h100(jnp.sin, array(2048, 2048)).scratch_bytes


@pytest.mark.parametrize("name", LIMITS)
def test_a_step_compiles_and_stays_within_its_limits(name):
    found = counts(compiled.step_cost(Trainer(compiled.STEPS[name]), "H100"))
    assert all(0 < x <= most for x, most in zip(found, LIMITS[name], strict=True)), found


@pytest.mark.parametrize(
    ("card", "dtype"), [("H100", "bfloat16"), ("A100", "float32"), ("T4", "float32")]
)
def test_a_strided_kernel_wastes_few_multiplications(card, dtype):
    for side, taps, stride in (24, 9, 2), (16, 9, 2), (26, 9, 2), (28, 9, 2), (24, 7, 3):
        out = (side - taps) // stride + 1
        shapes = (16, out, out, 32), (16, side, side, 24), (taps, taps, 24, 32)
        both_ways = with_gradients(partial(conv2d, stride=stride))
        cost = cost_on(card, both_ways, *(array(*shape, dtype=dtype) for shape in shapes))
        assert 1 <= cost.flops / (3 * 2 * 16 * out**2 * 32 * taps**2 * 24) <= 1.6, side


@pytest.mark.parametrize(("name", "window"), [("segcaps", (512, 512)), ("segment", (32, 32, 32))])
def test_a_segmenter_fits_a_t4(name, window):
    network = Segmenter(name, window)
    assert 0 < cost_on("T4", network.gradient, network.trained, network.batch).scratch_bytes <= 4e9


def test_dynamic_routing_passes_over_bfloat16_votes():
    both_ways = with_gradients(lambda *both: routing.dynamic_routing(*both).poses)
    poses, weights = array(128, 2048, 8, dtype="bfloat16"), array(2048, 8, 43, 16)
    assert on_h100(both_ways, array(128, 43, 16), poses, weights).bytes <= 7e9


def test_em_routing_stacks_no_votes_for_its_gradient():
    both_ways = with_gradients(lambda *both: routing.em_routing(*both).poses)
    weights = routing.MixtureWeights(array(144, 4, 16, 4), array(16), array(16))
    assert on_h100(both_ways, array(1024, 16, 16), array(1024, 144, 16), weights).bytes <= 5e9
