"""The German Traffic Sign Recognition Benchmark, in both training editions."""

import csv
import re
from dataclasses import replace
from pathlib import Path

import numpy as np
from PIL import Image

from capsjax.data.images.finding import walk
from capsjax.data.images.formats import PictureFormat
from capsjax.data.named.description import Examples, NamedDataset, RemoteFile, reading

_ADDRESS = "https://sid.erda.dk/public/archives/daaeac0d7ce1152aea9b61d9f1e19370"
_FRAME = re.compile(r"/(\d+)/(\d+)_\d+\.ppm$")
_SIGNS = (
    *(f"speed limit {speed}" for speed in (20, 30, 50, 60, 70, 80)),
    *("end of speed limit 80", "speed limit 100", "speed limit 120"),
    *("no overtaking", "no overtaking for lorries", "priority at next junction", "priority road"),
    *("give way", "stop", "no vehicles", "no lorries", "no entry"),
    *("danger", "bend to the left", "bend to the right", "double bend", "uneven road"),
    *("slippery road", "road narrows on the right", "road works", "traffic signals"),
    *("pedestrians", "children", "cyclists", "snow or ice", "wild animals"),
    *("end of all restrictions", "turn right ahead", "turn left ahead", "ahead only"),
    *("ahead or right", "ahead or left", "keep right", "keep left", "roundabout"),
    *("end of no overtaking", "end of no overtaking for lorries"),
)


def _pixels(path: Path) -> np.ndarray:
    with reading(path), Image.open(path, formats=["PPM"]) as image:
        return np.asarray(image.convert("RGB"))


def _read(files: dict[str, Path], split: str) -> Examples:
    if split == "train":
        # Files are CLASS/TRACK_FRAME.ppm. A track shows one sign, and its number is per class.
        found = [match for file in walk(files[split]) if (match := _FRAME.search(file))]
        tracks = np.array([match.groups() for match in found], int).reshape(-1, 2)
        paths, labels = [Path(match.string) for match in found], tracks[:, 0]
        groups = np.unique(tracks, axis=0, return_inverse=True)[1].ravel()
    else:
        with reading(table := files["labels"]):
            rows = list(csv.DictReader(table.read_text("utf-8-sig").splitlines(), delimiter=";"))
            paths = [files[split] / Path(row["Filename"]).name for row in rows]
            labels, groups = np.array([int(row["ClassId"]) for row in rows]), np.arange(len(rows))
    return {"image": [_pixels(path) for path in paths], "label": labels, "group": groups}


GTSRB = NamedDataset(
    name="gtsrb",
    homepage="https://benchmark.ini.rub.de/",
    files={
        "train": RemoteFile(
            f"{_ADDRESS}/GTSRB-Training_fixed.zip",
            "md5:513f3c79a4c5141765e10e952eaa2478",
            ("GTSRB/Training", "Training"),
        ),
        "test": RemoteFile(
            f"{_ADDRESS}/GTSRB_Final_Test_Images.zip",
            "md5:c7e4e6327067d32654124b0fe9e82185",
            ("GTSRB/Final_Test/Images", "Final_Test/Images"),
        ),
        "labels": RemoteFile(
            f"{_ADDRESS}/GTSRB_Final_Test_GT.zip",
            "md5:fe31e9c9270bbcd7b84b7f21a9d9d9e5",
            ("GT-final_test.csv",),
        ),
    },
    read=_read,
    class_names=_SIGNS,
    counts={"train": 26_640, "test": 12_630},
    stored_shape=(None, None, 3),
    picture_format=PictureFormat(32, 32, 3, "stretch", "opencv", drafts=False),
    columns=("group",),
)
_FINAL_TRAINING = RemoteFile(
    f"{_ADDRESS}/GTSRB_Final_Training_Images.zip",
    "md5:f33fd80ac59bff73c82d25ab499e03a3",
    ("GTSRB/Final_Training/Images", "Final_Training/Images"),
)
GTSRB_FINAL = replace(
    GTSRB,
    name="gtsrb_final",
    files=GTSRB.files | {"train": _FINAL_TRAINING},
    counts={"train": 39_209, "test": 12_630},
)
