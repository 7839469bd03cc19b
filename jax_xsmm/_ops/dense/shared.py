"""Dense layers that read one input, as attention's projections and the halves of a gated MLP do.

As one operation they round the input once, and each adds its share to the input's gradient as it computes it.
Their other arrays have the layer's index for a suffix, as in `kernel_0`.
"""

import dataclasses
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import TypeVar

import jax
import jax.numpy as jnp

from jax_xsmm._core.arguments import BFLOAT16, FLOAT32, Arrays, cast, only, present, total
from jax_xsmm._core.native_call import NativeCall, Spec, Specs
from jax_xsmm._core.operation import Names, Operand, Operation
from jax_xsmm._core.passes import apply
from jax_xsmm._ops.dense import spec
from jax_xsmm._ops.dense.native import Dense, as_operation
from jax_xsmm._ops.product.numbered import inner, of_layer, outer

Value = TypeVar("Value")


@dataclasses.dataclass(frozen=True)
class SharedInput(Operation):
    layers: tuple[Dense, ...]
    gates: tuple[int | None, ...]  # For each layer, the earlier one whose result is its gate.

    @property
    def name(self) -> str:
        return "dense"

    @property
    def compute(self) -> object:
        return self.layers[0].compute

    def _each(self, function: Callable[[Dense, int], Mapping[str, Value]]) -> dict[str, Value]:
        found = ((index, function(layer, index)) for index, layer in enumerate(self.layers))
        return {outer(name, index): value for index, own in found for name, value in own.items()}

    def _own(self, values: Mapping[str, Value], index: int) -> dict[str, Value]:
        """One layer's, with any that is its gate."""
        gate = f"y_{self.gates[index]}"
        return of_layer(values, index) | ({"gate": values[gate]} if gate in values else {})

    def _changing(self, names: Iterable[str]) -> Iterator[Names]:
        """For each layer, those of its operands that change with these."""
        changing = dict.fromkeys(names)
        for index in range(len(self.layers)):
            yield (own := tuple(self._own(changing, index)))
            changing |= {f"y_{index}": None} if own else {}

    def declare(self) -> list[Operand]:
        declared = self._each(lambda layer, _: layer.operands)
        return [
            one._replace(name=name, column_axis=None, reused_by=None, optional=True) for name, one in declared.items()
        ]

    def shapes(self, operands: Specs) -> Specs:
        return self._each(lambda layer, _: layer.shapes(operands))

    def work(self, operands: Specs) -> float:
        return sum(layer.work(operands) for layer in self.layers)

    def multiply_adds(self, operands: Specs) -> float:
        return sum(layer.multiply_adds(operands) for layer in self.layers)

    def features(self, operands: Specs) -> Names:
        own = (layer.features(of_layer(operands, index)) for index, layer in enumerate(self.layers))
        return f"{len(self.layers)} on one input", *dict.fromkeys(feature for features in own for feature in features)

    def has_large_kernel(self, operands: Specs) -> bool:
        return any(layer.has_large_kernel(of_layer(operands, index)) for index, layer in enumerate(self.layers))

    def factors(self) -> tuple[str, str]:
        return "x", "kernel_0"

    def joins_rows(self, groups: int, changing: set[str]) -> bool:
        return "x" in changing

    def maps_by_rules(self, changing: set[str]) -> bool:
        """Unless every layer gets a kernel of its own."""
        return not all({"kernel", "dkernel"} & inner(changing, index).keys() for index in range(len(self.layers)))

    def unaffected_by(self, names: set[str]) -> Names:
        still = [index for index, own in enumerate(self._changing(names)) if not own]
        return tuple(outer(name, index) for index in still for name in ("y", "product", "kept"))

    def is_linear_in(self, names: set[str]) -> bool:
        return all(layer.is_linear_in(set(own)) for layer, own in zip(self.layers, self._changing(names)) if own)

    def saves(self, moving: Names) -> Names:
        own = (
            outer(name, index)
            for index, names in enumerate(self._changing(moving))
            if names
            for name in self.layers[index].saves(names)
        )
        return (*own, *(f"y_{gate}" for gate in self.gates if gate is not None))

    def forgets(self) -> Names:
        return tuple(self._each(lambda layer, _: dict.fromkeys(layer.forgets())))

    def recall(self, inputs: Specs) -> Specs:
        return self._each(lambda layer, _: layer.recall(inputs))

    def _in_turn(self, operands: Arrays, outputs: Iterable[str], run: Callable[[int, Arrays, Names], Arrays]) -> Arrays:
        """Runs the layers that these outputs need."""
        wanted, found = set(outputs), dict(operands)
        for index in reversed(range(len(self.layers))):
            wanted |= {f"y_{self.gates[index]}"} if inner(wanted, index) else set()
        for index in range(len(self.layers)):
            if names := tuple(sorted(inner(wanted, index))):
                found |= {
                    outer(name, index): array for name, array in run(index, self._own(found, index), names).items()
                }
        return only(found, *outputs)

    def equations(self, operands: Arrays, outputs: Names) -> Arrays:
        return self._in_turn(operands, outputs, lambda index, own, names: self.layers[index].equations(own, names))

    def tangents(self, kept: Arrays, moving: Arrays, outputs: Names) -> Arrays:
        def push(index: int, own: Arrays, names: Names) -> Arrays:
            return self.layers[index].tangents(self._own(kept, index), own, names) if own else {}

        return self._in_turn(moving, outputs, push)

    def _call_of(self, call: NativeCall, index: int) -> NativeCall:
        swapped = frozenset((own, axis) for name, axis in call.context.swapped for own in inner([name], index))
        return dataclasses.replace(
            call, buffers=self.layers[index].buffers, context=call.context._replace(swapped=swapped)
        )

    def _with_x_rounded(self, arrays: Arrays) -> Arrays:
        return arrays | {"x": cast(arrays["x"], BFLOAT16)} if self.compute == BFLOAT16 else arrays

    def forward(self, call: NativeCall, operands: Arrays, outputs: Specs) -> Arrays:
        def run(index: int, own: Arrays, names: Names) -> Arrays:
            shapes = self.layers[index].shapes({"x": Spec(call.shape(own["x"]), own["x"].dtype)})
            return self.layers[index].forward(self._call_of(call, index), own, only(shapes, "y", *names))

        return self._in_turn(self._with_x_rounded(operands), outputs, run)

    def backward(self, call: NativeCall, arrays: Arrays, wanted: Specs) -> Arrays:
        arrays, found = self._with_x_rounded(arrays), dict[str, jax.Array]()
        results = {name: one._replace(dtype=FLOAT32) if name == "dx" else one for name, one in wanted.items()}
        moving = list(self._changing(name.removeprefix("d") for name in wanted))
        for index, layer in reversed(list(enumerate(self.layers))):
            own, specs, gate = self._own(arrays, index), of_layer(results, index), self.gates[index]
            if gate is not None and moving[gate]:
                specs["dgate"] = Spec(call.shape(own["gate"]), own["gate"].dtype)
            if (dy := total(own.get("dy"), found.get(f"dy_{index}"))) is not None and specs:
                gradients = layer.backward(
                    self._call_of(call, index), own | present(dy=dy, dx_so_far=found.get("dx")), specs
                )
                if gate is not None and "dgate" in gradients:
                    found[f"dy_{gate}"] = total(found.get(f"dy_{gate}"), gradients["dgate"])  # type: ignore[assignment]
                found |= {outer(name, index): array for name, array in gradients.items()}
        return {
            name: cast(found[name], dtype) if name in found else jnp.zeros(call.groups + shape, dtype)
            for name, (shape, dtype) in wanted.items()
        }


def evaluate(layers: Sequence[spec.Layer], gates: Sequence[int | None], optional: bool) -> list[jax.Array]:
    """They have the same matrix `x`, and are computed in the same native type. Those with `gates` have none yet."""
    operations, operands = [], dict[str, jax.Array]()
    for index, (layer, gate) in enumerate(zip(layers, gates)):
        operation, own = as_operation(layer, optional)
        operations.append(dataclasses.replace(operation, epilogue=operation.epilogue + ("gate",) * (gate is not None)))
        operands |= {outer(name, index): array for name, array in own.items()}
    least_work = sum(operation.least_work for operation in operations)
    results = apply(SharedInput(tuple(operations), tuple(gates), least_work=least_work), **operands)
    return [results[f"y_{index}"] for index in range(len(layers))]
