"""The cells' equations. What else there is to know of a cell, its native descriptor says."""

import abc
import dataclasses
from collections.abc import Callable, Sequence
from typing import ClassVar

import jax
import jax.numpy as jnp
from jax.nn import sigmoid

from jax_xsmm import _extension
from jax_xsmm._core import activations
from jax_xsmm._core.activations import push
from jax_xsmm._core.arguments import Arrays

Gates = Sequence[jax.Array]
Recur = Callable[[jax.Array, int], Gates]  # A state times the recurrent weights of a phase's gates, plus their bias.
Step = tuple[Arrays, Gates]  # The new states, and what is recorded.

KINDS: list[type["Cell"]] = []  # In the order that they are written.


@dataclasses.dataclass(frozen=True)
class Cell(abc.ABC):
    kind: ClassVar[str]
    code: ClassVar[int]
    gates: ClassVar[int]
    slots: ClassVar[int]  # Vectors that a step records.
    phases: ClassVar[tuple[tuple[int, int], ...]]  # The first gate of each, and their number.
    has_c: ClassVar[bool]
    has_recurrent_bias: ClassVar[bool]
    peepholes: ClassVar[int]
    attends: ClassVar[bool]

    activation: activations.Fused = None
    forget_bias: float = 0.0
    return_cells: bool = False

    def __init_subclass__(cls, kind: str) -> None:
        cls.code = [name for name, *_ in _extension.cells()].index(kind)
        description = _extension.cells()[cls.code]
        cls.kind, cls.gates, cls.slots, cls.phases, cls.has_c = description[:5]
        cls.has_recurrent_bias, cls.peepholes, cls.attends = description[5:]
        KINDS.append(cls)

    @property
    def states(self) -> tuple[str, ...]:
        return ("c", "h") if self.has_c else ("h",)

    @property
    def outputs(self) -> tuple[str, ...]:
        return ("c", "h") if self.return_cells else ("h",)

    @abc.abstractmethod
    def step(self, a: Gates, recur: Recur, state: Arrays) -> Step:
        """`a` is the input's share of each gate. Beside the states, `state` holds any peepholes or attention."""

    @abc.abstractmethod
    def tangent(self, recorded: Gates, da: Gates, recur: Recur, dstate: Arrays) -> Step:
        """The tangents of all that `step` gives. Here `recur` takes and gives tangents too.

        Beside the states' tangents, `dstate` holds any peepholes or attention, and theirs as named by `derivative`.
        """

    def multiplied(self, recorded: Gates, h: jax.Array) -> Gates:
        """What each phase gave to `recur`."""
        return [h]

    def gated(self, recorded: Gates, b: jax.Array) -> jax.Array:
        """What the recurrent products of all the gates, side by side, add to the inputs'."""
        return b


def _peep(own: Arrays, peephole: int, c: jax.Array, sums: jax.Array, name: str = "peepholes") -> jax.Array:
    return sums + c * jax.lax.broadcast_to_rank(own[name][peephole], c.ndim) if name in own else sums


class Lstm(Cell, kind="lstm"):
    def step(self, a: Gates, recur: Recur, state: Arrays) -> Step:
        i, f, g, o = map(jnp.add, a, recur(state["h"], 0))
        i, f = sigmoid(_peep(state, 0, state["c"], i)), sigmoid(_peep(state, 1, state["c"], f) + self.forget_bias)
        g = jnp.tanh(g)
        c = f * state["c"] + i * g
        o = sigmoid(_peep(state, 2, c, o))
        return {"c": c, "h": o * jnp.tanh(c)}, (i, f, g, o, state["c"])

    def tangent(self, recorded: Gates, da: Gates, recur: Recur, dstate: Arrays) -> Step:
        def gate(peephole: int, value: jax.Array, c: jax.Array, dc: jax.Array, dsums: jax.Array) -> jax.Array:
            return push("sigmoid", value, _peep(dstate, peephole, c, _peep(dstate, peephole, dc, dsums), "dpeepholes"))

        (i, f, g, o, old_c), dold_c = recorded, dstate["c"]
        di, df, dg, do = map(jnp.add, da, recur(dstate["h"], 0))
        di, df, dg = gate(0, i, old_c, dold_c, di), gate(1, f, old_c, dold_c, df), push("tanh", g, dg)
        c, dc = f * old_c + i * g, df * old_c + f * dold_c + di * g + i * dg
        tanh_c, do = jnp.tanh(c), gate(2, o, c, dc, do)
        return {"c": dc, "h": do * tanh_c + o * push("tanh", tanh_c, dc)}, (di, df, dg, do, dold_c)

    @staticmethod
    def new_c(recorded: Gates) -> jax.Array:
        i, f, g, _, old_c = recorded
        return f * old_c + i * g

    @staticmethod
    def unprojected(recorded: Gates) -> jax.Array:
        return recorded[3] * jnp.tanh(Lstm.new_c(recorded))


class LstmWithPeepholes(Lstm, kind="lstm_peepholes"):
    pass


def _attended(own: Arrays, z: jax.Array) -> jax.Array:
    return (1 - own["attention"]) * z if "attention" in own else z


def _mixed(state: Arrays, z: jax.Array, n: jax.Array) -> Arrays:
    z = _attended(state, z)
    return {"h": (1 - z) * n + z * state["h"]}


def _mixed_tangent(dstate: Arrays, recorded: Gates, dz: jax.Array, dn: jax.Array) -> Arrays:
    _, z, n, h, *_ = recorded
    dz = _attended(dstate, dz) - dstate["dattention"] * z if "dattention" in dstate else _attended(dstate, dz)
    return {"h": _mixed(dstate, z, dn)["h"] + dz * (h - n)}


class Gru(Cell, kind="gru"):
    def step(self, a: Gates, recur: Recur, state: Arrays) -> Step:
        h, b = state["h"], recur(state["h"], 0)
        r, z = sigmoid(a[0] + b[0]), sigmoid(a[1] + b[1])
        n = jnp.tanh(a[2] + r * b[2])
        return _mixed(state, z, n), (r, z, n, h, b[2])

    def tangent(self, recorded: Gates, da: Gates, recur: Recur, dstate: Arrays) -> Step:
        (r, z, n, _, b_n), dh, db = recorded, dstate["h"], recur(dstate["h"], 0)
        dr, dz = push("sigmoid", r, da[0] + db[0]), push("sigmoid", z, da[1] + db[1])
        dn = push("tanh", n, da[2] + dr * b_n + r * db[2])
        return _mixed_tangent(dstate, recorded, dz, dn), (dr, dz, dn, dh, db[2])

    def gated(self, recorded: Gates, b: jax.Array) -> jax.Array:
        b_r, b_z, b_n = jnp.split(b, 3, axis=-1)
        return jnp.concatenate([b_r, b_z, recorded[0] * b_n], axis=-1)


class GruWithAttention(Gru, kind="gru_attention"):
    pass


class GruResetBefore(Cell, kind="gru_reset_before"):
    def step(self, a: Gates, recur: Recur, state: Arrays) -> Step:
        h, b = state["h"], recur(state["h"], 0)
        r, z = sigmoid(a[0] + b[0]), sigmoid(a[1] + b[1])
        n = jnp.tanh(a[2] + recur(r * h, 1)[0])
        return _mixed(state, z, n), (r, z, n, h)

    def tangent(self, recorded: Gates, da: Gates, recur: Recur, dstate: Arrays) -> Step:
        (r, z, n, h), dh, db = recorded, dstate["h"], recur(dstate["h"], 0)
        dr, dz = push("sigmoid", r, da[0] + db[0]), push("sigmoid", z, da[1] + db[1])
        dn = push("tanh", n, da[2] + recur(dr * h + r * dh, 1)[0])
        return _mixed_tangent(dstate, recorded, dz, dn), (dr, dz, dn, dh)

    def multiplied(self, recorded: Gates, h: jax.Array) -> Gates:
        return [h, recorded[0] * recorded[3]]


class GruResetBeforeWithAttention(GruResetBefore, kind="gru_reset_before_attention"):
    pass


class Rnn(Cell, kind="rnn"):
    def step(self, a: Gates, recur: Recur, state: Arrays) -> Step:
        z = a[0] + recur(state["h"], 0)[0]
        h = activations.activate(self.activation, z)
        return {"h": h}, [z if activations.keeps_input(self.activation) else h]

    def tangent(self, recorded: Gates, da: Gates, recur: Recur, dstate: Arrays) -> Step:
        dz = da[0] + recur(dstate["h"], 0)[0]
        dh = push(self.activation, recorded[0], dz)
        return {"h": dh}, [dz if activations.keeps_input(self.activation) else dh]
