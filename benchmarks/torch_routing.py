"""Capsule layers in plain PyTorch: the equations as written, eager, with one einsum for the votes.

Each takes poses `[batch, inputs, in_dim]`, activations `[batch, inputs]` and a dict of weights
named and laid out as in `capsjax.routing`, and returns poses and activations. The options are
capsjax's defaults.
"""

import math
from collections.abc import Callable, Mapping

import torch
from torch import Tensor
from torch.nn import functional

Weights = Mapping[str, Tensor]
Capsules = tuple[Tensor, Tensor]


def self_routing(poses: Tensor, activations: Tensor, weights: Weights) -> Capsules:
    votes = torch.einsum("bid,idje->bije", poses, weights["transforms"])
    logits = torch.einsum("bid,idj->bij", poses, weights["router"]) + weights["router_bias"]
    shares = logits.softmax(-1) * activations[..., None]
    mass = shares.sum(1)
    out = (shares[..., None] * votes).sum(1) / mass[..., None]
    return out, mass / activations.sum(1, keepdim=True)


def attention(poses: Tensor, activations: Tensor, weights: Weights) -> Capsules:
    votes = torch.einsum("bid,idje->bije", poses, weights["transforms"])
    total = votes.sum(1, keepdim=True) / math.sqrt(votes.shape[-1])
    couplings = (votes * total).sum(-1).softmax(-1) + weights["priors"]
    out = (couplings[..., None] * votes).sum(1)
    norm = out.norm(dim=-1, keepdim=True)
    out = (1 - torch.exp(-norm)) * out / (norm + 1e-20)
    return out, out.norm(dim=-1)


def heinsen(poses: Tensor, activations: Tensor, weights: Weights, iterations: int = 2) -> Capsules:
    scaled = poses / math.sqrt(poses.shape[1])
    gate = ((scaled * weights["gate"]).sum(-1) + weights["gate_bias"]).sigmoid()[..., None]
    couplings = 1 / weights["use"].shape[1]
    for step in range(iterations):
        credit = gate * (weights["use"] * couplings - weights["ignore"] * (1 - couplings))
        mixed = torch.einsum("bij,bid->bjd", credit, scaled) * weights["vote_scale"]
        out = mixed @ weights["vote_matrix"] + credit.sum(1)[..., None] * weights["vote_bias"]
        out = functional.layer_norm(out, out.shape[-1:])
        if step + 1 < iterations:
            predicted = out @ weights["prediction_matrix"] * weights["prediction_scale"]
            scores = torch.einsum("bid,bjd->bij", poses, predicted + weights["prediction_bias"])
            scores = scores * weights["score_scale"] + weights["score_bias"]
            couplings = functional.logsigmoid(scores).softmax(-1)
    return out, out.norm(dim=-1)


def prototype(poses: Tensor, activations: Tensor, weights: Weights) -> Capsules:
    """For a 1x1 window whose input and output have one shape, so with the residual."""
    projected = poses @ weights["projection"] + weights["projection_bias"]
    logits = projected @ weights["prototypes"].T
    total = torch.einsum("bij,bie->bje", logits.softmax(-1), projected)
    scores = (activations[..., None] * logits.sigmoid()).sum(1) / activations.sum(1, keepdim=True)
    return total @ weights["output"] + weights["output_bias"] + poses, scores


def em(poses: Tensor, activations: Tensor, weights: Weights, iterations: int = 3) -> Capsules:
    votes = _matrix_votes(poses, weights["transforms"])
    couplings = torch.full(votes.shape[:-1], 1 / votes.shape[2], device=votes.device)
    for step in range(1, iterations + 1):
        shares = (activations[..., None] * couplings)[..., None]
        mass = shares.sum(1)
        mean = (shares * votes).sum(1) / (mass + 1e-12)
        squares = (votes - mean[:, None]) ** 2
        variance = (shares * squares).sum(1) / (mass + 1e-12) + 5e-4
        cost = (mass * (weights["cost_bias"][:, None] + 0.5 * variance.log())).sum(-1)
        logit = 0.01 * (1 - 0.95**step) * (weights["activation_bias"] - cost)
        if step < iterations:
            prior = functional.logsigmoid(logit) - 0.5 * variance.log().sum(-1)
            couplings = (prior[:, None] - 0.5 * (squares / variance[:, None]).sum(-1)).softmax(-1)
    return mean, logit.sigmoid()


def vb(
    poses: Tensor,
    activations: Tensor,
    weights: Weights,
    share: Callable[[Tensor], Tensor],
    iterations: int = 3,
) -> Capsules:
    """`share` sums each input's evidence over all windows that hold it."""
    votes = _matrix_votes(poses, weights["transforms"])
    dim = votes.shape[-1]
    couplings = torch.full(votes.shape[:-1], 1 / votes.shape[2], device=votes.device)
    for step in range(1, iterations + 1):
        shares = (activations[..., None] * couplings)[..., None]
        mass = shares.sum(1)
        count, freedom = 1 + mass, dim + 1 + mass
        mean = (shares * votes).sum(1) / count
        squares = (votes - mean[:, None]) ** 2
        scatter = 1 + (shares * squares).sum(1) + mean**2
        log_weight = (count.digamma() - count.sum(1, keepdim=True).digamma())[..., 0]
        halves = (freedom - torch.arange(dim, device=votes.device)) / 2
        log_det = (halves.digamma() + math.log(2) - scatter.log()).sum(-1)
        if step < iterations:
            prior = log_weight + 0.5 * (log_det - dim * math.log(2 * math.pi) - dim / count[..., 0])
            density = (
                prior[:, None] - 0.5 * (squares * (freedom / scatter)[:, None]).sum(-1)
            ).exp()
            couplings = density / share(density.sum(-1)).clamp(min=1e-11)[..., None]
    entropy = 0.5 * (dim * (1 + math.log(2 * math.pi)) - log_det)
    score = weights["activation_bias"] - weights["cost_bias"] - log_weight.exp() * entropy
    out, score = (functional.batch_norm(x, None, None, training=True) for x in (mean, score))
    return out, score.sigmoid()


def _matrix_votes(poses: Tensor, transforms: Tensor) -> Tensor:
    side = transforms.shape[1]
    return torch.einsum("bipk,ikjq->bijpq", poses.unflatten(-1, (side, side)), transforms).flatten(
        -2
    )


LAYERS = {
    "self": self_routing,
    "em": em,
    "vb": vb,
    "heinsen": heinsen,
    "attention": attention,
    "prototype": prototype,
}


def conv_capsules(
    method: str, poses: Tensor, activations: Tensor, weights: Weights, window: int
) -> Capsules:
    """A layer of stride 1 that keeps the size of the map `[batch, height, width, types, ...]`."""
    batch, height, width = poses.shape[:3]
    border = window // 2

    def gather(capsules: Tensor) -> Tensor:
        padded = functional.pad(capsules.flatten(3), (0, 0, *[border] * 4))
        windows = padded.unfold(1, window, 1).unfold(2, window, 1).permute(0, 1, 2, 4, 5, 3)
        return windows.reshape(batch * height * width, -1, *capsules.shape[4:])

    def share(evidence: Tensor) -> Tensor:
        columns = evidence.reshape(batch, height * width, window**2, -1).permute(0, 3, 2, 1)
        total = functional.fold(
            columns.flatten(1, 2), (height + 2 * border, width + 2 * border), window
        )
        windows = total.unfold(2, window, 1).unfold(3, window, 1).permute(0, 2, 3, 4, 5, 1)
        return windows.reshape(evidence.shape)

    extra = (share,) if method == "vb" else ()
    out = LAYERS[method](gather(poses), gather(activations), weights, *extra)
    return out[0].unflatten(0, (batch, height, width)), out[1].unflatten(0, (batch, height, width))
