"""`Bidirectional`."""

from typing import Any

import flax.linen as nn
import jax

from jax_xsmm._core.arguments import present
from jax_xsmm._flax.linen.accelerate import accelerating
from jax_xsmm._flax.linen.module import unwrapped
from jax_xsmm._flax.recurrence import with_halves


class Bidirectional(nn.Bidirectional):
    """`flax.linen.Bidirectional` over two RNNs, Flax's or ours: by default from `[..., T, C]` to `[..., T, H1 + H2]`.

    The call takes what `RNN`'s does, `resets` and `mask` included, with a pair of carries.
    """

    def __call__(
        self, inputs: jax.Array, *, resets: jax.Array | None = None, mask: jax.Array | None = None, **arguments: Any
    ) -> Any:
        view = with_halves(self, (self.forward_rnn, self.backward_rnn), present(resets=resets, mask=mask))
        with accelerating():
            return unwrapped(super(Bidirectional, view).__call__)(inputs, **arguments)
