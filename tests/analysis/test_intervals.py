"""What a paper takes from a comparison."""

import dataclasses
import json

import numpy as np
import pytest
from scipy import stats

from capsjax.analysis import compare, figures, report, tables
from capsjax.analysis.display import Table
from capsjax.cli import main
from tests.analysis.fakes import write_run

ACCURACIES = {"dynamic": [0.9, 0.92, 0.91], "uniform": [0.85], "pooling": [0.8, 0.82, 0.87, 0.85]}


@pytest.fixture
def folder(run, tmp_path):
    for routing, values in ACCURACIES.items():
        for seed, value in enumerate(values):
            changes = {"model.routing": routing, "seed": seed}
            write_run(run, tmp_path / f"runs/{routing}{seed}", changes, test_accuracy=value)
    return tmp_path / "runs"


def test_the_intervals_are_students_and_welchs(folder):
    dynamic, pooling, uniform = tables.intervals(compare(folder))
    mean = stats.ttest_1samp(ACCURACIES["dynamic"], 0).confidence_interval()
    welch = stats.ttest_ind(ACCURACIES["dynamic"], ACCURACIES["pooling"], equal_var=False)
    assert (dynamic["mean_low"], dynamic["mean_high"]) == pytest.approx(mean)
    assert (dynamic["control"], dynamic["difference"]) == ("pooling", pytest.approx(0.075))
    interval = dynamic["difference_low"], dynamic["difference_high"]
    assert interval == pytest.approx(welch.confidence_interval())
    assert (pooling["control"], pooling["difference"]) == (None, None)
    assert (uniform["mean_low"], uniform["difference_low"]) == (None, None)


def test_a_row_meets_the_control_of_its_own_settings(run, tmp_path):
    for routing, rate in [
        ("dynamic", 0.1),
        ("dynamic", 0.2),
        ("dynamic", 0.3),
        ("uniform", 0.1),
        ("uniform", 0.2),
    ]:
        changes = {"model.routing": routing, "train.learning_rate": rate}
        write_run(run, tmp_path / f"{routing}{rate}", changes)
    comparison = compare(tmp_path)
    names = [x.name for x in comparison.variants]
    assert [row["control"] for row in tables.intervals(comparison)] == [
        *names[3:],
        None,
        None,
        None,
    ]
    chosen = dataclasses.replace(comparison, control=names[0])
    assert [row["control"] for row in tables.intervals(chosen)] == [None, *[names[0]] * 4]


def test_the_command_prints_them_and_takes_a_control(folder, tmp_path, capsys):
    main(["compare", str(folder), f"--output={tmp_path}", "--control=dynamic"])
    assert "−7.50 (−" in capsys.readouterr().out
    with pytest.raises(SystemExit, match="Did you mean 'pooling'"):
        main(["compare", str(folder), f"--output={tmp_path}", "--control=poling"])


def test_each_table_is_also_markdown_and_latex(folder, tmp_path):
    for _ in range(2):
        report(compare(folder), tmp_path)
    latex = (tmp_path / "comparison_tables/intervals.tex").read_text().splitlines()
    assert latex[:2] == [r"\begin{tabular}{llrrlr}", r"\toprule"]
    assert latex[4].startswith(
        r"test\_accuracy & dynamic & 3 & 91.00\% (88.52\% to 93.48\%) & pooling & +7.50 ("
    )
    assert "91.00% ± 1.00%" in (tmp_path / "comparison_tables/results.md").read_text()


def test_a_name_stays_text():
    table = Table.of({"name": None}, [[r"[a]\input{b}|<i>*c*_$%#&~^--" + "\nd"]])
    assert (
        table.latex()
        .splitlines()[4]
        .startswith(
            r"{[}a{]}\textbackslash{}input\{b\}\textbar{}\textless{}i\textgreater{}{*}c{*}\_\$\%\#\&"
            r"\textasciitilde{}\textasciicircum{}{-}{-}"
        )
    )
    assert len(table.latex().splitlines()) == 7
    assert r"| \[a\]\\input{b}\|\<i\>\*c\*\_\$%#\&\~^--" in table.markdown().splitlines()[2]


def test_an_erratic_row_does_not_hide_the_others(run, tmp_path):
    curves = {"dynamic": [0.9, 0.95, 0.97], "em": [0.92, 0.91, 0.96], "vb": [0.94, 0.01, 0.98]}
    for (routing, curve), final in zip(curves.items(), (0.97, 0.96, 0.1), strict=True):
        accuracies = {"test_accuracy": final, "validation_accuracy": final}
        folder = write_run(run, tmp_path / routing, {"model.routing": routing}, **accuracies)
        lines = [
            {"step": at, "epoch": at, "validation_accuracy": x} for at, x in enumerate(curve, 1)
        ]
        (folder / "metrics.jsonl").write_text("".join(json.dumps(x) + "\n" for x in lines))
    (axes,) = figures.compared_curves(compare(tmp_path)).axes
    np.testing.assert_allclose(axes.get_ylim(), (0.9, 0.98), atol=0.005)
    assert [line.get_linestyle() for line in axes.lines] == ["-", "-", ":"]
    axes = figures.accuracy_against_flops(compare(tmp_path)).axes[0]
    assert axes.get_ylim()[0] > 0.95
    assert axes.texts[0].get_text() == "↓ 10.0%"


def test_the_labels_of_rows_that_leave_the_axis_do_not_overprint(run, tmp_path):
    rows = [(0.6, 1000), (0.3, 1000), (0.5, 1010), (0.4, 5000)]
    rows += [(0.9 + place / 100, 3000) for place in range(5)]
    for place, (accuracy, flops) in enumerate(rows):
        summary = {"test_accuracy": accuracy, "validation_accuracy": accuracy, "flops": flops}
        write_run(run, tmp_path / str(place), {"train.learning_rate": place + 1}, **summary)
    figure = figures.accuracy_against_flops(compare(tmp_path))
    figure.draw_without_rendering()
    for axes in figure.axes:
        boxes = {label.get_text()[2:4]: label.get_window_extent() for label in axes.texts}
        assert [box.count_overlaps([*boxes.values()]) for box in boxes.values()] == [1] * 4
        assert boxes["40"].y0 == pytest.approx(boxes["30"].y0)
        assert boxes["30"].y0 < boxes["50"].y0 < boxes["60"].y0
