"""Arrays and .npz files."""

import itertools

import numpy as np
import pandas as pd
import pytest
import scipy.io
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image

from capsjax import CapsjaxError, default_config
from capsjax.data import (
    PictureFormat,
    Preprocessing,
    as_pictures,
    assembling,
    load_dataset,
    load_labelled,
)
from tests.data.samples import answers, class_folders, load, noise, refusal, save

IMAGES, LABELS = noise(6, 5, 7, 1), np.array([0, 1, 2, 2, 1, 0])


def test_an_editable_config_is_validated_and_loads():
    config = default_config()
    config.data.validation_fraction, config.data.crop_size = 0.0, 4
    dataset = load_dataset(config.data, (IMAGES, LABELS))
    assert_array_equal(dataset.train.images, IMAGES)
    assert Preprocessing.fit(config.data, dataset).network_shape == (4, 4, 1)
    config.data.validation_fraction = 2.0
    with pytest.raises(CapsjaxError, match=r"data\.validation_fraction"):
        load_dataset(config.data, (IMAGES, LABELS))


@pytest.mark.parametrize(
    ("images", "labels"),
    [
        (IMAGES / 255, LABELS.tolist()),
        (IMAGES[..., 0], LABELS[:, None]),
        (list(IMAGES), np.eye(3)[LABELS]),
        (np.asfortranarray(IMAGES), LABELS.astype(float)),
        (IMAGES.astype(">i4"), LABELS.astype("S1")),
    ],
)
def test_every_form_is_the_same_dataset(tmp_path, images, labels):
    plain = load(arrays=(IMAGES, LABELS))
    assert_array_equal(plain.train.images, IMAGES)
    assert_array_equal(plain.train.labels, LABELS)
    assert load(arrays=(images, labels)).fingerprint == plain.fingerprint
    np.savez_compressed(tmp_path / "a.npz", image=images, label=labels)
    assert load(tmp_path / "a.npz").fingerprint == plain.fingerprint


def test_labels_name_the_classes():
    assert load(arrays=(IMAGES, LABELS * 5 + 2)).class_names == ("2", "7", "12")
    dataset = load(arrays=(IMAGES[:3], np.array(["dog", "cat", "dog"], object)))
    assert (dataset.class_names, dataset.train.labels.tolist()) == (("cat", "dog"), [1, 0, 1])


def test_arrays_keep_their_splits_and_size():
    large = noise(2, 100, 100, 3)
    arrays = {"train": (large, [0, 1]), "validation": (IMAGES[:1], [1]), "test": None}
    dataset = load(arrays=arrays, validation_fraction=0.5)
    assert (len(dataset.train), dataset.test) == (2, None)
    assert dataset.validation.images.shape == (1, 100, 100, 3)
    mixed = [Image.new("L", (9, 30)), noise(12, 12)]
    assert load(arrays=(mixed, [0, 1])).picture_format.shape == (64, 64, 1)


def test_a_memory_map_is_streamed(tmp_path, monkeypatch):
    np.save(tmp_path / "a.npy", IMAGES / 255)
    monkeypatch.setattr(assembling, "MEMORY_LIMIT", 100)
    images = load(arrays=(np.load(tmp_path / "a.npy", mmap_mode="r"), LABELS)).train.images
    assert not isinstance(images, np.ndarray)
    assert_array_equal(images[np.array([4, 1])], IMAGES[[4, 1]])


def test_the_fingerprint_covers_pixels_labels_names_and_splits():
    changed = IMAGES.copy()
    changed[3, 2, 1] ^= 1
    datasets = [
        load(arrays=(IMAGES, LABELS)),
        load(arrays=(changed, LABELS)),
        load(arrays=(IMAGES.reshape(6, 7, 5, 1), LABELS)),
        load(arrays=(IMAGES, 2 - LABELS)),
        load(arrays=(IMAGES, LABELS + 1)),
        load(arrays=(IMAGES, LABELS), validation_fraction=0.5),
    ]
    assert len({dataset.fingerprint for dataset in datasets}) == 6


@pytest.mark.parametrize(
    ("arrays", "cause"),
    [
        ((IMAGES, LABELS[:5]), "6 images but 5 labels"),
        ((IMAGES, LABELS / 2), "the label 0.5"),
        ((IMAGES, np.full((6, 3), 2)), "one label an image"),
        ((IMAGES, ["a", None] * 3), "example 1 has no label"),
        ((IMAGES, LABELS * 0), "only one class"),
        ((IMAGES[:0], LABELS[:0]), "no training images"),
        (IMAGES, "as a pair"),
        ({"trian": (IMAGES, LABELS)}, "Did you mean 'train'?"),
        ({"train": (IMAGES, LABELS), "test": (IMAGES, LABELS + 1)}, "'3' is only in the test"),
    ],
)
def test_bad_arrays(arrays, cause):
    assert cause in refusal(load, arrays=arrays)


def test_floats_up_to_255_are_never_taken_for_pixels():
    arrays = (IMAGES.astype(float), LABELS)
    assert "Divide by 255" in refusal(load, arrays=arrays, values="pixels")
    assert load(arrays=arrays).picture_format.values == "raw"


def test_a_folder_of_shards_with_tracks(tmp_path):
    images = noise(10, 4, 4, 3)
    for shard in (0, 1):
        rows = images[4 * shard : 4 * shard + 4]
        np.savez(
            tmp_path / f"train-0{shard}.npz", image=rows, label=[shard] * 4, track=[0, 0, 1, 1]
        )
    np.savez(tmp_path / "test.npz", image=images[8:], label=[1, 0])
    (tmp_path / "notes").mkdir()
    dataset = load(tmp_path)
    assert_array_equal(dataset.train.images, images[:8])
    assert np.diff(dataset.train.groups).tolist() == [0, 1, 0, 1, 0, 1, 0]
    split = load_labelled(tmp_path, PictureFormat(4, 4, 3), ("0", "1"))
    assert_array_equal(split.images, images[8:])
    assert split.labels.tolist() == [1, 0]
    np.savez(tmp_path / "more.npz", image=images, label=[0] * 10)
    assert "Which split is" in refusal(load, tmp_path)


def test_one_file_may_hold_splits_and_class_names(tmp_path):
    arrays = {"x_train": IMAGES, "y_train": LABELS, "test_images": ~IMAGES[:1], "test_labels": [2]}
    np.savez(tmp_path / "a.npz", **arrays, class_names=["yak", "emu", "ant"])
    dataset = load(tmp_path / "a.npz")
    assert dataset.class_names == ("yak", "emu", "ant")
    assert_array_equal(dataset.train.labels, LABELS)
    assert dataset.test.labels.tolist() == [2]


@pytest.mark.parametrize(
    ("arrays", "cause"),
    [
        ({"pics": LABELS, "labels": LABELS}, "holds pics, labels"),
        ({"images": IMAGES, "labels": LABELS[1:]}, "6 images but 5 labels"),
        ({"images": IMAGES, "labels": LABELS, "groups": [1]}, "6 images but 1 groups"),
        ({"images": IMAGES, "labels": LABELS, "class_names": ["a", "b"]}, "2 class_names"),
        ({"images": IMAGES, "labels": LABELS, "class_names": list("abcd")}, "Empty class"),
        ({"images": IMAGES.astype(object), "labels": LABELS}, "pickled"),
        ({"images": IMAGES, "labels": LABELS.astype(object)}, "pickled"),
    ],
)
def test_bad_npz_files(tmp_path, arrays, cause):
    np.savez(tmp_path / "a.npz", **arrays)
    assert cause in refusal(load, tmp_path / "a.npz")


def test_a_cut_npz_file(tmp_path):
    path = tmp_path / "a.npz"
    np.savez(path, images=IMAGES, labels=LABELS)
    path.write_bytes(path.read_bytes()[:300])
    assert f"Cannot read {path}" in refusal(load, path)


@pytest.mark.parametrize("kind", ["arrays", "npz", "folder", "name"])
def test_every_source_resizes_by_the_configs_interpolation(tmp_path, kind):
    np.savez(tmp_path / "train.npz", image=IMAGES, label=LABELS)
    class_folders(tmp_path / "folder", {"a": 2, "b": 2})
    source = {
        "arrays": {"arrays": (IMAGES, LABELS)},
        "npz": {"source": tmp_path / "train.npz"},
        "folder": {"source": tmp_path / "folder"},
        "name": {"source": "fashion_mnist_sample"},
    }[kind]
    original = load(**source).train.images[0].squeeze()
    height, width = 2 * original.shape[0], 2 * original.shape[1]
    for name in ("bilinear", "lanczos"):
        dataset = load(**source, image_size=(height, width), interpolation=name)
        expected = Image.fromarray(original).resize((width, height), Image.Resampling[name.upper()])
        assert_array_equal(dataset.train.images[0].squeeze(), expected)
        assert_array_equal(as_pictures([original], dataset.picture_format).squeeze(), expected)


def test_an_array_that_may_be_one_image_or_several_is_refused():
    to, image = PictureFormat(6, 6, 3), noise(6, 6, 3)
    assert_array_equal(as_pictures(image.tolist(), to), [image])
    assert "channels last" in refusal(as_pictures, np.moveaxis(image, -1, 0), to)
    assert "flattened" in refusal(as_pictures, noise(40, 108), to)


ROWS = np.arange(12)


@pytest.mark.parametrize(
    ("ending", "selections"),
    [
        (".npz", {"is_test": ROWS < 4}),
        (".npz", {"test_mask": 255 * (ROWS < 4)}),
        (".mat", {"testIdx": ROWS < 4}),
        (".npz", {"isTrain": 1.0 * (ROWS >= 4)}),
        (".npz", {"train_mask": ROWS >= 4, "test_mask": ROWS < 4}),
        (".npz", {"test_indices": ROWS[:4]}),
        (".npz", {"train_idx": ROWS[:3:-1], "test_idx": ROWS[:4]}),
        (".mat", {"trainInd": ROWS[4:] + 1.0, "testInd": ROWS[:4] + 1.0}),
    ],
)
def test_arrays_that_select_a_split_s_examples(ending, selections, tmp_path):
    arrays, path = {"x": noise(12, 5, 5, 3), "y": ROWS % 2} | selections, tmp_path / f"a{ending}"
    np.savez(path, **arrays) if ending == ".npz" else scipy.io.savemat(path, arrays)
    dataset = load(path, validation_fraction=0)
    assert_array_equal(dataset.test.images, arrays["x"][:4])
    assert_array_equal(dataset.train.images, arrays["x"][4:])


@pytest.mark.parametrize(
    ("selections", "cause"),
    [
        ({"test_idx": ROWS[3:6]}, "from 0 or from 1"),
        ({"train_idx": ROWS[:9], "test_idx": ROWS[9:] + 1}, "from 0 or from 1"),
        ({"train_idx": ROWS[:9], "test_idx": ROWS[8:]}, "test_idx has examples of the train"),
        ({"is_valid": ROWS < 4}, "split_column=is_valid"),
        ({"train_mask": ROWS % 3}, "neither a yes or no"),
        ({"test_idx": ROWS % 3}, "neither a yes or no"),
        ({"is_test": ROWS[:10] < 4}, "neither a yes or no"),
        ({"is_test": ROWS < 4, "splits": ["train"] * 12}, "Which states the splits"),
    ],
)
def test_unclear_selections_are_refused(selections, cause, tmp_path):
    np.savez(tmp_path / "a.npz", x=noise(12, 5, 5, 3), y=ROWS % 2, **selections)
    assert cause in refusal(load, tmp_path / "a.npz")


@pytest.mark.parametrize(
    ("labels", "keys", "tested"),
    [
        ({"y": ROWS % 2}, {"split_column": "is_test"}, 4),
        ({"y": ROWS % 2, "split": ["train"] * 12}, {"split_column": "is_test"}, 4),
        ({"y": ROWS % 2, "split": ["train"] * 10 + ["test"] * 2}, {"split_column": "split"}, 2),
        ({"y": ROWS % 2}, {"split_column": "none"}, 0),
        ({"digit": ROWS % 2}, {}, 4),
        ({"y": noise(12, 64) / 7}, {"task": "regression"}, 4),
        ({}, {"task": "reconstruction"}, 4),
    ],
)
def test_selections_go_with_any_labels_and_keys(labels, keys, tested, tmp_path):
    np.savez(tmp_path / "a.npz", x=noise(12, 5, 5, 3), is_test=ROWS < 4, **labels)
    dataset = load(tmp_path / "a.npz", validation_fraction=0, **keys)
    assert len(dataset.train) == 12 - tested


@pytest.mark.parametrize("word", ["mask", "idx"])
def test_a_selection_does_not_overrule_a_file_s_own_split(word, tmp_path):
    for seed, split in enumerate(["train", "test"]):
        chosen = {f"{split}_{word}": ROWS < 4 if word == "mask" else 12 * seed + ROWS}
        np.savez(tmp_path / split, x=noise(12, 5, 5, 3, seed=seed), y=ROWS % 2, **chosen)
    dataset = load(tmp_path, validation_fraction=0)
    assert_array_equal(dataset.train.images, noise(12, 5, 5, 3, seed=0))
    assert_array_equal(dataset.test.images, noise(12, 5, 5, 3, seed=1))


@pytest.mark.parametrize(
    "chosen", [{"is_val": ROWS < 4}, {"train_idx": ROWS[4:], "val_idx": ROWS[:4]}]
)
def test_a_training_file_may_select_its_validation_split(chosen, tmp_path):
    np.savez(tmp_path / "train", x=(x := noise(12, 5, 5, 3)), y=ROWS % 2, **chosen)
    np.savez(tmp_path / "test", x=noise(12, 5, 5, 3, seed=1), y=ROWS % 2)
    dataset = load(tmp_path)
    assert_array_equal(dataset.validation.images, x[:4])
    assert (len(dataset.train), len(dataset.test)) == (8, 12)


def marked(labels):
    """Images whose first pixel is their label."""
    images = noise(len(labels), 4, 4, seed=len(labels))
    images[:, 0, 0] = labels
    return images


def assert_labelled_as_marked(split, names, rows=slice(None)):
    assert_array_equal(np.array(names, int)[split.labels[rows]], split.images[rows][:, 0, 0, 0])


def test_labels_that_are_their_classes_numbers_are_not_shifted_in_a_file(tmp_path):
    train, test, names = np.arange(20) % 5 + 1, np.arange(8) % 4 + 1, np.arange(1, 6)
    arrays = {"x_train": marked(train), "y_train": train, "x_test": marked(test), "y_test": test}
    np.savez(path := tmp_path / "a.npz", **arrays, class_names=names)
    dataset = load(path)
    assert_labelled_as_marked(dataset.test, dataset.class_names)
    about = (path, dataset.picture_format, dataset.class_names)
    for labels in (test, [*test[:-1], np.nan]):
        np.savez(path, x=marked(test), y=labels, class_names=names)
        assert "or count them from 0" in refusal(load_labelled, *about)
    np.savez(path, x=marked(test + 1), y=np.eye(5)[test], class_names=names)
    assert_labelled_as_marked(load_labelled(*about), dataset.class_names)
    np.savez(path, x=marked(test), y=test - 1, class_names=names)
    assert_labelled_as_marked(load_labelled(*about), dataset.class_names)


@pytest.mark.parametrize("first", [0, 1], ids=["indices", "names"])
def test_a_source_s_labels_mean_the_same_in_every_batch(first):
    class Source(list):
        classes = range(1, 6)

    train, test = np.arange(20) % 5 + 1, np.arange(9) % 3 + 2
    pairs = (zip(marked(x), x - 1 + first, strict=True) for x in (train, test))
    dataset = load(arrays=dict(zip(("train", "test"), map(Source, pairs), strict=True)))
    for split, rows in itertools.product((dataset.train, dataset.test), (slice(1, 4), slice(9))):
        assert_labelled_as_marked(split, dataset.class_names, rows)


def test_masked_integers_do_not_wrap_around():
    values = np.int16(noise(4, 4, 4) % 100)
    values[:, 0, 0] = -9999
    images = load(arrays=(np.ma.masked_equal(values, -9999), [0, 0, 1, 1])).train.images
    assert_array_equal(images[..., 0], values.clip(0))


def test_what_pandas_gives_is_read_or_named(tmp_path):
    images, labels = noise(4, 4, 4), [0, 0, 1, 1]
    assert_array_equal(load(arrays=(images, pd.Series([*np.eye(2)[labels]]))).train.labels, labels)
    assert "differ in length" in refusal(load, arrays=(images, pd.Series([["a"], [*"ab"]] * 2)))
    assert "a set" in refusal(load, arrays=(images, [{"a"}, {"b"}] * 2))
    table = pd.DataFrame(noise(4, 9) / 7).add_prefix("x").assign(flag=[True, False] * 2)
    assert_allclose(load(arrays=(table, labels)).train.images[:, 0, 0], table.astype("f4"))
    paths = np.array([str(save(tmp_path / f"{at}.png", x)) for at, x in enumerate(images)])
    assert_array_equal(load(arrays=(paths, labels)).train.images[..., 0], images)


def test_files_of_one_wide_plane_are_not_taken_for_signals(tmp_path):
    for at, image in enumerate(images := noise(4, 1, 20, 30)):
        (folder := tmp_path / "ab"[at // 2]).mkdir(exist_ok=True)
        np.save(folder / f"{at}.npy", image)
    assert_array_equal(answers(tmp_path)["channels first"].train.images[..., 0], images[:, 0])


def test_a_run_that_took_features_as_one_signal_still_does():
    rows = np.arange(24, dtype=np.float32).reshape(2, 12)
    found = as_pictures(rows[:, None, None], PictureFormat(1, 12, 1, values="raw"))
    np.testing.assert_array_equal(found[:, 0, :, 0], rows)
