"""Runs each notebook from top to bottom, with its settings changed to small data."""

import importlib.util
import shutil
import subprocess
import sys
import types
from importlib.machinery import ModuleSpec
from pathlib import Path

import nbformat
import pytest
from nbclient import NotebookClient

from tests.bounds import write_metadata
from tests.data.samples import write_mnist
from tests.tiny import TINY

NOTEBOOKS = Path(__file__).parents[1] / "notebooks"
NAMES = ("digits", "gtsrb", "photos", "routing", "segmentation")
# Stands in for Colab's module, and notes the files that each flush would have sent.
COLAB = """
import pathlib, sys, types
flushed = []
sys.modules["google.colab"] = types.ModuleType("google.colab")
sys.modules["google.colab"].output = types.SimpleNamespace()  # which JAX imports
sys.modules["google.colab"].drive = types.SimpleNamespace(
    mount=lambda folder: pathlib.Path(folder, "MyDrive").mkdir(parents=True),
    flush_and_unmount=lambda: flushed.append({x.name for x in pathlib.Path().rglob("*")}),
)
"""

pytestmark = pytest.mark.colab


def read(name):
    return nbformat.read(NOTEBOOKS / f"{name}.ipynb", as_version=4)


def tagged(notebook, tag):
    (cell,) = [cell for cell in notebook.cells if tag in cell.metadata.get("tags", [])]
    return cell


def execute(name, folder, checks, **settings):
    """Runs the notebook and then `checks` in `folder`. Returns how many images it showed."""
    notebook = read(name)
    for key, value in settings.items():
        cell = tagged(notebook, "parameters")
        assert f"{key} = " in cell.source
        cell.source += f"\n{key} = {value!r}"
    notebook.cells.insert(0, nbformat.v4.new_code_cell(COLAB))
    notebook.cells.append(nbformat.v4.new_code_cell(checks))
    NotebookClient(notebook, resources={"metadata": {"path": folder}}).execute()
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    return sum("image/png" in output.get("data", {}) for output in outputs)


def test_every_notebook_is_tested_and_its_stored_outputs_are_small_results():
    assert tuple(sorted(path.stem for path in NOTEBOOKS.glob("*.ipynb"))) == NAMES
    for name in NAMES:
        nbformat.validate(notebook := read(name))
        assert (NOTEBOOKS / f"{name}.ipynb").stat().st_size < 300_000
        outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
        assert [x for x in outputs if x.output_type == "error"] == []


@pytest.mark.parametrize("name", NAMES)
def test_a_missing_package_is_installed_from_the_setting(name, monkeypatch):
    source, calls = tagged(read(name), "install").source, []

    def pip(command, **_):
        calls.append(command[-1].partition(" @ ")[2])
        return subprocess.CompletedProcess(command, 0)

    monkeypatch.setattr(subprocess, "run", pip)
    exec(source, {"PACKAGE": "file:///not/needed"})
    monkeypatch.setattr(importlib.util, "find_spec", lambda _: None)
    with pytest.raises(RuntimeError, match="set PACKAGE"):
        exec(source, {"PACKAGE": ""})
    for package in ("file:///copy", "git+file:///copy", "/content/capsjax.whl"):
        exec(source, {"PACKAGE": package})
    assert calls == ["git+file:///copy", "git+file:///copy", "file:///content/capsjax.whl"]


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("has_plugin", [False, True])
def test_a_gpu_plugin_that_is_there_is_left_alone(name, has_plugin, pip_calls, monkeypatch):
    monkeypatch.setattr(shutil, "which", lambda tool: tool)
    found = {"jax_plugins": has_plugin or None}
    monkeypatch.setattr(importlib.util, "find_spec", found.get)
    exec(tagged(read(name), "install").source, {"PACKAGE": "file:///copy"})
    assert ("cuda12" in pip_calls[0]) != has_plugin


@pytest.fixture
def pip_calls(monkeypatch):
    calls, done = [], subprocess.CompletedProcess([], 0)
    monkeypatch.setattr(subprocess, "run", lambda command, **_: calls.append(command[-1]) or done)
    return calls


@pytest.mark.parametrize("name", NAMES)
def test_a_clone_beside_the_notebook_is_not_taken_for_the_package(name, pip_calls, monkeypatch):
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: ModuleSpec(name, None))
    exec(tagged(read(name), "install").source, {"PACKAGE": "file:///copy"})
    assert pip_calls[0].endswith(" @ git+file:///copy")


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize(
    ("plugin", "calls"), [("7.0", []), ("8.0", ["jax-cuda12-plugin==7.0"])], ids=["same", "newer"]
)
def test_the_gpu_plugin_follows_jaxlib(name, plugin, calls, pip_calls, tmp_path, monkeypatch):
    write_metadata(tmp_path, jaxlib="7.0", jax_cuda12_plugin=plugin)
    monkeypatch.syspath_prepend(tmp_path)
    exec(tagged(read(name), "install").source, {"PACKAGE": ""})
    assert pip_calls == calls


@pytest.mark.parametrize("name", NAMES)
def test_a_package_replaced_after_its_import_asks_for_a_restart(name, pip_calls, monkeypatch):
    source = tagged(read(name), "install").source
    monkeypatch.setitem(sys.modules, "flax", types.SimpleNamespace(__version__="0.11.2"))
    with pytest.raises(RuntimeError, match="replaced flax: restart"):
        exec(source, {"PACKAGE": ""})


@pytest.mark.slow
def test_routing(tmp_path):
    checks = "assert min(nnx_accuracy, linen_accuracy, own_accuracy) > 0.9"
    assert execute("routing", tmp_path, checks) == 2


@pytest.mark.slow
def test_digits(tmp_path):
    write_mnist(digits := tmp_path / "mnist")
    changes = {key: value for key, value in TINY.items() if key.startswith("model.")}
    changes |= {"data.raw_dir": str(digits), "train.batch_size": 16, "train.max_steps": 2}
    checks = "assert capsules['parameters'] > pooling['parameters'] and pooling['steps'] == 2"
    assert execute("digits", tmp_path, checks, CHANGES=changes) == 1


@pytest.mark.slow
def test_segmentation(tmp_path):
    changes = {"model.width": 2, "model.capsules": 2, "model.capsule_dim": 4, "train.max_steps": 2}
    checks = "assert capsules['parameters'] == unet['parameters']"
    assert execute("segmentation", tmp_path, checks, CHANGES=changes) == 1
    assert len([*tmp_path.glob("runs/segmentation/masks/*.png")]) == 3


@pytest.mark.slow
def test_gtsrb(tmp_path, pictures):
    sizes = {key: value for key, value in TINY.items() if key.startswith("model.")}
    changes = {"data.source": str(pictures), "data.image_size": 20, "train.batch_size": 32}
    checks = "assert (summary['resumed_from'], summary['steps']) == (2, 6)"
    checks += "\nassert 'report.html' in flushed[0]"
    settings = {
        "CHANGES": sizes | changes | {"train.epochs": 2},
        "FIRST_STEPS": 2,
        "DRIVE": "drive",
    }
    assert execute("gtsrb", tmp_path, checks, **settings) == 5
    assert (tmp_path / "drive/MyDrive/capsjax/gtsrb_modified/report.html").exists()


@pytest.mark.slow
def test_photos(tmp_path, pictures):
    hub = pytest.importorskip("huggingface_hub")
    try:
        hub.hf_hub_download("facebook/dinov2-small", "model.safetensors")
    except OSError as error:
        pytest.skip(f"The pretrained weights cannot be fetched: {error}")
    archive = shutil.make_archive(tmp_path / "mine", "zip", pictures, "train")
    changes = {"data.image_size": 70, "train.epochs": 1}  # the least map, of 2x2
    checks = "assert len(predictions.labels) == 4 and summary['test_accuracy'] is None"
    checks += "\nassert 'photos.zip' in flushed[0]"
    checks += "\nassert abs(probabilities - predictions.probabilities).max() < 0.02"
    assert execute("photos", tmp_path, checks, PHOTOS=archive, CHANGES=changes) >= 1
    assert (tmp_path / "runs" / "photos.zip").exists()
