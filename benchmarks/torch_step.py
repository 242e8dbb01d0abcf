"""The baselines' training steps: plain PyTorch, and the forms of which the fastest is its best."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import jax
import numpy as np
import torch
import torch._dynamo
from torch import Tensor

from benchmarks.torch_networks import TorchNetwork, torch_device
from benchmarks.trainer import Trainer

Step = Callable[[], Tensor]


def match_jax() -> None:
    torch.backends.cudnn.benchmark = True
    # Beyond this many compilations of one function, PyTorch would run it eagerly.
    torch._dynamo.config.recompile_limit = 64
    if jax.default_backend() == "gpu":
        torch.set_float32_matmul_precision("high")  # TF32, as JAX's default is


def plain(ours: Trainer) -> Step:
    """The papers' equations, eagerly, from capsjax's first weights."""
    return _step(ours, votes=True, compiled=False, graphed=False)


def best_forms(ours: Trainer, use_compile: bool = True) -> dict[str, Callable[[], Step]]:
    """Builders by name: capsjax's algebra, eager and compiled, and on a GPU in a CUDA graph."""
    # Dynamic routing may gain by holding its votes, as capsjax does on a GPU.
    algebras = (False, True) if ours.config.model.routing == "dynamic" else (False,)
    return {
        f"PyTorch, {'compiled' if compiled else 'eager'}{', with votes' * votes}": partial(
            _step, ours, votes=votes, compiled=compiled, graphed=torch_device() == "cuda"
        )
        for votes in algebras
        for compiled in sorted({False, use_compile})
    }


def _step(ours: Trainer, *, votes: bool, compiled: bool, graphed: bool) -> Step:
    """One update by fused Adam. It returns the loss before the update."""
    config, device = ours.config.train, torch_device()
    network = TorchNetwork(ours.config, ours.preprocessing, ours.first_weights, votes=votes)
    images, labels = (torch.tensor(np.asarray(x), device=device) for x in ours.batch)
    labels = labels.long()
    optimizer = torch.optim.Adam(
        [x for x in network.weights.values() if x.requires_grad],
        config.learning_rate,
        weight_decay=config.weight_decay,
        fused=True,
        capturable=graphed,
    )
    objective = torch.compile(network.loss, dynamic=False) if compiled else network.loss
    is_narrow = config.dtype == "bfloat16"

    def step() -> Tensor:
        with torch.autocast(device, torch.bfloat16, enabled=is_narrow, cache_enabled=False):
            loss = objective(images, labels)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach()

    return _as_graph(step, list(network.weights.values()), optimizer) if graphed else step


def _as_graph(step: Step, weights: list[Tensor], optimizer: torch.optim.Optimizer) -> Step:
    """Captures `step`. The updates that warm it up are undone, so its losses can be checked."""
    initial = [x.detach().clone() for x in weights]
    side = torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        for _ in range(3):
            step()
    torch.cuda.current_stream().wait_stream(side)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, capture_error_mode="thread_local"):  # JAX has threads of its own
        loss = step()
    with torch.no_grad():
        for weight, value in zip(weights, initial, strict=True):
            weight.copy_(value)
        for slots in optimizer.state.values():
            for slot in slots.values():
                slot.zero_()

    return _Replay(graph, loss, step)


@dataclass(eq=False)
class _Replay:
    graph: torch.cuda.CUDAGraph
    loss: Tensor
    step: Step  # holds the tensors that the graph reads, which must not be freed

    def __call__(self) -> Tensor:
        self.graph.replay()
        return self.loss
