"""Robust and flexible discrete hashing."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jhash import ops
from jhash.features import Features
from jhash.model import Model
from jhash.runtime.pytree import Tree
from jhash.solvers.linear import factor_tuned_gram, normalize_features
from jhash.training.method import Method, TrainingSet

# Bounds the weight of an exactly reconstructed row. Rows have near-unit norm.
_MIN_RESIDUAL = 1e-3


class State(Tree):
    codes: Float[Array, "n bits"]  # B
    residuals: Float[Array, "2 n"]  # |x_ti - b_i U_t|


class RFDH(Method):
    """Balanced binary codes that reconstruct both views under an outlier-robust loss.

    Wang, Wang and Gao, IEEE TCSVT 2018. Over B with each bit set for half the items, and
    view weights w that sum to 1,

        min sum_t w_t^exponent sum_i |x_ti - b_i U_t| + gamma sum_t |U_t|^2

    by iteratively reweighted least squares. The hash functions then take `hash_rounds` to minimise
    `sum_t |T - X_t P_t|^2 + tie |B - T R|^2`, and a new item's code is `sgn(x P_t R)`.

    Departures: the features are centred and B is -1 or +1, where the paper has raw features and
    0 or 1, so that an offset changes nothing; and each P_t has a ridge penalty chosen by
    leave-one-out error.
    """

    exponent: float = 3.0  # q
    gamma: float = 1e-4
    tie: float = 10.0
    iterations: int = 20
    hash_rounds: int = 5

    views = 2

    def init(self, key: Array, data: TrainingSet) -> tuple[dict[str, Features], State]:
        codes = jax.random.rademacher(key, (data.rows, self.bits), float)
        views = {view: normalize_features(rows) for view, rows in data.views.items()}
        return views, State(codes, jnp.ones((2, data.rows)))

    def step(self, problem: dict[str, Features], state: State) -> tuple[State, Float[Array, ""]]:
        views = [x.values for x in problem.values()]
        view_weights = jax.nn.softmax(jnp.log(state.residuals.sum(1)) / (1 - self.exponent))
        row_weights = view_weights[:, None] ** self.exponent / (2 * state.residuals)
        bases, linear_term = [], jnp.zeros_like(state.codes)
        for x, weights in zip(views, row_weights[..., None], strict=True):
            weighted = weights * state.codes
            factor = ops.ridge_factor(weighted.T @ state.codes, self.gamma)
            bases.append(ops.ridge_solve(factor, weighted.T @ x))
            linear_term += weights * (x @ bases[-1].T)
        couplings = jnp.stack([u @ u.T for u in bases]) * (1 - jnp.eye(self.bits))

        def update_bit(bit: Array, codes_by_bit: Array) -> Array:
            gains = linear_term[:, bit] - jnp.sum(
                row_weights * (couplings[:, bit] @ codes_by_bit), axis=0
            )
            return codes_by_bit.at[bit].set(_threshold_at_median(gains))

        codes = jax.lax.fori_loop(0, self.bits, update_bit, state.codes.T).T
        squared_errors = [
            jnp.sum((x - codes @ u) ** 2, axis=1) for x, u in zip(views, bases, strict=True)
        ]
        residuals = jnp.sqrt(jnp.maximum(jnp.stack(squared_errors), _MIN_RESIDUAL**2))
        penalty = self.gamma * sum(jnp.sum(u**2) for u in bases)
        return State(codes, residuals), view_weights**self.exponent @ residuals.sum(1) + penalty

    def finish(self, problem: dict[str, Features], state: State) -> Model:
        codes = state.codes
        factors = {view: factor_tuned_gram(x.values, codes) for view, x in problem.items()}

        def solve_weights(view: str, targets: Array) -> Array:
            return ops.ridge_solve(factors[view], problem[view].values.T @ targets)

        def run_iteration(_: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
            latent, mapping = carry
            linear_term = sum(x.values @ solve_weights(view, latent) for view, x in problem.items())
            factor = ops.ridge_factor(self.tie * (mapping @ mapping.T), 2.0)
            latent = ops.ridge_solve(factor, (linear_term + self.tie * codes @ mapping.T).T).T
            return latent, ops.ridge(latent, codes, self.gamma)

        latent, mapping = jax.lax.fori_loop(
            0, self.hash_rounds, run_iteration, (codes, jnp.eye(self.bits))
        )
        return Model(
            {view: x.hasher(solve_weights(view, latent) @ mapping) for view, x in problem.items()},
            dict.fromkeys(problem, ops.pack(codes)),
        )


def _threshold_at_median(values: Float[Array, " n"]) -> Float[Array, " n"]:
    """Returns +1 where `values` exceed their median, else -1. Bisection is faster than a sort."""

    def bisect_interval(_: Array, bounds: tuple[Array, Array]) -> tuple[Array, Array]:
        low, high = bounds
        middle = (low + high) / 2
        is_too_low = jnp.sum(values > middle) > len(values) // 2
        return jnp.where(is_too_low, middle, low), jnp.where(is_too_low, high, middle)

    return ops.sign(
        values - jax.lax.fori_loop(0, 30, bisect_interval, (values.min(), values.max()))[1]
    )
