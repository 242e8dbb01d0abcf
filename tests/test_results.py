"""docs/results.md says what was measured, with today's recipes."""

import json
import time

import pytest

from capsjax import CapsjaxError
from capsjax.config import validate
from capsjax.recipe.own_parts import OwnParts
from capsjax.runs.identity import LENGTHS, changed_settings
from capsjax.runs.migrations import migrated
from capsjax.runs.record import Record
from capsjax.training.transfer import with_backbone
from results import __main__ as program
from results.experiments import EXPERIMENTS, GROUPS
from results.page import PAGE, Tables, render
from results.plot import accuracy_against_time
from results.recording import OutOfTime, config_of, measure, saved, settings
from tests.tiny import TINY


def test_the_page_is_made_from_the_result_files():
    assert PAGE.read_text(encoding="utf-8") == render(saved()), "Run `python -m results`."


def test_every_experiment_is_a_valid_command_and_each_result_is_on_the_page():
    page = PAGE.read_text(encoding="utf-8")
    assert all(config_of(command).data.source for command in EXPERIMENTS.values())
    assert [name for name in saved() if f"`{name}`" not in page] == []


@pytest.mark.parametrize("name", saved())
def test_a_result_is_of_its_experiments_present_recipe(name):
    result = saved()[name]
    assert result["command"] == EXPERIMENTS[name]
    # A result that lacks a key had the first release's default.
    stored = migrated({"format_version": 1, "config": result["settings"]})
    configs = (validate(stored["config"]), config_of(EXPERIMENTS[name]))
    then, now = (with_backbone(config, None, OwnParts()) for config in configs)
    assert changed_settings(Record(then, (), None, "", stored["resolved"]), now) == {}
    assert [key for key in LENGTHS if settings(then)[key] != settings(now)[key]] == []


def runs_of(*accuracies, **more):
    return [
        {"test_accuracy": x, "epochs": 3.0, "train_seconds": 60 * place, **more}
        for place, x in enumerate(accuracies, 1)
    ]


@pytest.mark.parametrize(
    ("hardware", "machine"),
    [
        ("CPU: Intel(R) Xeon(R) Processor @ 2.80GHz (family 6, model 106), 2 cores; jax", "2×Xeon"),
        ("CPU: arm, 8 cores; jax 0.12.1", "8×arm"),
        ("GPU: NVIDIA H100 80GB HBM3; jax 0.11.2", "H100"),
    ],
)
def test_a_row_gives_the_mean_the_range_and_the_machine(hardware, machine):
    result = {"hardware": hardware, "variants": {"modified": runs_of(0.95, 0.9)}}
    row = Tables({"fast": result}).recipes("fast").splitlines()[2]
    assert row == f"| `fast` | 92.50% (90.00–95.00) | 3 | 1.5 min, {machine} |"


def test_routings_are_ranked_and_averaged_by_a_pattern():
    variants = {"em": runs_of(0.5, parameters=1234), "vb": runs_of(0.6, 0.7, parameters=56)}
    tables = Tables({"routings": {"variants": variants}})
    assert tables.by_routing("routings").splitlines()[2:] == [
        "| vb | 56 | 65.00% (60.00–70.00) |",
        "| em | 1,234 | 50.00% |",
    ]
    assert (tables.percent("routings", "vb"), tables.percent("routings")) == ("65.0%", "60.0%")


def test_each_routing_of_a_papers_experiment_stands_beside_its_published_figure():
    result = {
        "hardware": "GPU: NVIDIA H100",
        "variants": {"modified": runs_of(0.5), "heinsen": runs_of(0.4)},
        "settings": settings(config_of(EXPERIMENTS["hollosi_cifar10"])),
    }
    first, second = Tables({"hollosi_cifar10": result, "other": result}).papers().splitlines()[2:]
    assert first.startswith("| CIFAR-10 | modified | 71.74% | 50.00% |")
    assert second.startswith("| CIFAR-10 | heinsen | 58.82% | 40.00% |")


def test_the_plot_shows_the_recorded_figures():
    (runs,) = saved()["mnist_fast"]["variants"].values()
    point = accuracy_against_time(saved()).axes[2].lines[0].get_xydata()
    assert point.tolist() == [[runs[0]["train_seconds"] / 60, 100 * runs[0]["test_accuracy"]]]


def test_a_group_goes_on_with_what_has_no_result(monkeypatch, tmp_path):
    (first, second, *others), results, started = GROUPS["papers"], {}, []

    def measure(command, folder, place, deadline, further):
        started.append(folder.name)
        if len(started) == 2:
            raise OutOfTime
        return {"seconds_left": deadline - time.time()}

    for name, value in {
        "measure": measure,
        "save": results.__setitem__,
        "saved": lambda: results,
        "_publish": lambda: None,
    }.items():
        monkeypatch.setattr(program, name, value)
    with pytest.raises(SystemExit, match="75"):
        program.main(["papers", "--minutes=9"])
    program.main(["papers", "--minutes=9"])
    assert started == [first, second, second, *others]
    assert all(0 < result["seconds_left"] <= 540 for result in results.values())


def test_runs_that_were_stopped_before_their_attacks_are_not_recorded(monkeypatch, tmp_path):
    (tmp_path / "seed=0").mkdir()
    (tmp_path / "seed=0" / "summary.json").touch()
    monkeypatch.setattr("results.recording._run", lambda arguments, deadline: None)
    command = "compare --config=quickstart --vary seed=0"
    assert measure(command, tmp_path) is None
    with pytest.raises(OutOfTime):
        measure(f"{command} --robustness", tmp_path)


def test_a_command_is_shown(capsys):
    program.main(["--show", "hollosi_mnist_dynamic"])
    assert capsys.readouterr().out.endswith(": capsjax train --config=mnist_dynamic\n")
    with pytest.raises(SystemExit, match="Did you mean 'papers'"):
        program.main(["paprs"])


def test_a_lead_over_pooling_is_bold_only_beyond_its_interval():
    shares = {"em": (0.5, 0.6, 0.7), "dynamic": (0.69, 0.7, 0.71), "pooling": (0.59, 0.6, 0.61)}
    variants = {name: [{"affine": x} for x in each] for name, each in shares.items()}
    control = {"variants": {"pooling": variants.pop("pooling")}}
    variants["dynamic, shared=True"] = variants.pop("dynamic")
    tables = Tables({"turned": {"variants": variants}, "turned_pooling": control})
    rows = {"Affine": tables.seeds("turned", "affine"), "Other": {"pooling": [0.2, 0.2]}}
    assert tables.against_pooling(["dynamic", "em"], rows).splitlines()[2:] == [
        "| Affine | 60.0 | **+10.0±2.3** | +0.0±24.5 |",
        "| Other | 20.0 |  |  |",
    ]


@pytest.mark.slow
def test_a_record_holds_the_runs_own_figures_and_no_local_path(pictures, tmp_path):
    changes = TINY | {"train.epochs": 2, "train.log_test": True}
    flags = " ".join(f"--config.{key}={value}" for key, value in changes.items())
    command = f"compare --config=quickstart --config.data.source=own {flags} --vary seed=3"
    with pytest.raises(OutOfTime):
        measure(command, tmp_path / "late", pictures, deadline=time.time())
    result, run = measure(command, tmp_path / "runs", pictures), tmp_path / "runs" / "seed=3"
    ((figures,),) = result["variants"].values()
    summary = json.loads((run / "summary.json").read_text())
    assert (figures["test_accuracy"], figures["epochs"]) == (summary["test_accuracy"], 2)
    assert len(figures["test_curve"]) == 2
    assert result["command_seconds"] > figures["train_seconds"]
    assert str(pictures) not in json.dumps(result)
    assert measure(command, tmp_path / "runs", pictures) is None
    with pytest.raises(CapsjaxError, match="nothing is recorded"):
        measure(command, tmp_path / "other", tmp_path / "nowhere")
