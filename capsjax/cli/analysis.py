"""`capsjax report`, `robustness` and `compare`."""

import dataclasses
import logging
from pathlib import Path
from typing import Any

from capsjax.cli.parsing import (
    Options,
    add_allow_import,
    add_command,
    add_config,
    add_labelled,
    add_run,
    config_from,
    load_run,
)
from capsjax.cli.streams import show
from capsjax.errors import CapsjaxError

logger = logging.getLogger(__name__)


def add_report(commands: Any) -> None:
    example = "capsjax report runs/quickstart\ncapsjax report runs/photos --output=photos.html"
    parser = add_command(commands, "report", _report, example=example)
    add_run(parser)
    add_labelled(parser)
    parser.add_argument(
        "--output", metavar="PATH", help="an HTML file or a folder; by default RUN/report.html"
    )


def _report(options: Options) -> None:
    """Write an HTML report of a run's curves, mistakes, capsules and cost."""
    from capsjax.analysis import Study, report
    from capsjax.analysis.reports import report_path

    classifier = load_run(options)
    report_path(classifier, options.output)  # refuse a bad path before loading the data
    study = Study(classifier, options.labelled, source=options.source)
    show(f"Wrote {report(study, options.output)}")


def add_robustness(commands: Any) -> None:
    example = "capsjax robustness runs/quickstart --epsilons=0.01,0.03"
    parser = add_command(commands, "robustness", _robustness, example=example, prints_data=True)
    add_run(parser)
    add_labelled(parser)
    parser.add_argument(
        "--epsilons", metavar="A,B", help="the attacks' strengths; by default 0.03,0.1,0.2,0.3"
    )
    parser.add_argument(
        "--sample", type=int, default=400, metavar="N", help="how many images are attacked: 400"
    )


def _robustness(options: Options) -> None:
    """Measure accuracy under affine changes, new viewpoints and attacks."""
    from capsjax.analysis import Study, measure_robustness
    from capsjax.analysis.robustness import EPSILONS, keep_robustness, robustness_path
    from capsjax.tabular import text_table

    try:
        epsilons = [float(x) for x in options.epsilons.split(",")] if options.epsilons else EPSILONS
    except ValueError:
        raise CapsjaxError(
            f"Cannot read --epsilons={options.epsilons}: write numbers, such as 0.03,0.1."
        ) from None
    classifier = load_run(options)
    robustness_path(classifier.folder)
    study = Study(classifier, options.labelled, source=options.source, sample=options.sample)
    figures = measure_robustness(study, epsilons)
    try:
        keep_robustness(study, figures)
    except CapsjaxError as error:  # a read-only run can still be measured
        logger.info("%s So these figures are only printed.", error)
    show(text_table(["images", "accuracy"], [[name, f"{x:.2%}"] for name, x in figures.items()]))
    logger.info("The attacks are on a sample of %d of %d.", len(study.sample), len(study.split))


def add_compare(commands: Any) -> None:
    example = (
        "capsjax compare runs/gtsrb_dynamic runs/gtsrb_modified\n"
        "capsjax compare --config=quickstart --vary model.routing=dynamic,uniform --vary seed=0,1,2"
        " --tune train.learning_rate=0.004,0.012"
    )
    parser = add_command(commands, "compare", _compare, example=example)
    parser.add_argument("runs", metavar="RUN", nargs="*", help="finished runs, or a folder of them")
    add_config(parser, required=False)
    parser.add_argument(
        "--vary",
        metavar="KEY=A,B",
        action="append",
        default=[],
        help="with --config: a key and its values. Repeat it to train every combination",
    )
    parser.add_argument(
        "--tune",
        metavar="KEY=A,B",
        action="append",
        default=[],
        help="likewise, but each row takes the value that does best on validation data",
    )
    parser.add_argument(
        "--workdir", metavar="DIR", help="the folder of those runs; runs/<config name>_comparison"
    )
    parser.add_argument(
        "--output",
        metavar="PATH",
        help="an HTML file or a folder; by default comparison.html in the work folder, or here",
    )
    parser.add_argument(
        "--control", metavar="SETTING", help="what the rows are set against; pooling, or uniform"
    )
    parser.add_argument(
        "--robustness", action="store_true", help="measure it for each run that lacks the figures"
    )
    add_allow_import(parser)


def _compare(options: Options) -> None:
    """Compare finished runs, or train and compare the variants of a config."""
    vary, tune = varied(options)
    config = None if options.runs else config_from(options)

    from capsjax.analysis import Study, compare, measure_robustness, report, sweep, tables
    from capsjax.analysis.reports import comparison_path, notices
    from capsjax.analysis.robustness import keep_robustness, robustness_path
    from capsjax.runs.storage import check_writable

    workdir = "."
    if config is not None:
        workdir = options.workdir or Path("runs", f"{Path(options.config).stem}_comparison")
    comparison_path(output := options.output or workdir)  # refuse a bad path before training
    comparison = (
        compare(options.runs) if config is None else sweep(config, vary, workdir, tune=tune)
    )
    comparison = dataclasses.replace(comparison, control=options.control)
    unmeasured = [
        run.folder for run in comparison.runs if options.robustness and not run.robustness
    ]
    if unmeasured and not all(run.record.has_classes for run in comparison.runs):
        logger.warning("Robustness is measured by accuracy, so it is left out.")
        unmeasured = []
    for folder in unmeasured:
        check_writable(robustness_path(folder), "Copy the run, or leave out --robustness.")
    for folder in unmeasured:  # the code that this command's own config names is trusted
        study = Study(folder, allow_import=options.allow_import or config is not None)
        keep_robustness(study, measure_robustness(study))
    try:
        page = report(comparison, output)
    finally:  # print the results even if the page cannot be written
        show(tables.results(comparison))
        if comparison.cross_validations:
            show(f"\n{tables.cross_validation(comparison)}")
        elif any(map(comparison.control_of, comparison.variants)):
            show(f"\n{tables.intervals(comparison)}")
        elif any(run.robustness for run in comparison.runs):
            show(f"\n{tables.robustness(comparison)}")
        for notice in notices(comparison):
            logger.warning("%s", notice)
    show(f"Wrote {page}")
    if failed := len(comparison.failures):
        total = failed + len(comparison.runs)
        raise CapsjaxError(f"The comparison lacks {failed} of its {total} runs: see above.")


def varied(options: Options) -> tuple[dict[str, list[str]], dict[str, list[str]]]:
    """The grids of `--vary` and `--tune`. Both are empty if finished runs are named."""
    is_grid = options.vary or options.tune
    if options.runs and (options.config or is_grid or options.workdir or options.overrides):
        raise CapsjaxError("Give either finished runs, or --config with --vary, but not both.")
    if not (options.runs or (options.config and is_grid)):
        raise CapsjaxError(
            "Name finished runs, or a config and what to vary, such as "
            "--config=quickstart --vary model.routing=dynamic,uniform."
        )
    return _grid(options, "vary", "varied"), _grid(options, "tune", "tuned")


def _grid(options: Options, flag: str, done: str) -> dict[str, list[str]]:
    grid: dict[str, list[str]] = {}
    for given in getattr(options, flag):
        key, _, text = given.removeprefix("config.").partition("=")
        values = _split(text)
        if not (key and all(values)):
            raise CapsjaxError(
                f"Cannot read --{flag} {given}: write KEY=A,B, as in model.depth=1,2."
            )
        if key in options.overrides:
            raise CapsjaxError(f"{key} is both {done} and set by --config.{key}: leave one out.")
        grid.setdefault(key, []).extend(values)
    return grid


def _split(text: str) -> list[str]:
    """Splits at the commas outside brackets, so that a value can be a list."""
    values, depth = [""], 0
    for character in text:
        depth += (character in "([{") - (character in ")]}")
        if character == "," and depth == 0:
            values.append("")
        else:
            values[-1] += character
    return [value.strip() for value in values]
