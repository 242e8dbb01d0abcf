"""`capsjax predict`, `evaluate`, `calibrate` and `export`: the commands that use a trained run."""

import json
from typing import Any

from capsjax.cli.parsing import Options, add_command, add_labelled, add_run, load_run
from capsjax.cli.streams import show
from capsjax.console import as_line, as_text
from capsjax.errors import CapsjaxError


def add_predict(commands: Any) -> None:
    example = "capsjax predict runs/photos new_images/ cat.jpg --top=3"
    parser = add_command(commands, "predict", _predict, example=example, prints_data=True)
    add_run(parser)
    parser.add_argument("paths", metavar="PATH", nargs="+", help="images, or folders of them")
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
    if predictions.labels is None:
        _show_values(options, classifier, paths, predictions.values)
        return
    scores = [
        dict(zip(classifier.class_names, x.tolist(), strict=True)) for x in predictions.scores
    ]
    pairs = list(zip(scores, predictions.labels, strict=True))
    ranked = [_ranked(*pair, options.top or options.json * len(pair[0])) for pair in pairs]
    rows = list(zip(paths, predictions.labels, ranked, strict=True))
    if options.json:
        for row, (path, label, best) in enumerate(rows):
            line = {"path": path, "label" if isinstance(label, str) else "labels": label}
            line["scores"] = dict(best)
            if (known := predictions.probabilities) is not None:
                by_name = dict(zip(classifier.class_names, known[row].tolist(), strict=True))
                line["probabilities"] = {name: by_name[name] for name, _ in best}
            show(json.dumps(line))
    elif options.csv:
        from capsjax.tabular import as_csv

        width = max(1, *map(len, ranked))
        places = ["", *(f"_{place + 1}" for place in range(1, width))]
        header = ["path", *(name + place for place in places for name in ("label", "score"))]
        cells = [
            [path, *(x for name, s in best for x in (name, round(s, 6)))] for path, _, best in rows
        ]
        show(as_csv([header, *(row + [""] * (len(header) - len(row)) for row in cells)]), end="")
    else:
        for path, _, best in rows:
            named = ", ".join(f"{name} ({score:.3f})" for name, score in best)
            show(as_line(f"{path}: {named or '(no class)'}"))


def _write_masks(options: Options, segmenter: Any) -> None:
    if options.top or options.csv or options.json or not options.output:
        raise CapsjaxError(
            f"{segmenter.folder} predicts masks. Name a folder for them with --output=DIR, and "
            "leave out --top, --csv and --json."
        )
    for image, mask in segmenter.write_masks(options.paths, options.output):
        show(as_line(as_text(f"{image}: {mask}")))


def _show_values(options: Options, model: Any, paths: list[str], values: Any) -> None:
    """Prints the predictions of a task without classes. For reconstruction, it prints the error."""
    from capsjax.tabular import as_csv

    if options.top is not None:
        raise CapsjaxError(f"--top ranks classes, and {model.folder} has none.")
    # Converting through text keeps a float32 from printing spurious float64 digits.
    rows = [[float(str(x)) for x in row] for row in values.reshape(len(values), -1).astype("f")]
    names = model.class_names or ("error" if model.task.result == "errors" else "value",)
    names = names if len(names) == len(rows[0]) else [*map(str, range(len(rows[0])))]
    if options.csv:
        cells = [[path, *row] for path, row in zip(paths, rows, strict=True)]
        show(as_csv([["path", *names], *cells]), end="")
        return
    for path, row in zip(paths, rows, strict=True):
        named = dict(zip(names, row, strict=True))
        text = ", ".join(f"{name} {value:.6g}" for name, value in named.items())
        show(
            json.dumps({"path": path, "values": named})
            if options.json
            else as_line(f"{path}: {text}")
        )


def _ranked(scores: dict[str, float], label: str | list[str], top: int) -> list[tuple[str, float]]:
    """The predicted classes (not always the best scored), then others by score, `top` in all."""
    names = [label] if isinstance(label, str) else label
    ranked = sorted(scores.items(), key=lambda pair: (pair[0] not in names, -pair[1]))
    return ranked[: top or len(names)]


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
