"""Each use takes the operations, ours or the plain ones, and gives a call that is ready to run."""

import itertools
import random
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import AxisType

Call = Callable[[], Any]
Use = Callable[[Any], Call]
Function = Callable[..., Any]


def normal(*shape: int, scale: float = 1.0) -> jax.Array:
    return jnp.asarray(np.random.default_rng(shape).standard_normal(shape, np.float32) * np.float32(scale))


def layers(widths: Sequence[int], *members: int) -> list[tuple[jax.Array, jax.Array]]:
    pairs = itertools.pairwise(widths)
    return [(normal(*members, c, k, scale=c**-0.5), normal(*members, k, scale=0.1)) for c, k in pairs]


def cell(gates: int, inputs: int, hidden: int) -> tuple[jax.Array, ...]:
    width = gates * hidden
    return normal(inputs, width, scale=inputs**-0.5), normal(hidden, width, scale=0.5 * hidden**-0.5), normal(width)


def mlp(ops: Any, weights: Any, x: jax.Array) -> jax.Array:
    for kernel, bias in weights[:-1]:
        x = ops.dense(x, kernel, bias, activation="tanh")
    return ops.dense(x, *weights[-1])


def dense(ops: Any, weights: Any, x: jax.Array) -> jax.Array:
    return ops.dense(x, *weights, activation="tanh")


def batch_norm(ops: Any, weights: Any, x: jax.Array) -> jax.Array:
    return ops.batch_norm(x, *weights, activation="tanh")[0]


def lstm(ops: Any, weights: Any, x: jax.Array) -> jax.Array:
    return ops.lstm(x, *weights, time_major=True)[0]


def gru(ops: Any, weights: Any, x: jax.Array) -> jax.Array:
    return ops.gru(x, *weights, time_major=True)[0]


def ode(ops: Any, weights: Any, x: jax.Array) -> jax.Array:
    return jax.lax.scan(lambda x, _: (x + 0.01 * mlp(ops, weights, x), None), x, length=200)[0]


def gru_steps(ops: Any, weights: Any, x: jax.Array) -> jax.Array:
    def step(h: jax.Array, x: jax.Array) -> Any:
        return ops.gru(x[None], *weights, time_major=True, initial_state=h)[1], None

    return jax.lax.scan(step, jnp.zeros((x.shape[1], len(weights[1]))), x)[0]


def transposed(ops: Any, weights: Any, x: jax.Array) -> jax.Array:
    return ops.dense(x, weights.T)


def mapped(model: Function, *in_axes: Any) -> Function:
    return lambda ops, weights, x: jax.vmap(partial(model, ops), in_axes)(weights, x)


def loss_of(model: Function) -> Function:
    return lambda weights, x: (model(weights, x) ** 2).sum()


def _half_of_vjp(model: Any, w: Any, x: jax.Array) -> jax.Array:
    y, pullback = jax.vjp(model, w, x)
    return pullback(y)[1]


# Each turns a function of weights and data into the one that is timed.
MODES: dict[str, Callable[[Function], Function]] = {
    "forward": lambda model: model,
    "step": lambda model: jax.grad(loss_of(model), (0, 1)),
    "jvp": lambda model: lambda *point: jax.jvp(model, point, jax.tree.map(jnp.sin, point)),
    "hvp": lambda model: (
        lambda w, x: jax.jvp(lambda w: jax.grad(loss_of(model))(w, x), [w], [jax.tree.map(jnp.sin, w)])
    ),
    "penalty": lambda model: jax.grad(loss_of(jax.grad(loss_of(model), 1))),
    "half_of_vjp": lambda model: partial(_half_of_vjp, model),
    "dots_saveable": lambda model: jax.value_and_grad(
        loss_of(jax.checkpoint(model, policy=jax.checkpoint_policies.dots_saveable))
    ),
}


def jitted(model: Function, mode: str, arguments: Callable[[], Any]) -> Use:
    def use(ops: Any) -> Call:
        given = arguments()
        return partial(jax.jit(MODES[mode](partial(model, ops))).lower(*given).compile(), *given)

    return use


def sharded(devices: int, kind: AxisType, x_shape: Any, x_spec: jax.P, width: int, kernel_spec: jax.P) -> Use:
    def use(ops: Any) -> Call:
        with jax.set_mesh(jax.make_mesh((devices,), ("j",), (kind,), devices=jax.devices()[:devices])):
            arguments = layers([x_shape[-1], width])[0], normal(*x_shape)
            return jitted(dense, "step", lambda: jax.device_put(arguments, ((kernel_spec, jax.P()), x_spec)))(ops)

    return use


def eager(ops: Any) -> Call:
    return partial(jax.grad(loss_of(partial(mlp, ops))), layers([64, 128, 128, 10]), normal(32, 64))


def compiling(ops: Any) -> Call:
    weights, x = layers([128] * 51), normal(64, 128)

    def run() -> Any:
        jax.clear_caches()
        return jax.jit(jax.grad(loss_of(partial(mlp, ops))))(weights, x)

    return run


def _listed() -> dict[str, Use]:
    both, higher = ("forward", "step"), ("jvp", "hvp", "penalty")
    table: dict[str, tuple[Function, Sequence[str], Callable[[], Any]]] = {
        "tiny/ode": (ode, both, lambda: (layers([8, 64, 64, 8]), normal(1, 8))),
        "tiny/gru_cell": (gru_steps, both, lambda: (cell(3, 32, 32), normal(200, 1, 32))),
        "tiny/policies": (mapped(ode, 0, 0), both, lambda: (layers([8, 16, 16, 8], 256), normal(256, 8))),
        "narrow/262144x32x1": (dense, both, lambda: (layers([32, 1])[0], normal(262144, 32))),
        "narrow/1000000x3x3": (dense, both, lambda: (layers([3, 3])[0], normal(10**6, 3))),
        "narrow/1000000x1x1": (dense, both, lambda: (layers([1, 1])[0], normal(10**6, 1))),
        "vmap/biases": (
            mapped(dense, (None, 0), None),
            both,
            lambda: ((layers([512, 512])[0][0], normal(128, 512)), normal(8, 512)),
        ),
        "vmap/brgemm": (
            mapped(lambda ops, b, a: ops.brgemm(a, b), None, 0),
            both,
            lambda: (normal(4, 128, 256), normal(128, 4, 4, 128)),
        ),
        "vmap/4096_members": (mapped(mlp, 0, 0), both, lambda: (layers([4, 8, 8, 2], 4096), normal(4096, 4))),
        "derivatives/mlp": (mlp, higher, lambda: (layers([256, 512, 512, 10]), normal(256, 256))),
        "derivatives/batch_norm": (batch_norm, higher, lambda: ((normal(256), normal(256)), normal(4096, 256))),
        "derivatives/lstm": (lstm, higher, lambda: (cell(4, 128, 128), normal(50, 32, 128))),
        "needless/transposed": (transposed, both, lambda: (normal(16384, 512), normal(1, 512))),
        "needless/mlp": (mlp, ("half_of_vjp", "dots_saveable"), lambda: (layers([512] * 4), normal(256, 512))),
        "others/lstm_of_4": (lstm, both, lambda: (cell(4, 4, 4), normal(500, 32, 4))),
        "others/lstm_of_4_one_row": (lstm, both, lambda: (cell(4, 4, 4), normal(2000, 1, 4))),
        "others/wide_batch_norm": (batch_norm, both, lambda: ((normal(65536), normal(65536)), normal(4, 65536))),
    }
    uses = {f"{name}/{mode}": jitted(row[0], mode, row[2]) for name, row in table.items() for mode in row[1]}
    layouts = {
        "columns": ((8, 2048), jax.P(), 2048, jax.P(None, "j")),
        "depth": ((8, 2048), jax.P(), 2048, jax.P("j")),
        "second_axis": ((16, 64, 256), jax.P(None, "j"), 256, jax.P()),
        "rows": ((1024, 512), jax.P("j"), 512, jax.P()),
        "few_rows": ((8, 2048), jax.P("j"), 2048, jax.P()),
    }
    for (name, layout), kind, devices in itertools.product(layouts.items(), (AxisType.Auto, AxisType.Explicit), (2, 4)):
        uses[f"sharded/{name}/{kind.name.lower()}/{devices}"] = sharded(devices, kind, *layout)
    return uses | {"needless/eager": eager, "others/compiling": compiling}


LISTED = _listed()


def swept(seed: int) -> tuple[str, Use]:
    """A random layer, from one element up, with a random choice of its arguments mapped."""
    rng = random.Random(seed)
    model, mode = rng.choice([dense, dense, dense, batch_norm, lstm, gru]), rng.choice(["forward", "step"])
    while True:
        members, rows, inputs, outputs, steps = (round(2 ** rng.uniform(0, top)) for top in (12, 18, 10, 10, 7))
        axes = rng.choice([None, None, (0, 0), (0, None), (None, 0)])
        members, steps = members if axes else 1, steps if model in (lstm, gru) else 1
        outputs = 1 if model is batch_norm else outputs
        largest = members * max(steps * rows * (inputs + outputs), inputs * outputs + outputs**2 * (steps > 1))
        if largest < 2**22 and members * steps * rows * (inputs + outputs) * outputs < 2**28:
            break

    def arguments() -> Any:
        weights = (
            cell(4 if model is lstm else 3, inputs, outputs) if model in (lstm, gru) else layers([inputs, outputs])[0]
        )
        pair = (normal(inputs), normal(inputs)) if model is batch_norm else weights, normal(steps, rows, inputs)
        stack = partial(jax.tree.map, lambda array: array + jnp.zeros((members, *array.shape)))
        return tuple(one if axis is None else stack(one) for one, axis in zip(pair, axes or (None, None)))

    maps = "".join(name for name, axis in zip("wx", axes or ()) if axis == 0)
    name = f"{seed}/{model.__name__}/{members}{maps}/{steps}x{rows}x{inputs}x{outputs}/{mode}"
    return name, jitted(mapped(model, *axes) if axes else model, mode, arguments)
