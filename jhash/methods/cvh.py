"""Cross-view hashing."""

import jax.numpy as jnp
from jaxtyping import Array

from jhash import ops
from jhash.model import Model
from jhash.solvers.linear import compute_whitening, factor_tuned_gram, normalize_features
from jhash.training.method import Method, TrainingSet


class CVH(Method):
    """The signs of the two views' leading canonical variates.

    Kumar and Udupa, IJCAI 2011. With the identity as affinity, its directions are the top
    solutions of `C_12 C_22^-1 C_21 w = rho^2 C_11 w`.

    Departures: each covariance has the ridge penalty with minimum leave-one-out error on the
    other view, since with few rows an unpenalised correlation is always 1. There are only as
    many directions as the narrower view has features, so further bits are random mixtures of
    them, weighted by rho^2.
    """

    views = 2

    def init(self, key: Array, data: TrainingSet) -> tuple[Model, None]:
        views = {view: normalize_features(rows) for view, rows in data.views.items()}
        image, text = (x.values for x in views.values())
        image_whitening, text_whitening = (
            compute_whitening(factor_tuned_gram(image, text)),
            compute_whitening(factor_tuned_gram(text, image)),
        )
        left, rho, right = jnp.linalg.svd(
            image_whitening.T @ (image.T @ text) @ text_whitening, full_matrices=False
        )
        # n centred rows have rank at most n - 1.
        direction_count = min(self.bits, data.rows - 1)
        hashers = {
            view: x.hasher(
                ops.extend_directions(
                    key, w[:, :direction_count], rho[:direction_count] ** 2, self.bits
                )
            )
            for (view, x), w in zip(
                views.items(), (image_whitening @ left, text_whitening @ right.T), strict=True
            )
        }
        return Model(hashers), None
