"""The papers' equations in plain NumPy and SciPy, in the type of the arrays given.

In float32 they are the peers of the training benchmark. In float64 they are the references for the
tests of each solver's step. Rows are items.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import scipy.linalg
import scipy.sparse

Array = np.ndarray


def compute_signs(values: Array) -> Array:
    return np.where(values > 0, values.dtype.type(1), values.dtype.type(-1))


def normalize_rows(rows: Array) -> Array:
    return rows / np.maximum(np.linalg.norm(rows, axis=1, keepdims=True), 1e-30)


def compute_polar_factor(matrix: Array) -> Array:
    left, _, right = np.linalg.svd(matrix, full_matrices=False)
    return left @ right


def add_to_diagonal(matrix: Array, amount: float) -> Array:
    return matrix + amount * np.eye(len(matrix), dtype=matrix.dtype)


def run_dcc(codes: Array, decoder: Array, linear_term: Array) -> Array:
    codes, linear_term = codes.T.copy(), linear_term.T.copy()
    coupling = decoder @ decoder.T
    np.fill_diagonal(coupling, 0)
    for bit in range(len(codes)):
        codes[bit] = compute_signs(linear_term[bit] - coupling[bit] @ codes)
    return codes.T


def build_knn_laplacian(rows: Array, k: int) -> Any:
    """The sparse Laplacian of the Gaussian neighbour graph of unit-length rows."""
    neighbours, cosines = [], []
    for start in range(0, len(rows), 1000):
        block = rows[start : start + 1000] @ rows.T
        np.fill_diagonal(block[:, start:], -np.inf)
        neighbours.append(np.argpartition(block, -k, axis=1)[:, -k:].copy())
        cosines.append(np.take_along_axis(block, neighbours[-1], axis=1))
    weights, columns = np.exp(np.concatenate(cosines) - 1), np.concatenate(neighbours)
    starts = np.arange(len(rows) + 1) * k
    graph = scipy.sparse.csr_array((weights.ravel(), columns.ravel(), starts), (len(rows),) * 2)
    graph = graph.maximum(graph.T)
    return (scipy.sparse.diags_array(graph.sum(1)) - graph).tocsr()


def run_zsh_step(
    method: Any, kernel: Array, semantics: Array, smoothing: Array, factor: Any, state: dict
) -> tuple[dict, float]:
    """W, P, B and R in turn. `factor` is from `factor_zsh_system`."""
    codes, targets = state["codes"], semantics @ state["rotation"]
    decoder = np.linalg.solve(
        add_to_diagonal(codes.T @ codes, method.decoder_penalty), codes.T @ targets
    )
    weights = scipy.linalg.cho_solve(factor, kernel.T @ codes)
    fitted = kernel @ weights
    codes = run_dcc(codes, decoder, targets @ decoder.T + method.alpha * fitted)
    rotation = compute_polar_factor(semantics.T @ codes @ decoder)
    objective = (
        np.sum((semantics @ rotation - codes @ decoder) ** 2)
        + method.decoder_penalty * np.sum(decoder**2)
        + method.alpha * np.sum((fitted - codes) ** 2)
        + method.beta * np.sum(weights**2)
        + method.gamma * np.sum(weights * (smoothing @ weights))
    )
    return {"codes": codes, "decoder": decoder, "weights": weights, "rotation": rotation}, objective


def factor_zsh_system(method: Any, kernel: Array, smoothing: Array) -> Any:
    gram = kernel.T @ kernel + method.gamma / method.alpha * smoothing
    return scipy.linalg.cho_factor(add_to_diagonal(gram, method.beta / method.alpha))


def fit_zsh(method: Any, rows: Array, labels: Array, class_vectors: Array) -> float:
    """The last objective of a whole fit."""
    rng = np.random.default_rng(0)
    rows = normalize_rows(rows - rows.mean(0))
    distances = 2 - 2 * (rows @ rows[rng.choice(len(rows), method.anchors, replace=False)].T)
    kernel = np.exp(distances / -distances.mean())
    kernel -= kernel.mean(0)
    smoothing = kernel.T @ (build_knn_laplacian(rows, method.neighbours) @ kernel)
    factor = factor_zsh_system(method, kernel, smoothing)
    semantics = normalize_rows(labels.astype(rows.dtype) @ normalize_rows(class_vectors))
    state = {
        "codes": compute_signs(rng.standard_normal((len(rows), method.bits), rows.dtype)),
        "rotation": np.eye(semantics.shape[1], dtype=rows.dtype),
    }
    for _ in range(method.iterations):
        state, objective = run_zsh_step(method, kernel, semantics, smoothing, factor, state)
    return objective


def solve_dense_sylvester(labels: Array, weight: float, right: Array, constant: Array) -> Array:
    """The paper's way: an n x n Laplacian and a general solver."""
    graph = labels @ labels.T
    return scipy.linalg.solve_sylvester(weight * (np.diag(graph.sum(1)) - graph), right, constant)


def solve_woodbury_sylvester(labels: Array, weight: float, right: Array, constant: Array) -> Array:
    """The same solve in linear time."""
    values, vectors = np.linalg.eigh(right)
    degrees, columns = weight * (labels @ labels.sum(0)), vectors.T @ constant.T
    for value, column in zip(values, columns, strict=True):
        scaled = labels / (value + degrees)[:, None]
        small = add_to_diagonal(-labels.T @ scaled, 1 / weight)
        column[:] = column / (value + degrees) + scaled @ np.linalg.solve(small, column @ scaled)
    return columns.T @ vectors.T


def run_rdmfh_step(
    method: Any,
    views: list[Array],
    factors: list,
    labels: Array,
    state: dict,
    sylvester: Callable,
) -> tuple[dict, float]:
    """The seven steps in the paper's order. Each of P, Q, E and Z is a list over the views."""
    s, latent, codes, mu = method, state["K"], state["B"], state["mu"]
    view_weights, weight = (s.alpha, 1 - s.alpha), s.gamma / len(labels)
    bases = [
        np.linalg.solve(add_to_diagonal(latent.T @ latent, s.basis_penalty), latent.T @ x)
        for x in views
    ]
    explained = [x @ u.T for x, u in zip(views, bases, strict=True)]
    right = add_to_diagonal(
        sum(a * u @ u.T for a, u in zip(view_weights, bases, strict=True)), s.eta
    )
    constant = (
        sum(a * part for a, part in zip(view_weights, explained, strict=True)) + s.eta * codes
    )
    latent = sylvester(labels, weight, right, constant)
    latent -= latent.mean(0)
    new: dict[str, Any] = {"K": latent, "mu": mu * s.rho, "P": [], "Q": [], "E": [], "Z": []}
    projections = []
    for x, factor, q, e, z in zip(views, factors, state["Q"], state["E"], state["Z"], strict=True):
        if s.reconstruction:
            scaled_dual = z / mu
            target = x - e + scaled_dual
            unscaled = scipy.linalg.cho_solve(factor, x.T @ (s.beta * codes + mu * (target @ q)))
            p = np.linalg.solve(add_to_diagonal(mu * q.T @ q, s.beta), unscaled.T).T
        else:
            p = scipy.linalg.cho_solve(factor, x.T @ codes)
        projections.append(x @ p)
        if s.reconstruction:
            q = compute_polar_factor(target.T @ projections[-1])
            residual = x - projections[-1] @ q.T
            unshrunk = residual + scaled_dual
            e = unshrunk - np.clip(unshrunk, -s.sparsity / mu, s.sparsity / mu)
            z = z + mu * (residual - e)
        for name, value in zip("PQEZ", (p, q, e, z), strict=True):
            new[name].append(value)
    linear_term = 2 * s.eta * latent + s.beta * sum(projections)
    new["B"] = codes = (
        compute_signs(linear_term) if s.discrete else linear_term / (2 * s.eta + 2 * s.beta)
    )
    smoothness = (labels @ labels.sum(0)) @ np.sum(latent**2, axis=1) - np.sum(
        (labels.T @ latent) ** 2
    )
    objective = weight * smoothness + s.eta * np.sum((codes - latent) ** 2)
    for t, (x, u) in enumerate(zip(views, bases, strict=True)):
        cross = np.sum(latent * (latent @ (u @ u.T) - 2 * explained[t]))
        objective += (
            view_weights[t] * (np.vdot(x, x) + cross) + s.sparsity * np.abs(new["E"][t]).sum()
        )
        objective += s.beta / 2 * np.sum((codes - projections[t]) ** 2)
    return new, objective


def fit_rdmfh(method: Any, views: list[Array], labels: Array, sylvester: Callable) -> float:
    """The last objective of a whole fit, with each ridge penalty chosen as jhash chooses it."""
    rng, dtype = np.random.default_rng(0), views[0].dtype
    views, labels = (
        [normalize_rows(x - x.mean(0)) for x in views],
        normalize_rows(labels.astype(dtype)),
    )
    latent = labels @ rng.standard_normal((labels.shape[1], method.bits), dtype)
    latent -= latent.mean(0)
    state = {"K": latent, "B": compute_signs(latent), "mu": method.mu}
    state["Q"] = [
        compute_polar_factor(rng.standard_normal((x.shape[1], method.bits), dtype)) for x in views
    ]
    state["E"] = state["Z"] = [np.zeros_like(x) for x in views]
    factors = []
    for x in views:
        gram = x.T @ x
        factors.append(
            scipy.linalg.cho_factor(add_to_diagonal(gram, _select_penalty(x, state["B"], gram)))
        )
    for _ in range(method.iterations):
        state, objective = run_rdmfh_step(method, views, factors, labels, state, sylvester)
    return objective


def _select_penalty(rows: Array, targets: Array, gram: Array) -> float:
    values, vectors = np.linalg.eigh(gram)
    scored = slice(None, None, -(-len(rows) // 4096))
    rotated, correlation = rows[scored] @ vectors, vectors.T @ (rows.T @ targets)

    def compute_error(penalty: float) -> float:
        gains = 1 / (values + penalty)
        residual = targets[scored] - targets.mean(0) - rotated @ (gains[:, None] * correlation)
        return np.sum((residual / (1 - rotated**2 @ gains - 1 / len(rows))[:, None]) ** 2)

    return min(
        (float(values.mean()) * 10 ** (half / 2) for half in range(-6, 5)), key=compute_error
    )
