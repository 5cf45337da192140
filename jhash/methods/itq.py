"""Iterative quantisation."""

from jaxtyping import Array, Float

from jhash import ops
from jhash.features import Features
from jhash.layers import Affine, Hasher
from jhash.model import Model
from jhash.runtime.pytree import Tree
from jhash.training.method import Method, TrainingSet


class Problem(Tree):
    view: str
    centring: Hasher
    components: Float[Array, "d k"]
    embedding: Float[Array, "n k"]


class ITQ(Method):
    """The leading principal components V, rotated to minimise `|B - V R|^2`.

    Gong and Lazebnik, CVPR 2011. With more bits than features, R has orthonormal rows. V is
    scaled to the norm of a code, which changes the objective's value but not its minimiser.
    """

    iterations: int = 50

    def init(self, key: Array, data: TrainingSet) -> tuple[Problem, Float[Array, "k bits"]]:
        view, rows = data.only_view()
        centred = Features(rows).centred()
        variances, components = ops.leading_eigenvectors(
            centred.values.T @ centred.values / data.rows, self.bits
        )
        components *= (self.bits / variances.sum()) ** 0.5
        problem = Problem(view, centred.steps, components, centred.values @ components)
        return problem, ops.random_orthogonal(key, components.shape[1], self.bits)

    def step(
        self, problem: Problem, state: Float[Array, "k bits"]
    ) -> tuple[Float[Array, "k bits"], Float[Array, ""]]:
        return ops.quantization_step(problem.embedding, state)

    def finish(self, problem: Problem, state: Float[Array, "k bits"]) -> Model:
        return Model({problem.view: (*problem.centring, Affine.linear(problem.components @ state))})
