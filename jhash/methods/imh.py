"""Inter-media hashing."""

import jax
import jax.numpy as jnp
from jaxtyping import Array

from jhash import ops
from jhash.model import Model
from jhash.solvers.linear import normalize_features
from jhash.training.method import Method, TrainingSet
from jhash.training.subsampling import draw_sample


class IMH(Method):
    """An embedding that is smooth on both views' neighbour graphs and linear in both views.

    Song, Yang, Yang, Huang and Shen, SIGMOD 2013. With `A_t = I - X_t (X_t'X_t + beta I)^-1 X_t'`
    and L_t the Laplacian of a 0/1 neighbour graph, F holds the lowest non-constant eigenvectors of
    `A_1 + A_2 + smoothness (L_1 + L_2)`. Each view is regressed onto F, thresholded at the median.

    Its cost is cubic, so it trains on `sample` rows. If no row is omitted, the learned codes are F
    thresholded at its column medians.

    Departures: smoothness is 0.1 where the paper has 1, at which the graph terms dominate
    and F is hard to predict; an item has at most a quarter of the rows as neighbours; and with
    more bits than eigenvectors the further bits are random mixtures, weighted towards the lowest.
    """

    beta: float = 1.0
    smoothness: float = 0.1  # lambda
    neighbours: int = 5
    sample: int = 5000

    views = 2

    def init(self, key: Array, data: TrainingSet) -> tuple[Model, None]:
        sample_key, mixture_key = jax.random.split(key)
        data, _, diagnostics = draw_sample(sample_key, data, self.sample)
        views = {view: normalize_features(rows) for view, rows in data.views.items()}
        neighbours = min(self.neighbours, -(-data.rows // 4))
        regressions, cost = {}, 2 * jnp.eye(data.rows)
        for view, features in views.items():
            x = features.values
            regressions[view] = ops.ridge_solve(ops.ridge_factor(x.T @ x, self.beta), x.T)
            graph = ops.knn_graph(x, neighbours, jnp.inf).dense()
            cost += self.smoothness * ops.laplacian(graph) - x @ regressions[view]
        # The added constant makes the trivial eigenvector's eigenvalue the largest.
        values, vectors = jnp.linalg.eigh(cost + 2 * jnp.diag(cost).max() / data.rows)
        direction_count = min(self.bits, data.rows - 1)
        embedding = ops.extend_directions(
            mixture_key,
            vectors[:, :direction_count],
            (1 + values[:direction_count]) ** -2,
            self.bits,
        )
        hashers = {}
        for view, features in views.items():
            weights = regressions[view] @ embedding
            hashers[view] = features.hasher(weights, -jnp.median(features.values @ weights, axis=0))
        learned = ops.pack(embedding - jnp.median(embedding, axis=0))
        codes = {} if diagnostics else dict.fromkeys(views, learned)
        return Model(hashers, codes, diagnostics), None
