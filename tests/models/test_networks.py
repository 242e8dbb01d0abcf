import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from capsjax import CapsjaxError
from capsjax.config import load_config, validate
from capsjax.config.loading import shipped_configs
from capsjax.config.overrides import override
from capsjax.data import PictureFormat, Preprocessing
from capsjax.layers.methods import METHODS
from capsjax.models import Output
from capsjax.models.backbones import BACKBONES
from capsjax.runs.record import Record
from capsjax.training.flops import multiply_adds

SHAPES = {
    "gtsrb": ((32, 32, 3), 43),
    "mnist": ((28, 28, 1), 10),
    "multi_mnist": ((36, 36, 1), 10),
    "shifted_mnist": ((40, 40, 1), 10),
    "fashion_mnist": ((28, 28, 1), 10),
    "fashion_mnist_sample": ((28, 28, 1), 10),
    "smallnorb": ((48, 48, 1), 5),
    "cifar10": ((32, 32, 3), 10),
    "svhn": ((32, 32, 3), 10),
    "imagewoof": ((64, 64, 3), 10),
    "": ((160, 160, 3), 6),
}


def record(name, changes=None, shape=None):
    config = override(load_config(name), changes or {})
    own_shape, classes = SHAPES[config.data.source]
    preprocessing = Preprocessing(PictureFormat(*(shape or own_shape)), config.data.crop_size)
    return Record(config, tuple(map(str, range(classes))), preprocessing, "")


def traced_output(record):
    blueprint = record.blueprint()
    images = jax.ShapeDtypeStruct((2, *record.preprocessing.network_shape), jnp.float32)
    return jax.eval_shape(lambda w, x: blueprint.network(w)(x), blueprint.shapes, images)


def distinct_networks():
    """For each classifier, the config that gives it the smallest images."""
    names = [x for x in shipped_configs() if load_config(x).train.task != "segmentation"]
    records = {name: record(name) for name in names}
    by_size = sorted(records, key=lambda x: records[x].preprocessing.network_shape, reverse=True)
    networks = {(repr(records[x].config.model), records[x].config.train.dtype): x for x in by_size}
    return sorted(networks.values())


@pytest.mark.parametrize("name", distinct_networks())
def test_every_shipped_network_builds(name):
    built = record(name, {"model.convolution": "lax"})
    assert traced_output(built).scores.shape == (2, len(built.class_names))


@pytest.mark.parametrize("name", shipped_configs())
def test_no_config_mirrors_signs_or_digits_or_chooses_on_the_test(name):
    config = validate(load_config(name))
    assert not (
        config.data.augment.flip
        and config.data.source.removeprefix("multi_").removeprefix("shifted_")
        in ("gtsrb", "mnist", "svhn")
    )
    assert not (config.train.log_test and config.data.validation_fraction)


def test_hollosi_network_on_mnist():
    built = record("mnist_dynamic")
    output = traced_output(built)
    assert output.primary.poses.shape == (2, 6, 6, 32, 8)
    assert output.routed[-1].couplings.shape == (2, 1152, 10)
    assert built.blueprint().parameter_count == 6_804_224


@pytest.mark.parametrize(
    ("name", "changes", "expected"),
    [
        ("gtsrb_modified", {}, (81 * 3 + 1) * 256 + (81 * 256 + 1) * 256 + 2048 * 8 * 43 * 16),
        ("cifar10_protocaps", {"model.routing": "self", "model.depth": 1}, 858_768),
        ("cifar10_protocaps", {"model.routing": "self", "model.depth": 2}, 3_375_760),
        *(
            (
                "cifar10_protocaps",
                {"model.routing": "self", "model.backbone": "resnet20", "model.depth": depth},
                expected,
            )
            for depth, expected in [(1, 931_664), (2, 3_187_536)]
        ),
        # The published networks without their classifiers, and ten classes' linear layer.
        ("fashion_mnist_resnet18", {}, 11_176_512 + 5_130),
        ("fashion_mnist_mobilenetv3", {}, 2_971_952 - 2 * 9 * 16 + 9_610),
    ],
)
def test_parameter_counts(name, changes, expected):
    assert record(name, changes).blueprint().parameter_count == expected


def test_flops_are_those_of_the_equations_whichever_path_runs():
    convolutions = 20 * 20 * 81 * 256 + 6 * 6 * 81 * 256 * 256
    votes = 1152 * 10 * 8 * 16
    assert 0 <= multiply_adds(record("mnist_dynamic")) - convolutions - votes <= 6 * 1152 * 160


def test_flops_of_a_users_routing_are_its_products():
    own = multiply_adds(record("quickstart", {"model.routing": "tests.own_routings:GatedRouting"}))
    pooled = multiply_adds(record("quickstart", {"model.routing": "pooling"}))
    primary, votes = 16 * 9 * 128 * 128, 128 * 16 * 10 * 16
    assert votes <= own - pooled - primary <= 1.2 * votes


@pytest.mark.parametrize(("routing", "backbone"), list(zip(METHODS, itertools.cycle(BACKBONES))))
def test_each_routing_and_each_backbone_stacks(routing, backbone):
    changes = {"model.routing": routing, "model.backbone": backbone, "model.depth": 3}
    changes |= {"model.width": 6, "model.capsules": 3, "model.convolution": "lax"}
    changes |= {"data.axes": "depth,height,width"} if backbone == "convnet3d" else {}
    output = traced_output(record("quickstart", changes, (41, 56, 3)))
    assert output.scores.shape == (2, 10)
    assert [layer.activations.ndim for layer in output.routed] == [4, 4, 2]


@pytest.mark.parametrize(
    ("shape", "window"), [((8, 8, 1), 1), ((8, 8, 1), 3), ((40, 56, 3), 2), ((40, 56, 3), 3)]
)
def test_capsule_counts_follow_from_the_image(shape, window):
    changes = {"model.backbone": "resnet20", "model.depth": 2, "model.window": window}
    built = record("quickstart", changes | {"model.convolution": "lax"}, shape)
    hidden = traced_output(built).routed[0]
    assert hidden.poses.shape[1:] == built.blueprint().abstract.head.maps[1]


def test_the_smallest_image_is_named_and_works():
    with pytest.raises(CapsjaxError, match=r"8x8 are too small.*minimum is 17x17"):
        record("mnist_modified", shape=(8, 8, 1)).blueprint()
    assert traced_output(record("mnist_modified", shape=(17, 17, 1))).scores.shape == (2, 10)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model.routing": "dinamic"}, "Did you mean 'dynamic'"),
        ({"model.backbone": "resnet"}, "Did you mean 'resnet"),
        ({"model.routing": "self", "model.decoder": True}, "no poses"),
        ({"model.routing": "pooling", "model.decoder": True}, "needs capsule poses"),
        ({"model.backbone": "vit_s", "model.width": 16}, "6 heads"),
    ],
)
def test_an_impossible_network_is_refused(changes, message):
    with pytest.raises(CapsjaxError, match=message):
        record("quickstart", changes).blueprint()


def test_a_decoder_that_draws_only_black_still_learns():
    changes = {"model.decoder": True, "model.width": 1}
    blueprint = record("quickstart", changes, (4, 4, 1)).blueprint()
    weights = {name: jnp.zeros(x.shape) for name, x in blueprint.shapes.items()}

    def error(bias):
        network = blueprint.network(weights | {"decoder/pixels/bias": bias})
        return jnp.square(network.decoder(jnp.ones((1, 10, 16)), jnp.array([3])) - 0.5).sum()

    value, gradient = jax.jit(jax.value_and_grad(error))(jnp.full(16, -200.0))
    assert value == 16 * 0.25
    np.testing.assert_allclose(gradient, -0.01, rtol=1e-5)


def test_the_decoder_reads_only_the_labels_capsule():
    blueprint = record(
        "quickstart", {"model.decoder": True, "model.width": 1}, (4, 4, 1)
    ).blueprint()
    random = np.random.default_rng(0)
    weights = {n: 0.1 * random.standard_normal(x.shape, "f") for n, x in blueprint.shapes.items()}
    scores = jax.nn.one_hot(jnp.array([7]), 10)

    @jax.jit
    def capsules_used(labels):
        def drawn(poses):
            return blueprint.network(weights).decoder.draw(Output(scores, scores, poses), labels)

        return jnp.abs(jax.grad(lambda x: drawn(x).sum())(jnp.ones((1, 10, 16)))).sum((0, 2)) > 0

    assert np.flatnonzero(capsules_used(jnp.array([3]))).tolist() == [3]
