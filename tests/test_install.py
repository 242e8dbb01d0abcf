"""The package as a user installs it, used from an empty folder outside the checkout."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PIP = (sys.executable, "-m", "pip", "--quiet")


@pytest.mark.slow
def test_the_wheel_trains_and_reports(tmp_path):
    site, empty = tmp_path / "site", tmp_path / "empty"
    subprocess.run([*PIP, "wheel", "--no-deps", "--wheel-dir", tmp_path, ROOT], check=True)
    (wheel,) = tmp_path.glob("capsjax-*.whl")
    subprocess.run([*PIP, "install", "--no-deps", "--target", site, wheel], check=True)
    shipped = {path.name for path in (site / "capsjax/config/shipped").glob("*.py")}
    assert shipped == {path.name for path in (ROOT / "configs").glob("*.py")}
    assert (site / "capsjax" / "py.typed").exists()

    empty.mkdir()
    command = shutil.which("capsjax", path=site / "bin")
    environment = os.environ | {"PYTHONPATH": str(site), "XLA_FLAGS": ""}
    place = {"cwd": empty, "env": environment, "check": True}
    where = f"import capsjax; assert capsjax.__file__.startswith({str(site)!r})"
    subprocess.run([sys.executable, "-c", where], **place)
    subprocess.run([command, "train", "--config=quickstart", "--config.train.max_steps=3"], **place)
    subprocess.run([command, "report", "runs/quickstart"], **place)
    assert json.loads((empty / "runs/quickstart/summary.json").read_text())["steps"] == 3
    assert "Ankle boot" in (empty / "runs/quickstart/report.html").read_text()
