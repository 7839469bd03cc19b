"""Threefry as an operation. For a CPU, JAX writes its rounds as a loop over whole arrays."""

import dataclasses
import math

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.random import threefry2x32_p

from jax_xsmm._core.arguments import Arrays, Shape
from jax_xsmm._core.native_call import NativeCall, Spec, Specs
from jax_xsmm._core.operation import Names, Operand, Operation, Role
from jax_xsmm._core.passes import apply

_WORK_PER_WORD = 512
_MOST_PARTS, _LEAST_PART = 64, 256  # That a key's words are cut into, so that devices can share them.


@dataclasses.dataclass(frozen=True)
class RandomBits(Operation):
    """A row of `seeds` is a key and a first counter. `halves` is JAX's older way to lay out the counters."""

    words: int
    halves: bool

    @property
    def name(self) -> str:
        return "random_bits"

    def declare(self) -> list[Operand]:
        return [Operand("seeds", Role.FLAGS, row_axis=0), Operand("bits", Role.RESULT, row_axis=0)]

    def shapes(self, operands: Specs) -> Specs:
        return {"bits": Spec((operands["seeds"].shape[0], self.words), np.dtype(np.uint32))}

    def work(self, operands: Specs) -> float:
        return _WORK_PER_WORD * operands["seeds"].shape[0] * self.words

    def speedup(self, operands: Specs) -> float:
        return 6

    def equations(self, operands: Arrays, outputs: Names) -> Arrays:
        *key, first = jnp.split(operands["seeds"], 3, axis=1)
        counters = first + jnp.arange(self.words, dtype=np.uint32)[None]
        pair = jnp.split(counters, 2, axis=1) if self.halves else (counters * 0, counters)
        hashed = threefry2x32_p.bind(*jnp.broadcast_arrays(*key, *pair))
        return {"bits": jnp.concatenate(hashed, axis=1) if self.halves else hashed[0] ^ hashed[1]}

    def forward(self, call: NativeCall, operands: Arrays, outputs: Specs) -> Arrays:
        return call("random_bits", operands, outputs, halves=self.halves)


def random_words(keys: jax.Array, shape: Shape, halves: bool) -> jax.Array:
    """`[..., *shape]`, for the data of Threefry keys, `[..., 2]`."""
    words, count = math.prod(shape), math.prod(keys.shape[:-1])
    parts = 1 if halves else math.gcd(words, _MOST_PARTS, 1 << (words // (2 * _LEAST_PART)).bit_length())
    firsts = np.arange(0, words, words // parts, dtype=np.uint32)[:, None]
    columns = (
        jnp.broadcast_to(keys.reshape(count, 1, 2), (count, parts, 2)),
        jnp.broadcast_to(firsts, (count, parts, 1)),
    )
    seeds = jnp.concatenate(columns, axis=-1).reshape(count * parts, 3)
    return apply(RandomBits(words // parts, halves), seeds=seeds)["bits"].reshape(*keys.shape[:-1], *shape)
