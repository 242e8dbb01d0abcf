"""A deployer gets what `predict` gives, from an export's files and the manual's example."""

import json
import re
import runpy
import subprocess
import sys
from pathlib import Path

import imagecodecs
import jax
import numpy as np
import pytest
import tifffile
from flax import nnx
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image

import capsjax
from capsjax.data import PictureFormat, Preprocessing, as_pictures, read_pictures
from capsjax.data.images import portable
from capsjax.data.transforms.scale import Scale
from capsjax.models import Output
from capsjax.recipe.own_parts import OwnParts
from capsjax.runs.checkpoints import Checkpoint
from capsjax.runs.classifier import Classifier
from capsjax.runs.export import serving
from capsjax.runs.record import Record
from capsjax.tasks.calibration import Calibration
from tests.tiny import tiny_config

pytestmark = pytest.mark.oldest

MANUAL = (Path(__file__).parents[2] / "docs/using.md").read_text()
EXAMPLE = next(x for x in re.findall(r"```python\n(.*?)```", MANUAL, re.S) if "onnxruntime" in x)

# By name: the format, the crop, and the most labels on an image.
RUNS = {
    "crop": (PictureFormat(8, 10, 3), 6, 1),
    "pad": (PictureFormat(8, 10, 1, "pad", "lanczos"), None, 1),
    "stretch": (PictureFormat(8, 10, 3, "stretch"), None, 2),
    "raw": (PictureFormat(8, 10, 3, "pad", values="raw"), None, 1),
    "signal": (PictureFormat(1, 20, 2, "stretch", values="raw"), None, 1),
}

DEPLOYER = """
import importlib.metadata, json, os, shutil, sys
others = importlib.metadata.packages_distributions().keys() | {"capsjax"}
sys.modules |= dict.fromkeys(others - {"numpy", "PIL", "onnxruntime", *sys.stdlib_module_names})
example, jobs = json.load(sys.stdin)
found = []
for folder, file in jobs:
    os.chdir(folder)
    shutil.copy(file, "cat.jpg")
    exec(example, names := {"print": lambda *_: None})
    found.append(names["chances"].tolist())
print(json.dumps(found))
"""


def noise(*shape, dtype=np.uint8):
    return np.random.default_rng(0).integers(0, np.iinfo(dtype).max, shape, dtype)


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    """Ordinary files, by name."""
    folder = tmp_path_factory.mktemp("files")
    colour, exif = Image.fromarray(noise(19, 31, 3)), Image.Exif()
    exif[274] = 6
    for name, image, options in [
        ("plain.png", colour, {}),
        ("plain.webp", colour, {}),
        ("grey.jpg", colour.convert("L"), {}),
        ("two_levels.png", colour.convert("1"), {}),
        ("transparent.png", Image.fromarray(noise(31, 19, 4)), {}),
        ("transparent_grey.png", Image.fromarray(noise(31, 19, 2)), {}),
        ("keyed.png", colour, {"transparency": colour.getpixel((0, 0))}),
        ("keyed_grey.png", Image.fromarray(noise(9, 9) // 64 * 80), {"transparency": 80}),
        ("palette.png", colour.quantize(9), {}),
        ("palette.tif", colour.quantize(9), {}),
        ("transparent_palette.png", colour.quantize(9), {"transparency": 2}),
        ("transparent_palette.gif", colour.quantize(9), {"transparency": 2}),
        *((f"turned.{ending}", colour, {"exif": exif}) for ending in ("jpg", "png", "tif")),
        ("cmyk.jpg", colour.convert("CMYK"), {}),
        ("cmyk.tif", colour.convert("CMYK"), {}),
        ("large.jpg", Image.fromarray(noise(250, 330, 3)), {"exif": exif}),
        ("float.tif", Image.fromarray(noise(19, 31) / np.float32(255)), {}),
    ]:
        image.save(folder / name, **options)
    for depth in (1, 2, 3, 4):
        deep = noise(19, 31, depth, dtype=np.uint16).squeeze()
        (folder / f"deep{depth}.png").write_bytes(imagecodecs.png_encode(deep))
        if depth in (1, 3):
            tifffile.imwrite(folder / f"deep{depth}.tif", deep, byteorder=">")
            tifffile.imwrite(folder / f"packed{depth}.tif", deep, compression="zlib")
    return {path.name: path for path in sorted(folder.iterdir())}


class Projection(nnx.Module):
    """Every pixel has a say in the scores."""

    def __init__(self, spec, rngs):
        pass

    def __call__(self, images):
        rows = images.reshape(images.shape[0], -1)
        logits = rows @ np.random.default_rng(0).normal(0, 0.1, (rows.shape[1], 3)).astype("f")
        return Output(jax.nn.sigmoid(logits), logits)


def classifier_of(form, crop_size, most_labels):
    moments = [(x,) * form.channels for x in (9e3, 2e4)] if form.is_raw else [(), ()]
    scale = Scale((0,), (65535 if form.is_raw else 255,), (1,))
    preprocessing = Preprocessing(form, crop_size, "per_image", *moments, scale)
    record = Record(tiny_config(), ("a", "b", "c"), preprocessing, "", most_labels=most_labels)
    classifier = Classifier(Path("no_run"), record, Checkpoint(1, {}, {}, {}), OwnParts(Projection))
    classifier.calibration = Calibration((1, 1, 1, 0), most_labels == 1)
    return classifier


def test_the_manuals_example_gives_predicts_probabilities(files, tmp_path):
    np.save(signal := tmp_path / "signal.npy", noise(33, 2, dtype=np.uint16))
    colours = "plain.png palette.png turned.jpg turned.tif large.jpg deep3.png packed3.tif"
    special = {"raw": [files[name] for name in colours.split()], "signal": [signal]}
    jobs, expected = [], []
    for name, run in RUNS.items():
        classifier, paths = classifier_of(*run), special.get(name, [*files.values()])
        capsjax.export(classifier, tmp_path / name / "model.onnx")
        jobs += [(str(tmp_path / name), str(path)) for path in paths]
        expected += [*classifier.predict(paths).probabilities]
    given = json.dumps([EXAMPLE, jobs])
    found = subprocess.check_output([sys.executable, "-c", DEPLOYER], input=given, text=True)
    assert_allclose(json.loads(found), expected, atol=1e-4)
    assert np.ptp(expected, axis=0).min() > 0.5

    about = json.loads((tmp_path / "raw/model.onnx.json").read_bytes())
    prepare = runpy.run_path(str(tmp_path / "raw/model.onnx.reader.py"))["prepare"]
    with pytest.raises(ValueError, match="another scale"):
        prepare([noise(8, 10, 3) / 255], about)


def test_pillow_alone_reads_every_raw_value_or_says_what_to_install(files, tmp_path, monkeypatch):
    stored = {name: portable.stored_values(path, RUNS["raw"][0]) for name, path in files.items()}
    for name, values, options in [
        ("bands", noise(9, 8, 5), {"photometric": "minisblack", "planarconfig": "contig"}),
        ("pages", noise(5, 9, 8), {}),
        ("negative", noise(9, 8), {"photometric": "miniswhite"}),
    ]:
        tifffile.imwrite(tmp_path / f"{name}.tif", values, **options)
    for name in ("imagecodecs", "tifffile"):
        monkeypatch.setitem(sys.modules, name, None)
    for name, path in files.items():
        if path.suffix in (".png", ".tif"):  # the others need Pillow alone
            assert_array_equal(serving.stored_by_pillow(path), stored[name], name)
    for path in tmp_path.iterdir():
        with pytest.raises(ValueError, match="pip install tifffile"):
            serving.prepare(path, vars(RUNS["raw"][0]))


@pytest.mark.parametrize("name", RUNS)
def test_the_reader_takes_bytes_images_and_arrays_as_predict_does(name, files):
    form = RUNS[name][0]
    arrays = [noise(33, 2), noise(1, 9, 2)] if form.is_signal else [noise(9, 14, 3) / 255]
    arrays += [] if form.is_raw else [noise(9, 14), noise(9, 14, 4, dtype=np.uint16)]
    assert_array_equal(serving.prepare(arrays, vars(form)), as_pictures(arrays, form))
    if not form.is_signal:
        turned, deep = files["turned.jpg"], files["deep3.png"]
        with Image.open(turned) as image:
            assert_array_equal(serving.prepare(image, vars(form)), as_pictures(image, form))
        found = serving.prepare([deep.read_bytes()], vars(form))
        assert_array_equal(found, read_pictures([deep], form))


@pytest.mark.parametrize(
    ("form", "shape", "count"),
    [
        (PictureFormat(8, 10, 3), (9, 14, 3), 1),
        (PictureFormat(8, 10, 3), (9, 14), 1),
        (PictureFormat(8, 10, 1), (9, 14, 4), 1),
        (PictureFormat(8, 10, 1), (5, 9, 14), 5),
        (PictureFormat(8, 10, 3), (5, 9, 14, 3), 5),
        (PictureFormat(8, 10, 3, axes="channels,height,width"), (3, 9, 14), 1),
        (PictureFormat(8, 10, 3, axes="channels,height,width"), (5, 3, 9, 14), 5),
        (PictureFormat(8, 10, 1, axes="height=8,width=10"), (5, 80), 5),
        (PictureFormat(8, 10, 5, values="raw"), (9, 14, 5), 1),
        (PictureFormat(1, 20, 2, "stretch", values="raw"), (33, 2), 1),
        (PictureFormat(1, 20, 1, "stretch", values="raw"), (33,), 1),
        (PictureFormat(1, 20, 1, "stretch", values="raw"), (5, 33), 5),
    ],
)
def test_the_reader_tells_one_array_from_a_stack_as_predict_does(form, shape, count):
    found = serving.prepare(noise(*shape), vars(form))
    assert len(found) == count
    assert_array_equal(found, as_pictures(noise(*shape), form))


def test_the_reader_takes_an_array_of_paths(files):
    paths, form = [files["plain.png"], files["grey.jpg"]], RUNS["crop"][0]
    assert_array_equal(serving.prepare(np.array(paths), vars(form)), read_pictures(paths, form))
