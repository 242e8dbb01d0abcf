"""smallNORB: toys under known poses and lights. Each camera's image is an example."""

from pathlib import Path

import numpy as np

from capsjax.data.images.formats import PictureFormat
from capsjax.data.named.description import Examples, NamedDataset, RemoteFile, content, reading
from capsjax.errors import CapsjaxError

_HOME = "https://cs.nyu.edu/~ylclab/data/norb-v1.0-small/"
_STEMS = {
    "train": "smallnorb-5x46789x9x18x6x2x96x96-training",
    "test": "smallnorb-5x01235x9x18x6x2x96x96-testing",
}
_SUMS = {
    ("train", "dat"): "5ffd6272a07d32695ee1082a26a41a93a37aab8c28da047f8c34ed348d214873",
    ("train", "cat"): "2784e542c1922060691090952b6cd6278879a216c90f81476f0f00256d42cdaa",
    ("train", "info"): "de7eb932ebe7a4ee16217fead60660d0eb3d23632c2f4d1c51f88c501c17bf32",
    ("test", "dat"): "cf7104eed3e51174d2f65b66d1e5878b9da233b886f161b0d88f4510ba2c7474",
    ("test", "cat"): "ecaf6d5bb8c3bc5eab9cf0258f6d2198dd474e016e374836fc097f2e5ff509ff",
    ("test", "info"): "16adf314226327ee006d1a44db8cfef52773c06c829951d5653a9f6f310248a2",
}
_MAGIC = {"u1": 0x1E3D4C55, "<i4": 0x1E3D4C54}


def _matrix(path: Path, dtype: str, shape: tuple[int, ...]) -> np.ndarray:
    """The header is int32: the type, the number of axes, and at least three lengths."""
    with reading(path):
        stored = content(path)
        magic, axes, count = np.frombuffer(stored, "<i4", count=3).tolist()
        if (magic, axes) != (_MAGIC[dtype], 1 + len(shape)):
            raise ValueError("it is not a matrix file of the expected kind")
        return np.frombuffer(stored, dtype, offset=8 + 4 * max(3, axes)).reshape(count, *shape)


def _read(files: dict[str, Path], split: str) -> Examples:
    images = _matrix(files[f"{split}_dat"], "u1", (2, 96, 96)).reshape(-1, 96, 96, 1)
    labels = _matrix(files[f"{split}_cat"], "<i4", ()).repeat(2)
    poses = _matrix(files[f"{split}_info"], "<i4", (4,)).repeat(2, axis=0)
    if len(poses) != len(labels):
        raise CapsjaxError(f"The {split} labels and poses of smallnorb are not of one download.")
    instance, elevation, azimuth, lighting = poses.T
    return {
        "image": images,
        "label": labels,
        # The test split shows other toys, so validation must hold out whole toys too.
        "group": 10 * labels + instance,
        "instance": instance,
        "elevation": 30 + 5 * elevation,  # degrees
        "azimuth": 10 * azimuth,
        "lighting": lighting,
        "camera": np.arange(len(images)) % 2,
    }


SMALLNORB = NamedDataset(
    name="smallnorb",
    homepage=_HOME,
    files={
        f"{split}_{part}": RemoteFile(
            f"{_HOME}{_STEMS[split]}-{part}.mat.gz",
            f"sha256:{checksum}",
            (f"{_STEMS[split]}-{part}.mat",),
        )
        for (split, part), checksum in _SUMS.items()
    },
    read=_read,
    class_names=("animal", "human", "airplane", "truck", "car"),
    counts={"train": 48_600, "test": 48_600},
    stored_shape=(96, 96, 1),
    picture_format=PictureFormat(48, 48, 1),
    columns=("group", "instance", "elevation", "azimuth", "lighting", "camera"),
)
