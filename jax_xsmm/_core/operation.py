"""What an operation tells the core about itself."""

import abc
import dataclasses
import enum
import functools
from collections.abc import Iterable
from typing import ClassVar, NamedTuple

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive

from jax_xsmm._core.arguments import Arrays
from jax_xsmm._core.native_call import Buffer, NativeCall, Spec, Specs
from jax_xsmm._core.sharding import vary_together

Names = tuple[str, ...]

# Below this, XLA's own code ends before a foreign call has started, and fuses with its neighbours too.
LEAST_WORK = 1 << 17


class Role(enum.Enum):
    INPUT = enum.auto()
    FLAGS = enum.auto()  # An input that has no derivative.
    RESULT = enum.auto()
    SAVED = enum.auto()  # Written by the forward pass only for the sake of derivatives.
    INTERNAL = enum.auto()  # Passed only between the native calls of one pass.


class Operand(NamedTuple):
    """One of an operation's arrays. Its gradient or tangent goes by the name that `derivative` gives."""

    name: str
    role: Role
    row_axis: int | None = None  # Rows are independent examples, of which there may as well be more.
    reused_by: str | None = None  # A result that may be written over it.
    column_axis: int | None = None  # Columns are independent too, but each has weights of its own.
    optional: bool = False  # Whether the kernels can leave this result out.


def derivative(name: str) -> str:
    return f"d{name}"


def operands_of(role: Role, *names: str, row_axis: int | None = None) -> list[Operand]:
    return [Operand(name, role, row_axis) for name in names]


def zeros_among(spec: Spec, others: Arrays) -> jax.Array:
    """Zeros that vary over the same `shard_map` axes as the others."""
    return vary_together([jnp.zeros(*spec), *others.values()])[0]


@dataclasses.dataclass(frozen=True)
class Operation(abc.ABC):
    """A function from named arrays to named arrays. Its options are the fields of a frozen dataclass.

    In `forward` and `backward` every array starts with the call's group axes. Nothing else sees them.
    """

    PRODUCT: ClassVar[Primitive] = jax.lax.dot_general_p  # What plain JAX multiplies its `factors` with.
    RECOMPUTES: ClassVar[bool] = False  # Whether the backward kernel must find the bits that the forward one did.
    IS_COMPOSITE: ClassVar[bool] = False  # Whether derivatives are those of the operations that its equations call.

    least_work: float = dataclasses.field(default=LEAST_WORK, kw_only=True, repr=False)  # That runs on the kernels.

    @property
    @abc.abstractmethod
    def name(self) -> str: ...

    @abc.abstractmethod
    def declare(self) -> Iterable[Operand]: ...

    @abc.abstractmethod
    def shapes(self, operands: Specs) -> Specs:
        """Of the results, and of all that can be saved."""

    @abc.abstractmethod
    def work(self, operands: Specs) -> float:
        """What the forward pass costs XLA, in multiply-adds or work that takes as long."""

    def speedup(self, operands: Specs) -> float:
        """About how many times faster the kernels are."""
        return 1

    def multiply_adds(self, operands: Specs) -> float:
        """Of the forward pass's products, as plain JAX would make them. Only `explain` asks this and the next two."""
        return 0

    def derivative_cost(self, moving: Names) -> float:
        """The multiply-adds of a derivative in these operands, over those of the forward pass."""
        factors = self.factors()
        return 2 if factors is None or factors[0] in moving and len(moving) > 1 else 1

    def features(self, operands: Specs) -> Names:
        """Its variant, and what is fused into it."""
        return ()

    @abc.abstractmethod
    def equations(self, operands: Arrays, outputs: Names) -> Arrays:
        """At least these outputs, in plain JAX and other operations. What is saved is what `forward` would save."""

    @abc.abstractmethod
    def forward(self, call: NativeCall, operands: Arrays, outputs: Specs) -> Arrays: ...

    def saves(self, moving: Names) -> Names:
        """The outputs that derivatives in these operands read."""
        return ()

    def forgets(self) -> Names:
        """The operands that derivatives do not read."""
        return ()

    def recall(self, inputs: Specs) -> Specs:
        """The specs of the forgotten operands, from those of what a derivative is given."""
        return {}

    def tangents(self, kept: Arrays, moving: Arrays, outputs: Names) -> Arrays:
        """The tangents of these outputs, bar those that are 0, from those of some operands.

        It may use other operations. It is differentiated in turn, so it must be a true function of all that it reads.
        """
        operands = {name: array for name, array in kept.items() if self.operands[name].role in INPUTS}
        point = {name: operands[name] for name in moving}
        return jax.jvp(lambda point: self.equations(operands | point, outputs), [point], [moving])[1]

    def gradients(self, kept: Arrays, cotangents: Arrays, wanted: Names) -> Arrays:
        """The transpose of `tangents`."""

        def push(moving: Arrays) -> Arrays:
            pushed = self.tangents(kept, moving, tuple(cotangents))
            return {name: pushed.get(name, jnp.zeros_like(array)) for name, array in cotangents.items()}

        given = kept | {derivative(name): array for name, array in cotangents.items()}
        recalled = self.recall({name: Spec(array.shape, array.dtype) for name, array in given.items()})
        like = {name: kept[name] if name in kept else zeros_among(recalled[name], given) for name in wanted}
        return jax.linear_transpose(push, like)(cotangents)[0]

    def has_backward_kernel(self, wanted: Names) -> bool:
        """For the gradients of these operands. If not, `gradients` is the backward pass."""
        return type(self).backward is not Operation.backward

    def backward(self, call: NativeCall, arrays: Arrays, wanted: Specs) -> Arrays:
        """The wanted gradients from what was kept and the results' cotangents, all named by `derivative`."""
        raise NotImplementedError

    def joins_rows(self, groups: int, changing: set[str]) -> bool:
        """Whether an axis along which these buffers change may join the rows of a call with this many group axes."""
        return True

    def maps_by_rules(self, changing: set[str]) -> bool:
        """Whether a `vmap` that changes these buffers, and cannot join the rows, does better on its parts."""
        return False

    def side_by_side(self, count: int, operands: Specs) -> "Operation | None":
        """The operation with the columns of this many members, if that does better than a group for each."""
        return None

    def factors(self) -> tuple[str, str] | None:
        """The operands of the product that a `checkpoint` policy takes it for."""
        return None

    def is_linear_in(self, names: set[str]) -> bool:
        """Whether it may be transposed in these operands together."""
        return False

    def unaffected_by(self, names: set[str]) -> Names:
        """The outputs that depend on none of these operands."""
        return ()

    def has_large_kernel(self, operands: Specs) -> bool:
        """Whether it multiplies by a plain matrix that is larger than its input and its output together."""
        return False

    @functools.cached_property
    def operands(self) -> dict[str, Operand]:
        return {operand.name: operand for operand in self.declare()}

    @functools.cached_property
    def buffers(self) -> dict[str, Buffer]:
        """Each operand, and the derivative of each."""
        own = {name: Buffer(one.row_axis, one.column_axis, one.reused_by) for name, one in self.operands.items()}
        return {derivative(name): one._replace(reused_by=None) for name, one in own.items()} | own


INPUTS = (Role.INPUT, Role.FLAGS)
