"""Hardware and clusters that the tests do not have, through stand-ins."""

import dataclasses
import sys
import types
from importlib.machinery import ModuleSpec

import jax
import pytest

from capsjax import CapsjaxError
from capsjax.training import memory
from capsjax.training.cluster import join_cluster
from capsjax.training.devices import Devices, warn_of_emulated_type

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
