"""What follows a layer's product: `activation((product + shift) * scale + bias + residual) * gate`.

Each step is optional, but a shift needs a scale. Folded into the bias, it would be NaN at an infinite scale.
"""

import dataclasses
from collections.abc import Callable

import jax
import numpy as np

from jax_xsmm._core import activations
from jax_xsmm._core.arguments import FLOAT32, Arrays, native_operand, static, total
from jax_xsmm._core.piecewise import Piecewise

PER_COLUMN = "shift", "scale", "bias"
LIKE_Y = "residual", "gate"

Steps = tuple[str | Piecewise, ...]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Epilogue:
    arrays: Arrays  # Those of the five that there are.
    activation: activations.Fused = static()

    @property
    def steps(self) -> Steps:
        """Their names, in order, such as `("bias", "relu")`."""
        present = {*self.arrays, self.activation}
        return tuple(name for name in (*PER_COLUMN, "residual", self.activation, "gate") if name and name in present)

    @property
    def added(self) -> tuple[tuple[str, np.dtype], ...]:
        """The names and types of the arrays that are only added, which no derivative reads."""
        return tuple((name, self.arrays[name].dtype) for name in ("shift", "bias", "residual") if name in self.arrays)

    def stages(self, product: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array, jax.Array]:
        """The shifted product, the activation's input, its value, and the result, all in the product's type."""
        own = like(product, self.arrays)
        product = product + own["shift"] if "shift" in own else product
        z = total(product * own["scale"] if "scale" in own else product, own.get("bias"), own.get("residual"))
        assert z is not None
        value = activations.activate(self.activation, z)
        return product, z, value, value * own["gate"] if "gate" in own else value

    def __call__(self, product: jax.Array) -> jax.Array:
        return self.stages(product)[-1]

    def reshaped(self, reshape: Callable[[jax.Array], jax.Array]) -> "Epilogue":
        """For a product that is reshaped like this, and keeps its columns."""
        arrays = {name: reshape(array) if name in LIKE_Y else array for name, array in self.arrays.items()}
        return Epilogue(arrays, self.activation)

    def in_native_types(self) -> "Epilogue":
        return Epilogue({name: native_operand(array, FLOAT32) for name, array in self.arrays.items()}, self.activation)


def like(product: jax.Array | jax.ShapeDtypeStruct, arrays: Arrays) -> Arrays:
    """Those of the arrays that belong to an epilogue, with the product's type and rank."""
    names = [name for name in PER_COLUMN + LIKE_Y if name in arrays]
    return {name: jax.lax.broadcast_to_rank(arrays[name].astype(product.dtype), product.ndim) for name in names}
