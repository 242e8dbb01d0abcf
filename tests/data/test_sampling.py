"""The validation split, and the order of batches."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from capsjax.data import BatchOrder, padded_batches
from capsjax.data.splitting import hold_out
from tests.data.samples import load, noise


def test_validation_is_a_share_of_each_class_and_never_all_of_one():
    labels = np.repeat([0, 1, 2, 3], [200, 15, 2, 1])
    images = noise(218, 3, 3, 1)
    for fraction, counts in ((0.1, [20, 2, 0, 0]), (0.9, [180, 14, 1, 0])):
        dataset = load(arrays=(images, labels), validation_fraction=fraction)
        assert np.bincount(dataset.validation.labels, minlength=4).tolist() == counts
        examples = [
            (image.tobytes(), label)
            for split in (dataset.train, dataset.validation)
            for image, label in zip(split.images, split.labels, strict=True)
        ]
        assert sorted(examples) == sorted(zip(map(bytes, images), labels, strict=True))


def test_the_validation_draw_is_fixed_for_good():
    held = hold_out(np.arange(20) % 2, None, np.arange(20), 0.2)
    assert np.flatnonzero(held).tolist() == [1, 8, 16, 17]


def test_a_picture_with_a_copy_stays_in_training():
    images = noise(8, 3, 3, 1)[[0, 0, 0, 1, 2, 3, 4, 4, 4, 5, 6, 7]]
    dataset = load(arrays=(images, np.repeat([0, 1], 6)), validation_fraction=0.5)
    assert_array_equal(dataset.validation.images, images[[3, 4, 5, 9, 10, 11]])


def test_too_few_pictures_for_validation(caplog):
    assert load(arrays=(noise(2, 3, 3), [0, 1]), validation_fraction=0.1).validation is None
    assert "too few" in caplog.text


@pytest.mark.parametrize("seed", range(5))
def test_groups_that_span_classes_stay_whole(seed):
    random = np.random.default_rng(seed)
    labels, groups = random.integers(0, 3, 600), random.integers(0, 80, 600)
    held = hold_out(labels, groups, np.arange(600), 0.2)
    assert not set(groups[held]) & set(groups[~held])
    assert np.abs(np.bincount(labels[held]) / np.bincount(labels) - 0.2).max() < 0.04


def test_a_class_gives_one_large_group_unless_it_is_its_only_one():
    labels, groups = np.repeat([0, 1], [150, 30]), np.arange(180) // 30
    assert labels[hold_out(labels, groups, np.arange(180), 0.05)].tolist() == [0] * 30


def epoch(order, number):
    steps = range(number * order.steps_per_epoch, (number + 1) * order.steps_per_epoch)
    return np.concatenate([order.indices(step) for step in steps])


def test_an_epoch_shows_every_example_in_full_batches():
    order = BatchOrder(np.zeros(22, int), 8, seed=0, balanced=False)
    first = epoch(order, 0)
    assert (order.steps_per_epoch, len(first)) == (3, 24)
    assert sorted(first[:22]) == list(range(22))
    assert_array_equal(first[22:], first[:2])
    assert first.tolist() != epoch(order, 1).tolist()
    assert epoch(BatchOrder(np.zeros(22), 8, 1, False), 0).tolist() not in (
        first.tolist(),
        epoch(order, 1).tolist(),
    )


@pytest.mark.parametrize("balanced", [False, True])
def test_a_batch_depends_on_seed_and_step_alone(balanced):
    forward, backward = (BatchOrder(np.arange(10) % 3, 4, 2**32 - 1, balanced) for _ in range(2))
    batches = [forward.indices(step) for step in range(9)]
    for step in reversed(range(9)):
        backward.indices(step)[:] = -1
        assert_array_equal(backward.indices(step), batches[step])


@pytest.mark.parametrize("balanced", [False, True])
def test_a_set_smaller_than_a_batch_fills_it(balanced):
    rows = BatchOrder(np.array([0, 1, 1]), 8, 0, balanced).indices(5)
    assert (len(rows), set(rows)) == (8, {0, 1, 2})


def test_balanced_epochs_hold_every_class_equally_and_go_round_the_large_one():
    labels = np.repeat([0, 2, 3], [1, 11, 108])
    order = BatchOrder(labels, 12, 0, balanced=True)
    rows = epoch(order, 0)
    assert np.bincount(labels[rows]).tolist() == [40, 0, 40, 40]
    assert len(set(rows)) == 1 + 11 + 40
    assert len({row for number in range(30) for row in epoch(order, number)}) == 120


def test_padded_batches_hold_each_image_once():
    images = noise(7, 2, 2, 1)
    batches = list(padded_batches(images, 3))
    assert [(len(batch), count) for batch, count in batches] == [(3, 3), (3, 3), (3, 1)]
    assert_array_equal(np.concatenate([batch[:count] for batch, count in batches]), images)
