"""Locality-sensitive hashing."""

import jax
from jaxtyping import Array

from jhash.features import Features
from jhash.model import Model
from jhash.training.method import Method, TrainingSet


class LSH(Method):
    """Gaussian hyperplanes through the training mean (Charikar, STOC 2002).

    Two centred items differ in each bit with probability angle / pi.
    """

    def init(self, key: Array, data: TrainingSet) -> tuple[Model, None]:
        view, rows = data.only_view()
        hyperplanes = jax.random.normal(key, (rows.shape[1], self.bits))
        return Model({view: Features(rows).centred().hasher(hyperplanes)}), None
