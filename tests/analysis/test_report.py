"""`capsjax report`, and the page that it writes."""

import base64
import csv
import html
import re
import shutil
import subprocess
import sys
from xml.etree import ElementTree

import numpy as np
import pytest

import capsjax
from capsjax.analysis import Study, figures, report, tables
from capsjax.analysis.figures.canvas import escaped
from capsjax.cli import main
from capsjax.tasks.evaluation import Evaluation
from tests.analysis.fakes import OWN, study_of
from tests.tiny import shapes, tiny_config

ODD_NAMES = ("<b>$5 & $^6</b>", "=1+1", "猫 \\$")


def figure_texts(page):
    """The text of each figure, by its title."""
    found = re.findall(r'<img alt="([^"]*)" src="data:image/svg\+xml;base64,([^"]*)"', page)
    return {
        title: [x.text for x in ElementTree.fromstring(base64.b64decode(svg)).findall(".//{*}text")]
        for title, svg in found
    }


def test_the_command_writes_one_self_contained_page_and_leaves_the_run_alone(run, tmp_path, capsys):
    before = sorted(run.rglob("*"))
    main(["report", str(run), f"--output={tmp_path / 'new'}"])
    path = tmp_path / "new" / "report.html"
    page = path.read_text()
    assert str(path) in capsys.readouterr().out
    assert sorted(run.rglob("*")) == before
    assert all(x.startswith(("data:", "#")) for x in re.findall(r'(?:src|href)="([^"]*)"', page))
    assert page.count("Dice") == 1
    assert "never changes the prediction" in page
    assert {"Loss and accuracy", "Confusion matrix", "Evidence for the class"} <= {
        *figure_texts(page)
    }
    assert "Couplings" not in figure_texts(page)

    downloads = re.findall(r'download="([^"]*)" href="data:text/csv[^,]*,([^"]*)"', page)
    written = {x.name: x.read_bytes() for x in (path.parent / "report_tables").glob("*.csv")}
    assert {name: base64.b64decode(content) for name, content in downloads} == written
    assert {"classes.csv", "confusion.csv", "cost.csv", "layers.csv"} <= written.keys()


@pytest.mark.slow
def test_class_names_stay_text_and_a_decoder_is_drawn(run, tmp_path):
    study = study_of(
        run, {"model.routing": "dynamic", "model.decoder": True}, class_names=ODD_NAMES
    )
    page = report(study, tmp_path / "odd.html").read_text(encoding="utf-8")
    assert "<b>" not in page
    assert all(html.escape(name) in page for name in ODD_NAMES)
    texts = figure_texts(page)
    assert {"Couplings", "Reconstructions", "Pose dimensions"} <= texts.keys()
    for title in ("Confusion matrix", "Activation by capsule and class", "Reconstructions"):
        assert set(ODD_NAMES) <= set(texts[title])
    with (tmp_path / "odd_tables" / "classes.csv").open(encoding="utf-8") as file:
        assert [row["class"] for row in csv.DictReader(file)] == [
            ODD_NAMES[0],
            "'=1+1",
            ODD_NAMES[2],
        ]


def test_long_names_keep_both_ends():
    assert escaped("a" * 30 + "b" * 30, 9) == "aaaa…bbbb"
    assert escaped("end of no overtaking", 12, 2) == "end of no\novertaking"
    assert escaped("a\0b") == "a b"


def test_a_figure_shows_in_a_notebook_without_pyplot_or_a_change_of_style(study):
    import matplotlib as mpl

    size = mpl.rcParams["font.size"]
    figure = figures.curves(study)
    assert figure._repr_png_().startswith(b"\x89PNG")
    assert figure.canvas.manager is None
    assert mpl.rcParams["font.size"] == size
    logged = [row["loss"] for row in tables.curves(study)]
    assert list(figure.axes[0].lines[0].get_ydata()) == logged


def test_of_many_classes_the_most_confused_are_drawn(run):
    study, labels = Study(run), np.arange(200)
    study.class_names = tuple(f"class {label}" for label in labels)
    study.evaluation = Evaluation.of(study.class_names, labels, np.minimum(labels, 198))
    axes = figures.confusion(study).axes[0]
    assert [x.get_text() for x in axes.get_yticklabels()][-2:] == ["class 198", "class 199"]
    assert "50 of 200" in axes.get_title()


def test_an_output_that_cannot_be_written_is_one_line(study, tmp_path):
    (tmp_path / "file").write_text("kept")
    with pytest.raises(capsjax.CapsjaxError, match=r"it is a file.*--output"):
        report(study, tmp_path / "file")
    assert (tmp_path / "file").read_text() == "kept"


@pytest.mark.parametrize("command", ["report", "compare"])
def test_help_has_an_example_and_imports_nothing_heavy(command):
    code = (
        f"import sys, capsjax.cli\ntry: capsjax.cli.main(['{command}', '--help'])\n"
        "finally: assert not {'jax', 'matplotlib', 'sklearn'} & sys.modules.keys()"
    )
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True)
    assert f"example:\n  capsjax {command} " in done.stdout


@pytest.mark.slow
def test_an_unfinished_run_of_a_users_routing_without_a_test_split(pictures, tmp_path):
    source, folder = shutil.copytree(pictures / "train", tmp_path / "here"), tmp_path / "run"
    capsjax.train(tiny_config(source, {"model.routing": OWN, "train.epochs": 1}), folder)
    (folder / "summary.json").unlink()
    moved = source.rename(tmp_path / "there")
    with pytest.raises(SystemExit, match="--allow-import"):
        main(["report", str(folder)])
    with pytest.raises(SystemExit, match="--source"):
        main(["report", str(folder), "--allow-import"])
    main(["report", str(folder), "--allow-import", f"--source={moved}"])
    page = (folder / "report.html").read_text()
    assert "24 images of the validation split" in page
    assert "has not finished" in page
    assert "cannot be made uniform" in page


@pytest.mark.slow
def test_a_pooling_run_on_arrays_with_nothing_held_out(tmp_path):
    changes = {"model.routing": "pooling", "data.validation_fraction": 0, "train.epochs": 1}
    images, labels = shapes(8)
    arrays = images[..., :1], labels
    capsjax.train(tiny_config("", changes), tmp_path, data=arrays)
    page = report(Study(tmp_path, source=arrays, sample=6)).read_text()
    assert "trained on these images" in page
    assert "has no capsules" in page
    assert "a sample of 6 images" in page
    assert "Evidence for the class" in figure_texts(page)


@pytest.mark.parametrize(
    ("names", "first"),
    [(("risk", "risk_high", "risk_low"), "label"), (("f1", "label", "no_label"), "label_")],
)
def test_every_class_keeps_its_own_column_of_the_confusion_table(run, names, first):
    study = Study(run)
    study.class_names = names
    table, counts = tables.confusion(study), study.evaluation.confusion[0].tolist()
    lines = [line.split() for line in str(table).splitlines()]
    assert lines[:2] == [[first, *names], [names[0], *map(str, counts)]]
    assert next(iter(table)) == {first: names[0], **dict(zip(names, counts, strict=True))}
