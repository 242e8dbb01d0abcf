"""A part that fails or runs out of time keeps its rows, and the next one runs."""

import psutil
import pytest

from benchmarks import gpu
from benchmarks.parts import run_parts

SLOW = """
import subprocess, sys, time
worker = subprocess.Popen([sys.executable, "-c", "import time; time.sleep(100)"])
print("worker", worker.pid, flush=True)
time.sleep(100)
"""


def test_parts_go_on_and_leave_no_worker(tmp_path, monkeypatch, capfd):
    for name, code in {"slow": SLOW, "broken": "raise SystemExit(1)", "fine": "print(42)"}.items():
        (tmp_path / f"{name}.py").write_text(code)
    monkeypatch.chdir(tmp_path)
    assert run_parts({name: [name] for name in ("slow", "broken", "fine")}, 3) == ["slow", "broken"]
    words = capfd.readouterr().out.split()
    assert words[-1] == "42"
    worker = int(words[words.index("worker") + 1])
    assert not psutil.pid_exists(worker) or psutil.Process(worker).status() == "zombie"


def test_the_gpu_parts_do_not_fall_back_to_the_cpu(monkeypatch, capsys):
    for name in "JAX_PLATFORMS", "CAPSJAX_DATA_ON_DEVICE", "CUDA_VISIBLE_DEVICES":
        monkeypatch.setenv(name, "")
    monkeypatch.setattr("sys.argv", ["gpu", "precision"])
    with pytest.raises(SystemExit):
        gpu.main()
    assert "no NVIDIA GPU" in capsys.readouterr().err
