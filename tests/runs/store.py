"""Stores tiny runs of the installed release, for `test_stored.py`: store.py FOLDER

Each zip file holds a run of two steps, the images that it was trained on, and what the release
computes from it: scores, poses, and the losses of two more steps.
"""

import json
import shutil
import sys
import tempfile
from pathlib import Path
from unittest import mock

import numpy as np
from PIL import Image

import capsjax
from capsjax.config.overrides import override
from capsjax.models import Blueprint

STORED_STEPS, RESUMED_STEPS = 2, 4

BASE = {
    "data.validation_fraction": 0.2,
    "model.width": 2,
    "model.capsules": 2,
    "model.primary_dim": 4,
    "model.capsule_dim": 4,
    "model.depth": 2,
    "train.batch_size": 8,
    "train.learning_rate": 0.003,
    "train.schedule": "constant",
    "train.log_every": 1,
}
_SHARES = ("zoom", "shift", "shear", "brightness", "contrast", "saturation", "gamma", "erase")
AUGMENTED = {f"data.augment.{name}": 0.2 for name in _SHARES} | {
    "data.augment.crop_scale": 0.8,
    "data.augment.pad": 1,
    "data.augment.flip": True,
    "data.augment.rotation": 10,
}
JPEG = {"data.source": "pictures", "data.image_size": 20}
RUNS = {
    "dynamic_capsnet": {"model.backbone": "capsnet"},
    "modified_muon_jpeg": {"train.optimizer": "muon", **JPEG, **AUGMENTED},
    "uniform_resnet18": {"model.backbone": "resnet18", "data.image_size": 40},
    "prototype_resnet20": {"model.backbone": "resnet20", "data.normalize": "per_channel"},
    "heinsen_convnet": {"train.optimizer": "adam", "data.normalize": "local"},
    "self_convnet": {"train.schedule": "one_cycle", "train.epochs": 2, "data.crop_size": 18},
    "em_convnet": {"train.schedule": "exponential", "data.balanced": True},
    "vb_convnet": {"train.optimizer": "sgd", "train.accumulate": 2},
    "inverted_attention_convnet": {"model.routing": "inverted_attention"},
    "attention_vit": {"model.backbone": "vit_s", "model.width": 6},
    "modified_airbench": {"model.backbone": "airbench", "model.test_flip": True},
    "modified_volumes": {
        "model.backbone": "convnet3d",
        "data.axes": "height,width,depth",
        "data.values": "raw",
    },
    "modified_aligned": {"model.spatial_transformer": True, "data.normalize": "local_log"},
    "pooling_resnet50": {
        "model.backbone": "resnet50",
        "model.width": 2,
        "data.image_size": 96,
        "train.optimizer": "sgd",
        "train.learning_rate": 1e-6,
    },
    "modified_dinov2": {
        "model.backbone": "dinov2",
        "data.image_size": 70,
        "model.width": 4,
        "model.scale_votes": True,
        "model.depth": 1,
    },
    "pooling_mobilenet_jpeg": {
        **JPEG,
        "model.backbone": "mobilenetv3",
        "data.image_size": 64,
        "data.interpolation": "lanczos",
        "train.optimizer": "sgd",
        "train.learning_rate": 1e-4,
    },
}


def write_data(folder, source):
    """Three classes of smooth colour patterns, as JPEG files of several sizes or as arrays."""
    random = np.random.RandomState(0)
    labels = np.arange(15) % 3
    coarse = random.randint(0, 160, (15, 4, 4, 3)) + 90 * np.eye(3)[labels][:, None, None]
    images = [Image.fromarray(x.astype(np.uint8)) for x in coarse]
    if source.endswith(".npz"):
        arrays = np.stack([image.resize((22, 22)) for image in images])
        np.savez_compressed(folder / source, images=arrays, labels=labels)
        return
    for index, (image, label) in enumerate(zip(images, labels, strict=True)):
        path = folder / source / ("red", "green", "blue")[label] / f"{index}.jpg"
        path.parent.mkdir(parents=True, exist_ok=True)
        exif = Image.Exif()
        exif[274] = index % 8 + 1  # every orientation
        # The last is large enough to be decoded at a part of its size.
        size = (230, 170) if index == 14 else (25 + 3 * index, 47 - index)
        image.resize(size).save(path, exif=exif, quality=60)


def with_small_branches(blueprint, seed, initial_weights=Blueprint.initial_weights):
    """At full scale, ResNet-50's sixteen random branches enlarge rounding errors a thousandfold."""
    weights = initial_weights(blueprint, seed)
    return {name: x / 5 if name.endswith("third/norm/scale") else x for name, x in weights.items()}


@mock.patch.object(Blueprint, "initial_weights", with_small_branches)
def store(name, archive):
    changes = {"data.source": "pictures.npz", "model.routing": name.split("_")[0], **RUNS[name]}
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch, "stored")
        folder.mkdir()
        write_data(folder, source := changes["data.source"])
        config = override({}, BASE | changes | {"data.source": folder / source})
        capsjax.train(override(config, {"train.max_steps": STORED_STEPS}), folder / "run")

        classifier = capsjax.load(folder / "run")
        images = classifier.split("train").images[:4]
        predictions = classifier.predict(images)
        resumed = shutil.copytree(folder / "run", Path(scratch, "resumed"))
        capsjax.train(override(config, {"train.max_steps": RESUMED_STEPS}), resumed)
        lines = (resumed / "metrics.jsonl").read_text().splitlines()
        known = {"images": images, "scores": predictions.scores}
        known["losses"] = [json.loads(line)["loss"] for line in lines]
        if predictions.poses is not None:
            known["poses"] = predictions.poses
        np.savez_compressed(folder / "known.npz", **known)

        # The run then names no path of this machine, and its data has moved, as a user's may.
        record = folder / "run" / "config.json"
        record.write_text(record.read_text().replace(str(folder), "/moved"))
        for events in folder.glob("run/events.out.tfevents.*"):  # named after the host
            events.unlink()
        shutil.make_archive(archive, "zip", folder)


if __name__ == "__main__":
    for name in sys.argv[2:] or RUNS:
        store(name, Path(sys.argv[1], name))
