"""`capsjax compare`: grouping finished runs, and training the missing ones."""

import dataclasses
import itertools
import json
import shutil
from pathlib import Path

import pytest

from capsjax import CapsjaxError, search
from capsjax.analysis import NotApplicable, compare, figures, report, sweep, tables
from capsjax.analysis.reports import notices
from capsjax.cli import main
from capsjax.runs.record import Record
from tests.analysis.fakes import OWN, write_run
from tests.tiny import TINY, tiny_config

DYNAMIC = {"model.routing": "dynamic"}


@pytest.fixture
def runs(run, tmp_path):
    """Modified routing with two seeds, and a better dynamic routing with one."""
    folder = tmp_path / "runs"
    return [
        write_run(run, folder / "a", {}, (1.0, 0.2, 0.0), test_accuracy=0.5),
        write_run(run, folder / "b", DYNAMIC, (1.0, 0.5, 0.5), test_accuracy=0.9, flops=10**7),
        write_run(run, folder / "c", {"seed": 1}, (1.0, 0.6, 0.5), test_accuracy=0.7),
    ]


def test_seeds_are_pooled_and_nothing_is_ranked(runs):
    table = tables.results(compare([*runs, runs[0]]))
    modified, dynamic = table
    assert (modified["setting"], modified["seeds"]) == ("modified", 2)
    assert modified["test_accuracy"] == pytest.approx(0.6)
    assert modified["test_accuracy_sd"] == pytest.approx(0.02**0.5)
    assert (dynamic["setting"], dynamic["test_accuracy_sd"]) == ("dynamic", None)
    assert "60.00% ± 14.14%" in str(table)
    assert "validation accuracy" in str(table)


def test_a_tie_shares_its_class(runs):
    shares = [row["share"] for row in tables.best_classes(compare(runs))]
    assert shares == pytest.approx([0.5 / 3, 2.5 / 3])


def test_accuracy_is_drawn_against_flops(runs):
    axes = figures.accuracy_against_flops(compare(runs)).axes[0]
    assert axes.containers[1].lines[0].get_xydata().tolist() == [[10**7, 0.9]]
    assert axes.get_xscale() == "log"


def test_runs_without_a_test_split_have_no_best_classes(run, runs, tmp_path):
    changes = {"model.iterations": 2}
    other = write_run(run, tmp_path / "d", changes, test_accuracy=None, test_per_class=None)
    comparison = compare([runs[0], other])
    assert [x.name for x in comparison.variants] == ["default", "iterations=2"]
    assert tables.results(comparison).rows[1][2] is None
    with pytest.raises(NotApplicable, match="test split"):
        tables.best_classes(comparison)


def test_folds_with_equal_counts_have_no_best_classes(run, tmp_path):
    for fold in (0, 1):
        folder = write_run(run, tmp_path / f"fold_{fold}", {"data.folds": 2, "data.fold": fold})
        dataclasses.replace(Record.read(folder), fingerprint=str(fold)).write(folder)
    with pytest.raises(NotApplicable, match="test splits differ"):
        tables.best_classes(compare(tmp_path))


def test_folds_are_pooled_and_paired_with_the_control(run, tmp_path):
    accuracies = {"dynamic": [0.5, 0.7, 0.9], "pooling": [0.4, 0.5, 0.6], "uniform": [0.1]}
    for routing, values in accuracies.items():
        for (fold, value), seed in itertools.product(enumerate(values), (0, 1)):
            changes = {"model.routing": routing, "seed": seed, "data.folds": 3, "data.fold": fold}
            folder = tmp_path / f"{routing}{seed}" / f"fold_{fold}"
            write_run(run, folder, changes, test_accuracy=value + 0.1 * seed - 0.05)
            dataclasses.replace(Record.read(folder), fingerprint=str(fold)).write(folder)
    dynamic, pooling = tables.cross_validation(comparison := compare(tmp_path))
    assert [dynamic[x] for x in ("setting", "folds", "control")] == ["dynamic", 3, "pooling"]
    # 4.303 · 0.1 · √(1/3 + 1/2) = 0.3928, for the control and for the differences alike.
    assert (pooling["mean"], pooling["mean_low"]) == pytest.approx((0.5, 0.1072), abs=1e-4)
    gap = dynamic["difference"], dynamic["difference_high"]
    assert gap == pytest.approx((0.2, 0.5928), abs=1e-4)
    assert notices(comparison) == [
        "Cross-validation leaves out uniform, fold=0: other folds are missing or repeated."
    ]
    _, pooling = tables.cross_validation(dataclasses.replace(comparison, control="dynamic"))
    assert (pooling["control"], pooling["difference"]) == ("dynamic", pytest.approx(-0.2))


def test_folds_of_different_own_code_are_never_pooled(run, tmp_path):
    for (name, value), fold in itertools.product({"adam": 0.8, "sgd": 0.4}.items(), (0, 1)):
        changes = {"data.folds": 2, "data.fold": fold}
        folder = write_run(run, tmp_path / name / f"fold_{fold}", changes, test_accuracy=value)
        code = {"program": f"{fold}{name}", "source": "same"}
        dataclasses.replace(Record.read(folder), code=code).write(folder)
    rows = tables.cross_validation(compare(tmp_path))
    assert [(x["setting"].rpartition("/")[2], x["mean"]) for x in rows] == [
        ("adam", 0.8),
        ("sgd", 0.4),
    ]
    assert not compare([tmp_path / "adam/fold_0", tmp_path / "sgd/fold_1"]).cross_validations


def test_a_task_s_own_goal_is_compared_within_its_own_range(run, tmp_path):
    for seed, value in enumerate((50.0, 51.0)):
        folder = write_run(run, tmp_path / str(seed), {"seed": seed}, test_iou_percent=value)
        record = Record.read(folder)
        targets = dataclasses.replace(record.targets, goals={"iou_percent": 1})
        dataclasses.replace(record, targets=targets).write(folder)
    own, accuracy = tables.intervals(compare(tmp_path))
    assert (own["figure"], accuracy["figure"]) == ("test_iou_percent", "test_accuracy")
    assert own["mean_high"] == pytest.approx(50.5 + 12.706 / 2, abs=1e-3)


def test_a_run_that_a_callback_ended_is_named(run, tmp_path):
    write_run(run, tmp_path / "short", {}, ended_by="stopper")
    write_run(run, tmp_path / "whole", {"seed": 1})
    assert notices(compare(tmp_path))[0].startswith("short ended early.")


def test_a_folder_stands_for_its_folds_and_its_runs_in_trials_too(run, runs):
    folder = runs[0].parent
    fold = write_run(run, folder / "d/fold_0", {"data.folds": 2, "data.fold": 0})
    for name in "ae":
        write_run(run, folder / name / "trials/frozen", {})
    comparison = compare(folder)
    assert {x.folder for x in comparison.runs} == {*runs, fold}
    assert list(comparison.failures) == [folder / "e"]
    assert "has not finished" in comparison.failures[folder / "e"]


def test_the_same_seed_twice_is_not_a_spread(run, runs, tmp_path):
    again = write_run(run, tmp_path / "again", {})
    assert [x.name for x in compare([runs[0], again]).variants] == ["a", "again"]


def test_comparing_imports_nothing_that_a_run_names(run, tmp_path):
    own = write_run(run, tmp_path / "own", {"model.routing": "not_installed:Layer"})
    assert compare(own).variants[0].name == "not_installed:Layer"


def test_the_command_goes_on_without_an_unfinished_run(runs, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (runs[2] / "summary.json").unlink()
    with pytest.raises(SystemExit, match="lacks 1 of its 3 runs"):
        main(["compare", "runs"])
    assert "90.00%" in capsys.readouterr().out
    page = Path("comparison.html").read_text()
    assert page.count("<img") == 2
    assert "has not finished" in page
    results = json.loads(Path("comparison.json").read_text())
    assert [x["test_accuracy"] for x in results["settings"]] == [0.5, 0.9]
    assert list(results["failures"]) == ["runs/c"]
    assert Path("comparison_tables/results.csv").read_text().startswith("setting,seeds,test_acc")


def test_a_new_page_leaves_no_table_of_the_former_one(runs, tmp_path):
    report(compare(runs), tmp_path)
    folder = tmp_path / "comparison_tables"
    shutil.copy(folder / "best_classes.csv", folder / "kept.csv")
    report(compare(runs[0]), tmp_path)
    names = {"results", "intervals", "metrics", "settings", "runs", "kept"}
    assert {path.stem for path in folder.glob("[!.]*")} == names


def test_the_results_never_replace_a_runs_own_file(runs):
    before = (runs[0] / "summary.json").read_text()
    with pytest.raises(SystemExit, match="another --output"):
        main(["compare", str(runs[0]), f"--output={runs[0] / 'summary.html'}"])
    assert (runs[0] / "summary.json").read_text() == before


def test_settings_without_meaning_are_left_out():
    vary = {"model.iterations": ["1", "2"], "model.routing": ["dynamic", "self", OWN, "pooling"]}
    planned = search.plan(tiny_config("", {"model.decoder": True}), vary | {"model.depth": [2]})
    names, configs = list(planned), list(planned.values())
    assert names[:2] == [
        "routing=dynamic,depth=2,iterations=1,seed=0",
        "routing=self,depth=2,seed=0",
    ]
    assert [
        (x.model.routing, x.model.iterations, x.model.decoder, x.model.depth) for x in configs
    ] == [
        ("dynamic", 1, True, 2),
        ("self", None, False, 2),
        (OWN, None, True, 2),
        ("pooling", None, False, 1),
        ("dynamic", 2, True, 2),
    ]


def test_a_routings_option_is_varied_where_it_exists():
    vary = {
        "model.routing": ["modified", "em"],
        "model.routing_options.squash": ["squash", "exp_squash"],
    }
    options = [x.model.routing_options for x in search.plan(tiny_config(), vary).values()]
    assert options == [{"squash": "squash"}, {"squash": "exp_squash"}, {}]


def test_an_option_of_the_configs_own_routing_need_suit_no_varied_one():
    config = tiny_config("", {"model.routing_options.gain": 2})
    planned = search.plan(config, {"model.routing": ["dynamic", "pooling"]})
    assert [x.model.routing_options for x in planned.values()] == [{}, {}]


def test_whole_sets_of_options_may_be_varied():
    vary = {"model.routing": ["modified", "dynamic"], "model.routing_options": [{"gain": 2}]}
    options = [x.model.routing_options for x in search.plan(tiny_config(), vary).values()]
    assert options == [{"gain": 2}, {}]


def test_folder_names_are_safe_distinct_and_kept_as_a_sweep_grows():
    names = list(search.plan(tiny_config(), {"data.source": ["../a/b", "../a_b"]}))
    assert len(names) == 2
    assert not any("/" in name for name in names)
    grown = search.plan(tiny_config(), {"seed": [0, 1], "data.source": ["../a_b", "../a/b"]})
    assert set(names) < set(grown)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("", "Name finished runs"),
        ("--config=quickstart", "what to vary"),
        ("nowhere", "nowhere is not a run folder"),
        ("a --config=quickstart --vary seed=0", "not both"),
        ("--config=quickstart --vary seed", "write KEY=A,B"),
        ("--config=quickstart --vary seed=0,,1", "write KEY=A,B"),
        ("--config=quickstart --vary seed=0 --config.seed=1", "both varied and set"),
        ("--config=quickstart --tune model.depth", "Cannot read --tune"),
        ("--config=quickstart --tune seed=0,1", "seed cannot be tuned"),
        ("--config=quickstart --tune model.depth=1,2 --vary model.depth=1", "varied and tuned"),
        ("--config=quickstart --config.model.routing=self --tune model.iterations=2", "no meaning"),
        ("--config=quickstart --vary routing=em", "Did you mean 'model.routing'"),
        ("--config=quickstart --vary model.routing=em,dinamic", "Did you mean 'dynamic'"),
        ("--config=quickstart --vary model.depth=1,0", "at least 1"),
        ("--config=quickstart --vary model.routing_options.sqash=a", "has no meaning"),
        ("--config=quickstart --config.model.routing=self --vary model.iterations=2", "no meaning"),
    ],
)
def test_bad_arguments_are_refused_before_any_training(arguments, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(SystemExit, match=message) as stop:
        main(["compare", *arguments.split()])
    assert "\n" not in str(stop.value)
    assert not list(tmp_path.iterdir())


def test_a_value_may_be_a_list(run, tmp_path, monkeypatch):
    seen = []

    def train(config, folder, **_):
        seen.append((config.seed, config.data.image_size))
        write_run(run, folder, {"seed": config.seed, "data.image_size": seen[-1][1]})

    monkeypatch.setattr(search, "train_one", train)
    vary = ["--vary", "data.image_size=[1,2],3", "--vary=seed=0,1"]
    main(["compare", "--config=quickstart", *vary, f"--workdir={tmp_path}"])
    assert seen == [(0, (1, 2)), (0, 3), (1, (1, 2)), (1, 3)]
    assert (tmp_path / "comparison.html").exists()


def test_an_interruption_is_no_failure(tmp_path, monkeypatch):
    def train(*_, **__):
        raise KeyboardInterrupt

    monkeypatch.setattr(search, "train_one", train)
    with pytest.raises(KeyboardInterrupt):
        sweep(tiny_config(), {"seed": [0, 1]}, tmp_path)
    with pytest.raises(CapsjaxError, match="a list of its values"):
        sweep(tiny_config(), {"model.routing": "dynamic"}, tmp_path)


@pytest.mark.slow
def test_a_sweep_survives_a_failure_and_trains_only_what_is_missing(pictures, tmp_path):
    settings = TINY | {"data.source": pictures, "train.epochs": 1}
    command = [
        *("compare", "--config=quickstart", f"--workdir={tmp_path}", "--vary=seed=0,1"),
        *(f"--config.{key}={value}" for key, value in settings.items()),
    ]
    with pytest.raises(SystemExit, match="lacks 2 of its 4 runs"):
        main([*command, "--vary=model.routing=tests.analysis.fakes:Broken,modified"])
    results = json.loads((tmp_path / "comparison.json").read_text())
    assert set(results["failures"].values()) == {"RuntimeError: a bug of the user's"}
    assert results["settings"][0]["seeds"] == 2

    first, second = (tmp_path / f"routing=modified,seed={seed}" / "summary.json" for seed in (0, 1))
    written = first.stat().st_mtime_ns
    second.unlink()  # as if it had been stopped after its last checkpoint
    main([*command, "--vary=model.routing=modified"])
    assert first.stat().st_mtime_ns == written
    assert json.loads(second.read_text())["resumed_from"] == 9


def test_the_metric_that_chooses_is_compared_too(run, tmp_path):
    changes = {"train.best_by": "balanced_accuracy"}
    write_run(run, tmp_path / "runs/a", changes, test_balanced_accuracy=0.25)
    comparison = compare(tmp_path / "runs")
    assert [x["test_balanced_accuracy"] for x in tables.results(comparison)] == [0.25]
    page = report(comparison, tmp_path / "page.html").read_text()
    assert "by its validation balanced accuracy" in page
