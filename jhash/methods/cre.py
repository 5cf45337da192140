"""Collective reconstructive embeddings."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jhash import ops
from jhash.features import Features
from jhash.model import Model
from jhash.solvers.linear import build_shared_model, normalize_features
from jhash.training.method import Method, TrainingSet


class CRE(Method):
    """Balanced, decorrelated codes that reconstruct both views through orthogonal bases.

    Hu et al., IEEE TIP 2019. This is a reconstruction from the paper's abstract: the objective and
    the defaults were checked against neither the paper nor its code. Images are compared by
    Euclidean distance and texts by cosine, so only the text rows are normalised. With orthogonal
    U_t both losses are linear in B. With view weights w = (image_weight, 1 - image_weight),

        min -2 sum_t w_t tr(B' X_t U_t) + mu |B - Z|^2,   Z' 1 = 0,  Z'Z = n I

    by exact updates of U, Z and B. A new item's code is `sgn(x U_t)`. Each view is scaled to the
    norm of a code. For a view with fewer features than bits, U_t has orthonormal rows.
    """

    image_weight: float = 0.5
    mu: float = 0.1
    iterations: int = 20

    views = 2
    at_most_one = ("image_weight",)
    is_reconstruction = True

    def init(
        self, key: Array, data: TrainingSet
    ) -> tuple[dict[str, Features], Float[Array, "n bits"]]:
        image_rows, text_rows = data.views.values()
        features = Features(image_rows).centred().unit_scale(), normalize_features(text_rows)
        projections = sum(
            x.values @ jax.random.normal(view_key, (x.values.shape[1], self.bits))
            for x, view_key in zip(features, jax.random.split(key), strict=True)
        )
        return dict(zip(data.views, features, strict=True)), ops.sign(jnp.asarray(projections))

    def step(
        self, problem: dict[str, Features], state: Float[Array, "n bits"]
    ) -> tuple[Float[Array, "n bits"], Float[Array, ""]]:
        image, text = (x.values @ ops.procrustes(x.values, state) for x in problem.values())
        projections = self.bits**0.5 * (self.image_weight * image + (1 - self.image_weight) * text)
        decorrelated = _decorrelate_codes(state)
        codes = ops.sign(projections + self.mu * decorrelated)
        penalty = self.mu * jnp.sum((codes - decorrelated) ** 2)
        return codes, penalty - 2 * jnp.sum(codes * projections)

    def finish(self, problem: dict[str, Features], state: Float[Array, "n bits"]) -> Model:
        weights = {view: ops.procrustes(x.values, state) for view, x in problem.items()}
        return build_shared_model(problem, weights, state)


def _decorrelate_codes(codes: Float[Array, "n bits"]) -> Float[Array, "n bits"]:
    """Returns `sqrt(n) polar(codes - mean)`, restricted to the range of the centred `codes`.

    The bits x bits covariance replaces an SVD of all the rows, which would not stay sharded.
    """
    centred = codes - codes.mean(0)
    variances, axes = jnp.linalg.eigh(centred.T @ centred / len(codes))
    in_range = variances > 1e-5 * variances[-1]
    gains = in_range * jax.lax.rsqrt(jnp.where(in_range, variances, 1))
    return centred @ ((axes * gains) @ axes.T)
