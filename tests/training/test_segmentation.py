"""Segmentation from a folder to masks, figures, a report and an export."""

import dataclasses
import json
import runpy

import jax
import jax.numpy as jnp
import nibabel
import numpy as np
import onnxruntime
import pytest
from PIL import Image

import capsjax
from benchmarks.segmenters import blueprint_of
from capsjax import CapsjaxError, analysis, losses
from capsjax.cli import main
from capsjax.config.overrides import override
from capsjax.layers.methods import METHODS
from capsjax.models import Spec
from capsjax.tasks import Segmentation
from capsjax.tasks.segmentation import overlaps
from tests.data.test_masks import TURNED, blobs, write, write_volumes

SMALL = {"model.width": 4, "model.capsules": 2, "model.capsule_dim": 4}
SHORT = {"train.epochs": 2, "train.min_epoch_steps": 40, "train.learning_rate": 0.03}


def config(source, **changes):
    changes = {key.replace("_", ".", 1): value for key, value in changes.items()}
    own = SMALL | SHORT | {"data.source": str(source)} | changes
    return override(capsjax.load_config("segment"), own)


def greys(mask):
    return Image.fromarray(mask * 100)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    root = tmp_path_factory.mktemp("boxes")
    write(root / "train", greys, count=12)
    write(root / "test", greys, first=50, count=3)
    return root


@pytest.fixture(scope="module")
def trained(folder, tmp_path_factory):
    run = tmp_path_factory.mktemp("runs") / "boxes"
    return run, capsjax.train(config(folder), run)


def test_it_learns_and_its_dice_is_that_of_the_masks_that_it_writes(folder, trained, tmp_path):
    run, summary = trained
    main(["predict", str(run), str(folder / "test/images"), f"--output={tmp_path}"])
    found, true = (
        np.array([Image.open(path) for path in sorted(place.glob("*.png"))])
        for place in (tmp_path, folder / "test/masks")
    )
    dice = [
        2 * ((x == grey) & (y == grey)).sum() / ((x == grey).sum() + (y == grey).sum())
        for x, y in zip(found, true, strict=True)
        for grey in (100, 200)
    ]
    assert summary["test_dice"] == pytest.approx(np.mean(dice))
    assert summary["test_dice"] > 0.9
    model = capsjax.load(run)
    assert model.evaluate().dice == model.evaluate(folder / "test").dice == summary["test_dice"]
    with pytest.raises(CapsjaxError, match="count as trained on"):
        model.evaluate(write(tmp_path / "old", greys, count=1) and tmp_path / "old")


def test_other_masks_are_scored_whatever_their_groups(trained, tmp_path):
    write(tmp_path, greys, first=100, count=3)
    (tmp_path / "cases.csv").write_text("name,patient\n00,a\n01,b")
    assert len(capsjax.load(trained[0]).split(tmp_path)) == 3


def test_predict_takes_any_size_and_kind_of_input(trained):
    model, (image, mask) = capsjax.load(trained[0]), blobs(99)
    (large,) = model.predict(np.tile(image, (3, 4))).masks
    assert (large == np.tile(mask, (3, 4))).mean() > 0.98
    (own,) = model.predict(image).masks
    for form in (Image.fromarray(image).convert("RGB"), image[None] / 255, [image[..., None]]):
        np.testing.assert_array_equal(model.predict(form).masks, [own])
    assert model.capsules(image)["hidden 2"].poses.shape == (1, 3, 4, 2, 4)
    with pytest.raises(CapsjaxError, match="5 channels"):
        model.predict([np.ones((24, 32, 5))])


def test_predict_and_capsules_take_a_split(folder, trained):
    model = capsjax.load(trained[0])
    split, expected = model.split("test"), model.predict(folder / "test/images").masks
    for each in (split, dataclasses.replace(split, paths=None)):  # the second is as from arrays
        np.testing.assert_array_equal(model.predict(each).masks, expected)
        assert len(model.capsules(each)["hidden 2"].poses) == 3


def test_predict_replaces_only_the_masks_that_it_wrote(folder, trained, tmp_path):
    model, images = capsjax.load(trained[0]), folder / "test/images"
    for _ in range(2):
        assert len([*model.write_masks(images, tmp_path)]) == 3
    Image.new("L", (32, 24)).save(tmp_path / "01.png")
    for place in (tmp_path, images, folder / "test/masks"):
        before = [path.read_bytes() for path in sorted(place.iterdir())]
        with pytest.raises(CapsjaxError, match="would replace"):
            [*model.write_masks(images, place)]
        assert [path.read_bytes() for path in sorted(place.iterdir())] == before


def test_predict_neither_replaces_another_input_s_mask_nor_reads_its_own(trained, tmp_path):
    model, out = capsjax.load(trained[0]), tmp_path / "a/images/out"
    for first, case in enumerate("ab"):
        write(tmp_path / case, greys, first=first, count=1)
    for _ in range(2):
        assert [x for _, x in model.write_masks(tmp_path / "a/images", out)] == [out / "00.png"]
    with pytest.raises(CapsjaxError, match="mask of another input"):
        [*model.write_masks(tmp_path / "b/images", out)]


def test_masks_that_number_the_classes_otherwise_are_refused(trained, tmp_path):
    model, names = capsjax.load(trained[0]), ("background", "liver", "tumour")
    record = dataclasses.replace(model.record, class_names=names)
    model.data = dataclasses.replace(model.data, record=record)
    write(tmp_path, greys, first=70, count=1)
    labels = {"background": 0, "tumour": 100, "liver": 200}
    (tmp_path / "dataset.json").write_text(json.dumps({"labels": labels}))
    with pytest.raises(CapsjaxError, match="100 is 'liver' in the run, and 'tumour' in"):
        model.evaluate(tmp_path)


def test_fine_tuning_does_not_drop_a_shared_normalisation_unasked(folder, tmp_path):
    capsjax.train(config(folder, train_max_steps=1, data_normalize="per_channel"), tmp_path / "a")
    with pytest.raises(CapsjaxError, match=r"Add --config\.data\.normalize=per_channel"):
        capsjax.train(config(folder, train_init_from=str(tmp_path / "a")), tmp_path / "b")


def test_a_resumed_run_ends_as_a_whole_one(folder, trained, tmp_path):
    capsjax.train(config(folder, train_max_steps=25), tmp_path)
    summary = capsjax.train(config(folder), tmp_path)
    assert summary["resumed_from"] == 25
    jax.tree.map(
        np.testing.assert_array_equal, *(capsjax.load(x).weights for x in (tmp_path, trained[0]))
    )


def test_the_report_lists_the_worst_case_first(trained, tmp_path):
    study = analysis.Study(trained[0])
    assert "Worst cases" in analysis.report(study, tmp_path).read_text()
    rows = [*analysis.tables.cases(study)]
    means = np.mean([[row["dice"] for row in rows[at::2]] for at in (0, 1)], 0)
    assert means.tolist() == sorted(means)
    assert means.mean() == pytest.approx(trained[1]["test_dice"])


def served(model, tmp_path, image):
    about = json.loads(capsjax.export(model, tmp_path / "model.onnx").read_text())
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    reader = tmp_path / "model.onnx.reader.py"
    assert "from capsjax" not in reader.read_text()
    segment = runpy.run_path(str(reader))["segment"]
    return segment(lambda windows: session.run(None, {"images": windows})[0], image, about)


def test_an_export_and_its_reader_give_the_same_mask(trained, tmp_path):
    model, image = capsjax.load(trained[0]), np.tile(blobs(99)[0], (2, 3))
    np.testing.assert_array_equal(served(model, tmp_path, image), model.predict(image).masks[0])


@pytest.mark.slow
def test_a_volume_s_mask_lies_over_it_in_any_orientation(tmp_path):
    write_volumes(tmp_path, [np.eye(4)] * 6)
    capsjax.train(config(tmp_path, data_crop_size=16), run := tmp_path.with_suffix(".run"))
    values, mask = blobs(9, (16, 20, 24))
    model, (turned, truth) = (
        capsjax.load(run),
        (
            nibabel.Nifti1Image(x, np.eye(4)).as_reoriented(nibabel.io_orientation(TURNED))
            for x in (values, mask)
        ),
    )
    turned.to_filename(path := run / "new.nii")
    ((_, written),) = model.write_masks(path, run / "masks")
    found = nibabel.load(written)
    assert written.name == "new.nii.gz"
    np.testing.assert_array_equal(found.affine, turned.affine)
    assert (found.get_fdata() != truth.get_fdata()).sum() < 0.2 * np.count_nonzero(mask)
    np.testing.assert_array_equal(served(model, tmp_path, path), found.get_fdata())
    assert analysis.report(run).exists()


@pytest.mark.slow
def test_a_comparison_has_a_control_of_the_same_size(folder, tmp_path):
    vary = {"model.routing": ["modified", "pooling"]}
    comparison = analysis.sweep(config(folder, train_max_steps=3), vary, tmp_path)
    capsules, control = analysis.tables.results(comparison)
    assert capsules["parameters"] == control["parameters"]
    assert "test_dice" in control
    assert analysis.report(comparison, tmp_path).exists()


def blueprint(name, window, changes):
    return blueprint_of(override(capsjax.load_config(name), changes), window)


@pytest.mark.parametrize("routing", [*METHODS, "tests.own_routings:FixedRouting"])
def test_every_routing_segments_volumes(routing):
    network = blueprint("segment", (8, 16, 24), SMALL | {"model.routing": routing})
    assert network.traced_output((8, 16, 24, 1)).logits.shape == (1, 8, 16, 24, 2)


def test_segcaps_has_its_published_size():
    network = blueprint("segcaps", (64, 32), {})
    assert network.parameter_count == 1_416_112
    assert network.traced_output((64, 32, 1)).logits.shape == (1, 64, 32, 2)


def test_figures_are_means_over_cases_and_then_classes():
    truth = [np.array([0, 1, 1, 2, 255]), np.array([1, 0, 0, 0, 0])]
    found = [np.array([1, 1, 0, 2, 1]), np.array([1, 0, 0, 0, 0])]
    counts = np.stack([overlaps(*pair, 4) for pair in zip(truth, found, strict=True)])
    task = Segmentation().for_spec(Spec(None, None, ("none", "a", "b", "c")))
    expected = {
        "dice": 0.875,
        "dice_a": 0.75,
        "dice_b": 1,
        "iou": 5 / 6,
        "iou_a": 2 / 3,
        "iou_b": 1,
    }
    assert task.evaluate((), counts, counts).metrics == pytest.approx(expected)


def test_the_loss_is_cross_entropy_and_dice_of_the_labelled_pixels():
    logits = jnp.log(jnp.array([[[[0.8, 0.2], [0.4, 0.6], [0.01, 0.99]]]]))
    expected = -np.log(0.8 * 0.6) / 2 + 1 - (2 * 0.6 + 1) / (0.8 + 1 + 1)
    found = losses.dice_cross_entropy(logits, jnp.array([[[0, 1, -1]]]))
    np.testing.assert_allclose(found, [expected], 1e-6)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_architecture": ""}, "--config=segment"),
        ({"train_task": None}, "needs train.task=segmentation"),
        ({"model_test_flip": True}, "model.test_flip has no meaning"),
        ({"model_spatial_transformer": True}, "spatial_transformer has no meaning"),
        ({"data_augment.shear": 0.1}, "shear has no meaning"),
        ({"data_resize": "crop"}, "data.resize would do nothing"),
        ({"data_group_column": "patient"}, "Unknown data.group_column"),
    ],
)
def test_what_has_no_meaning_for_masks_is_refused(changes, message, folder, tmp_path):
    with pytest.raises(CapsjaxError, match=message):
        capsjax.train(config(folder, **changes), tmp_path)
