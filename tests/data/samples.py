"""Writes images, and small datasets in their makers' file formats."""

import gzip
import io
import logging
import re
import shlex
import struct
import tarfile
import zipfile
from pathlib import Path

import numpy as np
import pytest
import scipy.io
from PIL import Image

from capsjax.cli.parsing import _without_overrides
from capsjax.config.overrides import override
from capsjax.config.schema import DataConfig
from capsjax.data import load_dataset
from capsjax.errors import CapsjaxError


def load(source="", arrays=None, validation_fraction=0.0, raw_dir="", task="", **options):
    config = DataConfig(
        source=str(source), raw_dir=str(raw_dir), validation_fraction=validation_fraction, **options
    )
    return load_dataset(config, arrays, task=task)


def refusal(function, *arguments, **options):
    """The message of the error that the call must raise, which must be one line."""
    with pytest.raises(CapsjaxError) as caught:
        function(*arguments, **options)
    assert "\n" not in str(caught.value)
    return str(caught.value)


def answers(source="", arrays=None, task=None, **options):
    """Pastes each reading's flags as a shell would, and gives the datasets by their meanings."""
    keys = {"source": str(source), "validation_fraction": 0.0} | options
    config = override(
        {}, {f"data.{key}": value for key, value in keys.items()} | {"train.task": task}
    )
    message = refusal(load_dataset, config.data, arrays, task=task or "")
    found = {}
    for meaning, flags in re.findall(r"\[\d\] For (.*?), add (.*?)(?= \[\d\] For |$)", message):
        rest, overrides = _without_overrides(shlex.split(flags))
        assert not rest
        pasted = override(config, overrides)
        found[meaning] = load_dataset(pasted.data, arrays, task=pasted.train.task or "")
    assert found, message
    return found


def answer(words, *arguments, **options):
    """The dataset of the first reading whose meaning has those words."""
    found = answers(*arguments, **options)
    assert any(words in meaning for meaning in found), list(found)
    return next(dataset for meaning, dataset in found.items() if words in meaning)


def named_labels(dataset, split="train"):
    names = np.array(dataset.class_names)
    labels = getattr(dataset, split).labels[:]
    return names[labels].tolist() if labels.ndim == 1 else [{*names[x == 1]} for x in labels]


def warnings(caplog):
    """All warnings so far. To assert that some words are absent would pass after any rewording."""
    return [record.message for record in caplog.records if record.levelno >= logging.WARNING]


def noise(*shape, seed=0):
    return np.random.default_rng(seed).integers(0, 256, shape, np.uint8)


def with_palette(indices, colours):
    image = Image.fromarray(indices)
    image.putpalette(colours.tobytes())
    return image


def save(path, pixels, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    (pixels if isinstance(pixels, Image.Image) else Image.fromarray(pixels)).save(path, **options)
    return path


def class_folders(root, counts, shape=(8, 8, 3), seed=0):
    """Writes `root/CLASS/N.png` for a dict of counts by class, and returns the pixels in order."""
    pictures = noise(sum(counts.values()), *shape, seed=seed)
    rows = iter(pictures)
    for name, count in counts.items():
        (root / name).mkdir(parents=True)
        for index in range(count):
            save(root / name / f"{index:03}.png", next(rows))
    return pictures


def pack(archive, root, *names):
    """Packs the files and folders `names` of `root` into a .zip or a gzipped tar file."""
    archive.parent.mkdir(parents=True, exist_ok=True)
    if archive.suffix == ".zip":
        with zipfile.ZipFile(archive, "w", zipfile.ZIP_DEFLATED) as zipped:
            for path in (p for name in names for p in [root / name, *(root / name).rglob("*")]):
                zipped.write(path, path.relative_to(root))
    else:
        with tarfile.open(archive, "w:gz") as tar:
            for name in names:
                tar.add(root / name, name)
    return archive


def write_mnist(root: Path, packed=True, seed=0):
    """Returns {split: (images, labels)}, as do the writers below."""
    root.mkdir(parents=True, exist_ok=True)
    splits = {}
    for split, prefix, count in (("train", "train", 20), ("test", "t10k", 10)):
        images, labels = noise(count, 28, 28, 1, seed=seed + count), np.arange(count) * 3 % 10
        contents = {
            "images-idx3": struct.pack(">4i", 2051, count, 28, 28) + images.tobytes(),
            "labels-idx1": struct.pack(">2i", 2049, count) + bytes(labels.tolist()),
        }
        for kind, content in contents.items():
            name = f"{prefix}-{kind}-ubyte{'.gz' * packed}"
            (root / name).write_bytes(gzip.compress(content) if packed else content)
        splits[split] = (images, labels)
    return splits


def write_gtsrb(root: Path, training="Training", side=32):
    """Classes 0, 14 and 42, each with tracks 0 to 3 of two frames."""
    train, test = noise(24, side, side, 3), noise(3, side, side, 3, seed=1)
    labels = np.repeat([0, 14, 42], 8)
    for index, (image, label) in enumerate(zip(train, labels, strict=True)):
        name = f"{label:05}/{index // 2 % 4:05}_{index % 2:05}.ppm"
        save(root / "GTSRB" / training / name, image)
    rows = ["Filename;Width;Height;Roi.X1;Roi.Y1;Roi.X2;Roi.Y2;ClassId"]
    for index, label in enumerate([42, 0, 14]):
        save(root / f"GTSRB/Final_Test/Images/{index:05}.ppm", test[index])
        rows.append(f"{index:05}.ppm;{side};{side};5;5;27;27;{label}")
    (root / "GT-final_test.csv").write_bytes("\r\n".join([*rows, ""]).encode())
    return {"train": (train, labels), "test": (test, [42, 0, 14])}


def write_cifar10(root: Path):
    folder = root / "cifar-10-batches-bin"
    folder.mkdir(parents=True)
    images, labels = noise(12, 32, 32, 3), np.arange(12) * 7 % 10
    for batch, name in enumerate([*(f"data_batch_{n}" for n in range(1, 6)), "test_batch"]):
        with (folder / f"{name}.bin").open("wb") as file:
            for row in (2 * batch, 2 * batch + 1):
                file.write(bytes([labels[row]]))
                for channel in range(3):
                    file.write(images[row, :, :, channel].tobytes())
    return {"train": (images[:10], labels[:10]), "test": (images[10:], labels[10:])}


def write_svhn(root: Path):
    root.mkdir(parents=True, exist_ok=True)
    splits = {}
    for split, digits in (("train", [1, 0, 9, 0, 4]), ("test", [0, 2]), ("extra", [7])):
        images = noise(len(digits), 32, 32, 3, seed=len(digits))
        stored = np.array([[digit or 10] for digit in digits], np.uint8)
        pixels = np.squeeze(np.stack(list(images), axis=-1))  # MATLAB drops a last axis of one
        scipy.io.savemat(root / f"{split}_32x32.mat", {"X": pixels, "y": stored})
        splits[split] = (images, digits)
    return splits


def write_smallnorb(root: Path):
    """Two toys of each class. Pair i has elevation index i % 9 and azimuth code 2 * i."""
    root.mkdir(parents=True, exist_ok=True)
    splits = {}
    for split, digits, toys in (("train", "46789", [4, 6]), ("test", "01235", [0, 1])):
        pairs, index = noise(10, 2, 96, 96, seed=toys[0]), np.arange(10)
        poses = np.stack([np.repeat(toys, 5), index % 9, 2 * index, index % 6], axis=1)
        contents = {
            "dat": struct.pack("<6i", 507333717, 4, 10, 2, 96, 96) + pairs.tobytes(),
            "cat": struct.pack("<5i", 507333716, 1, 10, 1, 1) + (index % 5).astype("<i4").tobytes(),
            "info": struct.pack("<5i", 507333716, 2, 10, 4, 1) + poses.astype("<i4").tobytes(),
        }
        for part, content in contents.items():
            name = f"smallnorb-5x{digits}x9x18x6x2x96x96-{split}ing-{part}.mat.gz"
            (root / name).write_bytes(gzip.compress(content))
        splits[split] = (pairs.reshape(20, 96, 96, 1), np.repeat(index % 5, 2))
    return splits


def write_imagewoof(root: Path):
    """Shih-Tzus and dingos, of which one is grey."""
    splits = {}
    for split, folder in (("train", "train"), ("test", "val")):
        images = []
        for synset, shape in (("n02086240", (64, 64)), ("n02115641", (64, 64, 3))):
            path = root / "imagewoof2-320" / folder / synset / f"{synset}_1.JPEG"
            save(path, noise(*shape, seed=len(folder)))
            images.append(np.asarray(Image.open(io.BytesIO(path.read_bytes())).convert("RGB")))
        splits[split] = (np.stack(images), [0, 9])
    return splits
