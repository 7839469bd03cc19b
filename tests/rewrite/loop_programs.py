"""A seeded generator of recurrent programs: cells in many spellings, and near misses of them."""

import dataclasses
import functools
import random
import zlib

import jax
import jax.numpy as jnp
import numpy as np
from jax.nn import sigmoid
from rewrite.checks import CELLS, Program, noise

GATES = {"lstm": "ifgo", "gru": "rzn", "gru_reset_before": "rzn", "rnn": "a"}
ACTIVATIONS = {None: lambda x: x, "tanh": jnp.tanh} | {
    name: getattr(jax.nn, name) for name in ("relu", "sigmoid", "gelu", "silu")
}


def with_slope(function, slope):
    """The same values, and another derivative."""
    surrogate = jax.custom_jvp(lambda x: function(x))
    surrogate.defjvp(lambda primals, tangents: (function(*primals), tangents[0] * slope(*primals)))
    return surrogate


@jax.custom_vjp
def clip_gradient(x):
    return x


clip_gradient.defvjp(lambda x: (x, None), lambda _, cotangent: (jnp.clip(cotangent, -0.1, 0.1),))


def through_bfloat16(x):
    return x.astype(jnp.bfloat16).astype(x.dtype)


# Each near miss, with the cells that it can spoil.
MISSES = {
    "1.01 - z": ["gru", "gru_reset_before"],
    "hard sigmoid": ["lstm", "gru", "gru_reset_before"],
    "surrogate sigmoid": ["lstm", "gru", "gru_reset_before"],
    "surrogate relu": ["rnn"],
    "maximum": ["rnn"],
    "leak": ["rnn"],
    "accuracy": ["rnn"],
    "clipped c": ["lstm"],
    "old c shown": ["lstm"],
    "peephole": ["lstm"],
    "reset of c alone": ["lstm"],
    "reset of h alone": ["lstm"],
    "two flags": ["lstm"],
    "reset for the products alone": ["gru", "gru_reset_before"],
    "r on the input too": ["gru"],
    **dict.fromkeys(
        [
            "learned reset",
            "reset to one",
            "flag for each feature",
            "held state",
            "gate returned",
            "stop_gradient",
            "clipped gradient",
            "round trip",
            "scanned weights",
            "transposed state",
            "rule on the input",
            "mutable array",
        ],
        list(GATES),
    ),
}
_NEED_RESETS = [name for name in MISSES if any(word in name for word in ("reset", "flag", "mask", "held"))]


@dataclasses.dataclass(frozen=True)
class Choices:
    kind: str = "lstm"
    miss: str | None = None
    activation: str | None = "tanh"
    order: int = 0  # Seeds the order of the gates.
    layout: str = "fused"
    cut: str = "split"
    product: str = "@"
    biases: str = "input"
    forget_bias: float = 0.0
    blend: int = 0  # How a GRU mixes its old and new state.
    reverse: bool = False
    reset: str | None = None
    zeroing: str = "where"
    steps: int = 5
    batch: tuple[int, ...] = (3,)
    inputs: int = 2
    hidden: int = 4
    mapped: str | None = None
    maps_outside: bool = False
    depth: int = 1
    dense_before: bool = False
    dense_after: bool = False
    extra: str | None = None
    shown: tuple[str, ...] = ("h",)
    unroll: int = 1
    dtype: str = "float32"

    @classmethod
    def drawn(cls, seed, miss=None):
        pick = random.Random(f"{seed} {miss}").choice
        kind = pick(MISSES[miss] if miss else list(GATES))
        own = cls(
            kind,
            miss,
            activation=pick(list(ACTIVATIONS)),
            order=pick(range(24)),
            layout=pick(["fused", "apart", "joined", "projected"]),
            cut=pick(["split", "slices", "gaps"]),
            product=pick(["@", "transposed", "einsum", "kernel first"]),
            biases=pick(["none", "input", "both"]),
            forget_bias=pick([0.0, 1.0]),
            blend=pick(range(4)),
            reverse=pick([False, True]),
            reset=pick(["before", "after"] + ([] if miss in _NEED_RESETS else [None, "both"])),
            zeroing=pick(["where", "where kept", "zeros_like", "1 - done", "not done", "compared", "a float"]),
            steps=pick([1, 2, 4, 5, 7]),
            batch=pick([(), (1,), (3,), (3,), (4,), (2, 3), (4, 4)]),
            inputs=pick([1, 2, 4, 5]),
            hidden=pick([2, 4, 4, 5]),
            mapped=pick([None, None, None, "data", "weights", "both"]),
            maps_outside=pick([False, True]),
            depth=pick([1, 1, 1, 2]),
            dense_before=pick([False, False, True]),
            dense_after=pick([False, False, True]),
            extra=pick([None, None, "counter", "key", "delayed", "sum"]),
            shown=pick([("h",), ("h",), (), ("old h",), ("c", "h"), ("old c", "carried h")]),
            unroll=pick([1, 1, 2]),
            dtype="float32" if miss else pick(["float32"] * 7 + ["bfloat16"]),
        )
        changes = {"depth": 1} if miss else {}
        changes |= {"batch": (own.hidden,)} if miss == "transposed state" else {}
        # Unless the state that is not carried on is read, holding the old one is a mask.
        changes |= {"shown": ("h", *own.shown)} if miss == "held state" else {}
        changes |= {"layout": "fused"} if miss == "r on the input too" else {}
        # Rounding would move a sum across relu's step.
        changes |= {"activation": "tanh", "dense_before": False} if own.dtype == "bfloat16" else {}
        return dataclasses.replace(own, **changes)


class Cell:
    """One step. `weight(name, *shape)` gives a parameter."""

    def __init__(self, choices, weight, wobble):
        self.own, self.weight, self.wobble, self.miss = choices, weight, wobble, choices.miss
        self.sigmoid = {"hard sigmoid": jax.nn.hard_sigmoid, "surrogate sigmoid": with_slope(sigmoid, jnp.cos)}.get(
            self.miss, sigmoid
        )

    def times(self, name, x, columns):
        shape = x.shape[-1], columns
        kernel = self.weight(name, *(shape if self.own.product in ("@", "einsum") else shape[::-1]))
        kernel = kernel * self.wobble if self.miss == "scanned weights" else kernel
        match self.own.product:
            case "@":
                return x @ kernel
            case "transposed":
                return x @ kernel.T
            case "einsum":
                return jnp.einsum("...i,io->...o", x, kernel)
        return jnp.moveaxis(jnp.tensordot(kernel, x, (1, x.ndim - 1)), 0, -1)

    def linear(self, name, x, columns, has_bias):
        sums = self.times(name, x, columns)
        return sums + self.weight(f"{name} bias", columns) if has_bias else sums

    def width(self, gates):
        return len(gates) * (self.own.hidden + (self.own.cut == "gaps"))

    def cut(self, sums, gates):
        hidden, stride = self.own.hidden, self.width("a")
        if self.own.cut == "split":
            parts = jnp.split(sums, len(gates), -1)
        else:
            parts = [sums[..., start : start + hidden] for start in range(stride - hidden, self.width(gates), stride)]
        return dict(zip(random.Random(self.own.order).sample(gates, len(gates)), parts))

    def shares(self, name, x, gates, has_bias):
        if self.own.layout == "apart":
            return {gate: self.linear(f"{name} {gate}", x, self.own.hidden, has_bias) for gate in gates}
        return self.cut(self.linear(f"{name} {gates}", x, self.width(gates), has_bias), gates)

    def of_input(self, x, gates, is_projected):
        if is_projected:
            return self.cut(x, GATES[self.own.kind])
        return self.shares("input", x, gates, self.own.biases != "none")

    def sums(self, x, h, gates, is_projected):
        if self.own.layout == "joined":
            pair = [x, h] if self.own.order % 2 else [h, x]
            return self.shares("joined", jnp.concatenate(pair, -1), gates, self.own.biases != "none")
        if self.own.layout == "fused" and self.own.order % 2:
            total = self.linear(f"input {gates}", x, self.width(gates), self.own.biases != "none")
            return self.cut(total + self.times(f"state {gates}", h, self.width(gates)), gates)
        a, b = self.of_input(x, gates, is_projected), self.shares("state", h, gates, self.own.biases == "both")
        return {gate: a[gate] + b[gate] for gate in gates}

    def lstm(self, state, x, is_projected):
        c, h = state
        a = self.sums(x, h.mT if self.miss == "transposed state" else h, "ifgo", is_projected)
        a["i"] = a["i"] + c * self.weight("peephole", self.own.hidden) if self.miss == "peephole" else a["i"]
        f = self.sigmoid(a["f"] + self.own.forget_bias if self.own.forget_bias else a["f"])
        new = f * c + self.sigmoid(a["i"]) * jnp.tanh(a["g"])
        new = jnp.clip(new, -0.5, 0.5) if self.miss == "clipped c" else new
        return (new, jnp.tanh(c if self.miss == "old c shown" else new) * self.sigmoid(a["o"])), f

    def gru(self, state, x, is_projected, unreset):
        (h,), one = state, 1.01 if self.miss == "1.01 - z" else 1
        left = h.mT if self.miss == "transposed state" else h
        if self.own.kind == "gru":
            a, b = self.of_input(x, "rzn", is_projected), self.shares("state", left, "rzn", self.own.biases == "both")
            r, z = (self.sigmoid(a[gate] + b[gate]) for gate in "rz")
            n = jnp.tanh(r * (a["n"] + b["n"]) if self.miss == "r on the input too" else a["n"] + r * b["n"])
        else:
            r, z = map(self.sigmoid, map(self.sums(x, left, "rz", is_projected).get, "rz"))
            n = jnp.tanh(self.sums(x, r * h, "n", is_projected)["n"])
        h = unreset[0] if self.miss == "reset for the products alone" else h
        blends = [
            lambda: (one - z) * n + z * h,
            lambda: z * n + (one - z) * h,
            lambda: one * n + z * (h - n),
            lambda: one * h + z * (n - h),
        ]
        return (blends[self.own.blend](),), z

    def rnn(self, state, x, is_projected):
        (h,) = state
        a = self.sums(x, h.mT if self.miss == "transposed state" else h, "a", is_projected)["a"]
        activate = {
            "maximum": lambda a: jnp.maximum(a, 0),
            "surrogate relu": with_slope(jax.nn.relu.fun, sigmoid),
            "accuracy": functools.partial(jax.lax.tanh, accuracy=jax.lax.AccuracyMode.HIGHEST),
            "leak": lambda a: 0.9 * jnp.tanh(a) + 0.1 * h,
        }.get(self.miss, ACTIVATIONS[self.own.activation])
        return (activate(a),), a

    def zeroed(self, state, inputs):
        def one(index, array):
            done = inputs["other" if self.miss == "two flags" and index else "done"][..., None]
            match self.miss, self.own.zeroing:
                case ("reset of c alone", _) if index == 1:
                    return array
                case ("reset of h alone", _) if index == 0:
                    return array
                case "learned reset", _:
                    return jnp.where(done, self.weight("start", self.own.hidden), array)
                case "reset to one", _:
                    return jnp.where(done, 1, array)
                case "flag for each feature", _:
                    return jnp.where(done & (jnp.arange(self.own.hidden) > 0), 0, array)
                case _, "where":
                    return jnp.where(done, 0, array)
                case _, "where kept":
                    return jnp.where(~done, array, 0)
                case _, "zeros_like":
                    return jnp.where(done, jnp.zeros_like(array), array)
                case _, "1 - done":
                    return array * (1 - done)
                case _, "a float":
                    return array * (1 - inputs["level"][..., None])
                case _, "not done":
                    return jnp.logical_not(done).astype(array.dtype) * array
            return array * (1 - (done * 2).astype(bool).astype(array.dtype))

        return tuple(one(index, array) for index, array in enumerate(state))

    def __call__(self, old, x, inputs, is_projected):
        own = self.own
        spoil = {"stop_gradient": jax.lax.stop_gradient, "clipped gradient": clip_gradient}
        spoil |= {"round trip": through_bfloat16, "mutable array": lambda h: jax.new_ref(h)[...]}
        spoil = spoil.get(self.miss, lambda h: h)
        x = with_slope(jnp.sin, jnp.sin)(x) if self.miss == "rule on the input" else x
        state = (*old[:-1], spoil(old[-1]))
        early = own.reset in ("before", "both") or self.miss == "reset for the products alone"
        state = self.zeroed(state, inputs) if early and self.miss != "held state" else state
        step = functools.partial(self.gru, unreset=old) if "gru" in own.kind else getattr(self, own.kind)
        new, gate = step(state, x, is_projected)
        if self.miss == "held state":
            carried = tuple(jnp.where(inputs["done"][..., None], a, b) for a, b in zip(old, new))
        elif own.reset in ("after", "both"):
            carried = self.zeroed(new, inputs | ({"done": inputs["other"]} if own.reset == "both" else {}))
        else:
            carried = new
        shown = {"h": new[-1], "c": new[0], "old h": state[-1], "old c": old[0], "carried h": carried[-1]}
        return carried, new[-1], [shown[name] for name in own.shown] + [gate] * (self.miss == "gate returned")


def _run(own, weight, states, sequences):
    def step(carry, inputs):
        states, extra = carry
        x, new, ys = inputs["x"], [], []
        if own.dense_before:
            x = jax.nn.relu(x @ weight("before", x.shape[-1], x.shape[-1]) + weight("before bias", x.shape[-1]))
        if own.extra == "counter":
            x, extra = x + extra.astype(x.dtype) / 8, extra + 1
        if own.extra == "key":
            extra, key = jax.random.split(extra)
            x = jnp.where(jax.random.bernoulli(key, 0.7, x.shape), x, 0)
        for index, state in enumerate(states):
            cell = Cell(own, lambda name, *shape, index=index: weight(f"{index} {name}", *shape), inputs["wobble"])
            state, x, shown = cell(state, x, inputs, own.layout == "projected" and not index)
            new, ys = [*new, state], [*ys, *shown]
        if own.dense_after:
            ys.append(jnp.tanh(x @ weight("after", own.hidden, 3) + weight("after bias", 3)))
        if own.extra == "delayed":
            ys, extra = [*ys, extra], x
        return (new, extra + x if own.extra == "sum" else extra), ys

    extra = {"counter": lambda: jnp.int32(0), "key": lambda: jax.random.key(1), None: lambda: None}
    extra = extra.get(own.extra, lambda: jnp.ones_like(states[0][0]))()
    return jax.lax.scan(step, (states, extra), sequences, reverse=own.reverse, unroll=own.unroll)


def program(own, flavour=lambda array: array):
    dtype = jnp.dtype(own.dtype)
    members = {part: (2,) * (own.mapped in (part, "both")) for part in ("data", "weights")}
    rows, steps = (*members["data"], *own.batch), (*members["data"], own.steps, *own.batch)
    columns = Cell(own, None, None).width(GATES[own.kind]) if own.layout == "projected" else own.inputs
    states = [
        tuple(noise(10 * layer + one, *rows, own.hidden, dtype=dtype) for one in range(1 + (own.kind == "lstm")))
        for layer in range(own.depth)
    ]
    sequences = {
        "x": flavour(noise(2, *steps, columns, dtype=dtype)),
        "done": noise(3, *steps) > 0.2,
        "other": noise(4, *steps) > 0.2,
        "level": noise(5, *steps, dtype=dtype, scale=0.5),
        "wobble": noise(6, *members["data"], own.steps, dtype=dtype),
    }
    weights = {}

    def new_weight(name, *shape):
        weights[name] = noise(zlib.crc32(name.encode()), *members["weights"], *shape, dtype=dtype, scale=0.4)
        return jnp.zeros(shape, dtype)

    single = jax.tree.map(lambda array: array[0] if members["data"] else array, (states, sequences))
    jax.eval_shape(functools.partial(_run, own, new_weight), *single)

    def function(weights, states, sequences):
        return _run(own, lambda name, *shape: weights[name], states, sequences)

    def mapped(function):
        axes = [0 if members[part] else None for part in ("weights", "data", "data")]
        return jax.vmap(function, axes) if own.mapped else function

    counts = dict.fromkeys(CELLS, 0) | ({} if own.miss else {own.kind: own.depth})
    return Program(
        own,
        function if own.maps_outside else mapped(function),
        (weights, states, sequences),
        counts,
        mapped if own.maps_outside else lambda function: function,
        2e-5 if dtype == np.float32 else 0.1,
        forward=own.miss != "clipped gradient",
    )
