import jax
import jax.numpy as jnp
import numpy as np
import pytest

from capsjax import CapsjaxError, losses

LABELS = jnp.array([3, 0])


@pytest.mark.parametrize(("length", "expected"), [(0.0, 0.81), (1.0, 3.645), (0.5, 0.88)])
def test_margin_loss_of_ten_equal_lengths(length, expected):
    found = losses.margin_loss(jnp.full((2, 10), length), LABELS)
    np.testing.assert_allclose(found, [expected] * 2, rtol=1e-6)


def test_margin_loss_is_zero_inside_the_margins():
    assert losses.margin_loss(jnp.array([0.05, 0.95, 0.1]), jnp.array(1)) == 0


def test_spread_loss_leaves_out_the_labelled_class():
    found = losses.spread_loss(jnp.array([[0.6, 0.5, 0.1]]), jnp.array([0]), margin=0.4)
    np.testing.assert_allclose(found, [0.3**2], rtol=1e-5)


def test_cross_entropy_of_log_scores_normalises_them():
    found = losses.cross_entropy(jnp.log(jnp.array([[0.1, 0.3, 0.0]])), jnp.array([1]))
    np.testing.assert_allclose(found, [-np.log(0.75)], rtol=1e-6)


def test_reconstruction_loss_sums_over_pixels():
    found = losses.reconstruction_loss(jnp.ones((2, 28, 28, 1)), jnp.zeros((2, 28, 28, 1)))
    np.testing.assert_allclose(found, [0.392] * 2, rtol=1e-6)


@pytest.mark.parametrize("loss", [losses.margin_loss, losses.spread_loss, losses.cross_entropy])
def test_labels_that_count_from_1_do_not_pass(loss):
    scores, labels = jnp.full((3, 3), 0.5), jnp.array([1, 2, 3])
    with pytest.raises(CapsjaxError, match="from 0 to 2"):
        loss(scores, labels)
    assert jnp.isnan(jax.jit(loss)(scores, labels)).tolist() == [False, False, True]
    assert jnp.isfinite(loss(jnp.full((1, 300), 0.5), np.uint8([200]))).all()


@pytest.mark.parametrize("loss", [losses.spread_loss, losses.cross_entropy])
def test_rows_of_several_labels_are_refused(loss):
    with pytest.raises(CapsjaxError, match=r"integer labels .* \(3,\)"):
        loss(jnp.ones((3, 3)), jnp.eye(3, dtype=int))


@pytest.mark.parametrize(
    ("loss", "first", "second"),
    [
        (losses.margin_loss, [3, 0], [1, 0]),
        (losses.spread_loss, [3, 0], [1, 0]),
        (losses.cross_entropy, [3, 0], [1, 0]),
        (losses.margin_loss, [[1, 0, 1, 0], [0, 0, 0, 0]], [[1, 1, 0, 0], [0, 1, 1, 1]]),
        (losses.binary_cross_entropy, [[1, 0, 1, 0], [0, 0, 0, 0]], [[1, 1, 0, 0], [0, 1, 1, 1]]),
    ],
)
def test_the_loss_of_mixed_labels_is_the_mixture_of_their_losses(loss, first, second):
    scores, labels = (
        jnp.array([[0.2, 0.7, 0.4, 0.5], [0.6, 0.3, 0.95, 0]]),
        np.array([first, second]),
    )
    rows = np.eye(4)[labels] if labels.ndim == 2 else labels
    expected = 0.7 * loss(scores, labels[0]) + 0.3 * loss(scores, labels[1])
    np.testing.assert_allclose(loss(scores, 0.7 * rows[0] + 0.3 * rows[1]), expected, rtol=1e-6)


def test_a_class_without_a_share_may_have_a_score_of_zero():
    found = losses.cross_entropy(jnp.log(jnp.array([0.5, 0.5, 0.0])), jnp.array([0.2, 0.8, 0.0]))
    np.testing.assert_allclose(found, np.log(2), rtol=1e-6)


def test_labels_of_a_small_type_among_many_classes():
    logits = np.random.default_rng(0).normal(size=(2, 300)).astype(np.float32)
    small, usual = (losses.cross_entropy(logits, np.array([3, 40], x)) for x in (np.uint8, int))
    np.testing.assert_array_equal(small, usual)


def test_a_mask_of_0_and_255_does_not_pass_as_background():
    logits, masks = jnp.zeros((2, 4, 2)), np.uint8([[0, 0, 1, 1], [0, 0, 255, 255]])
    with pytest.raises(CapsjaxError, match="from 0 to 1"):
        losses.dice_cross_entropy(logits, masks)
    assert jnp.isnan(jax.jit(losses.dice_cross_entropy)(logits, masks)).tolist() == [False, True]
    # Each pixel has the entropy ln 2, and Dice is (2·2 + 1) / (4 + 4 + 1).
    np.testing.assert_allclose(
        losses.dice_cross_entropy(logits, masks > 0), np.log(2) + 4 / 9, 1e-6
    )
    with pytest.raises(CapsjaxError, match="for the background"):
        losses.dice_cross_entropy(logits[..., :1], masks > 0)


def test_reconstruction_loss_of_bytes():
    black, white = np.zeros((2, 2, 1), np.uint8), np.full((2, 2, 1), 255, np.uint8)
    assert losses.reconstruction_loss(black, white) == pytest.approx(0.0005 * 4 * 255**2)


@pytest.mark.parametrize("loss", [losses.margin_loss, losses.spread_loss, losses.cross_entropy])
def test_an_example_with_a_negative_label_is_ignored(loss):
    scores = jnp.array([[0.2, 0.7], [0.6, 0.5], [0.3, 0.9]])
    np.testing.assert_allclose(loss(scores, [0, -1, -100]), [loss(scores[0], 0), 0, 0])
    gradient = jax.grad(lambda x: loss(x, [0, -1, -100]).sum())(scores)
    assert gradient.any(1).tolist() == [True, False, False]


@pytest.mark.parametrize(
    ("loss", "labels"),
    [
        (losses.margin_loss, [[1, 0], [1, -1]]),
        (losses.binary_cross_entropy, [[1, 0], [1, -1]]),
        (losses.binary_cross_entropy, [[1.0, 0.0], [255.0, 0.0]]),
        (losses.spread_loss, [[1.0, 0.0], [1.0, -1.0]]),
        (losses.cross_entropy, [[1.0, 0.0], [90.0, 10.0]]),
        (losses.cross_entropy, [1.0, 0.7]),
    ],
)
def test_a_label_that_is_no_class_and_no_share_does_not_pass(loss, labels):
    scores = jnp.full((2, 2), 0.5)
    with pytest.raises(CapsjaxError, match="from 0 to 1"):
        loss(scores, labels)
    assert jnp.isnan(jax.jit(loss)(scores, jnp.array(labels))).tolist() == [False, True]


def test_a_soft_mask_is_not_rounded_down():
    logits = jnp.zeros((1, 4, 4, 2))
    whole = losses.dice_cross_entropy(logits, jnp.ones((1, 4, 4)))
    assert whole == losses.dice_cross_entropy(logits, jnp.ones((1, 4, 4), int))
    with pytest.raises(CapsjaxError, match="whole numbers"):
        losses.dice_cross_entropy(logits, jnp.full((1, 4, 4), 0.7))
