"""The layer as an operation: one native call each way."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp

from jax_xsmm._core.arguments import (
    FLOAT32,
    NATIVE_FLOATS,
    Arrays,
    Shape,
    cast,
    native_operand,
    native_result,
    only,
    present,
    total,
)
from jax_xsmm._core.fallback import on_reference, reason_to_fall_back
from jax_xsmm._core.native_call import NativeCall, Spec, Specs
from jax_xsmm._core.operation import Names, Operand, Operation, Role, zeros_among
from jax_xsmm._core.passes import apply
from jax_xsmm._core.public import public_function
from jax_xsmm._ops.conv import equations, spec
from jax_xsmm._ops.product.bilinear import Bilinear
from jax_xsmm._ops.product.equations import rounded
from jax_xsmm._ops.product.fused import FusedLayer

# With fewer outputs than this for each channel, products are too narrow, and it pays to repeat the channels instead.
_LEAST_MULTIPLIER = 16


@dataclasses.dataclass(frozen=True)
class _Sliding(Operation):
    PRODUCT = jax.lax.conv_general_dilated_p

    filter: spec.Filter
    # XLA's convolutions are calls too, and inside a loop their gradients are very slow at any size.
    least_work: float = dataclasses.field(default=0, kw_only=True, repr=False)

    def _batch(self, operands: Specs | Arrays) -> int:
        return operands["x" if "x" in operands else "y"].shape[0]

    def _over_outputs(self, operands: Specs, extra_taps: int) -> float:
        filter, volume = self.filter, self.filter.geometry.volume
        taps = volume("window") * (filter.inputs // filter.groups) / volume("input_dilation")
        return self._batch(operands) * volume("outputs") * (taps + extra_taps) * filter.outputs

    def work(self, operands: Specs) -> float:
        return self._over_outputs(operands, 4)

    def multiply_adds(self, operands: Specs) -> float:
        return self._over_outputs(operands, 0)

    def features(self, operands: Specs) -> Names:
        filter = self.filter
        kind = "" if filter.groups == 1 else " depthwise" if filter.groups == filter.inputs else " grouped"
        return "x".join(map(str, filter.geometry.each("window"))) + kind, *super().features(operands)

    def _slide(self, call: NativeCall, which: str, operands: Arrays, results: Specs, **codes: Any) -> Arrays:
        filter = self.filter
        options = {"geometry": filter.geometry.attribute, "feature_groups": filter.groups, "exact": int(filter.exact)}
        return call(f"conv_{which}", operands, results, **options, **codes)


@dataclasses.dataclass(frozen=True)
class Convolution(_Sliding, Bilinear):
    """A bare convolution, or one of its gradients."""

    @property
    def name(self) -> str:
        return "convolution"

    def shapes(self, operands: Specs) -> Specs:
        return {self.result: Spec(self.filter.shapes(self._batch(operands))[self.result], self.out_dtype)}

    def equations(self, operands: Arrays, outputs: Names) -> Arrays:
        def convolve(factors: Arrays) -> jax.Array:
            return equations.convolve(self.filter, factors["x"], factors["kernel"], self.compute)

        if self.result == "y":
            return {"y": convolve(operands).astype(self.out_dtype)}
        point = zeros_among(Spec(self.filter.shapes(self._batch(operands))[self.result], FLOAT32), operands)
        _, pull = jax.vjp(lambda factor: convolve(operands | {self.result: factor}), point)
        return {self.result: pull(rounded(operands["y"], self.compute))[0].astype(self.out_dtype)}

    def forward(self, call: NativeCall, operands: Arrays, outputs: Specs) -> Arrays:
        which, given, results = self.as_layer_pass(operands, outputs)
        codes = {"activation": 0, "compute": NATIVE_FLOATS.index(self.compute)}
        (array,) = self._slide(call, which, given, results, **codes).values()
        return {self.result: array}


@dataclasses.dataclass(frozen=True)
class Conv(_Sliding, FusedLayer):
    @property
    def name(self) -> str:
        return "conv"

    def declare(self) -> list[Operand]:
        return [
            Operand("x", Role.INPUT, row_axis=0),
            Operand("x_scale", Role.INPUT, row_axis=0),
            Operand("kernel", Role.INPUT),
            Operand("packed_kernel", Role.INTERNAL),
            *self._declare_epilogue(has_columns=False),
            Operand("z", Role.INTERNAL, row_axis=0),  # The product, whose gradient both of the others read.
        ]

    def _y_shape(self, rows: int) -> Shape:
        return self.filter.shapes(rows)["y"]

    @property
    def _bare(self) -> Convolution:
        return Convolution("y", self.compute, self.filter)

    def features(self, operands: Specs) -> Names:
        window, *others = super().features(operands)
        return window, *["scaled input"] * ("x_scale" in operands), *others

    def _scaled(self, x: jax.Array, x_scale: jax.Array | None) -> jax.Array:
        return equations.scaled(x, x_scale, len(self.filter.geometry))

    def _product(self, operands: Arrays) -> jax.Array:
        return self._bare(x=self._scaled(operands["x"], operands.get("x_scale")), kernel=operands["kernel"])

    def _push_product(self, kept: Arrays, moving: Arrays) -> jax.Array | None:
        dx = total(
            self._scaled(moving["x"], kept.get("x_scale")) if "x" in moving else None,
            self._scaled(kept["x"], moving["x_scale"]) if "x_scale" in moving else None,
        )
        point = kept | {"x": self._scaled(kept["x"], kept.get("x_scale"))}
        factors = present(x=dx, kernel=moving.get("kernel"))
        return self._bare.tangents(point, factors, ("y",))["y"] if factors else None

    def forward(self, call: NativeCall, operands: Arrays, outputs: Specs) -> Arrays:
        operands = {"packed_kernel" if name == "panels" else name: array for name, array in operands.items()}
        return self._slide(call, "forward", self._with_float32_columns(operands), outputs, **self._attributes)

    def backward(self, call: NativeCall, arrays: Arrays, wanted: Specs) -> Arrays:
        if "x_scale" not in arrays:
            return self._backward(call, arrays, wanted)
        x, x_scale, space = arrays["x"], arrays["x_scale"], tuple(range(-len(self.filter.geometry) - 1, -1))
        own = {**wanted, "dx": Spec(call.shape(x), FLOAT32)} if "dx_scale" in wanted else wanted
        gradients = self._backward(call, arrays | {"x": self._scaled(x, x_scale)}, own)
        if (dx := gradients.get("dx")) is not None:
            gradients |= {"dx": self._scaled(dx, x_scale), "dx_scale": (dx * x).sum(space)}
        return gradients

    def _backward(self, call: NativeCall, arrays: Arrays, wanted: Specs) -> Arrays:
        operands, results = self._backward_buffers(arrays, wanted)
        results = (factors := only(wanted, "dx", "dkernel")) | results
        if factors and self._changes_gradient:
            results["dz"] = dz = Spec(call.shape(arrays["dy"]), self.compute)
            # Without a scale, the two gradients are one array.
            if "scale" not in self.epilogue and results.get("dresidual") == dz:
                del results["dresidual"]
        if "dkernel" in wanted:
            operands["x"] = arrays["x"]
        if "dx" in wanted:
            operands["kernel"] = arrays["kernel"]
        written = self._slide(call, "backward", operands, results, **self._attributes) if results else {}
        if "dz" in written and "scale" not in self.epilogue:
            written.setdefault("dresidual", written["dz"])
        return only(written, *factors) | self._epilogue_gradients(call, arrays, written, wanted)


def one_input_each(x: jax.Array, filter: spec.Filter) -> tuple[jax.Array, spec.Filter]:
    """A depthwise layer with a multiplier, as one without."""
    if filter.groups == filter.inputs > 1 and filter.inputs < filter.outputs < _LEAST_MULTIPLIER * filter.inputs:
        # In float32, so that the copies' gradients are rounded only after they are added up.
        x = jnp.repeat(x.astype(FLOAT32), filter.outputs // filter.inputs, axis=-1)
        return x, filter._replace(groups=filter.outputs, inputs=filter.outputs)
    return x, filter


def as_operation(layer: spec.Layer) -> tuple[Conv, Arrays]:
    """With all its operands but `x`."""
    epilogue = layer.epilogue.in_native_types()
    operation = Conv(epilogue.steps, layer.compute, native_result(layer.out_dtype), layer.filter, added=epilogue.added)
    kernel = native_operand(layer.kernel, layer.compute)
    return operation, present(kernel=kernel, panels=layer.panels, x_scale=layer.x_scale) | epilogue.arrays


def evaluate(x: jax.Array, layer: spec.Layer) -> jax.Array:
    if reason := reason_to_fall_back(layer.compute, multiplies=False) or layer.filter.geometry.reason_to_fall_back:
        return on_reference("conv", lambda operands: equations.evaluate(*operands), (x, layer), reason)
    x, filter = one_input_each(native_operand(x, layer.compute), layer.filter)
    operation, operands = as_operation(dataclasses.replace(layer, filter=filter))
    return cast(apply(operation, x=x, **operands)["y"], layer.out_dtype)


conv = public_function(spec.Functions(evaluate).conv)
