import errno
import json
import os
import shutil
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from capsjax import CapsjaxError
from capsjax.runs import lock, storage
from capsjax.runs.checkpoints import Checkpoint, Checkpoints
from capsjax.runs.lock import RunLock
from capsjax.runs.metrics import MetricsLog, read_metrics
from capsjax.tabular import as_csv
from capsjax.tasks.evaluation import Evaluation

FOREIGN = json.dumps({"machine": ["elsewhere", 1], "pid": 1, "born": 1}) + "\n"


@pytest.fixture
def impatient(monkeypatch):
    monkeypatch.setattr(lock, "HEARTBEAT_SECONDS", 0.02)
    monkeypatch.setattr(lock, "PATIENCE_SECONDS", 0.2)


def test_a_dead_process_does_not_hold_the_lock(tmp_path):
    code = "import os, pathlib, sys; from capsjax.runs.lock import RunLock; "
    code += "RunLock(pathlib.Path(sys.argv[1])).__enter__(); os._exit(0)"
    subprocess.run([sys.executable, "-c", code, tmp_path], check=True)
    (dead,) = tmp_path.iterdir()
    with RunLock(tmp_path):
        assert not dead.exists()


@pytest.mark.parametrize("claim", [FOREIGN, ""])
def test_a_silent_machine_does_not_hold_the_lock(tmp_path, impatient, claim):
    (other := tmp_path / f".lock-{'0' * 32}").write_text(claim)
    with RunLock(tmp_path):
        assert not other.exists()


def test_a_live_run_on_another_machine_holds_the_lock(tmp_path, impatient, monkeypatch):
    monkeypatch.setattr(lock, "PATIENCE_SECONDS", 600)
    with RunLock(tmp_path) as held:
        monkeypatch.setattr(lock, "_machine", lambda: ["elsewhere", 1])
        with pytest.raises(CapsjaxError, match="in use by another run"), RunLock(tmp_path):
            pass
        held.check()


def test_runs_that_start_together_never_both_hold_the_lock(tmp_path, impatient, monkeypatch):
    monkeypatch.setattr(lock, "PATIENCE_SECONDS", 600)
    (tmp_path / "kept").touch()
    barrier, holders, most = threading.Barrier(4, timeout=300), [], [0]

    def contend(index):
        for turn in range(20):
            barrier.wait()
            time.sleep(0.01 * index * (turn % 2))  # all at once, then one after another
            try:
                with RunLock(tmp_path):
                    holders.append(1)
                    time.sleep(0.002)
                    most.append(len(holders))
                    holders.pop()
            except CapsjaxError:
                continue

    with ThreadPoolExecutor(4) as threads:
        list(threads.map(contend, range(4)))
    assert max(most) == 1


def test_a_run_that_lost_its_lock_stops(tmp_path):
    with RunLock(tmp_path) as held:
        next(tmp_path.iterdir()).unlink()
        with pytest.raises(CapsjaxError, match="taken it over"):
            held.check()


def test_json_cut_short_where_renames_fail_is_still_read(tmp_path, monkeypatch):
    path, write = tmp_path / "config.json", storage.write_durably

    def killed_in_place(target, content):
        write(target, content[:3] if target == path else content)
        if target == path:
            raise KeyboardInterrupt

    monkeypatch.setattr(storage, "write_durably", killed_in_place)
    monkeypatch.setattr(type(path), "replace", lambda *_: (_ for _ in ()).throw(OSError()))
    with pytest.raises(KeyboardInterrupt):
        storage.write_json(path, {"name": "żółw"})
    assert storage.read_json(path) == {"name": "żółw"}


def test_the_log_drops_later_and_half_written_lines(tmp_path):
    (tmp_path / "metrics.jsonl").write_text('{"step": 1}\n{"step": 2}\n{"step": 3}\n{"ste')
    (theirs := tmp_path / "events.out.tfevents.1.host").touch()
    log = MetricsLog(tmp_path, last_step=2)
    assert theirs.exists()
    log.append({"step": 3, "loss": 0.5})
    log.close()
    assert read_metrics(tmp_path) == [{"step": 1}, {"step": 2}, {"step": 3, "loss": 0.5}]


def test_a_flipped_bit_in_a_checkpoint_is_noticed(tmp_path, caplog):
    weights = {"a/b": np.random.default_rng(0).integers(0, 256, 50_000, np.uint8)}
    checkpoints = Checkpoints(tmp_path)
    for step in (1, 2, 3):
        checkpoints.save(Checkpoint(step, weights, {"count": np.array(step)}, {}))
    (tmp_path / "checkpoints/3/commit_success.txt").unlink()
    largest = max((tmp_path / "checkpoints/2").rglob("d/*"), key=lambda path: path.stat().st_size)
    content = bytearray(largest.read_bytes())
    content[25_000] ^= 1
    largest.write_bytes(content)
    assert checkpoints.steps() == [2, 1]
    assert checkpoints.restore(checkpoints.steps()).step == 1
    assert "Falling back to checkpoint 1" in caplog.text


def test_a_dropped_checkpoint_leaves_nothing_in_a_trash_and_spares_its_backup(
    tmp_path, monkeypatch
):
    checkpoints = Checkpoints(tmp_path / "run")
    for step in (1, 2):
        checkpoints.save(Checkpoint(step, {"a": np.arange(9000)}, {"count": np.array(1)}, {}))
    shutil.copytree(
        tmp_path / "run/checkpoints/2", tmp_path / "backup/checkpoints/2", copy_function=os.link
    )

    def to_trash(path, **_):
        os.renames(path, tmp_path / f"trash{path.parent.name}" / path.name)

    monkeypatch.setattr(shutil, "rmtree", to_trash)
    checkpoints.keep_only([])
    assert {path.stat().st_size for path in tmp_path.glob("trash1/**/*") if path.is_file()} == {0}
    assert Checkpoints(tmp_path / "backup").restore([2]).weights["a"][-1] == 8999


def test_json_keeps_a_path_that_is_not_utf_8(tmp_path):
    storage.write_json(tmp_path / "a.json", {"source": "caf\udce9"})
    assert storage.read_json(tmp_path / "a.json") == {"source": "caf\udce9"}


def test_a_read_error_is_not_taken_for_corruption(tmp_path, monkeypatch):
    checkpoints = Checkpoints(tmp_path)
    checkpoints.save(Checkpoint(1, {"a": np.ones(2)}, {"count": np.array(1)}, {}))

    def fail(_):
        raise OSError(errno.ESTALE, "Stale file handle")

    monkeypatch.setattr(type(tmp_path), "read_bytes", fail)
    with pytest.raises(CapsjaxError, match=r"Stale file handle\. Try again"):
        checkpoints.restore([1])


def test_accuracy_with_its_interval_and_by_class():
    labels = np.array([0] * 90 + [1] * 10)
    predictions = np.array([0] * 81 + [2] * 9 + [0] * 10)
    evaluation = Evaluation.of("abc", labels, predictions)
    assert (evaluation.accuracy, evaluation.balanced_accuracy) == (0.81, 0.45)
    assert evaluation.interval == pytest.approx((0.72221, 0.87485), abs=1e-5)
    assert list(evaluation.per_class) == ["a", "b"]


def test_csv_keeps_formulas_as_text_and_numbers_as_numbers():
    assert as_csv([["=1+1", "-x", "a,b", -0.5]]) == "'=1+1,'-x,\"a,b\",-0.5\n"


def test_dropping_checkpoints_spares_the_users_files_among_them(tmp_path):
    checkpoints, root = Checkpoints(tmp_path), tmp_path / "checkpoints"
    for step in (1, 2, 3):
        checkpoints.save(Checkpoint(step, {"a": np.ones(2)}, {"count": np.array(step)}, {}))
    (root / "99").mkdir()
    for name in ("1/mine.txt", "99/mine.txt"):
        (root / name).write_text("mine")
    checkpoints.keep_only([3])
    left = [path for path in sorted(root.glob("*/*")) if path.parent.name != "3"]
    assert [path.read_text() for path in left] == ["mine", "mine"]
    assert not (root / "2").exists()
