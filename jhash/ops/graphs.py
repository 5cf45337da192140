"""Sparse nearest-neighbour graphs."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int, ScalarLike

from jhash.ops.precision import precise
from jhash.ops.quantization import reduce_dimension
from jhash.runtime.pytree import Tree

# Distances in one block: small enough for the cache, large enough for an efficient matmul.
_BLOCK_VALUES = 2**22
_GROUP_SIZE = 16
_CANDIDATE_DIRECTIONS = 64


class Graph(Tree):
    """A symmetric affinity `S = W + W'`, where `W[i, neighbours[i, j]] = weights[i, j]`."""

    neighbours: Int[Array, "n k"]
    weights: Float[Array, "n k"]

    def degrees(self) -> Float[Array, " n"]:
        """Returns the row sums of S."""
        return self.weights.sum(1).at[self.neighbours].add(self.weights)

    @precise
    def laplacian_form(self, x: Float[Array, "n d"]) -> Float[Array, "d d"]:
        """Returns `x' L x` for the Laplacian `L = diag(S 1) - S`."""
        half = x.T @ self.apply_half_laplacian(x)
        return half + half.T

    def apply_half_laplacian(self, x: Float[Array, "n d"]) -> Float[Array, "n d"]:
        """Returns `H x` for `H = diag(S 1) / 2 - W`, so that `L = H + H'`. It needs no scatter."""
        edges = zip(self.neighbours.T, self.weights.T, strict=True)
        neighbour_sum = sum(weights[:, None] * x[indices] for indices, weights in edges)
        return self.degrees()[:, None] / 2 * x - neighbour_sum

    def dense(self) -> Float[Array, "n n"]:
        """Returns S as a dense matrix."""
        rows = jnp.arange(len(self.weights))[:, None]
        half = jnp.zeros((len(rows), len(rows))).at[rows, self.neighbours].add(self.weights)
        return half + half.T


@precise
def nearest_rows(
    queries: Float[Array, "q d"], rows: Float[Array, "n d"], k: int
) -> tuple[Float[Array, "q k"], Int[Array, "q k"]]:
    """Returns the squared distances and indices of the `k` `rows` nearest to each of `queries`."""
    group_size = _GROUP_SIZE if len(rows) >= 4 * _GROUP_SIZE * k else 1
    padding = -len(rows) % group_size
    half_squared_norms = jnp.pad(
        jnp.sum(rows * rows, axis=1) / 2, (0, padding), constant_values=jnp.inf
    )
    rows = jnp.pad(rows, ((0, padding), (0, 0)))

    def search_query(query: Array) -> tuple[Array, Array]:
        scores, indices = _select_top_k(
            (rows @ query - half_squared_norms).reshape(group_size, -1), k
        )
        return jnp.maximum(jnp.sum(query * query) - 2 * scores, 0), indices

    return _map_queries(search_query, queries, len(rows))


def _map_queries(
    search_query: Callable[[Array], tuple[Array, Array]], queries: Array, row_count: int
) -> tuple[Float[Array, "q k"], Int[Array, "q k"]]:
    """Maps `search_query` over `queries`, in blocks sized for a database of `row_count` rows."""
    block_count = -(-len(queries) * row_count // _BLOCK_VALUES)
    size = -(-len(queries) // min(block_count, len(queries)))
    # Padding avoids a separate compilation for the last, partial block.
    padded = jnp.pad(queries, [(0, -len(queries) % size)] + [(0, 0)] * (queries.ndim - 1))
    distances, indices = jax.lax.map(search_query, padded, batch_size=size)
    return distances[: len(queries)], indices[: len(queries)]


def _select_top_k(
    values: Float[Array, "members groups"], k: int
) -> tuple[Float[Array, " k"], Int[Array, " k"]]:
    """Returns `top_k(values.ravel(), k)`, searching only the k groups with the largest maxima."""
    _, groups = jax.lax.top_k(values.max(0), k)
    top_values, offsets = jax.lax.top_k(values[:, groups].ravel(), k)
    return top_values, offsets // k * values.shape[1] + groups[offsets % k]


def compute_neighbour_weights(
    distances: Float[Array, "n k"], neighbour_count: ScalarLike
) -> Float[Array, "n k"]:
    """Returns weights that sum to 1 over each row's first `neighbour_count` ascending `distances`.

    The kernel is triangular and reaches 0 at the next neighbour, so the weights are continuous in
    the distances: rounding that reorders two neighbours does not change a weighted mean.
    """
    cutoff = jnp.minimum(jnp.asarray(neighbour_count).astype(int), distances.shape[1] - 1)
    # The constant gives uniform weights where all the distances are equal.
    weights = jax.nn.relu(distances[:, cutoff, None] - distances + 1e-4)
    return weights / weights.sum(axis=1, keepdims=True)


def knn_graph(rows: Float[Array, "n d"], k: int, width: float = 2.0) -> Graph:
    """Returns the symmetrised `k`-nearest-neighbour graph of `rows`.

    An edge has weight `exp(-distance^2 / width)`, so `width=inf` gives 0/1 weights. Memory is
    linear in n, and time is quadratic.
    """
    k = min(k, len(rows) - 1)
    return _build_graph(*nearest_rows(rows, rows, k + 1), width)


@precise
def approximate_knn_graph(
    key: Array, rows: Float[Array, "n d"], k: int, width: float = 2.0
) -> Graph:
    """Returns `knn_graph(rows, k, width)`, with candidates searched in 64 principal directions.

    The candidates are reranked by exact distance. For few or narrow `rows` the graph is exact.
    """
    candidate_count = 3 * (k + 1)
    if rows.shape[1] <= 2 * _CANDIDATE_DIRECTIONS or len(rows) < 128 * candidate_count:
        return knn_graph(rows, k, width)
    squared_norms = jnp.sum(rows * rows, axis=1)
    reduced = reduce_dimension(key, jax.lax.stop_gradient(rows), _CANDIDATE_DIRECTIONS)
    padding = -len(rows) % _GROUP_SIZE
    half_squared_norms = jnp.pad(
        jnp.sum(reduced**2, axis=1) / 2, (0, padding), constant_values=jnp.finfo("float32").max / 2
    )
    database = jnp.pad(reduced, ((0, padding), (0, 0)))

    def search_row(index: Array) -> tuple[Array, Array]:
        scores = (database @ reduced[index] - half_squared_norms).reshape(_GROUP_SIZE, -1)
        candidates = _select_group_maxima(scores, candidate_count)
        products = jnp.sum(rows[candidates] * rows[index], axis=1)
        scores, offsets = jax.lax.top_k(2 * products - squared_norms[candidates], k + 1)
        return jnp.maximum(squared_norms[index] - scores, 0), candidates[offsets]

    return _build_graph(*_map_queries(search_row, jnp.arange(len(rows)), len(rows)), width)


def _select_group_maxima(values: Float[Array, "members groups"], k: int) -> Int[Array, " k"]:
    """Returns the indices in `values.ravel()` of the maxima of the `k` best groups.

    The member index replaces a value's low bits, since `max` vectorises and `argmax` does not.
    """
    words = jax.lax.bitcast_convert_type(values.astype(jnp.float32), jnp.int32)
    tagged = (words & -_GROUP_SIZE) | jnp.arange(_GROUP_SIZE, dtype=jnp.int32)[:, None]
    maxima, groups = jax.lax.top_k(jax.lax.bitcast_convert_type(tagged, jnp.float32).max(0), k)
    members = jax.lax.bitcast_convert_type(maxima, jnp.int32) & (_GROUP_SIZE - 1)
    return members * values.shape[1] + groups


def _build_graph(
    distances: Float[Array, "n k+1"], neighbours: Int[Array, "n k+1"], width: float
) -> Graph:
    k = neighbours.shape[1] - 1
    # A row is usually its own first neighbour, but duplicates can precede or displace it.
    row_indices = jnp.arange(len(neighbours))[:, None]
    past_self = jnp.cumsum(neighbours == row_indices, axis=1)[:, :k] > 0
    distances, neighbours = (
        jnp.where(past_self, array[:, 1:], array[:, :k]) for array in (distances, neighbours)
    )
    mutual = jnp.any(neighbours[neighbours] == row_indices[..., None], axis=2)
    return Graph(neighbours, jnp.exp(-distances / width) / (1 + mutual))
