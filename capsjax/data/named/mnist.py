"""MNIST and Fashion-MNIST, from IDX files."""

import functools
from pathlib import Path

import numpy as np

from capsjax.data.images.formats import PictureFormat
from capsjax.data.named.description import Examples, NamedDataset, RemoteFile, content, reading
from capsjax.errors import CapsjaxError

_FILES = {
    "train": ("train-images-idx3-ubyte", "train-labels-idx1-ubyte"),
    "test": ("t10k-images-idx3-ubyte", "t10k-labels-idx1-ubyte"),
}
# The two datasets' files have the same names and sizes, so they are easily mixed up.
_FIRST_LABELS = {
    (5, 0, 4, 1, 9, 2, 1, 3, 1, 4): "mnist",
    (9, 0, 0, 3, 0, 2, 7, 2, 5, 5): "fashion_mnist",
}


def _idx(path: Path, shape: tuple[int, ...]) -> np.ndarray:
    """An IDX file of bytes: 0, 0, 8, the number of axes, each axis's big-endian length, values."""
    with reading(path):
        stored, axes = content(path), 1 + len(shape)
        if stored[:4] != bytes([0, 0, 8, axes]):
            raise ValueError("it is not an IDX file of the expected kind")
        count = np.frombuffer(stored, ">u4", count=1, offset=4)[0]
        return np.frombuffer(stored, np.uint8, offset=4 + 4 * axes).reshape(count, *shape)


def _read(name: str, files: dict[str, Path], split: str) -> Examples:
    image_file, label_file = (files[key] for key in _FILES[split])
    images, labels = _idx(image_file, (28, 28)), _idx(label_file, ())
    if len(labels) == 60_000 and (actual := _FIRST_LABELS.get(tuple(labels[:10]), name)) != name:
        raise CapsjaxError(
            f"{label_file.parent} holds {actual}, not {name}. Change data.source or data.raw_dir."
        )
    return {"image": images[..., None], "label": labels}


def _dataset(
    name: str, homepage: str, address: str, sums: tuple[str, ...], class_names: tuple[str, ...]
) -> NamedDataset:
    return NamedDataset(
        name=name,
        homepage=homepage,
        files={
            file: RemoteFile(
                f"{address}/{file}.gz", f"sha256:{checksum}", (file, file.replace("-idx", ".idx"))
            )
            for file, checksum in zip(_FILES["train"] + _FILES["test"], sums, strict=True)
        },
        read=functools.partial(_read, name),
        class_names=class_names,
        counts={"train": 60_000, "test": 10_000},
        stored_shape=(28, 28, 1),
        picture_format=PictureFormat(28, 28, 1),
    )


MNIST = _dataset(
    "mnist",
    "http://yann.lecun.com/exdb/mnist/",
    "https://storage.googleapis.com/cvdf-datasets/mnist",
    (
        "440fcabf73cc546fa21475e81ea370265605f56be210a4024d2ca8f203523609",
        "3552534a0a558bbed6aed32b30c495cca23d567ec52cac8be1a0730e8010255c",
        "8d422c7b0a1c1c79245a5bcf07fe86e33eeafee792b84584aec276f5a2dbc4e6",
        "f7ae60f92e00ec6debd23a6088c31dbd2371eca3ffa0defaefb259924204aec6",
    ),
    tuple("0123456789"),
)
FASHION_MNIST = _dataset(
    "fashion_mnist",
    "https://github.com/zalandoresearch/fashion-mnist",
    "http://fashion-mnist.s3-website.eu-central-1.amazonaws.com",
    (
        "3aede38d61863908ad78613f6a32ed271626dd12800ba2636569512369268a84",
        "a04f17134ac03560a47e3764e11b92fc97de4d1bfaf8ba1a3aa29af54cc90845",
        "346e55b948d973a97e58d2351dde16a484bd415d4595297633bb08f03db6a073",
        "67da17c76eaffca5446c3361aaab5c3cd6d1c2608764d35dfb1850b086bf8dd5",
    ),
    (
        *("T-shirt/top", "Trouser", "Pullover", "Dress", "Coat"),
        *("Sandal", "Shirt", "Sneaker", "Bag", "Ankle boot"),
    ),
)
