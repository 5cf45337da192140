"""A new deep method in one file: a softmax over learned class proxies, with its own network.

python examples/deep_loss.py
jhash sweep --methods=examples/deep_loss.py,csq,orthohash --bits=32 --plots=pr --workdir=runs/deep
"""

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array

import jhash


class GatedNetwork(nn.Module):
    @nn.compact
    def __call__(self, rows: Array, train: bool) -> Array:  # jhash adds the linear hash layer.
        rows = nn.BatchNorm(use_running_average=not train, momentum=0.9)(rows)
        return nn.Dropout(0.2, deterministic=not train)(nn.glu(nn.Dense(512)(rows)))


class ProxyHash(jhash.DeepMethod):
    networks: tuple[nn.Module, ...] = (GatedNetwork(),)
    scale: float = 4.0

    labels = "needed"

    def build_loss_params(self, key: Array, data: jhash.TrainingSet, hidden_widths: dict) -> Array:
        return jax.random.normal(key, (data.class_count, self.bits))

    def compute_loss(self, outputs: dict, targets: None, batch: jhash.Minibatch) -> Array:
        (values,) = outputs.values()
        logits = self.scale * jhash.ops.cosine(jnp.tanh(values), jnp.tanh(batch.loss_params))
        return batch.average_labelled(-(batch.labels * nn.log_softmax(logits)).sum(1))


if __name__ == "__main__":
    data = jhash.load_dataset()
    rows, split = data.views["image"], (data.query, data.database)
    for name, method in ("before, LSH", jhash.LSH(32)), ("after, ProxyHash", ProxyHash(32)):
        model = jhash.fit(method, jax.random.key(0), rows[data.train], data.labels[data.train])
        codes = jhash.encode(model, rows)
        parts = [array[indices] for array in (codes, data.labels) for indices in split]
        print(f"{name}: mAP {jhash.mean_average_precision(*parts):.3f}")
