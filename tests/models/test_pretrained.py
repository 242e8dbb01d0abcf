import itertools
import json
import shutil

import huggingface_hub.constants
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import safetensors.numpy
from sklearn.datasets import load_sample_images

import capsjax
from capsjax import CapsjaxError
from capsjax.config.overrides import override
from capsjax.config.schema import ModelConfig
from capsjax.data import PictureFormat, Preprocessing
from capsjax.models.pretrained import load_pretrained, pretrained_backbone
from capsjax.runs.record import Record
from tests.tiny import shapes, tiny_config

# timm 1.0.32's forward_features for resnet18.a1_in1k, by photograph, row, column and channel.
TIMM_FEATURES = {
    (0, 2, 2, 299): 12.19356,
    (0, 3, 1, 33): 7.06915,
    (0, 2, 2, 125): 4.86185,
    (0, 2, 2, 275): 2.87427,
    (0, 1, 1, 270): 1.8643,
    (1, 1, 1, 398): 17.20475,
    (1, 2, 2, 296): 5.41831,
    (1, 3, 3, 274): 3.98065,
    (1, 1, 1, 265): 2.58839,
    (1, 2, 1, 426): 1.79329,
}
TIMM_MEANS = (0.322616, 0.326077)
ORIGINALS = {
    "timm/resnet18.a1_in1k": (TIMM_FEATURES, TIMM_MEANS),
    "timm/resnet50.a1_in1k": (
        {
            (0, 0, 1, 1273): 2.13089,
            (0, 1, 0, 1384): 2.55689,
            (0, 1, 1, 1004): 3.0979,
            (0, 2, 2, 897): 1.07364,
            (0, 2, 3, 1290): 9.17338,
            (1, 1, 1, 586): 1.84074,
            (1, 1, 4, 521): 2.01261,
            (1, 2, 3, 1476): 3.70899,
        },
        (0.068578, 0.085331),
    ),
    # transformers 4.57.1's last_hidden_state, by photograph, token and channel.
    "facebook/dinov2-small": (
        {
            (0, 28, 249): -1.80665,
            (1, 0, 347): 5.9225,
            (1, 17, 148): 1.87952,
            (1, 24, 148): 1.62416,
            (1, 37, 98): -1.8964,
            (1, 50, 308): -2.07547,
            (1, 66, 285): 3.07659,
            (1, 76, 72): 1.03108,
            (0, 0, 5): -2.65826,
            (1, 0, 200): -5.60838,
        },
        (0.000886, 0.034854),
    ),
}
MEAN, STD = [0.1, 0.2, 0.3], [0.5, 0.6, 0.7]


@pytest.fixture
def timm_folder(tmp_path):
    """A ResNet-18 of width 2 in timm's files, with random weights."""
    random, tensors = np.random.default_rng(0), {"fc.weight": np.zeros((5, 16), "f")}

    def add(conv, norm, *shape):
        tensors[f"{conv}.weight"] = 0.3 * random.standard_normal(shape, "f")
        tensors[f"{norm}.num_batches_tracked"] = np.array(1)
        for name in ("weight", "bias", "running_mean", "running_var"):
            tensors[f"{norm}.{name}"] = 0.5 + random.random(shape[0], "f")

    add("conv1", "bn1", 2, 3, 7, 7)
    widths = [2, 2, 2, 4, 4, 8, 8, 16, 16]
    for index, (before, after) in enumerate(itertools.pairwise(widths)):
        block = f"layer{index // 2 + 1}.{index % 2}"
        add(f"{block}.conv1", f"{block}.bn1", after, before, 3, 3)
        add(f"{block}.conv2", f"{block}.bn2", after, after, 3, 3)
        if before != after:
            add(f"{block}.downsample.0", f"{block}.downsample.1", after, before, 1, 1)
    folder = tmp_path / "timm"
    folder.mkdir()
    safetensors.numpy.save_file(tensors, folder / "model.safetensors")
    settings = {"architecture": "resnet18", "pretrained_cfg": {"mean": MEAN, "std": STD}}
    (folder / "config.json").write_text(json.dumps(settings))
    return folder


@pytest.mark.slow
def test_a_run_on_frozen_weights_and_grey_pictures_stands_alone(timm_folder, tmp_path):
    images, labels = shapes(8)
    data, run = (images[..., :1], labels), tmp_path / "run"
    changes = {"model.backbone": "resnet18", "model.pretrained": timm_folder}
    changes |= {"model.freeze_backbone": True, "data.validation_fraction": 0}
    capsjax.train(tiny_config(changes=changes | {"train.max_steps": 2}), run, data=data)
    tensors = safetensors.numpy.load_file(timm_folder / "model.safetensors")
    shutil.rmtree(timm_folder)

    assert capsjax.train(tiny_config(changes=changes), run, data=data)["resumed_from"] == 2
    classifier = capsjax.load(run)
    assert (classifier.preprocessing.mean, classifier.preprocessing.std) == (
        tuple(MEAN),
        tuple(STD),
    )
    block = classifier.network.backbone.blocks[4]
    np.testing.assert_array_equal(
        block.second.conv.kernel[...], tensors["layer3.0.conv2.weight"].transpose(2, 3, 1, 0)
    )
    np.testing.assert_array_equal(
        block.projection.norm.var[...], tensors["layer3.0.downsample.1.running_var"]
    )


def test_offline_the_error_says_which_files_to_put_where(monkeypatch):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(CapsjaxError, match=r"model.safetensors and config.json .*=FOLDER"):
        load_pretrained(ModelConfig("resnet18", pretrained="timm/not-in-the-cache"))


def test_wrong_weights_are_refused(timm_folder):
    config = ModelConfig("resnet18", pretrained=str(timm_folder))
    with pytest.raises(CapsjaxError, match=r"needs model\.backbone=resnet18"):
        load_pretrained(ModelConfig("convnet", pretrained=str(timm_folder)))
    with pytest.raises(CapsjaxError, match=r"is a resnet18, and model\.backbone is dinov2"):
        load_pretrained(ModelConfig("dinov2", pretrained=str(timm_folder)))
    (timm_folder / "model.safetensors").write_bytes(b"cut short")
    with pytest.raises(CapsjaxError, match="is damaged"):
        load_pretrained(config)
    (timm_folder / "model.safetensors").unlink()
    with pytest.raises(CapsjaxError, match=r"model\.safetensors is missing"):
        load_pretrained(config)


@pytest.mark.slow
@pytest.mark.parametrize("source", ORIGINALS)
def test_features_match_the_originals_on_real_photographs(source):
    photographs = np.stack(load_sample_images().images)[:, 100:340:2, 200:504:2]
    config = override(
        {}, {"model.backbone": pretrained_backbone(source), "model.pretrained": source}
    )
    weights, mean, std = load_pretrained(config.model)
    preprocessing = Preprocessing(PictureFormat(120, 152, 3), None, "per_channel", mean, std)
    blueprint = Record(config, ("a", "b"), preprocessing, "").blueprint()

    @jax.jit
    def features(weights):
        backbone = blueprint.network(blueprint.shapes | weights).backbone
        images = preprocessing.standardize(preprocessing.pixels(photographs))
        if not hasattr(backbone, "tokens"):
            return backbone(images)
        whole, patches = backbone.tokens(images)
        return jnp.concatenate([whole[:, None], patches.reshape(2, -1, 384)], 1)

    found, (values, means) = np.asarray(features(weights)), ORIGINALS[source]
    assert {at: found[at] for at in values} == pytest.approx(values, abs=1e-4, rel=1e-4)
    assert found.reshape(2, -1).mean(1) == pytest.approx(means, abs=1e-5)
