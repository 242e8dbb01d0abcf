"""docs/results.md says what was measured, with today's recipes."""

import json

import pytest

from capsjax import CapsjaxError
from capsjax.config import Config
from results.experiments import EXPERIMENTS
from results.page import PAGE, Tables, render
from results.recording import config_of, measure, saved, settings
from tests.tiny import TINY


def test_the_page_is_made_from_the_result_files():
    assert PAGE.read_text(encoding="utf-8") == render(saved()), "Run `python -m results`."


def test_every_experiment_is_a_valid_command_and_each_result_is_on_the_page():
    page = PAGE.read_text(encoding="utf-8")
    assert all(config_of(command).data.source for command in EXPERIMENTS.values())
    for command in (EXPERIMENTS[name] for name in saved()):
        assert f"capsjax {command}`" in page or f"capsjax {command}\n" in page


@pytest.mark.parametrize("name", saved())
def test_a_result_is_of_its_experiments_present_recipe(name):
    """A key that came later must be at its default, which keeps the former behaviour."""
    result = saved()[name]
    assert result["command"] == EXPERIMENTS[name]
    then, now = settings(Config()) | result["settings"], settings(config_of(EXPERIMENTS[name]))
    assert {key for key in now | then if then[key] != now[key]} <= {"train.checkpoint_every"}


def test_a_row_gives_the_mean_and_every_seed():
    runs = [
        {"test_accuracy": accuracy, "epochs": 3.0, "train_seconds": seconds}
        for accuracy, seconds in ((0.9, 60), (0.95, 120))
    ]
    result = {"hardware": "a CPU", "command_seconds": 240, "variants": {"modified": runs}}
    rows = Tables({"gtsrb_fast": result}).recipes("gtsrb_fast", "mnist_fast").splitlines()
    assert rows[2].endswith("| 92.50% (90.00, 95.00) | 3 | 2 | 1.5 min | 1 | 2.0 min |")
    assert "| not run |" in rows[3]


def test_a_comparison_gives_each_variants_size():
    run = {"test_accuracy": 0.5, "epochs": 5.0, "train_seconds": 30}
    variants = {"em": [run | {"parameters": 1234}], "vb": [run | {"parameters": 56}]}
    tables = Tables({"routings": {"hardware": "a CPU", "variants": variants}})
    first, second = tables.comparison("routings").splitlines()[2:4]
    assert first.startswith("| em | 1,234 | 50.00% |")
    assert second.startswith("| vb | 56 | 50.00% |")


def test_a_lead_over_pooling_is_bold_only_beyond_its_interval():
    shares = {"em": (0.5, 0.6, 0.7), "dynamic": (0.69, 0.7, 0.71), "pooling": (0.59, 0.6, 0.61)}
    variants = {name: [{"affine": x} for x in each] for name, each in shares.items()}
    tables = Tables({"robustness": {"hardware": "a CPU", "variants": variants}})
    assert tables.against_pooling({"Affine": ("robustness", "affine")}).splitlines()[2:] == [
        "| pooling | 60.0% |",
        "| dynamic | **+10.0 ± 2.3** |",
        "| em | +0.0 ± 24.5 |",
    ]


@pytest.mark.slow
def test_a_record_holds_the_runs_own_figures_and_no_local_path(pictures, tmp_path):
    changes = TINY | {"train.epochs": 2, "train.log_test": True}
    flags = " ".join(f"--config.{key}={value}" for key, value in changes.items())
    command = f"compare --config=quickstart --config.data.source=own {flags} --vary seed=3"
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
