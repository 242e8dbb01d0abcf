"""CIFAR-10, from its binary edition. The Python edition is a pickle, and is never read."""

from pathlib import Path

import numpy as np

from capsjax.data.images.formats import PictureFormat
from capsjax.data.named.description import Examples, NamedDataset, RemoteFile, reading

_TRAINING = tuple(f"data_batch_{number}.bin" for number in range(1, 6))


def _records(path: Path) -> np.ndarray:
    """A record is the label's byte, then the red, green and blue planes."""
    with reading(path):
        if not (stored := path.read_bytes()):
            raise ValueError("it is empty")
        return np.frombuffer(stored, np.uint8).reshape(-1, 1 + 3 * 32 * 32)


def _read(files: dict[str, Path], split: str) -> Examples:
    names = _TRAINING if split == "train" else ["test_batch.bin"]
    records = np.concatenate([_records(files["batches"].with_name(name)) for name in names])
    images = records[:, 1:].reshape(-1, 3, 32, 32).transpose(0, 2, 3, 1)
    return {"image": images, "label": records[:, 0]}


CIFAR10 = NamedDataset(
    name="cifar10",
    homepage="https://www.cs.toronto.edu/~kriz/cifar.html",
    files={
        "batches": RemoteFile(
            "https://www.cs.toronto.edu/~kriz/cifar-10-binary.tar.gz",
            "sha256:c4a38c50a1bc5f3a1c5537f2155ab9d68f9f25eb1ed8d9ddda3db29a59bca1dd",
            unpacked=("test_batch.bin",),
            beside=_TRAINING,
        )
    },
    read=_read,
    class_names=(
        *("airplane", "automobile", "bird", "cat", "deer"),
        *("dog", "frog", "horse", "ship", "truck"),
    ),
    counts={"train": 50_000, "test": 10_000},
    stored_shape=(32, 32, 3),
    picture_format=PictureFormat(32, 32, 3),
)
