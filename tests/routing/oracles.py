"""The methods that have no reference vectors, in NumPy loops for one example."""

import numpy as np


def modified_loops(u, w, reading):
    inputs, _, outputs, out_dim = w.shape
    b = np.zeros((inputs, outputs))
    for _ in range(3):
        c, v = np.exp(b) / np.exp(b).sum(1, keepdims=True), np.zeros((outputs, out_dim))
        for j in range(outputs):
            s = sum(c[i, j] * u[i] @ w[i, :, j] for i in range(inputs))
            v[j] = (1 - np.exp(-np.linalg.norm(s))) * s / (np.linalg.norm(s) + 1e-7)
            b[:, j] += np.linalg.norm(v[j]) if reading == "norm" else v[j].sum()
    return v, np.linalg.norm(v, axis=1), c


def prototype_loops(u, a, w, activation="mean", residual=None):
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


def inverted_attention_loops(u, w, iterations):
    inputs, side, outputs, _ = w.transforms.shape
    votes = np.zeros((inputs, outputs, side**2))
    for i, j in np.ndindex(inputs, outputs):
        votes[i, j] = (u[i].reshape(side, side) @ w.transforms[i, :, j]).ravel()
    v = np.zeros((outputs, side**2))
    for _ in range(iterations):
        b = np.array([[votes[i, j] @ v[j] / side for j in range(outputs)] for i in range(inputs)])
        c = np.exp(b) / np.exp(b).sum(1, keepdims=True)
        for j in range(outputs):
            s = c[:, j] @ votes[:, j]
            v[j] = (s - s.mean()) / np.sqrt(s.var() + 1e-5) * w.scale + w.shift
    return v, np.linalg.norm(v, axis=1), c
