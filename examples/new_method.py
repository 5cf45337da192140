"""A new method in one file: principal components, whitened by a tunable power, then ITQ's rotation.

python examples/new_method.py
python launch/train.py --method=examples/new_method.py --set power=0.1
"""

import jax
from jaxtyping import Array

import jhash
from jhash import ops


class WhitenedITQ(jhash.Method):
    power: float = 0.25  # A float can be swept with no new compilation, and differentiated.
    iterations: int = 30

    def init(self, key: Array, data: jhash.TrainingSet) -> tuple[dict, Array]:
        view, rows = data.only_view()
        centred = jhash.Features(rows).centred()
        variances, axes = ops.leading_eigenvectors(centred.values.T @ centred.values, self.bits)
        whitening = axes * (variances / variances[0] + 1e-6) ** -self.power
        problem = {view: centred.then(jhash.layers.Affine.linear(whitening))}
        return problem, ops.random_orthogonal(key, len(variances), self.bits)

    def step(self, problem: dict, rotation: Array) -> tuple[Array, Array]:
        (features,) = problem.values()
        return ops.quantization_step(features.values, rotation)

    def finish(self, problem: dict, rotation: Array) -> jhash.Model:
        return jhash.Model({view: features.hasher(rotation) for view, features in problem.items()})


if __name__ == "__main__":
    data = jhash.load_dataset()
    rows, split = data.views["image"], (data.query, data.database)
    for name, method in ("before, LSH", jhash.LSH()), ("after, WhitenedITQ", WhitenedITQ()):
        codes = jhash.encode(jhash.fit(method, jax.random.key(0), rows[data.train]), rows)
        parts = [array[indices] for array in (codes, data.labels) for indices in split]
        print(f"{name}: mAP {jhash.mean_average_precision(*parts):.3f}")
