"""Trains a small network on the image features, by differentiating through RDMFH's solver."""

from typing import Any

import flax.linen as nn
import jax
import optax
from jaxtyping import Array

import jhash

data = jhash.load_dataset()
image, text, labels = data.views["image"], data.views["text"], data.labels
training, held_out = data.train[::2], data.train[1::2]
network = nn.Sequential([nn.Dense(64), nn.gelu, nn.Dense(16)])


def fit_model(params: Any) -> tuple[jhash.Model, Array]:
    features = network.apply(params, image)
    views = {"image": features[training], "text": text[training]}
    method = jhash.RDMFH(bits=16, iterations=2)
    return jhash.fit(method, jax.random.key(0), views, labels[training]), features


def compute_loss(params: Any) -> Array:
    """A held-out image should project where its text does."""
    model, features = fit_model(params)
    images = jhash.ops.unit_length(jhash.project(model, features[held_out], "image"))
    return -(images * jhash.project(model, text[held_out], "text")).sum(1).mean()


@jax.jit
def update_params(params: Any, state: Any) -> tuple[Any, Any]:
    updates, state = optimizer.update(jax.grad(compute_loss)(params), state)
    return optax.apply_updates(params, updates), state


def print_score(stage: str, params: Any) -> None:
    model, features = fit_model(params)
    queries = jhash.encode(model, features[data.query], "image")
    score = jhash.mean_average_precision(
        queries, model.codes["text"], labels[data.query], labels[training]
    )
    print(f"{stage}: mAP {score:.3f}")


params, optimizer = network.init(jax.random.key(0), image[:1]), optax.adam(3e-3)
state = optimizer.init(params)
print_score("before", params)
for _ in range(40):
    params, state = update_params(params, state)
print_score("after", params)
