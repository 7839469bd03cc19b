"""Attention as an operation: one native call each way."""

import dataclasses
import functools
import math

import jax

from jax_xsmm._core.arguments import FLOAT32, NATIVE_FLOATS, Arrays, cast, native_operand, native_result
from jax_xsmm._core.fallback import on_reference, reason_to_fall_back
from jax_xsmm._core.native_call import NativeCall, Spec, Specs
from jax_xsmm._core.operation import Names, Operand, Operation, Role, operands_of
from jax_xsmm._core.passes import apply
from jax_xsmm._core.public import public_function
from jax_xsmm._ops.attention import equations, spec
from jax_xsmm._ops.attention.spec import HEADS, Scoring

_WORK_PER_SCORE = 128  # XLA takes the softmax in many passes.
_TABLES = {"bias": Role.INPUT, "bounds": Role.FLAGS, "mask": Role.FLAGS, "keep": Role.FLAGS}
# Those that lie alike, in the order of their bits in the attribute `heads_first`.
_LAYOUTS = ("query", "dquery"), ("key", "dkey"), ("value", "dvalue", "y", "unrounded"), ("dy",)


@dataclasses.dataclass(frozen=True)
class Attention(Operation):
    RECOMPUTES = True

    scoring: Scoring
    own_tables: Names  # Those that each example has its own of. The others have one for all.

    @property
    def name(self) -> str:
        return "attention"

    @property
    def compute(self) -> object:
        return self.scoring.compute

    def declare(self) -> list[Operand]:
        return [
            *operands_of(Role.INPUT, *HEADS, row_axis=0),
            *(Operand(name, role, 0 if name in self.own_tables else None) for name, role in _TABLES.items()),
            Operand("y", Role.RESULT, row_axis=0),
            *operands_of(Role.SAVED, "unrounded", "softmax", row_axis=0),
        ]

    def shapes(self, operands: Specs) -> Specs:
        examples, queries, heads, _ = operands["query"].shape
        shape = examples, queries, heads, operands["value"].shape[-1]
        return {
            "y": Spec(shape, self.scoring.out_dtype),
            "unrounded": Spec(shape, FLOAT32),
            "softmax": Spec((examples, heads, queries, 2), FLOAT32),
        }

    def work(self, operands: Specs) -> float:
        (*rows, depth), (_, keys, _, width) = operands["query"].shape, operands["value"].shape
        return math.prod(rows) * keys * (depth + width + _WORK_PER_SCORE)

    def multiply_adds(self, operands: Specs) -> float:
        (*rows, depth), (_, keys, _, width) = operands["query"].shape, operands["value"].shape
        return math.prod(rows) * keys * (depth + width)

    def features(self, operands: Specs) -> Names:
        words = {"bias": "bias", "bounds": "mask by position", "mask": "mask", "keep": "dropout"}
        return tuple(word for name, word in words.items() if name in operands)

    def speedup(self, operands: Specs) -> float:
        return 2

    def joins_rows(self, groups: int, changing: set[str]) -> bool:
        """What the members share would be copied for each."""
        return {*HEADS, *self.own_tables} <= changing

    def saves(self, moving: Names) -> Names:
        return "y" if self.scoring.out_dtype == FLOAT32 else "unrounded", "softmax"

    def is_linear_in(self, names: set[str]) -> bool:
        return names == {"value"}

    def equations(self, operands: Arrays, outputs: Names) -> Arrays:
        return equations.run(self.scoring, operands)

    def _call(self, call: NativeCall, target: str, operands: Arrays, results: Specs) -> Arrays:
        """Reads heads where they lie. XLA cancels each transposition here with the caller's."""
        first = [(own, -3) in call.context.swapped for own, *_ in _LAYOUTS]
        swapped = {name for names, is_first in zip(_LAYOUTS, first) if is_first for name in names}

        def laid(arrays: Arrays) -> Arrays:
            return {name: array.swapaxes(-3, -2) if name in swapped else array for name, array in arrays.items()}

        specs = {
            name: Spec((shape[0], shape[2], shape[1], shape[3]) if name in swapped else shape, dtype)
            for name, (shape, dtype) in results.items()
        }
        options = {name: getattr(self.scoring, name) for name in ("scale", "fill", "shutting", "drops_shut", "gain")}
        layout, compute = sum(flag << bit for bit, flag in enumerate(first)), NATIVE_FLOATS.index(self.scoring.compute)
        return laid(call(target, laid(operands), specs, heads_first=layout, compute=compute, **options))

    def forward(self, call: NativeCall, operands: Arrays, outputs: Specs) -> Arrays:
        return self._call(call, "attention_forward", operands, outputs)

    def backward(self, call: NativeCall, arrays: Arrays, wanted: Specs) -> Arrays:
        results = {name: one._replace(dtype=FLOAT32) if name == "dbias" else one for name, one in wanted.items()}
        operands = {"y" if name == "unrounded" else name: array for name, array in arrays.items()}
        gradients = self._call(call, "attention_backward", operands, results)
        return {name: cast(gradients[name], dtype) for name, (_, dtype) in wanted.items()}


def evaluate(scoring: Scoring, arrays: Arrays) -> jax.Array:
    if reason := reason_to_fall_back(scoring.compute):
        return on_reference("attention", functools.partial(equations.evaluate, scoring), arrays, reason)
    types = dict.fromkeys(HEADS, scoring.compute) | {"bias": FLOAT32}
    operands = {name: native_operand(array, types[name]) if name in types else array for name, array in arrays.items()}
    own = tuple(name for name in _TABLES if name in arrays and arrays[name].shape[0] != 1)
    operation = Attention(dataclasses.replace(scoring, out_dtype=native_result(scoring.out_dtype)), own)
    return cast(apply(operation, **operands)["y"], scoring.out_dtype)


dot_product_attention = public_function(spec.Functions(evaluate).dot_product_attention)
