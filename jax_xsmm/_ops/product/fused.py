"""What dense and convolutional layers have in common: a product and its epilogue, as one operation."""

import abc
import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_xsmm._core import activations
from jax_xsmm._core.arguments import FLOAT32, NATIVE_FLOATS, Arrays, Shape, only, present, total
from jax_xsmm._core.native_call import NativeCall, Spec, Specs
from jax_xsmm._core.operation import Names, Operand, Operation, Role, derivative
from jax_xsmm._ops.product.epilogue import LIKE_Y, PER_COLUMN, Epilogue, Steps, like


@dataclasses.dataclass(frozen=True)
class FusedLayer(Operation):
    """`y = epilogue(product of x and kernel)`.

    For derivatives it may save the shifted `product`, and `kept`: what the activation's derivative is a function of.
    The forward pass may be given `panels`. They only repeat the kernel, packed, so derivatives are the kernel's.
    """

    epilogue: Steps  # `Epilogue.steps`.
    compute: np.dtype
    out_dtype: np.dtype
    added: tuple[tuple[str, np.dtype], ...] = dataclasses.field(kw_only=True, repr=False)  # `Epilogue.added`.

    @abc.abstractmethod
    def _y_shape(self, rows: int) -> Shape: ...

    @abc.abstractmethod
    def _product(self, operands: Arrays) -> jax.Array:
        """In float32."""

    @abc.abstractmethod
    def _push_product(self, kept: Arrays, moving: Arrays) -> jax.Array | None:
        """Its tangent. None is 0."""

    @property
    def activation(self) -> activations.Fused:
        return next((step for step in self.epilogue if step not in PER_COLUMN + LIKE_Y), None)

    @staticmethod
    def _declare_epilogue(has_columns: bool) -> list[Operand]:
        roles = dict.fromkeys(LIKE_Y, Role.INPUT) | {"y": Role.RESULT, "product": Role.SAVED, "kept": Role.SAVED}
        return [
            Operand("panels", Role.FLAGS),
            *(Operand(name, Role.INPUT, column_axis=0 if has_columns else None) for name in PER_COLUMN),
            *(Operand(name, role, 0, column_axis=1 if has_columns else None) for name, role in roles.items()),
        ]

    def shapes(self, operands: Specs) -> Specs:
        shape = self._y_shape(operands["x"].shape[0])
        return {"y": Spec(shape, self.out_dtype), "product": Spec(shape, FLOAT32), "kept": Spec(shape, FLOAT32)}

    def features(self, operands: Specs) -> Names:
        return *map(str, self.epilogue), *["packed once"] * ("panels" in operands)

    def factors(self) -> tuple[str, str]:
        return "x", "kernel"

    def is_linear_in(self, names: set[str]) -> bool:
        if "gate" in names:
            return names == {"gate"}
        return (
            self.activation is None
            and len(names - {"shift", "bias", "residual"}) <= 1
            and not {"shift", "scale"} <= names
        )

    def joins_rows(self, groups: int, changing: set[str]) -> bool:
        return not self._shares_product(changing)

    def maps_by_rules(self, changing: set[str]) -> bool:
        return self._shares_product(changing)

    @staticmethod
    def _shares_product(changing: set[str]) -> bool:
        """Whether members differ only in their epilogues, so that the product should be made once."""
        return bool(changing & {*PER_COLUMN, *LIKE_Y}) and not any(
            one in ("x", "x_scale") or "kernel" in one for one in changing
        )

    def saves(self, moving: Names) -> Names:
        return ("product",) * ("scale" in moving) + (self._kept,) * (self.activation is not None or "gate" in moving)

    def forgets(self) -> Names:
        return tuple(dict(self.added))

    def recall(self, inputs: Specs) -> Specs:
        shape = self._y_shape(inputs["x"].shape[0])
        return {name: Spec(shape if name in LIKE_Y else shape[-1:], dtype) for name, dtype in self.added}

    @property
    def _kept(self) -> str:
        """The output gives the derivative, unless that needs the input or the digits that rounding or a gate took."""
        exact = not activations.keeps_input(self.activation) and self.out_dtype == FLOAT32
        return "y" if "gate" not in self.epilogue and (exact or self.activation == "relu") else "kept"

    def _outputs(
        self, product: jax.Array | None, z: jax.Array | None, value: jax.Array | None, y: jax.Array | None
    ) -> Arrays:
        kept = z if activations.keeps_input(self.activation) else value
        return present(y=None if y is None else y.astype(self.out_dtype), product=product, kept=kept)

    def equations(self, operands: Arrays, outputs: Names) -> Arrays:
        return self._outputs(*Epilogue(operands, self.activation).stages(self._product(operands)))

    def tangents(self, kept: Arrays, moving: Arrays, outputs: Names) -> Arrays:
        y = jax.ShapeDtypeStruct(self._y_shape(kept["x"].shape[0]), FLOAT32)
        own, down = like(y, kept), like(y, moving)
        dproduct = total(
            self._push_product(kept, moving), jnp.broadcast_to(down["shift"], y.shape) if "shift" in down else None
        )
        dz = total(
            dproduct * own["scale"] if dproduct is not None and "scale" in own else dproduct,
            kept["product"] * down["scale"] if "scale" in down else None,
            down.get("bias"),
            down.get("residual"),
        )
        dvalue = dy = dz = None if dz is None else jnp.broadcast_to(dz, y.shape)
        if dz is not None and self.activation:
            dvalue = dy = activations.push(self.activation, kept[self._kept], dz)
        if dvalue is not None and "gate" in own:
            dy = dvalue * own["gate"]
        if "gate" in down:
            is_input = activations.keeps_input(self.activation)
            dy = total(dy, activations.activate(self.activation if is_input else None, kept["kept"]) * down["gate"])
        return self._outputs(dproduct, dz, dvalue, dy)

    # What follows is for the native calls.

    @property
    def _attributes(self) -> dict[str, Any]:
        return {**activations.attributes(self.activation), "compute": NATIVE_FLOATS.index(self.compute)}

    @property
    def _changes_gradient(self) -> bool:
        """Whether the product's cotangent is another than y's."""
        return not {"bias", "residual"}.issuperset(self.epilogue)

    @staticmethod
    def _with_float32_columns(operands: Arrays) -> Arrays:
        return operands | {name: array.astype(FLOAT32) for name, array in only(operands, *PER_COLUMN).items()}

    def _backward_buffers(self, arrays: Arrays, wanted: Specs) -> tuple[Arrays, dict[str, Spec]]:
        """The operands and the results that the epilogue adds to a native backward pass."""
        operands = self._with_float32_columns(only(arrays, "dy", "scale", "gate"))
        if self.activation or "dgate" in wanted:
            operands["kept"] = arrays[self._kept]
        if "dscale" in wanted:
            operands["product"] = arrays["product"]
        columns = only(wanted, "dscale", "dbias") | ({"dbias": wanted["dshift"]} if "dshift" in wanted else {})
        results = {name: Spec(one.shape, FLOAT32) for name, one in columns.items()}
        if self.activation or "gate" in self.epilogue:  # Else the residual's gradient is dy itself.
            results |= only(wanted, "dresidual", "dgate")
        return operands, results

    @staticmethod
    def _epilogue_gradients(call: NativeCall, arrays: Arrays, written: Arrays, wanted: Specs) -> Arrays:
        given = {"dresidual": jnp.broadcast_to(arrays["dy"], call.groups + call.shape(arrays["dy"]))} | written
        if "dshift" in wanted:
            given["dshift"] = written["dbias"] * arrays["scale"].astype(FLOAT32)
        own = only(wanted, *map(derivative, PER_COLUMN + LIKE_Y))
        return {name: given[name].astype(dtype) for name, (_, dtype) in own.items()}
