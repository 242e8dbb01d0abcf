"""Runs XLA's GPU compiler on a Linux machine that has no card and no driver."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
from jax.experimental.topologies import get_topology_desc

from benchmarks.hlo import Kernel, kernels


class Card(NamedTuple):
    """What the compiler needs to know, from NVIDIA's data sheets."""

    capability: tuple[int, int]
    multiprocessors: int
    lanes: int  # of float32, in a multiprocessor
    threads: int
    shared_kib: int
    cache_mib: int
    gigahertz: float
    gigabytes_a_second: int
    gigabytes: int


CARDS = {
    "H100": Card((9, 0), 132, 128, 2048, 227, 50, 1.98, 3352, 80),
    "A100": Card((8, 0), 108, 64, 2048, 163, 40, 1.41, 1555, 40),
    "T4": Card((7, 5), 40, 64, 1024, 64, 4, 1.59, 320, 16),
}


class Cost(NamedTuple):
    """What one call of a compiled program does."""

    kernels: list[Kernel]
    scratch_bytes: int

    @property
    def launches(self) -> int:
        return sum(each.launches for each in self.kernels)

    @property
    def flops(self) -> int:
        return sum(each.launches * each.flops for each in self.kernels)

    @property
    def bytes(self) -> int:
        return sum(each.launches * each.bytes for each in self.kernels)


def cost_on(card: str, function: Callable[..., Any], *arguments: Any, **options: Any) -> Cost:
    """Compiles `jax.jit(function, **options)`. Only the arguments' shapes and types are read."""
    there = jax.NamedSharding(jax.sharding.Mesh([_device(card)], ("batch",)), jax.P())
    forms = jax.tree.map(
        lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=there), arguments
    )
    compiled: Any = jax.jit(function, **options).lower(*forms).compile()
    return Cost(kernels(compiled.as_text()), compiled.memory_analysis().temp_size_in_bytes)


def _device(name: str) -> Any:
    card = CARDS[name]
    major, minor = card.capability
    extension = "ACCELERATED_FEATURES" if major >= 9 else "NONE"
    target = f"""
      platform_name: "CUDA" device_description_str: "NVIDIA {name}"
      dnn_version_info {{ major: 9 minor: 10 }}
      gpu_device_info {{
        cuda_compute_capability {{ major: {major} minor: {minor} feature_extension: {extension} }}
        core_count: {card.multiprocessors} fpus_per_core: {card.lanes}
        clock_rate_ghz: {card.gigahertz}
        threads_per_warp: 32 threads_per_block_limit: 1024 threads_per_core_limit: {card.threads}
        registers_per_core_limit: 65536 registers_per_block_limit: 65536
        block_dim_limit_x: {2**31 - 1} block_dim_limit_y: 65535 block_dim_limit_z: 65535
        shared_memory_per_block: {48 << 10} shared_memory_per_block_optin: {card.shared_kib << 10}
        shared_memory_per_core: {(card.shared_kib + (major >= 8)) << 10}
        l2_cache_size: {card.cache_mib << 20}
        memory_bandwidth: {card.gigabytes_a_second * 10**9}
        device_memory_size: {card.gigabytes * 10**9}
        driver_version: "13.0.0" runtime_version: "13.0.0" dnn_version: "9.10.0"
      }}"""
    return get_topology_desc(name, "cuda", target_config=target, topology="1x1x1").devices[0]
