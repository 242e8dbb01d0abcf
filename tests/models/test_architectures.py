"""The published networks."""

import numpy as np
import pytest
from flax import nnx

import capsjax
from capsjax import CapsjaxError, routing
from capsjax.analysis import Study
from capsjax.config import load_config
from capsjax.config.overrides import override
from capsjax.models.architectures.matrix_capsules import coordinates
from tests.interpreter import interpret
from tests.models.test_networks import record, traced_output
from tests.runs.test_stored import exported_scores
from tests.tiny import shapes

PUBLISHED = ("mnist_efficient_capsnet", "mnist_matrix_em", "cifar10_inverted_attention")
SMALL = {"model.width": 2, "model.capsules": 2, "model.capsule_dim": 4, "model.convolution": "lax"}


@pytest.mark.parametrize(
    ("name", "changes", "count"),
    [
        ("mnist_sabour", {}, 8_215_568),
        ("mnist_efficient_capsnet", {"model.decoder": False}, 161_824),
        ("mnist_matrix_em", {}, 318_964),
        ("cifar10_inverted_attention", {}, 1_828_817),
    ],
)
def test_each_has_its_published_size(name, changes, count):
    assert record(name, changes).blueprint().parameter_count == count


@pytest.mark.parametrize(("name", "least"), list(zip(PUBLISHED, (11, 17, 13), strict=True)))
def test_the_smallest_image_is_named_and_works(name, least):
    assert traced_output(record(name, SMALL, (least, 24, 3))).scores.shape == (2, 10)
    with pytest.raises(CapsjaxError, match=f"minimum is {least}x{least}"):
        record(name, SMALL, (least - 1, 24, 1)).blueprint()


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"model.architecture": "matrix_capsule"}, "Did you mean 'matrix_capsules'"),
        ({"model.depth": 2}, "model.depth=2 would do nothing"),
        ({"model.routing": "pooling"}, "no head for model.routing=pooling"),
        ({"model.architecture": "matrix_capsules"}, "steps of model.routing=em"),
        ({"model.capsules": 7}, "must divide"),
    ],
)
def test_a_key_is_never_passed_over(changes, words, tmp_path):
    config = override(load_config("mnist_efficient_capsnet"), changes | {"model.decoder": False})
    with pytest.raises(CapsjaxError, match=words):
        capsjax.train(config, tmp_path, data=shapes(2, side=28))


def test_efficient_capsnet_takes_a_routing_that_it_was_not_published_with():
    built = record("mnist_efficient_capsnet", SMALL | {"model.routing": "em"})
    assert traced_output(built).capsules[-1].couplings.shape == (2, 2, 10)


def test_coordinates_go_into_the_last_column_of_a_vote():
    added = coordinates(2, 4, 16)[1, 0].reshape(4, 4)
    assert added[:2, 3].tolist() == [0.75, 0.125]
    assert np.count_nonzero(added) == 2


def test_inverted_attention_iterates_in_all_layers_at_once(monkeypatch):
    calls, route = [], routing.inverted_attention_routing

    def noted(poses, weights, *, outputs, **options):
        calls.append(
            (poses, outputs, (out := route(poses, weights, outputs=outputs, **options)).poses)
        )
        return out

    monkeypatch.setattr(routing, "inverted_attention_routing", noted)
    blueprint = record("cifar10_inverted_attention", SMALL, (14, 14, 1)).blueprint()
    random = np.random.default_rng(0)
    weights = {name: random.normal(0, 0.5, x.shape) for name, x in blueprint.shapes.items()}

    @interpret
    def run(weights, images):
        calls.clear()  # of those that traced the network's shapes
        blueprint.network(weights)(images)
        return calls

    calls = run(weights, random.normal(size=(2, 14, 14, 1)))
    assert len(calls) == 6
    for (inputs, start, out), (again, previous, new) in zip(calls[:3], calls[3:], strict=True):
        assert start is None
        np.testing.assert_array_equal(again, inputs)  # and not the new outputs of the layer below
        np.testing.assert_array_equal(previous, out)
        assert not np.allclose(new, out, atol=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("name", PUBLISHED)
def test_each_trains_loads_exports_and_reports_without_an_import(name, tmp_path):
    changes = {"train.batch_size": 8, "train.epochs": 2, "data.validation_fraction": 0.2}
    config = override(load_config(name), SMALL | changes | {"model.decoder": True})
    images, labels = shapes(10, side=18)
    summary = capsjax.train(config, tmp_path / "run", data=(images, labels))
    assert summary["flops"] > 0
    model = capsjax.load(tmp_path / "run")
    assert isinstance(model.network, nnx.Module)
    exported = exported_scores(model, images[:3], tmp_path)
    np.testing.assert_allclose(exported, model.predict(images[:3]).scores, atol=1e-5)
    capsjax.export(model, tmp_path / "model.onnx")  # which checks itself
    page = capsjax.analysis.report(Study(model, source=(images, labels), sample=4)).read_text()
    assert f"{config.model.architecture} with" in page
    for title in ("Reconstructions", "Evidence for the class", "Parse tree"):
        assert f'alt="{title}"' in page
    assert "routing_effect.csv" in page
