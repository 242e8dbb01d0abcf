"""Outputs and gradients against those of the released codes: see reference/README.md."""

import math
import os
from functools import partial
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

from capsjax import routing
from capsjax.config.schema import ModelConfig
from capsjax.layers import ConvCapsules
from capsjax.layers.methods import METHODS
from capsjax.models import Network
from tests.interpreter import interpret

FOLDER = Path(os.environ.get("CAPSJAX_VECTORS") or Path(__file__).parent / "reference")
STEMS = """attention dynamic dynamic_conv em em_conv heinsen heinsen_anylen heinsen_raw net_convnet
net_resnet self_routing self_routing_conv vb vb_conv vb_floor""".split()  # noqa: SIM905
SETTINGS = ("iterations", "lambda_final", "normalize")

# Our name for each of the files' weights, but for W, whose axes differ too.
FIELDS = {
    "B": "priors",
    "W_route": "router",
    "b_route": "router_bias",
    "beta_u": "cost_bias",
    "beta_a": "activation_bias",
    "W_A": "gate",
    "B_A": "gate_bias",
    "W_F1": "vote_scale",
    "W_F2": "vote_matrix",
    "B_F2": "vote_bias",
    "W_G1": "prediction_matrix",
    "W_G2": "prediction_scale",
    "B_G2": "prediction_bias",
    "W_S": "score_scale",
    "B_S": "score_bias",
    "beta_use": "use",
    "beta_ign": "ignore",
    "b_use": "use",
    "b_ign": "ignore",
    "W_use": "use_slope",
    "W_ign": "ignore_slope",
}


def our_weights(arrays, *, windowed, matrices=False):
    weights = {}
    for name, array in arrays.items():
        if windowed and name in ("W", "W_route", "b_route"):
            array = array.reshape(-1, *array.shape[3:])
        if name == "W":
            weights["transforms"] = array.transpose((0, 2, 1, 3) if matrices else (0, 3, 1, 2))
        elif name in ("W_route", "W_use", "W_ign"):
            weights[FIELDS[name]] = array.swapaxes(-1, -2)
        elif name in FIELDS:
            weights[FIELDS[name]] = array[None] if name in ("b_use", "b_ign") else array
    return weights


def assign(module, **weights):
    for name, array in weights.items():
        assert getattr(module, name).shape == array.shape, name
        setattr(module, name, nnx.Param(array))


def run_layer(name, data, arrays, path, *, raw=False):
    """The outputs of the layer that `data` describes, from the inputs and weights in `arrays`."""
    windowed, matrices = "stride" in data, METHODS[name].matrix_poses
    weights = our_weights(arrays, windowed=windowed, matrices=matrices)
    poses, activations, out_shape = arrays["pose"], arrays.get("act"), data["pose_out"].shape
    if matrices:
        poses = poses.reshape(*poses.shape[:-2], -1)
        out_shape = (*out_shape[:-2], math.prod(out_shape[-2:]))
    options = {key: data[key].item() for key in SETTINGS if key in data} | {"path": path}
    if name == "em":
        options |= {"start": "ones", "variance_floor": 1e-12}
    if "W_use" in data:
        options["any_length"] = True

    if raw:
        weights = routing.MixtureWeights(**weights)
        out = routing.vb_routing(poses, weights, activations=activations, **options)
        return {"pose_raw": out.poses.reshape(data["pose_raw"].shape), "score_raw": out.activations}
    sizes = (*poses.shape[-2:], *out_shape[-2:])
    if windowed:
        geometry = {key: data[key].item() for key in ("stride", "padding")}
        module = ConvCapsules(
            name, *sizes, window=len(data["W"]), **geometry, options=options, rngs=nnx.Rngs(0)
        )
        layer = module.layer
    else:
        module = layer = METHODS[name].layer(*sizes, **options, rngs=nnx.Rngs(0))
    if name == "dynamic":
        assign(layer, weights=weights["transforms"])
    else:
        assign(layer.weights, **weights)
    out = module(poses, activations)
    outputs = {"pose_out": out.poses.reshape(data["pose_out"].shape), "act_out": out.activations}
    return {key: value for key, value in outputs.items() if key in data}


def run_network(backbone, data, arrays):
    image, (*_, types, classes, dim) = arrays["image"], data["class_W_route"].shape
    config = ModelConfig(
        backbone=backbone,
        width=data["conv0_kernel"].shape[-1],
        routing="self",
        capsules=types,
        primary_dim=data["primary_pose_kernel"].shape[-1] // types,
        capsule_dim=dim,
        depth=data["depth"].item(),
        window=len(data["caps0_W"]) if "caps0_W" in data else None,
    )
    network = Network(config, image.shape[1:], classes, dtype=image.dtype, rngs=nnx.Rngs(0))

    def named(prefix):
        found = (key for key in data if key.startswith(f"{prefix}_"))
        return {key[len(prefix) + 1 :]: jnp.asarray(data[key], image.dtype) for key in found}

    def assign_conv(block, kernel, scale, bias):
        assign(block.conv, kernel=kernel)
        assign(block.norm, scale=scale, bias=bias)

    body, head = network.backbone, network.head
    if backbone == "convnet":
        blocks = list(body.layers)
    else:
        blocks = [
            body.stem,
            *(conv for block in body.blocks for conv in (block.first, block.second)),
        ]
    for index, block in enumerate(blocks):
        assign_conv(block, **named(f"conv{index}"))
    branches = named("primary_pose"), named("primary_act")
    assign_conv(head.primary.conv, **jax.tree.map(lambda *x: jnp.concatenate(x, -1), *branches))
    for index, hidden in enumerate(head.hidden):
        given = named(f"caps{index}")
        assign(hidden.routing.layer.weights, **our_weights(given, windowed=True))
        assign(hidden.norm, scale=given["scale"], bias=given["bias"])
    assign(head.classes.layer.weights, **our_weights(named("class"), windowed=True))
    network.train()
    return {"log_probs": network(image).logits}


def check(run, data, path, gradients="grad_", scalar="scalar"):
    names = [key.removeprefix(gradients) for key in data if key.startswith(gradients)]

    def weighted_sum(arrays):
        outputs = run(arrays)
        return sum(jnp.sum(x * data[f"cot_{key}"]) for key, x in outputs.items()), outputs

    with jax.enable_x64():
        differentiate = interpret(jax.value_and_grad(weighted_sum, has_aux=True))
        (total, outputs), found = differentiate({name: data[name] for name in names})
    assert names
    np.testing.assert_allclose(total, data[scalar], rtol=1e-8, atol=1e-8)
    for key, value in outputs.items():
        assert value.dtype == np.float64
        np.testing.assert_allclose(value, data[key], rtol=0, atol=1e-8, err_msg=key)
    for name in names:
        expected = data[gradients + name]
        np.testing.assert_allclose(found[name], expected, rtol=1e-7, atol=1e-7, err_msg=name)

    # tests/routing/test_paths.py compiles the plain paths, and the gradients of both.
    in_float32 = jax.jit(run) if path == "auto" else interpret(run)
    for key, value in in_float32({name: np.float32(data[name]) for name in names}).items():
        assert value.dtype == np.float32
        np.testing.assert_allclose(value, data[key], rtol=1e-4, atol=1e-4, err_msg=key)


@pytest.mark.parametrize(
    ("stem", "path"),
    [(stem, "auto") for stem in STEMS] + [(x, "plain") for x in STEMS if not x.startswith("net")],
)
def test_matches_the_released_code(stem, path):
    data = dict(np.load(FOLDER / f"{stem}.npz"))
    name, _, variant = stem.partition("_")
    if name == "net":
        backbone = {"convnet": "convnet", "resnet": "resnet20"}[variant]
        check(lambda arrays: run_network(backbone, data, arrays), data, path)
        return
    run = partial(run_layer, name, data, path=path)
    check(run, data, path)
    if "scalarraw" in data:
        check(partial(run, raw=True), data, path, "gradraw_", "scalarraw")
