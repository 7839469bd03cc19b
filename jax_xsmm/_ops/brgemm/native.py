"""The product and its epilogue as an operation: one native call."""

import dataclasses
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

from jax_xsmm._core import activations
from jax_xsmm._core.arguments import FLOAT32, Arrays, cast, native_operand, native_result, only, present, total
from jax_xsmm._core.fallback import on_reference, reason_to_fall_back
from jax_xsmm._core.native_call import NativeCall, Spec, Specs
from jax_xsmm._core.operation import Names, Operand, Operation, Role, operands_of
from jax_xsmm._core.passes import apply
from jax_xsmm._core.public import public_function
from jax_xsmm._core.sharding import vary_together
from jax_xsmm._ops.brgemm import equations, spec
from jax_xsmm._ops.product.native import Product, product_work

_BINARY_CODES: dict[str | None, int] = {name: code for code, name in enumerate(spec.BINARY_OPS, 64)}


@dataclasses.dataclass(frozen=True)
class Brgemm(Operation):
    post_ops: tuple[str | None, ...]
    out_dtype: np.dtype
    tall: Names = ()  # The post-ops' operands that have a row for each of a's.

    @property
    def name(self) -> str:
        return "brgemm"

    @property
    def post_operands(self) -> dict[str, str | None]:
        return {f"post_op_{index}": op for index, op in enumerate(self.post_ops) if op in spec.BINARY_OPS}

    def declare(self) -> list[Operand]:
        return [
            Operand("a", Role.INPUT, row_axis=1),
            Operand("c", Role.INPUT, row_axis=0),
            *operands_of(Role.INPUT, "b", "alpha", "beta", "bias", "scale", "out_zero_point"),
            *operands_of(Role.FLAGS, "a_zero_point", "b_zero_point"),
            *(Operand(name, Role.INPUT, 0 if name in self.tall else None) for name in self.post_operands),
            Operand("exact_out_zero_point", Role.INTERNAL),
            Operand("y", Role.RESULT, row_axis=0),
            Operand("sums", Role.SAVED, row_axis=0),
        ]

    def shapes(self, operands: Specs) -> Specs:
        shape = operands["a"].shape[1], operands["b"].shape[2]
        return {"y": Spec(shape, self.out_dtype), "sums": Spec(shape, FLOAT32)}

    def work(self, operands: Specs) -> float:
        (batch, rows, depth), columns = operands["a"].shape, operands["b"].shape[2]
        return product_work(rows, batch * depth, columns)

    def multiply_adds(self, operands: Specs) -> float:
        return math.prod(operands["a"].shape) * operands["b"].shape[2]

    def features(self, operands: Specs) -> Names:
        return tuple(filter(None, self.post_ops))

    def speedup(self, operands: Specs) -> float:
        return 4 if operands["a"].dtype.itemsize == 1 else 1

    def joins_rows(self, groups: int, changing: set[str]) -> bool:
        """Joining copies `a`, and with groups `y` too. A user who maps blocks has laid them out to avoid that."""
        return groups == 0

    def factors(self) -> tuple[str, str]:
        return "a", "b"

    def is_linear_in(self, names: set[str]) -> bool:
        return set(self.post_ops) <= {None, "add", "mul"} and names - {"c", "bias"} in (set(), {"a"}, {"b"})

    def saves(self, moving: Names) -> Names:
        """The sums matter to a linear epilogue only as the gradient of what multiplies them."""
        factors = {"alpha", "scale", *(name for name, op in self.post_operands.items() if op == "mul")}
        return () if self.is_linear_in(set()) and not factors & set(moving) else ("sums",)

    def _product(self, arrays: Arrays) -> spec.Product:
        return spec.Product(arrays, self.post_ops, self.out_dtype)

    def equations(self, operands: Arrays, outputs: Names) -> Arrays:
        if "sums" not in outputs:
            return {"y": equations.evaluate(self._product(operands))}
        sums = equations.sums_of(operands, FLOAT32)
        return {"y": equations.epilogue(self._product(operands), sums), "sums": sums}

    def forward(self, call: NativeCall, operands: Arrays, outputs: Specs) -> Arrays:
        operands = dict(operands)
        if "out_zero_point" in operands and self._product(operands).exact:
            operands["exact_out_zero_point"] = operands.pop("out_zero_point")
        elif "out_zero_point" in operands:
            operands["out_zero_point"] = operands["out_zero_point"].astype(FLOAT32)
        codes = tuple(_BINARY_CODES.get(name) or activations.code(name) for name in self.post_ops)
        return call("brgemm", operands, outputs, post_ops=codes, **activations.constants(*self.post_ops))

    def _epilogue(self, kept: Arrays, names: Names) -> tuple[Callable[[Arrays], jax.Array], Arrays]:
        """`y` as a function of those of these arrays that the epilogue reads, and the point to take it at."""
        zeros = vary_together([jnp.zeros((kept["a"].shape[1], kept["b"].shape[2]), FLOAT32), kept["a"]])[0]
        arrays = {"sums": zeros} | kept

        def function(point: Arrays) -> jax.Array:
            return equations.epilogue(self._product(arrays | point), (arrays | point)["sums"])

        return function, {name: arrays[name] for name in names if name not in ("a", "b")}

    def tangents(self, kept: Arrays, moving: Arrays, outputs: Names) -> Arrays:
        factors = only(kept, "a", "b")
        terms = [apply(Brgemm((), FLOAT32), **factors | {name: moving[name]})["y"] for name in only(moving, *factors)]
        dsums = present(sums=total(*terms))
        function, point = self._epilogue(kept, (*moving, *dsums))
        return {"y": jax.jvp(function, [point], [only(moving | dsums, *point)])[1]} | dsums

    def gradients(self, kept: Arrays, cotangents: Arrays, wanted: Names) -> Arrays:
        function, point = self._epilogue(kept, (*wanted, "sums"))
        gradients = jax.vjp(function, point)[1](cotangents["y"])[0] if "y" in cotangents else {}
        dsums, compute = total(gradients.get("sums"), cotangents.get("sums")), jnp.result_type(kept["a"], kept["b"])

        def of_factors(a: jax.Array, b: jax.Array) -> Arrays:
            arrays = present(x=a, kernel=b, y=dsums)
            roles = {name: role for name, role in (("a", "x"), ("b", "kernel")) if name in wanted}
            return {name: Product(role, compute, out_dtype=kept[name].dtype)(**arrays) for name, role in roles.items()}

        return gradients | jax.vmap(of_factors)(kept["a"], kept["b"])


def evaluate(product: spec.Product) -> jax.Array:
    arrays = dict(product.arrays)
    if not product.integer:
        compute = jnp.result_type(arrays["a"], arrays["b"])
        if reason := reason_to_fall_back(compute):
            return on_reference("brgemm", equations.evaluate, product, reason)
        for name in ("a", "b"):
            arrays[name] = native_operand(arrays[name], compute)
            if f"{name}_zero_point" in arrays:
                arrays[name] -= arrays.pop(f"{name}_zero_point")[None]
    written = product.out_dtype if product.out_dtype in spec.INTEGER_RESULTS else native_result(product.out_dtype)
    operation = Brgemm(product.post_ops, written)
    tall = tuple(name for name in operation.post_operands if arrays[name].shape[0] == arrays["a"].shape[1])
    return cast(apply(dataclasses.replace(operation, tall=tall), **arrays)["y"], product.out_dtype)


brgemm = public_function(spec.Functions(evaluate).brgemm)
