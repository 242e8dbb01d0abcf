import os
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from capsjax.config import load_config
from capsjax.config.overrides import override
from capsjax.config.schema import DataConfig, TrainConfig
from capsjax.data import PictureFormat, Preprocessing, load_dataset
from capsjax.layers.methods import METHODS
from capsjax.models import Spec
from capsjax.recipe.defaults import defaults_of
from capsjax.recipe.optimizers import make_optimizer, make_schedule
from capsjax.runs.record import Record
from capsjax.training import Batch, Learner
from capsjax.training.compiled import CompiledLearner
from capsjax.training.devices import Devices
from tests.tiny import shapes, tiny_config

BATCH = Batch(*(array[:8] for array in shapes(3)))
SGD = {"train.optimizer": "sgd"}  # Adam would blow rounding errors up to whole steps


def learner_for(config, shape=(12, 12, 3), classes=3):
    record = Record(config, ("",) * classes, Preprocessing(PictureFormat(*shape)), "")
    return Learner(config, record.preprocessing, record.blueprint(), steps_per_epoch=10)


def compiled(learner):
    labels = jax.ShapeDtypeStruct((), np.int32)
    return CompiledLearner(learner, Devices(), Spec(None, labels, ()))


def first_state(learner):
    return jax.device_get(compiled(learner).init(np.uint32(0)))


def stepped(changes, batch=BATCH):
    learner = learner_for(tiny_config(changes=changes), batch.inputs.shape[1:])
    state = first_state(learner)
    return learner, state, *jax.jit(learner.step)(state, batch)


@pytest.fixture(scope="module")
def first_step():
    return stepped(SGD | {"model.convolution": "auto"})


def assert_close(found, expected):
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, 1e-4, 1e-5), found, expected)


@pytest.mark.slow
def test_the_step_under_pmap_equals_the_step_under_jit(first_step):
    learner, start, expected, metrics = first_step
    both = jax.tree.map(lambda x: np.stack([x, x]), start)
    halves = jax.tree.map(lambda x: x.reshape(2, 4, *x.shape[1:]), BATCH)
    found = jax.pmap(lambda s, b: learner.step(s, b, "devices"), "devices")(both, halves)
    for device in range(2):
        assert_close(jax.tree.map(lambda x, i=device: np.asarray(x)[i], found), (expected, metrics))
    assert all((expected.weights[name] != start.weights[name]).any() for name in start.weights)


@pytest.mark.slow
def test_running_statistics_forget_their_start_at_once_and_later_keep_nine_tenths(first_step):
    learner, start, first, _ = first_step
    name, step = "backbone/layers/0/norm/var", jax.jit(learner.step)
    raised = start._replace(weights=start.weights | {name: start.weights[name] + 1})
    assert_close(step(raised, BATCH)[0].weights[name], first.weights[name])
    low, high = (
        step(x._replace(step=x.step + 18), BATCH)[0].weights[name] for x in (start, raised)
    )
    assert_close(high - low, 0.9)


@pytest.mark.slow
def test_accumulating_gives_the_whole_batchs_update():
    changes = SGD | {"model.backbone": "capsnet"}  # which has no batch statistics
    batch = Batch(*(array[:8] for array in shapes(3, side=19)))
    _, _, *whole = stepped(changes, batch)
    _, _, *parts = stepped(changes | {"train.accumulate": 4}, batch)
    assert_close(parts, whole)


@pytest.mark.slow
def test_bfloat16_keeps_weights_and_scores_in_float32(first_step):
    learner, start, state, metrics = stepped(
        SGD | {"train.dtype": "bfloat16", "model.convolution": "auto"}
    )
    assert {x.dtype for x in state.weights.values()} == {np.dtype("float32")}
    assert metrics["loss"].dtype == jnp.float32
    assert "xbf16>" in jax.jit(learner.step).lower(start, BATCH).as_text()
    exact = first_step[-1]["loss"]
    assert 0 < abs(metrics["loss"] - exact) < 0.05 * exact


@pytest.mark.slow
def test_each_step_and_seed_augments_anew(first_step):
    learner, start, _, metrics = first_step
    step = jax.jit(learner.step)
    others = [start, start._replace(step=start.step + 1), start._replace(seed=start.seed + 1)]
    same, later, reseeded = (step(state, BATCH)[1]["loss"] for state in others)
    assert same == metrics["loss"]
    assert len({float(same), float(later), float(reseeded)}) == 3


@pytest.mark.parametrize("name", ["gtsrb_modified", "gtsrb_dynamic", "cifar10_protocaps"])
def test_the_step_lowers_for_cuda(name):
    learner = learner_for(override(load_config(name), {}), (32, 32, 3), 43)
    batch = Batch(np.zeros((128, 32, 32, 3), np.uint8), np.zeros(128, np.int32))
    traced = jax.jit(learner.step).trace(jax.eval_shape(learner.init, 0), batch)
    lowered = {name: traced.lower(lowering_platforms=(name,)).as_text() for name in ("cpu", "cuda")}
    operations = {name: text.count("stablehlo.") for name, text in lowered.items()}
    assert operations["cuda"] < operations["cpu"]  # without the CPU's tuning


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"schedule": "exponential"}, {0: 1, 9: 1, 10: 0.97, 25: 0.97**2}),
        ({"schedule": "steps", "decay_epochs": (2, 3)}, {0: 1, 19: 1, 20: 0.1, 30: 0.01}),
        ({"schedule": "one_cycle", "epochs": 4}, {0: 0.04, 10: 1, 40: 0.001}),
        ({"schedule": "constant"}, {0: 1, 1000: 1}),
    ],
)
def test_schedules(settings, expected):
    schedule = make_schedule(TrainConfig(learning_rate=1.0, **settings), steps_per_epoch=10)
    assert {step: float(schedule(step)) for step in expected} == pytest.approx(expected, rel=1e-4)


def test_muon_evens_out_a_kernels_step_and_leaves_the_rest_to_adamw():
    random = np.random.default_rng(0)
    uneven = random.normal(size=(3, 3, 8, 4)).astype(np.float32) * np.float32([1, 2, 4, 8])
    arrays = {"a/conv/kernel": uneven, "a/layer/weights": uneven, "b/kernel": uneven[0, 0]}

    def step(name):
        optimizer = make_optimizer(TrainConfig(optimizer=name, weight_decay=1e-3), lambda _: 1.0)
        return optimizer.update(arrays, optimizer.init(arrays), arrays)[0]

    muon, adamw = step("muon"), step("adamw")
    kernel = np.asarray(muon.pop("a/conv/kernel")).reshape(-1, 4)
    left, _, right = np.linalg.svd(uneven.reshape(-1, 4), full_matrices=False)
    # Five Newton-Schulz steps bring the singular values only near to 1.
    np.testing.assert_allclose(left.T @ kernel @ right.T / (0.2 * 72**0.5), -np.eye(4), atol=0.35)
    assert_close(muon, {name: adamw[name] for name in muon})
    del arrays["a/conv/kernel"]  # as under a frozen backbone
    assert_close(step("muon"), step("adamw"))


def test_the_default_learning_rate_follows_the_optimizer_and_the_start():
    changes = [
        {},
        {"train.optimizer": "adamw"},
        {"train.init_from": "a"},
        {"model.pretrained": "a"},
    ]
    rates = [defaults_of(override({}, each))["train.learning_rate"] for each in changes]
    assert rates == [0.012, 0.003, 0.003, 0.003]


def test_one_cycle_of_one_step_is_finite():
    assert 0 < make_schedule(TrainConfig(epochs=1), steps_per_epoch=1)(0) < 1


@pytest.mark.slow
@pytest.mark.parametrize("routing", [*METHODS, "pooling", "tests.own_routings:GatedRouting"])
def test_every_routing_overfits_32_real_images_through_a_hidden_layer(routing):
    train = load_dataset(DataConfig("fashion_mnist_sample", image_size=16)).train
    rows = np.linspace(0, len(train) - 1, 32).astype(int)
    batch = Batch(train.images[rows], train.labels[rows])
    changes = {"model.routing": routing, "model.depth": 2, "model.width": 4, "model.capsules": 4}
    changes |= {"train.optimizer": "adamw", "data.augment.shift": 0.0}
    # Under AdamW, EM needs about as many steps as the limit, and rounding decides.
    changes |= {"train.optimizer": "muon"} if routing == "em" else {}
    config = override({}, changes | {"train.schedule": "constant", "model.convolution": "lax"})
    learner = learner_for(config, (16, 16, 1), 10)
    state, step = first_state(learner), jax.jit(learner.step)
    history = []
    while len(history) < 600 and history[-5:] != [1.0] * 5:
        state, metrics = step(state, batch)
        history.append(float(metrics["accuracy"]))
    assert history[0] < 0.5
    assert history[-5:] == [1] * 5
    scores = jax.jit(learner.losses_and_scores)(state.weights, batch)[1]
    assert 0 <= np.min(np.asarray(scores)) <= np.max(np.asarray(scores)) <= 1


LOWERED = """
import zlib
from tests.training.test_step import *
step = compiled(learner_for(tiny_config(changes={"model.convolution": "auto"}))).traced_step()
print(zlib.crc32(step.lower().as_text().encode()))
"""


@pytest.mark.slow
def test_every_process_traces_the_same_step_and_so_finds_it_in_the_cache():
    command, root = [sys.executable, "-c", LOWERED], Path(__file__).parents[2]
    first, second = (
        subprocess.check_output(command, cwd=root, env=os.environ | {"PYTHONHASHSEED": seed})
        for seed in "01"
    )
    assert int(first) == int(second)
