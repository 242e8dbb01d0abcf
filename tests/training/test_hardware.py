"""Hardware and clusters that the tests do not have, through stand-ins."""

import dataclasses
import os
import re
import subprocess
import sys
import types
from importlib.machinery import ModuleSpec
from pathlib import Path

import jax
import numpy as np
import pytest
from jax.experimental.compilation_cache import compilation_cache

from capsjax import CapsjaxError
from capsjax.training import memory
from capsjax.training.cluster import join_cluster
from capsjax.training.devices import Devices, use_compilation_cache, warn_of_emulated_type

pytestmark = pytest.mark.oldest


@dataclasses.dataclass(frozen=True)
class GPU:
    id: int = 0
    process_index: int = 0
    slice_index: int = 0
    device_kind: str = "Tesla T4"
    compute_capability: str = "7.5"
    platform: str = "gpu"


def test_the_mesh_spans_hosts_whose_gpus_are_in_different_slices(monkeypatch):
    gpus = [GPU(index, index // 2, index // 2) for index in range(4)]
    monkeypatch.setattr(jax, "devices", lambda: gpus)
    monkeypatch.setattr(jax, "device_count", lambda: len(gpus))
    if jax.__version_info__ >= (0, 12):  # which refuses the stand-ins, as it does real GPUs
        with pytest.raises(ValueError, match="multi-slice"):
            jax.make_mesh((4,), ("batch",), devices=gpus)
    assert Devices().split.mesh.devices.tolist() == gpus


@pytest.mark.parametrize(
    ("capability", "dtype", "warns"),
    [("7.5", "bfloat16", True), ("7.5", "float32", False)]
    + [(newer, "bfloat16", False) for newer in ("8.0", "12.0", "gfx90a")],
)
def test_a_card_without_bfloat16_is_named(monkeypatch, caplog, capability, dtype, warns):
    monkeypatch.setattr(jax, "local_devices", lambda: [GPU(compute_capability=capability)])
    warn_of_emulated_type(dtype)
    assert ("Tesla T4 has no bfloat16" in caplog.text) == warns


def test_open_mpi_5_takes_mpi4py(monkeypatch):
    calls = []
    monkeypatch.setattr(jax.distributed, "initialize", lambda **options: calls.append(options))
    monkeypatch.setenv("OMPI_COMM_WORLD_SIZE", "2")
    monkeypatch.setitem(sys.modules, "mpi4py", None)
    with pytest.raises(CapsjaxError, match="pip install mpi4py"):
        join_cluster(None, None, None)
    sys.modules["mpi4py"] = types.SimpleNamespace(__spec__=ModuleSpec("mpi4py", None))
    join_cluster(None, None, None)
    monkeypatch.setenv("OMPI_MCA_orte_hnp_uri", "1.0;tcp://127.0.0.1:1")  # Open MPI 4
    join_cluster(None, None, None)
    assert [call["cluster_detection_method"] for call in calls] == ["mpi4py", None]


@pytest.mark.parametrize(
    ("listing", "files"),
    [
        (
            "0::/slurm/job_7/step_0\n",
            {"slurm/job_7/memory.max": 4000, "slurm/job_7/step_0/memory.max": "max"},
        ),
        (
            "5:cpu,cpuacct:/other\n4:memory:/slurm/job_7/step_0\n",
            {"memory/slurm/job_7/memory.limit_in_bytes": 4000, "other/memory.max": 1},
        ),
        ("0::/unseen/from/a/container\n", {"memory.max": 4000}),
    ],
)
def test_the_memory_check_sees_a_jobs_limit(tmp_path, monkeypatch, listing, files):
    files = {f"sys/fs/cgroup/{name}": x for name, x in files.items()}
    for name, content in (files | {"proc/self/cgroup": listing.strip()}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{content}\n")
    monkeypatch.setattr(memory.cgroup_limits, "__defaults__", (tmp_path,))
    assert memory.device_memory() == 4000 // jax.local_device_count()


@pytest.fixture
def cache_folder(tmp_path, monkeypatch):
    """A function that gives JAX's cache folder, which the user has not chosen."""
    name = "jax_compilation_cache_dir"
    former = jax.config.values[name]
    jax.config.update(name, None)
    monkeypatch.setenv("CAPSJAX_CACHE_DIR", str(tmp_path / "cache"))
    yield lambda: jax.config.values[name]
    jax.config.update(name, former)
    compilation_cache.reset_cache()


def test_only_a_single_process_keeps_compiled_programs(cache_folder, tmp_path, monkeypatch):
    with monkeypatch.context() as cluster:
        cluster.setattr(jax, "process_count", lambda: 2)
        use_compilation_cache()
    assert cache_folder() is None
    use_compilation_cache()
    assert Path(cache_folder()).is_relative_to(tmp_path / "cache")
    assert not any(Path(cache_folder()).iterdir())


def test_a_cache_that_cannot_be_written_is_left_off(cache_folder, tmp_path, caplog):
    (tmp_path / "cache").touch()  # permissions would not stop root
    use_compilation_cache()
    assert cache_folder() is None
    assert "CAPSJAX_CACHE_DIR" in caplog.text


def test_a_cache_of_the_users_choice_is_kept(cache_folder, tmp_path):
    jax.config.update("jax_compilation_cache_dir", str(tmp_path / "mine"))
    use_compilation_cache()
    assert cache_folder() == str(tmp_path / "mine")


@pytest.mark.parametrize(
    "error",
    [
        ValueError("RESOURCE_EXHAUSTED: Out of memory allocating 536870912 bytes."),
        jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: Out of memory while trying to allocate"),
        jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: Failed to allocate request for 1.00GiB"),
        jax.errors.JaxRuntimeError("INTERNAL: Failed to load CUBIN: CUDA_ERROR_OUT_OF_MEMORY"),
    ],
)
def test_a_device_out_of_memory_gets_advice(error):
    with pytest.raises(CapsjaxError, match=r"train\.accumulate"), memory.explaining_exhaustion():
        raise error


def test_so_does_the_host():
    with pytest.raises(CapsjaxError, match="machine has run out"), memory.explaining_exhaustion():
        np.empty(2**60, np.uint8)


@pytest.mark.parametrize("kind", [ValueError, jax.errors.JaxRuntimeError])
def test_a_full_disk_is_not_taken_for_memory(kind):
    error = kind("RESOURCE_EXHAUSTED: Error writing runs/memory/x: No space left on device")
    with pytest.raises(kind) as raised, memory.explaining_exhaustion():
        raise error
    assert raised.value is error


@pytest.mark.slow
def test_jax_knows_the_manuals_xla_flags():
    """It aborts the process on one that it does not know."""
    pages = (Path(__file__).parents[2] / "docs").glob("*.md")
    flags = [x for page in pages for x in re.findall(r"--xla_\w+=\w*", page.read_text())]
    assert flags
    environment = os.environ | {"XLA_FLAGS": " ".join(flags)}
    subprocess.run([sys.executable, "-c", "import jax; jax.devices()"], env=environment, check=True)
