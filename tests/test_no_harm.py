"""Commands leave the user's files, process and text as they were."""

import csv
import io
import json
import os
import random
import shutil
import subprocess
import sys
from pathlib import Path

import orbax.checkpoint as ocp
import pytest

import capsjax
from capsjax import CapsjaxError, analysis
from capsjax.cli import main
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
        ("compare run --output=results.html", "results.json"),
        ("compare run", "comparison.html"),
        ("compare run", "comparison_tables/runs.csv"),
        ("compare --config=quickstart --vary seed=0 --workdir=all", "all/comparison.json"),
        ("report run", "run/report.html"),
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


def test_a_named_file_and_our_own_are_replaced(here):
    for name in ("mine.html", "mine.bin"):
        Path(name).write_text("mine")
    for command in 2 * ["compare run --output=mine.html", "export run --output=mine.bin"]:
        main(command.split())
    assert all(Path(name).read_bytes() != b"mine" for name in ("mine.html", "mine.bin"))
    for _ in range(2):
        main(["export", "run"])


@pytest.mark.parametrize("lost", ["comparison.html", "comparison_tables/.capsjax-checksums"])
def test_tables_are_replaced_until_the_user_edits_them(here, lost):
    main(["compare", "run"])
    Path(lost).unlink()
    main(["compare", str(Path("run").rename("renamed"))])
    table = Path("comparison_tables/runs.csv")
    assert "renamed" in table.read_text()
    table.write_text(table.read_text() + "my note\n")
    with pytest.raises(SystemExit, match=r"would replace comparison_tables/runs\.csv"):
        main(["compare", "renamed"])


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
