"""Imagewoof: ten dog breeds from ImageNet. Its `val` folder is the test split."""

from pathlib import Path

import numpy as np
from PIL import Image

from capsjax.data.images.finding import walk
from capsjax.data.images.formats import PictureFormat
from capsjax.data.named.description import Examples, NamedDataset, RemoteFile, reading

BREEDS = {
    "n02086240": "Shih-Tzu",
    "n02087394": "Rhodesian ridgeback",
    "n02088364": "beagle",
    "n02089973": "English foxhound",
    "n02093754": "Border terrier",
    "n02096294": "Australian terrier",
    "n02099601": "golden retriever",
    "n02105641": "Old English sheepdog",
    "n02111889": "Samoyed",
    "n02115641": "dingo",
}


def _jpeg(path: Path) -> bytes:
    """A JPEG's bytes. It is test-decoded now, while an error can still name the file."""
    with reading(path), Image.open(path, formats=["JPEG", "PNG"]) as image:
        image.draft("L", (1, 1))
        image.load()
    return path.read_bytes()


def _read(files: dict[str, Path], split: str) -> Examples:
    folder = files["all"] if split == "train" else files["all"].with_name("val")
    labels = {
        Path(file): label
        for label, synset in enumerate(BREEDS)
        if (folder / synset).is_dir()
        for file in walk(folder / synset)
        if file.lower().endswith((".jpeg", ".jpg"))
    }
    return {"image": [_jpeg(path) for path in labels], "label": np.array([*labels.values()])}


IMAGEWOOF = NamedDataset(
    name="imagewoof",
    homepage="https://github.com/fastai/imagenette",
    files={
        # No checksum, as the archive has been replaced in place before.
        "all": RemoteFile(
            "https://s3.amazonaws.com/fast-ai-imageclas/imagewoof2-320.tgz",
            unpacked=("imagewoof2-320/train", "imagewoof2/train", "imagewoof2-160/train", "train"),
            beside=("val",),
            other_names=("imagewoof2.tgz", "imagewoof2-160.tgz"),
        )
    },
    read=_read,
    class_names=tuple(BREEDS.values()),
    counts={"train": 9_025, "test": 3_929},
    stored_shape=None,
    picture_format=PictureFormat(64, 64, 3),
)
