"""Commands leave the user's files, process and text as they were."""

import contextlib
import csv
import io
import json
import os
import random
import resource
import shutil
import subprocess
import sys
from pathlib import Path
from unittest.mock import Mock

import jax
import orbax.checkpoint as ocp
import pytest

import capsjax
from capsjax import CapsjaxError, analysis
from capsjax.cli import main
from capsjax.runs import export, storage
from capsjax.runs.classifier import Classifier
from capsjax.runs.run_data import RunData
from tests.data.samples import write_mnist
from tests.tiny import TINY, tiny_config
from tests.training.runs import contents

CAPSJAX = (sys.executable, "-m", "capsjax")


@pytest.fixture
def here(run, tmp_path, monkeypatch):
    """A current folder that holds a finished run, "run"."""
    monkeypatch.chdir(tmp_path)
    shutil.copytree(run, "run")
    return tmp_path


@pytest.mark.parametrize(
    ("command", "neighbour"),
    [
        ("export run --output=package", "package.json"),
        ("export run", "run/model.jaxexport"),
        ("export run", "run/model.jaxexport.json"),
        ("export run", "run/model.jaxexport.reader.py"),
        ("compare run --output=results.html", "results.json"),
        ("compare run", "comparison.html"),
        ("compare run", "comparison_tables/runs.csv"),
        ("compare --config=quickstart --vary seed=0 --workdir=all", "all/comparison.json"),
        ("report run", "run/report.html"),
        ("report run", "run/report_tables/classes.csv"),
        ("report run --output=site", "site/report.html"),
    ],
)
def test_a_file_that_was_not_named_is_not_replaced(here, command, neighbour):
    Path(neighbour).parent.mkdir(exist_ok=True)
    Path(neighbour).write_text('{"class_names": ["mine"], "settings": 1}')
    before = contents(here)
    with pytest.raises(SystemExit, match=f"would replace {neighbour}.*--output"):
        main(command.split())
    assert contents(here) == before


@pytest.fixture
def no_figures(monkeypatch):
    """Drawing is most of a comparison's time, and `test_report.py` has a page with its figures."""
    for name in ("compared_curves", "accuracy_against_flops"):
        monkeypatch.setattr(analysis.figures, name, None)


@contextlib.contextmanager
def room_for(size):
    """Stands in for a disk that fills up."""
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def test_an_export_replaces_its_own_files_together_or_not_at_all(here, monkeypatch):
    Path("mine.bin").write_text("mine")
    main(["export", "run", "--output=mine.bin"])
    assert json.loads(Path("mine.bin.json").read_text())["jax_version"] == jax.__version__
    monkeypatch.setattr(export, "_as_jax", lambda _: 10**5 * b"x")
    for _ in range(2):
        main(["export", "run"])
    monkeypatch.setattr(jax, "__version__", "another")
    before = contents(here)
    with pytest.raises(SystemExit, match=r"Cannot write mine\.bin: File too"), room_for(10**5 - 1):
        main(["export", "run", "--output=mine.bin"])
    assert contents(here) == before
    assert Path("mine.bin").read_bytes() != b"mine"


def test_a_page_and_its_tables_are_replaced_together_or_printed(here, no_figures, capsys):
    Path("mine.html").write_text("mine")
    main(["compare", "run", "--output=mine.html"])
    Path("run").rename("renamed")
    before, _ = contents(here), capsys.readouterr()
    for output in ("mine.html", "new/folder"):
        with pytest.raises(SystemExit, match="File too large"), room_for(3000):
            main(["compare", "renamed", f"--output={output}"])
        assert "accuracy" in capsys.readouterr().out
    assert contents(here) == before
    assert not Path("new").exists()
    assert Path("mine.html").read_text() != "mine"


def test_tables_are_replaced_until_the_user_edits_them(here, no_figures):
    main(["compare", "run"])
    Path("comparison_tables/notes.csv").write_text("no table of ours has this name")
    main(["compare", str(Path("run").rename("renamed"))])
    table = Path("comparison_tables/runs.csv")
    assert "renamed" in table.read_text()
    table.write_text(table.read_text() + "my note\n")
    with pytest.raises(SystemExit, match=r"would replace comparison_tables/runs\.csv"):
        main(["compare", "renamed"])


@pytest.mark.parametrize(
    ("command", "blocked"),
    [
        ("export run", "run/.model.jaxexport.json.new"),
        ("export run --output=model.onnx", "model.onnx"),
        ("calibrate run", "run/.calibration.json.new"),
        ("report run", "run/.report.html.new"),
        ("compare run --robustness", "run/.robustness.json.new"),
        ("compare run --robustness", ".comparison.json.new"),
    ],
)
def test_a_result_that_cannot_be_written_is_not_worked_for(here, command, blocked, monkeypatch):
    monkeypatch.delattr(RunData, "dataset")
    monkeypatch.delattr(Classifier, "inputs")
    with pytest.raises(SystemExit, match=r"Cannot write.*File too large"), room_for(0):
        main(command.split())
    Path(blocked).mkdir()
    with pytest.raises(SystemExit, match=r"Cannot write.*is a folder"):
        main(command.split())


def test_a_failure_after_the_first_file_puts_it_back(tmp_path, monkeypatch):
    """On a file system that cannot rename, where files are written in place."""
    files = {tmp_path / name: b"new" for name in ("a", "b", "c")}
    for name in "ac":
        (tmp_path / name).write_bytes(b"old")
    before, write = contents(tmp_path), storage.write_durably

    def failing(path, content):
        write(path, content)
        if (path.name, content) == ("c", b"new"):
            raise OSError("no room")

    monkeypatch.setattr(Path, "replace", Mock(side_effect=OSError))
    monkeypatch.setattr(storage, "write_durably", failing)
    with pytest.raises(CapsjaxError, match="no room"):
        storage.replace_files(files)
    assert contents(tmp_path) == before


def test_a_table_is_replaced_whole_through_a_link_and_keeps_its_mode(tmp_path):
    (file := tmp_path / "private.csv").touch(0o600)
    (link := tmp_path / "link.csv").symlink_to(file)
    analysis.tables.Table.of({"a": None}, [[1]]).write_csv(link)
    with pytest.raises(CapsjaxError, match="File too large"), room_for(2):
        analysis.tables.Table.of({"b": None}, [[2]]).write_csv(link)
    assert contents(tmp_path) == {file: b"a\n1\n", link: b"a\n1\n"}
    assert file.stat().st_mode & 0o777 == 0o600


def test_a_refused_run_leaves_the_work_folder_as_it_was(tmp_path):
    (empty := tmp_path / "empty").mkdir()
    (theirs := tmp_path / ".lock-waf_linux_build").write_text("another program's")
    for folder in (empty, tmp_path):
        with pytest.raises(CapsjaxError, match="does not exist"):
            capsjax.train(tiny_config("./nowhere"), folder)
    assert set(tmp_path.iterdir()) == {empty, theirs}


@pytest.mark.parametrize(
    "command",
    [
        "train --config=quickstart --workdir=gs://bucket/run",
        "train --workdir=s3://bucket/run",
        "train --config=quickstart --config.data.source=https://host/pictures.npz",
        "train --config=quickstart --config.train.init_from=gs://bucket/run",
        "compare --config=quickstart --vary seed=0 --workdir=gs://bucket/runs",
        "compare run --output=gs://bucket/page.html",
        "export run --output=gs://bucket/model",
        "predict gs://bucket/run a.png",
    ],
)
def test_a_url_never_becomes_a_local_folder(here, command):
    with pytest.raises(SystemExit, match="is a URL"):
        main(command.split())
    assert not list(here.rglob("*:"))


def test_nor_does_it_from_python_or_the_environment(here, monkeypatch):
    with pytest.raises(CapsjaxError, match="is a URL"):
        capsjax.train(tiny_config(), Path("gs://bucket/run"))
    with pytest.raises(CapsjaxError, match="is a URL"):
        analysis.sweep(tiny_config(), {"seed": [0]}, "gs://bucket/runs")
    write_mnist(here)
    for variable in ("TFDS_DATA_DIR", "CAPSJAX_CACHE_DIR"):
        monkeypatch.setenv(variable, "gs://bucket/data")
        with pytest.raises(CapsjaxError, match=f"{variable} gs://bucket/data is a URL"):
            capsjax.train(tiny_config("mnist", {"data.raw_dir": here}), "new")
    assert not list(here.rglob("*:"))


HOST = """
import logging, pickle, random, sys
import numpy

def state():
    draws = random.getstate(), pickle.dumps(numpy.random.get_state())
    return list(logging.root.handlers), logging.root.level, draws

before = state()
import capsjax
capsjax.train({config!r}, "run")
assert state() == before
"""


@pytest.mark.slow
@pytest.mark.oldest
def test_training_leaves_the_root_logger_and_the_random_state(tmp_path):
    write_mnist(tmp_path)  # so that TFDS is imported, and prepares it
    config = TINY | {"data.source": "mnist", "data.raw_dir": str(tmp_path), "train.max_steps": 1}
    subprocess.run([sys.executable, "-c", HOST.format(config=config)], cwd=tmp_path, check=True)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("command", "redirection", "status", "complaint"),
    [
        ("train --workdir=run --config.train.epochs=5", "", 0, ""),
        ("train --workdir=run --config.train.epochs=5", ">&- 2>&-", 0, ""),
        ("evaluate run", "", 141, ""),
        ("--help", "", 0, ""),
        pytest.param(
            *("evaluate run", ">/dev/full", 1, "No space left"),
            marks=pytest.mark.skipif(not Path("/dev/full").exists(), reason="no /dev/full"),
        ),
    ],
)
def test_a_closed_output_gives_no_traceback(here, command, redirection, status, complaint):
    reader, writer = os.pipe()
    os.close(reader)
    line = ["sh", "-c", f'"$@" {redirection}', "sh", *CAPSJAX, *command.split()]
    done = subprocess.run(line, stdout=writer, stderr=subprocess.PIPE, text=True)
    os.close(writer)
    assert done.returncode == status, done.stderr
    assert complaint in done.stderr
    assert not any(word in done.stderr for word in ("Traceback", "Exception"))
    if command.startswith("train"):
        assert json.loads(Path("run/summary.json").read_text())["steps"] == 45


@pytest.mark.oldest
@pytest.mark.skipif(sys.platform == "darwin", reason="its file names are always UTF-8")
def test_odd_file_names_are_one_row_of_text(here, pictures, monkeypatch):
    names = {"a\r=1+1.png": "a\r=1+1.png", "b\n.png": "b\n.png", "caf\udce9.png": r"caf\xe9.png"}
    names |= {"żółw.png": "żółw.png"}
    for name in names:
        shutil.copy(pictures / "test/square/020.png", name)

    def printed(*flags, encoding="utf-8"):
        monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(output := io.BytesIO(), encoding))
        main(["predict", "run", *names, *flags])
        return output.getvalue().decode(encoding)

    rows = csv.DictReader(io.StringIO(printed("--csv"), newline=""))
    assert [row["path"] for row in rows] == list(names.values())
    assert [json.loads(x)["path"] for x in printed("--json").splitlines()] == list(names.values())
    shown = [line.partition(": ")[0] for line in printed(encoding="latin-1").splitlines()]
    assert shown == [r"a\r=1+1.png", r"b\n.png", r"caf\xe9.png", r"\u017có\u0142w.png"]


def test_a_checkpoint_does_not_rewind_what_others_draw_meanwhile(run, monkeypatch):
    draws, restore = [], ocp.Checkpointer.restore

    def drawing(*arguments, **options):
        draws.append(random.random())
        return restore(*arguments, **options)

    monkeypatch.setattr(ocp.Checkpointer, "restore", drawing)
    capsjax.load(run)
    assert draws
    assert random.random() not in draws


def test_a_refused_sweep_leaves_no_folder(here):
    with pytest.raises(SystemExit, match="nope"):
        main(["compare", "--config=quickstart", "--vary", "model.nope=1,2"])
    assert not Path("runs").exists()
