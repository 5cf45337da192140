"""Latent factor hashing."""

from jax.nn import sigmoid
from jaxtyping import Array, Float

from jhash import ops
from jhash.solvers.column_sampling import ColumnSample, ColumnSampling


class LFH(ColumnSampling):
    """Real factors U whose inner products are the log-odds that two items share a label.

    Zhang, Zhang, Li and Guo, SIGIR 2014. With A_ij = sigmoid(u_i . u_j / 2) over m sampled
    columns J and b = prior / m, a step maximises a quadratic bound on the posterior:

        u_i += (U_J' U_J / 8 + I / b)^-1 (sum_j (S_ij - A_ij) u_j / 2 - u_i / b)

    U starts from the principal components, and the learned codes are its signs. The update was
    not checked against the paper. Departures: at least `columns` columns are drawn, and the hash
    function's penalty is chosen by leave-one-out error. If under 10% of the pairs are similar,
    the prior is scaled down in proportion, or it would shrink U to zero; and U is centred after
    each step, or its mean would drift away from the sampled rows.
    """

    columns: int = 512
    prior: float = 30.0
    iterations: int = 50

    def init_codes(self, key: Array, x: Float[Array, "n d"]) -> Float[Array, "n bits"]:
        variances, components = ops.leading_eigenvectors(x.T @ x, self.bits)
        return x @ ops.extend_directions(key, components, variances / variances.sum(), self.bits)

    def update_codes(
        self, columns: ColumnSample, codes: list[Float[Array, "n bits"]]
    ) -> tuple[list[Float[Array, "n bits"]], Float[Array, ""]]:
        (latent,) = codes
        sampled = latent[columns.indices]
        precision = columns.similar_pair_scale * len(sampled) / self.prior
        residuals = columns.labelled_pairs * (columns.similar - sigmoid(latent @ sampled.T / 2))
        gradient = residuals @ sampled / 2 - precision * latent
        hessian_factor = ops.ridge_factor(sampled.T @ sampled / 8, precision)
        latent += ops.ridge_solve(hessian_factor, gradient.T).T
        latent -= latent.mean(0)
        return [latent], columns.compute_log_loss(latent @ latent[columns.indices].T / 2)
