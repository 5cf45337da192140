"""Tunes ZSH's kernel width by gradient descent through `fit`, on held-out training rows."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array

import jhash

data = jhash.load_dataset()
rows, labels = data.views["image"], data.labels
held_out, training = data.train[::8], np.delete(data.train, np.s_[::8])


def fit_model(log_width: Array) -> jhash.Model:
    method = jhash.ZSH(32, width=jnp.exp(log_width), anchors=200, neighbours=0, iterations=3)
    return jhash.fit(
        method, jax.random.key(0), rows[training], labels[training], data.class_vectors
    )


@jax.jit
@jax.value_and_grad
def compute_loss(log_width: Array) -> Array:
    projections = jhash.project(fit_model(log_width), rows[held_out])
    projections *= 2 / projections.std()  # Only the signs matter, so the scale must not.
    return jhash.ops.ranking_loss(projections, projections, labels[held_out] @ labels[held_out].T)


def print_score(stage: str, log_width: Array) -> None:
    codes = jhash.encode(fit_model(log_width), rows)
    parts = [x[indices] for x in (codes, labels) for indices in (data.query, data.database)]
    score = jhash.mean_average_precision(*parts)
    print(f"{stage}, width {jnp.exp(log_width):.2f}: mAP {score:.3f}")


log_width, optimizer = jnp.log(0.1), optax.adam(0.3)
state = optimizer.init(log_width)
print_score("before", log_width)
for _ in range(10):
    update, state = optimizer.update(compute_loss(log_width)[1], state)
    log_width += update
print_score("after", log_width)
