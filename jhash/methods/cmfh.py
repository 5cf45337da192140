"""Collective matrix factorisation hashing."""

from jaxtyping import Array, Float

from jhash.model import Model
from jhash.solvers.linear import normalize_features
from jhash.solvers.matrix_factorization import CollectiveFactorization, FactoredViews
from jhash.training.method import TrainingSet


class CMFH(CollectiveFactorization):
    """One latent matrix V that reconstructs both views, and that each view can predict.

    Ding, Guo and Zhou, CVPR 2014. With view weights w = (image_weight, 1 - image_weight),

        min sum_t (w_t |X_t - V U_t|^2 + mu |V - X_t P_t|^2 + gamma (|U_t|^2 + |P_t|^2))
            + gamma |V|^2

    by exact updates of U, P and V in turn. The learned codes are the signs of V.

    Departure: V starts from random mixtures of the views. With more features than rows, P fits any
    V, so a purely random V would be a fixed point.
    """

    def init(self, key: Array, data: TrainingSet) -> tuple[FactoredViews, Float[Array, "n bits"]]:
        views, noise = self._init_factorization(
            key, {v: normalize_features(rows) for v, rows in data.views.items()}
        )
        image, text = (x.values @ (x.values.T @ noise) for x in views.features.values())
        return views, (image / image.std() + text / text.std()) / 2**0.5

    def step(
        self, problem: FactoredViews, state: Float[Array, "n bits"]
    ) -> tuple[Float[Array, "n bits"], Float[Array, ""]]:
        return self._build_objective(problem, state).minimize()

    def finish(self, problem: FactoredViews, state: Float[Array, "n bits"]) -> Model:
        return self._build_model(problem, state)
