"""An input gives one answer by every route, or is refused."""

import calendar
import io
import json
import runpy
import shutil
import string

import numpy as np
import pandas as pd
import pytest
import tifffile
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image

import capsjax
from capsjax import analysis
from tests.data.samples import load, noise, refusal, save
from tests.tiny import shapes, tiny_config

ONE_STEP = {"train.max_steps": 1}
LABELS = np.arange(24) % 2
HEADINGS = {
    "a signal": [f"t{at}" for at in range(17)],
    "channels": [f"{name}{at}" for name in "xy" for at in range(8)],
    "pixels": [f"pixel{at}" for at in range(64)],
}


def frame(headings, seed=0):
    return pd.DataFrame(noise(24, len(headings), seed=seed).astype(int), columns=headings)


def reader_of(model, path):
    about = json.loads(capsjax.export(model, path).read_text())
    prepare = runpy.run_path(f"{path}.reader.py")["prepare"]
    return lambda images: prepare(images, about)


@pytest.mark.parametrize("headings", HEADINGS.values(), ids=HEADINGS)
def test_a_data_frame_is_read_by_its_headings_as_its_file_is(headings, tmp_path):
    frame(headings).assign(label=LABELS).to_csv(path := tmp_path / "t.csv", index=False)
    capsjax.train(tiny_config(path, ONE_STEP), tmp_path / "run")
    model, new = capsjax.load(tmp_path / "run"), frame(headings, 1)
    new.to_csv(path, index=False)
    scores, mixed = model.predict(path).scores, new.assign(id="a").iloc[:, ::-1]
    assert_allclose(model.predict(mixed).scores, scores, rtol=1e-5)
    assert_allclose(model.predict(mixed.iloc[3]).scores, scores[3:4], rtol=1e-5)
    for given in ([row for _, row in mixed.iterrows()], mixed.rename(columns=str.upper)):
        assert_allclose(model.predict(given).scores, scores, rtol=1e-5)
    assert repr(headings[0]) in refusal(model.predict, mixed.iloc[3].drop(headings[0]))
    prepared = reader_of(model, tmp_path / "model")(mixed)
    assert_allclose(model.predict(prepared).scores, scores, rtol=1e-5)
    assert repr(headings[2]) in refusal(model.predict, new.drop(columns=headings[2]))
    assert f"{headings[-1]}0" in refusal(model.predict, new.assign(**{f"{headings[-1]}0": 1}))


def test_data_frames_of_all_splits_get_the_training_frame_s_columns(tmp_path):
    train, test = (frame([*"abcdefghij"], seed) / 7 for seed in (0, 1))
    data = {"test": (test.iloc[:, ::-1], LABELS), "train": (train, LABELS)}
    capsjax.train(tiny_config("", ONE_STEP), tmp_path / "run", data=data)
    model = capsjax.load(tmp_path / "run")
    split = model.split("test", source=data)
    assert_allclose(split.images[:, 0, 0], test, rtol=1e-6)
    for given in (data["test"][0], test.to_numpy(), pd.DataFrame(test.to_numpy())):
        assert_allclose(model.predict(given).scores, model.predict(split).scores, rtol=1e-5)
    bare = load(arrays=data | {"test": (test.to_numpy(), LABELS)})
    assert_allclose(bare.test.images, split.images)
    assert "'c'" in refusal(load, arrays=data | {"test": (test.drop(columns="c"), LABELS)})


@pytest.mark.parametrize(
    "change", [lambda x: x.iloc[::-1, ::-1], lambda x: x.assign(f10=0.5)[::-1]]
)
def test_fine_tuning_knows_a_data_frame_s_rows(change, tmp_path):
    table, runs = frame([f"f{x}" for x in range(10)]) / 7, [tmp_path / "a", tmp_path / "b"]
    sources = [(table, LABELS), (change(table), LABELS[::-1])]
    for run, data, start in zip(runs, sources, ("", runs[0]), strict=True):
        capsjax.train(tiny_config("", ONE_STEP | {"train.init_from": start}), run, data=data)
    before, now = (
        capsjax.load(run).split("validation", source=data).images[:, 0, :10, 0]
        for run, data in zip(runs, sources, strict=True)
    )
    assert_allclose(np.sort(now, 0), np.sort(before, 0))


def test_wavelengths_are_headings():
    table = frame(range(400, 417)) / 7
    dataset = load(arrays={"train": (table, LABELS), "test": (table.iloc[:, ::-1] + 1, LABELS)})
    assert_allclose(dataset.test.images[:, 0, :, 0], table + 1, rtol=1e-6)


def test_a_data_frame_for_each_signal_has_its_channels_matched(tmp_path):
    signals = [frame([*"xyz"], seed) / 7 for seed in range(24)]
    config = tiny_config("", ONE_STEP | {"data.axes": "length,channels"})
    capsjax.train(config, tmp_path / "run", data=(signals, LABELS))
    model, turned = capsjax.load(tmp_path / "run"), [x.iloc[:, ::-1] for x in signals]
    scores = model.predict(np.array(signals)).scores
    assert_allclose(model.predict(turned).scores, scores, rtol=1e-5)
    assert_allclose(model.predict(pd.Series(turned)).scores, scores, rtol=1e-5)
    assert_allclose(model.predict(turned[0]).scores, scores[:1], rtol=1e-5)


def test_a_run_on_floats_refuses_integers_such_as_a_dicom_file_stores(tmp_path):
    for at, image in enumerate(images := np.int16(noise(12, 12, 12)) * 8):
        (folder := tmp_path / "data" / "ab"[at % 2]).mkdir(parents=True, exist_ok=True)
        tifffile.imwrite(folder / f"{at}.tif", np.float32(image) - 1024)
    capsjax.train(tiny_config(tmp_path / "data", ONE_STEP), tmp_path / "run")
    model = capsjax.load(tmp_path / "run")
    assert "int16 values" in refusal(model.predict, images)
    assert len(model.predict(np.float32(images) - 1024).labels) == 12


def test_an_empty_row_is_named_by_its_line(tmp_path):
    table = (frame(HEADINGS["a signal"]) / 7).assign(label=LABELS)
    table.to_csv(path := tmp_path / "t.csv", index=False)
    capsjax.train(tiny_config(path, ONE_STEP), tmp_path / "run")
    table.iloc[2, :-1] = np.nan
    table.to_csv(path, index=False)
    assert "t.csv:4: " in refusal(capsjax.load(tmp_path / "run").predict, path)


def test_an_open_file_is_read_as_its_bytes(run, tmp_path):
    model, path = capsjax.load(run), save(tmp_path / "a.png", shapes(1)[0][0])
    with path.open() as file:
        assert "open as text" in refusal(model.predict, file)
    assert "cannot identify" in refusal(model.predict, io.BytesIO(b"no image"))
    with path.open("rb") as file:
        for given in (file, file, [io.BytesIO(path.read_bytes())]):
            assert_array_equal(model.predict(given).scores, model.predict(path).scores)
    prepare = reader_of(model, tmp_path / "model")
    assert_array_equal(prepare(io.BytesIO(path.read_bytes())), prepare(path))


def test_three_pages_reach_a_run_as_they_did_in_training(tmp_path):
    for at, pages in enumerate(stacks := noise(8, 3, 12, 12)):
        (folder := tmp_path / "data" / "ab"[at // 4]).mkdir(parents=True, exist_ok=True)
        first, *others = map(Image.fromarray, pages)
        first.save(folder / f"{at}.tif", save_all=True, append_images=others)
    dataset = load(tmp_path / "data")
    again = capsjax.data.read_pictures(dataset.train.paths, dataset.picture_format)
    for images in (dataset.train.images, again):
        assert_array_equal(images, np.moveaxis(stacks, 1, 3))
    save(tmp_path / "data/a/colour.png", noise(12, 12, 3))
    assert "in 3 pages, but" in refusal(load, tmp_path / "data")


def test_a_run_of_single_pages_refuses_several_but_not_a_thumbnail(run, tmp_path):
    model, images = capsjax.load(run), shapes(1)[0]
    tifffile.imwrite(path := tmp_path / "a.tif", images, photometric="rgb")
    assert "several pages" in refusal(model.predict, path)
    with pytest.raises(ValueError, match="several pages"):
        reader_of(model, tmp_path / "model")(path)
    with tifffile.TiffWriter(path) as tiff:
        tiff.write(images[0])
        tiff.write(images[0, ::2, ::2], subfiletype=1)
    assert_array_equal(model.predict(path).scores, model.predict(images[0]).scores)


def test_one_8_bit_file_among_deeper_ones_is_refused_and_a_dark_one_is_not(tmp_path):
    for at, image in enumerate(images := noise(12, 12, 12)):
        save(tmp_path / "data" / "ab"[at % 2] / f"{at}.png", np.uint16(image) * 16)
    capsjax.train(tiny_config(tmp_path / "data", ONE_STEP), tmp_path / "run")
    model = capsjax.load(tmp_path / "run")
    save(tmp_path / "data/a/dark.png", np.uint16(images[0]))
    assert len(model.predict(tmp_path / "data").labels) == 13
    save(tmp_path / "data/a/copy.png", images[0])
    assert all("uint8 values" in refusal(model.predict, x) for x in (images, [*images]))
    for command in (model.predict, model.evaluate):
        assert "copy.png (It has uint8 values" in refusal(command, tmp_path / "data")


def test_a_segmenter_takes_bytes_and_asks_for_the_channels_last(tmp_path):
    images, config = noise(6, 16, 24, 3), capsjax.load_config("segment")
    config.train.max_steps, config.model.routing = 1, "pooling"
    capsjax.train(config, tmp_path / "run", data=(images, images[..., 0] > 128))
    model, content = (
        capsjax.load(tmp_path / "run"),
        save(tmp_path / "a.png", images[0]).read_bytes(),
    )
    for given in (content, io.BytesIO(content)):
        assert_array_equal(model.predict(given).masks, model.predict(images[0]).masks)
    assert "channels last" in refusal(model.predict, np.moveaxis(images[0], 2, 0))


def test_a_loaded_model_leaves_a_later_run_s_folder_alone(pictures, tmp_path):
    capsjax.train(tiny_config(pictures, ONE_STEP), folder := tmp_path / "run")
    model = capsjax.load(folder)
    model.calibrate()
    shutil.rmtree(folder)
    capsjax.train(tiny_config(pictures, ONE_STEP | {"seed": 1}), folder)
    kept = (folder / "calibration.json").read_bytes()
    for command in (model.calibrate, lambda: analysis.report(model)):
        assert "Load it again" in refusal(command)
    assert (folder / "calibration.json").read_bytes() == kept
    assert model.evaluate().examples == capsjax.load(folder).evaluate().examples
    shutil.rmtree(folder)
    capsjax.train(tiny_config("", ONE_STEP), folder, data=shapes(8, seed=5))
    assert "another run" in refusal(model.evaluate, pictures / "train")


@pytest.mark.parametrize("is_file", [False, True])
def test_unrelated_columns_each_get_their_own_scale(is_file, tmp_path):
    table = frame([*"abcdefghij"]) * 10.0 ** np.arange(-4, 6)
    table.assign(label=LABELS).to_csv(path := tmp_path / "t.csv", index=False)
    config, data = (
        (tiny_config(path, ONE_STEP), None)
        if is_file
        else (tiny_config("", ONE_STEP), (table, LABELS))
    )
    capsjax.train(config, tmp_path / "run", data=data)
    model = capsjax.load(tmp_path / "run")
    assert_allclose(np.std(model.inputs(model.split("train", source=data).images), 0), 1, 1e-3)
    scores = model.predict(table.iloc[:, ::-1]).scores
    assert len(scores) == len(table)
    for given in (table.to_numpy(), path):
        assert_allclose(model.predict(given).scores, scores, rtol=1e-4)
    for row in (table.iloc[0], table.to_numpy()[0]):
        assert_allclose(model.predict(row).scores, scores[:1], rtol=1e-4)
    assert "another scale" in refusal(model.predict, table * 1000)


def test_a_table_s_columns_are_not_shifted_by_default(tmp_path):
    config = tiny_config("", ONE_STEP | {"data.augment.shift": None})
    capsjax.train(config, tmp_path, data=(frame([f"f{x}" for x in range(12)]) / 7, LABELS))
    assert capsjax.load(tmp_path).record.resolved_config.data.augment.shift == 0


def test_a_table_of_few_numbers_is_read_only_if_they_are_listed(tmp_path):
    frame([*"abc"]).assign(label=LABELS).to_csv(path := tmp_path / "t.csv", index=False)
    assert "If its few numbers are the inputs" in refusal(load, path)
    assert load(path, path_column="a,b,c").picture_format.shape == (1, 1, 3)


def test_a_missing_feature_is_named(tmp_path):
    table = frame([*"abcdefghij"]) / 7
    table.loc[5, "c"] = np.nan
    table.assign(label=LABELS).to_csv(path := tmp_path / "t.csv", index=False)
    assert "line 7 has no 'c'" in refusal(load, path)
    assert "The train data: row 5 has no 'c'" in refusal(load, arrays=(table, LABELS))


@pytest.mark.parametrize(
    ("headings", "keys", "shape"),
    [
        (calendar.month_name[1:], {}, (1, 12, 1)),
        ([f"{x}-21" for x in calendar.month_abbr[1:]], {}, (1, 12, 1)),
        ([*string.ascii_uppercase, "AA"], {}, (1, 27, 1)),
        ([*"abcdefghij"], {"image_size": 32}, (1, 32, 1)),
        ([*"abcdefghij"], {}, (1, 1, 10)),
    ],
)
def test_headings_tell_a_signal_from_features_whatever_the_types(headings, keys, shape):
    table = frame(headings) / 7
    data = {
        "train": (table.astype(object), LABELS),
        "test": ((table + 1).to_numpy().tolist(), LABELS),
    }
    assert load(arrays=data, **keys).test.images.shape[1:] == shape


@pytest.mark.parametrize("axes", ["", "length"])
def test_fine_tuning_reads_columns_as_the_run_did(axes, tmp_path):
    table, run = frame([*"abcdefghij"]) / 7, tmp_path / "run"
    capsjax.train(tiny_config("", ONE_STEP | {"data.axes": axes}), run, data=(table, LABELS))
    for name, given in (("frame", table + 1), ("array", table.to_numpy() + 1)):
        config, data = tiny_config("", ONE_STEP | {"train.init_from": run}), (given, LABELS)
        capsjax.train(config, tmp_path / name, data=data)
        shape = capsjax.load(tmp_path / name).split("train", source=data).images.shape
        assert shape[1:] == ((1, 10, 1) if axes else (1, 1, 10))
