import pytest

pytest.importorskip("torch")

from benchmarks import step

pytestmark = pytest.mark.slow

SMALL = (("model.width", 4), ("model.capsules", 3), ("train.batch_size", 4))


@pytest.mark.parametrize("name", ["gtsrb_modified", "gtsrb_dynamic", "protocaps_convnet_32"])
def test_the_baselines_train_as_capsjax_does(name):
    """`compare` raises if their losses differ."""
    case = step.CASES[name]
    case = case._replace(shape=(20, 20, 3), classes=3, changes=case.changes + SMALL)
    rows = list(step.compare(name, case, repeats=1, use_compile=False))
    assert tuple(row.against for row in rows) == case.against
    assert step.table(rows, rate=1e11).count(name) == len(rows)


def test_a_baseline_with_another_loss_is_refused():
    with pytest.raises(RuntimeError, match="one form's losses"):
        step.check_agreement("row", [0.8, 0.7], [0.8, 0.72], "float32")
