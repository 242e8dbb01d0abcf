"""Street View House Numbers: the cropped digits, from MATLAB files."""

from dataclasses import replace
from pathlib import Path

import numpy as np

from capsjax.data.images.formats import PictureFormat
from capsjax.data.named.description import Examples, NamedDataset, RemoteFile, reading

_HOME = "http://ufldl.stanford.edu/housenumbers/"


def _read(files: dict[str, Path], split: str) -> Examples:
    """X is [row, column, channel, example], and y holds 10 for the digit 0."""
    import scipy.io

    images, labels = [], []
    keys = ["train", "extra"] if split == "train" and "extra" in files else [split]
    for path in (files[key] for key in keys):
        with reading(path), path.open("rb") as file:
            arrays = scipy.io.loadmat(file, variable_names=("X", "y"))
            pixels, digits = arrays["X"], arrays["y"].ravel().astype(int)
            if pixels.shape[:3] != (32, 32, 3) or pixels.dtype != np.uint8:
                raise ValueError(f"X is {pixels.dtype} of shape {pixels.shape}")
            images += list(np.moveaxis(pixels.reshape(32, 32, 3, len(digits)), 3, 0))
        labels.append(np.where(digits == 10, 0, digits))
    return {"image": images, "label": np.concatenate(labels)}


def _file(split: str, checksum: str) -> dict[str, RemoteFile]:
    return {split: RemoteFile(f"{_HOME}{split}_32x32.mat", f"sha256:{checksum}")}


SVHN = NamedDataset(
    name="svhn",
    homepage=_HOME,
    files=_file("train", "435e94d69a87fde4fd4d7f3dd208dfc32cb6ae8af2240d066de1df7508d083b8")
    | _file("test", "cdce80dfb2a2c4c6160906d0bd7c68ec5a99d7ca4831afa54f09182025b6a75b"),
    read=_read,
    class_names=tuple("0123456789"),
    counts={"train": 73_257, "test": 26_032},
    stored_shape=(32, 32, 3),
    picture_format=PictureFormat(32, 32, 3),
)
SVHN_EXTRA = replace(
    SVHN,
    name="svhn_extra",
    files=SVHN.files
    | _file("extra", "a133a4beb38a00fcdda90c9489e0c04f900b660ce8a316a5e854838379a71eb3"),
    counts={"train": 73_257 + 531_131, "test": 26_032},
)
