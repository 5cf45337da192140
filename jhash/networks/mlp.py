"""The default hash network for features."""

from typing import Any

import flax.linen as nn
from jaxtyping import Array, Float

from jhash.networks.dropout import apply_dropout


class MLPHashNetwork(nn.Module):
    """One ReLU layer of width `hidden`, and a linear layer with an output for each bit."""

    hidden: int = 256
    bits: int = 64

    @nn.compact
    def __call__(
        self, rows: Float[Array, "m d"], dropout: Any = None
    ) -> tuple[Float[Array, "m hidden"], Float[Array, "m bits"]]:
        hidden = nn.relu(nn.Dense(self.hidden, name="hidden")(rows))
        if dropout is not None:
            hidden = apply_dropout(self.make_rng("dropout"), hidden, dropout)
        return hidden, nn.Dense(self.bits, name="hash")(hidden)
