"""Each method's equations for one example, written plainly and with the whole vote tensor."""

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.special import digamma


def exp_squash(s, eps):
    norm = jnp.linalg.norm(s, axis=-1, keepdims=True)
    return (1 - jnp.exp(-norm)) * s / (norm + eps)


def modified(u, a, w, iterations=3, reading="norm"):
    votes = jnp.einsum("id,idje->ije", u, w)
    b = jnp.zeros(votes.shape[:2])
    for _ in range(iterations):
        c = jax.nn.softmax(b, axis=1)
        v = exp_squash(jnp.einsum("ij,ije->je", c, votes), 1e-7)
        b = b + (jnp.linalg.norm(v, axis=1) if reading == "norm" else v.sum(1))
    return v, jnp.linalg.norm(v, axis=1), c


def attention(u, a, w):
    votes = jnp.einsum("id,idje->ije", u, w.transforms)
    c = jax.nn.softmax(jnp.einsum("ije,kje->ij", votes, votes) / votes.shape[2] ** 0.5) + w.priors
    v = exp_squash(jnp.einsum("ij,ije->je", c, votes), 1e-20)
    return v, jnp.linalg.norm(v, axis=1), c


def self_routing(u, a, w):
    votes = jnp.einsum("id,idje->ije", u, w.transforms)
    c = jax.nn.softmax(jnp.einsum("id,idj->ij", u, w.router) + w.router_bias)
    return jnp.einsum("i,ij,ije->je", a, c, votes) / (a @ c)[:, None], a @ c / a.sum(), c


def heinsen(u, a, w, iterations=3):
    scaled = u / len(u) ** 0.5
    f = jax.nn.sigmoid((scaled * w.gate).sum(1) + w.gate_bias)
    r = jnp.full(w.use.shape, 1 / w.use.shape[1])
    for step in range(iterations):
        phi = f[:, None] * (w.use * r - w.ignore * (1 - r))
        v = (phi.T @ scaled * w.vote_scale) @ w.vote_matrix + phi.sum(0)[:, None] * w.vote_bias
        v = (v - v.mean(1, keepdims=True)) / jnp.sqrt(v.var(1, keepdims=True) + 1e-5)
        if step + 1 < iterations:
            p = v @ w.prediction_matrix * w.prediction_scale + w.prediction_bias
            r = jax.nn.softmax(jax.nn.log_sigmoid(u @ p.T * w.score_scale + w.score_bias))
    return v, jnp.linalg.norm(v, axis=1), r


def _matrix_votes(u, w):
    inputs, side, outputs, _ = w.transforms.shape
    votes = jnp.einsum("ipk,ikjq->ijpq", u.reshape(inputs, side, side), w.transforms)
    return votes.reshape(inputs, outputs, -1), jnp.full((inputs, outputs), 1 / outputs)


def em(u, a, w, iterations=3):
    votes, r = _matrix_votes(u, w)
    for t in range(1, iterations + 1):
        shares = (a[:, None] * r)[..., None]
        n = shares.sum(0)
        mean = (shares * votes).sum(0) / (n + 1e-12)
        s = (shares * (votes - mean) ** 2).sum(0) / (n + 1e-12) + 5e-4
        cost = (n * (w.cost_bias[:, None] + jnp.log(s) / 2)).sum(1)
        out = jax.nn.sigmoid(0.01 * (1 - 0.95**t) * (w.activation_bias - cost))
        if t < iterations:
            r = jax.nn.softmax(jnp.log(out) - (jnp.log(s) + (votes - mean) ** 2 / s).sum(2) / 2)
    return mean, out, r


def vb(u, a, w, iterations=3):
    """For values only: the derivative of JAX's digamma is slow to compile."""
    votes, r = _matrix_votes(u, w)
    dim = votes.shape[2]
    for t in range(1, iterations + 1):
        shares = (a[:, None] * r)[..., None]
        n = shares.sum(0)
        kappa, nu = 1 + n, dim + 1 + n
        average = (shares * votes).sum(0) / n
        mean = n * average / kappa
        scatter = 1 + (shares * (votes - average) ** 2).sum(0) + n * average**2 / kappa
        rho = (digamma(kappa) - digamma(kappa.sum()))[:, 0]
        big = (digamma((nu - jnp.arange(dim)) / 2) + np.log(2) - jnp.log(scatter)).sum(1)
        if t < iterations:
            distance = (nu * (votes - mean) ** 2 / scatter).sum(2)
            p = jnp.exp(rho + (big - dim * np.log(2 * np.pi) - dim / kappa[:, 0] - distance) / 2)
            r = p / jnp.maximum(p.sum(1, keepdims=True), 1e-11)
    entropy = (dim * (1 + np.log(2 * np.pi)) - big) / 2
    return mean, w.activation_bias - w.cost_bias - jnp.exp(rho) * entropy, r


def prototype_loops(u, a, w, activation="mean", residual=None):
    """In NumPy loops."""
    outputs, out_dim = w.prototypes.shape
    total, score, couplings = np.zeros((outputs, out_dim)), np.zeros(outputs), []
    for i in range(len(u)):
        p = u[i] @ w.projection + w.projection_bias
        b = np.array([p @ w.prototypes[j] for j in range(outputs)])
        couplings.append(np.exp(b) / np.exp(b).sum())
        for j in range(outputs):
            total[j] += couplings[i][j] * p
            score[j] += a[i] * (1 / (1 + np.exp(-b[j])) if activation == "mean" else b[j]) / sum(a)
    if activation == "softmax":
        score = np.exp(score) / np.exp(score).sum()
    v = total @ w.output + w.output_bias
    return v if residual is None else v + residual, score, np.array(couplings)


def prototype(u, a, w):
    p = u @ w.projection + w.projection_bias
    b = p @ w.prototypes.T
    c = jax.nn.softmax(b)
    return c.T @ p @ w.output + w.output_bias, a @ jax.nn.sigmoid(b) / a.sum(), c
