"""ONNX files, and the translation that makes them. `test_stored.py` covers every network."""

import json
import shutil
import sys

import jax
import jax.export
import jax.numpy as jnp
import numpy as np
import onnx
import onnxruntime
import pytest
from flax import nnx
from jax import lax
from jax.scipy.special import digamma

import capsjax
from capsjax import CapsjaxError
from capsjax.cli import main
from capsjax.runs.export import operators
from capsjax.runs.export.translating import translate
from tests.analysis.fakes import study_of
from tests.tiny import CLASSES, shapes

pytestmark = pytest.mark.oldest

KERNEL = np.random.default_rng(0).standard_normal((3, 2, 2, 6), np.float32)
FUNCTIONS = {
    "padded_pool": lambda x: nnx.max_pool(x - 3, (3, 3), (2, 2), ((1, 1), (1, 0))),
    "mean_pool": lambda x: nnx.avg_pool(x, (2, 3), (2, 1), "SAME"),
    "convolution": lambda x: lax.conv_general_dilated(
        x, KERNEL, (2, 1), ((1, 0), (2, 1)), None, (1, 2), ("NHWC", "HWIO", "NHWC"), 2
    ),
    "product": lambda x: jnp.einsum("bhwc,bkwd->wdbhkc", x, x[:, :3]),
    "slices": lambda x: x[:, 1:4, ::-2, 2],
    "indices": lambda x: x[:, np.array([[4], [-1]]), 1:3, np.array([0, 3, 1])],
    "reordered": lambda x: lax.reshape(x, (120, x.shape[0]), (3, 1, 2, 0)),
    "pad": lambda x: jnp.pad(x, [(0, 0), (1, 2), (0, 0), (3, 0)], constant_values=2),
    **{
        mode: lambda x, mode=mode: jnp.pad(x, [(0, 0), (0, 2), (0, 0), (1, 1)], mode)
        for mode in ("edge", "wrap")
    },
    # One image at a time: older JAX refuses to reflect an array whose batch axis is symbolic.
    "reflect": jax.vmap(lambda x: jnp.pad(x, [(0, 2), (0, 0), (1, 1)], "reflect")),
    "joined": lambda x: jnp.stack(jnp.split(x, 2, -1)[::-1], 1),
    "loop": lambda x: lax.fori_loop(1, 4, lambda i, y: jnp.tanh(y * i) + x, x),
    "scan": lambda x: lax.scan(
        lambda c, y: (c / 2 + y, c), x[:, 0], x.swapaxes(0, 1), reverse=True
    )[1],
    "choice": lambda x: (
        jax.nn.one_hot(x.argmax(2), 6) * (x > 1).any((1, 2, 3))[:, None, None, None]
    ),
    "activations": lambda x: nnx.gelu(x, False) + nnx.softplus(x) + nnx.sigmoid(9 * x) + nnx.elu(x),
    "softmax": lambda x: jax.nn.softmax(x, 1) + jax.nn.logsumexp(x, 2, keepdims=True),
    "digamma": lambda x: digamma(0.5 + 10 * x**2),
    "small_exponent": lambda x: 1e6 * jnp.expm1(1e-6 * x),
    "small_logarithm": lambda x: jnp.log1p(t := jnp.abs(x) ** 8 / 99 + 1e-12) / t,
    "powers": lambda x: x**0 + x**3 + (x**2 + 1) ** -2,
    "clipped_indices": lambda x: jnp.take(x, np.array([7, 1, -9]), 2, mode="clip"),
    "constants": lambda x: x * jnp.tanh(KERNEL).T[:, 0, 0, :1] + jnp.pad(KERNEL[0, 0, 0], 1)[3:7],
    "unneeded_sort": lambda x: (jnp.sort(x), -x)[1],
}


def translated(function):
    form = jax.ShapeDtypeStruct(jax.export.symbolic_shape("batch, 5, 6, 4"), np.float32)
    return translate(lambda x: {"out": function(x)}, "x", form)


@pytest.mark.parametrize("name", FUNCTIONS)
def test_a_translation_computes_what_jax_does(name):
    session = onnxruntime.InferenceSession(translated(FUNCTIONS[name]).SerializeToString())
    x = np.random.default_rng(1).standard_normal((3, 5, 6, 4), np.float32)
    (found,) = session.run(None, {"x": x})
    np.testing.assert_allclose(found, jax.jit(FUNCTIONS[name])(x), atol=1e-5, rtol=1e-5)


def test_what_cannot_be_translated_is_named():
    with pytest.raises(CapsjaxError, match="uses JAX's sort"):
        translated(jnp.sort)
    with pytest.raises(CapsjaxError, match="uses JAX's gather"):
        translated(lambda x: jnp.take(x, np.array([7]), 2, mode="fill"))


def test_a_weight_is_not_stored_broadcast():
    weight = np.arange(4, dtype=np.float32)
    model = translated(lambda x: x[:, 0, 0, None] * jnp.broadcast_to(weight, (9000, 4)))
    assert model.ByteSize() < 9000


@pytest.fixture(scope="module")
def exported(run, tmp_path_factory):
    path = tmp_path_factory.mktemp("export") / "model.onnx"
    main(["export", str(run), f"--output={path}"])
    return path


def test_weights_are_constants_in_their_final_layout(exported):
    graph = onnx.load(exported).graph
    constants = {each.name for each in graph.initializer}
    kernels = [node.input[1] for node in graph.node if node.op_type == "Conv"]
    assert kernels
    assert set(kernels) <= constants
    assert {node.op_type for node in graph.node if set(node.input) <= constants} <= {"Expand"}


def test_the_patterns_that_other_runtimes_get_wrong_are_avoided():
    nodes = translated(lambda x: nnx.gelu(x).sum(-1) + 1).graph.node
    kinds = [node.op_type for node in nodes]
    assert kinds[kinds.index("Tanh") + 1] != "Add"  # OpenCV
    assert kinds[kinds.index("ReduceSum") + 1] != "Add"  # OpenVINO


def test_the_file_gives_scores_and_probabilities_for_any_batch(run, exported):
    onnx.checker.check_model(exported, full_check=True)
    session, images = onnxruntime.InferenceSession(exported), shapes(2)[0]
    assert session.get_inputs()[0].shape == ["batch", 12, 12, 3]
    assert json.loads(session.get_modelmeta().custom_metadata_map["class_names"]) == [*CLASSES]
    ours = capsjax.load(run).predict(images)
    for count in (1, 6):
        found = session.run(["scores", "probabilities"], {"images": images[:count]})
        np.testing.assert_allclose(
            found, [ours.scores[:count], ours.probabilities[:count]], atol=1e-5
        )


def test_an_uncalibrated_run_gives_scores_alone_and_says_so(run, tmp_path, caplog):
    old = shutil.copytree(run, tmp_path / "old", ignore=shutil.ignore_patterns("calibration.json"))
    capsjax.export(capsjax.load(old), tmp_path / "model.onnx")
    outputs = onnxruntime.InferenceSession(tmp_path / "model.onnx").get_outputs()
    assert [output.name for output in outputs] == ["scores"]
    assert "capsjax calibrate" in caplog.text


def test_a_damaged_calibration_is_not_left_out(run, tmp_path):
    (shutil.copytree(run, tmp_path / "run") / "calibration.json").write_text("{")
    with pytest.raises(CapsjaxError, match=r"damaged.*capsjax calibrate"):
        capsjax.export(capsjax.load(tmp_path / "run"), tmp_path / "model.onnx")


def test_a_wrong_translation_writes_nothing(run, tmp_path, monkeypatch):
    (path := tmp_path / "model.onnx").write_bytes(b"the last one")
    monkeypatch.setitem(operators.REWRITES, "rsqrt", lambda x, **_: 1.1 / jnp.sqrt(x))
    with pytest.raises(CapsjaxError, match=r"scores differ .* nothing was written"):
        capsjax.export(capsjax.load(run), path)
    assert [(x.name, x.read_bytes()) for x in tmp_path.iterdir()] == [(path.name, b"the last one")]


def test_without_the_extra_the_error_says_what_to_install(run, tmp_path, monkeypatch):
    monkeypatch.delitem(sys.modules, "capsjax.runs.export.onnx_file", raising=False)
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    with pytest.raises(CapsjaxError, match="pip install onnx onnxruntime"):
        capsjax.export(capsjax.load(run), tmp_path / "model.onnx")


@pytest.mark.slow
@pytest.mark.parametrize(
    "changes",
    [
        {"train.dtype": "bfloat16"},
        {"model.routing": "prototype", "model.depth": 2, "model.window": 3},
    ],
    ids=lambda changes: next(iter(changes.values())),
)
def test_other_kinds_of_network_pass_the_check(changes, run, tmp_path):
    capsjax.export(study_of(run, changes).classifier, tmp_path / "model.onnx")
    onnx.checker.check_model(tmp_path / "model.onnx", full_check=True)
