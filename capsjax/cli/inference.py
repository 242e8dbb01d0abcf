"""`capsjax predict`, `evaluate`, `calibrate` and `export`: the commands that use a trained run."""

import json
from collections.abc import Iterator
from typing import Any, NamedTuple

from capsjax.cli.parsing import Options, add_command, add_labelled, add_run, load_run
from capsjax.cli.streams import show
from capsjax.console import as_line, as_text
from capsjax.errors import CapsjaxError
from capsjax.tabular import as_csv


class _Result(NamedTuple):
    """What `predict` prints for one image: as text, as CSV and as JSON."""

    text: str
    cells: dict[str, Any]
    fields: dict[str, Any]


def add_predict(commands: Any) -> None:
    example = "capsjax predict runs/photos new_images/ cat.jpg --top=3"
    parser = add_command(commands, "predict", _predict, example=example, prints_data=True)
    add_run(parser)
    parser.add_argument(
        "paths", metavar="PATH", nargs="+", help="images, folders of them, or tables of values"
    )
    parser.add_argument(
        "--top",
        type=int,
        metavar="K",
        help="how many classes; by default the predicted, or with --json all",
    )
    parser.add_argument("--csv", action="store_true", help="print CSV")
    parser.add_argument("--json", action="store_true", help="print a line of JSON per image")
    parser.add_argument("--output", metavar="DIR", help="the folder for a segmenter's masks")


def _predict(options: Options) -> None:
    """Predict classes, numbers or masks for images."""
    if options.csv and options.json:
        raise CapsjaxError("Choose one of --csv and --json.")
    if options.top is not None and options.top < 1:
        raise CapsjaxError(f"--top must be at least 1, not {options.top}.")
    classifier = load_run(options)
    if hasattr(classifier, "write_masks"):
        _write_masks(options, classifier)
        return
    if options.output:
        raise CapsjaxError(f"--output is for masks, and {classifier.folder} predicts none.")
    predictions = classifier.predict(options.paths)
    paths = [as_text(str(path)) for path in predictions.paths or []]
    describe = _values if predictions.labels is None else _classes
    results = list(zip(paths, describe(classifier, predictions, options), strict=True))
    if options.csv:
        columns = max((result.cells for _, result in results), key=len)
        rows = [[path, *map(result.cells.get, columns)] for path, result in results]
        show(as_csv([["path", *columns], *rows]), end="")
    elif options.json:
        for path, result in results:
            show(json.dumps({"path": path, **result.fields}))
    else:
        for path, result in results:
            show(as_line(f"{path}: {result.text}"))


def _write_masks(options: Options, segmenter: Any) -> None:
    if options.top or options.csv or options.json or not options.output:
        raise CapsjaxError(
            f"{segmenter.folder} predicts masks. Name a folder for them with --output=DIR, and "
            "leave out --top, --csv and --json."
        )
    for image, mask in segmenter.write_masks(options.paths, options.output):
        show(as_line(f"{image}: {mask}"))


def _values(model: Any, predictions: Any, options: Options) -> Iterator[_Result]:
    """The predictions of a task without classes. For reconstruction, they are the errors."""
    if options.top is not None:
        raise CapsjaxError(f"--top ranks classes, and {model.folder} has none.")
    names = model.class_names or ("error" if model.task.result == "errors" else "value",)
    for values in predictions.values:
        # Converting through text keeps a float32 from printing spurious float64 digits.
        row = [float(str(x)) for x in values.astype("f").ravel()]
        keys = names if len(names) == len(row) else map(str, range(len(row)))
        named = dict(zip(keys, row, strict=True))
        text = ", ".join(f"{name} {value:.6g}" for name, value in named.items())
        yield _Result(text, named, {"values": named})


def _classes(model: Any, predictions: Any, options: Options) -> Iterator[_Result]:
    """The predicted classes (not always the best scored), then others by score, `--top` in all."""
    for row, label in enumerate(predictions.labels):
        scores = dict(zip(model.class_names, predictions.scores[row].tolist(), strict=True))
        predicted = [label] if isinstance(label, str) else label
        ranked = sorted(scores, key=lambda name: (name not in predicted, -scores[name]))
        ranked = ranked[: options.top or len(scores if options.json else predicted)]
        cells: dict[str, Any] = {"label": None, "score": None}
        for place, name in enumerate(ranked, 1):
            ending = f"_{place}" if place > 1 else ""
            cells |= {f"label{ending}": name, f"score{ending}": round(scores[name], 6)}
        fields: dict[str, Any] = {"label" if isinstance(label, str) else "labels": label}
        fields["scores"] = {name: scores[name] for name in ranked}
        if (known := predictions.probabilities) is not None:
            by_name = dict(zip(model.class_names, known[row].tolist(), strict=True))
            fields["probabilities"] = {name: by_name[name] for name in ranked}
        # With several labels, a class's rank and score do not show whether it was predicted.
        denied = set() if isinstance(label, str) else {*ranked} - {*predicted}
        if options.top and not isinstance(label, str):
            cells["labels"] = "; ".join(predicted)
        text = ", ".join(f"{'not ' * (x in denied)}{x} ({scores[x]:.3f})" for x in ranked)
        yield _Result(text or "(no class)", cells, fields)


def add_evaluate(commands: Any) -> None:
    example = "capsjax evaluate runs/photos\ncapsjax evaluate runs/photos more_labelled_images/"
    parser = add_command(commands, "evaluate", _evaluate, example=example, prints_data=True)
    add_run(parser)
    add_labelled(parser)
    parser.add_argument("--json", action="store_true", help="print JSON")


def _evaluate(options: Options) -> None:
    """Measure accuracy with a 95% interval, or another task's metrics."""
    classifier = load_run(options)
    evaluation = classifier.evaluate(options.labelled, source=options.source)
    show(json.dumps(evaluation.to_json()) if options.json else evaluation)


def add_calibrate(commands: Any) -> None:
    example = "capsjax calibrate runs/photos\ncapsjax calibrate runs/photos more_labelled_images/"
    parser = add_command(commands, "calibrate", _calibrate, example=example)
    add_run(parser)
    add_labelled(parser, "validation (the default)")


def _calibrate(options: Options) -> None:
    """Calibrate a run's probabilities on held-out images, and save the result in the run."""
    classifier = load_run(options)
    classifier.calibrate(options.labelled, source=options.source)
    show(f"Calibrated checkpoint {classifier.step} of {classifier.folder}.")


def add_export(commands: Any) -> None:
    example = "capsjax export runs/photos --output=photos.onnx"
    parser = add_command(commands, "export", _export, example=example)
    add_run(parser)
    parser.add_argument(
        "--output", metavar="FILE", help="NAME.onnx for ONNX; by default RUN/model.jaxexport"
    )


def _export(options: Options) -> None:
    """Write the model as one file that runs with JAX alone, or with ONNX Runtime."""
    from capsjax.runs.export import default_path, export, reader_path

    classifier = load_run(options)
    path = options.output or default_path(classifier.folder)
    description = export(classifier, path)
    show(f"Wrote {path}, its description in {description}, and {reader_path(path)} to read images.")
    if not str(path).lower().endswith((".onnx", ".jaxexport")):
        show("It is a jax.export file. For ONNX, end the name in .onnx.")
