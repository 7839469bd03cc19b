"""Claims about the recurrent layers: padding, variants, single steps and denormals."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jax_xsmm as jx
from benchmarks.cases import GATES, Case
from benchmarks.contenders import ours, stock_flax
from benchmarks.inputs import make_inputs
from benchmarks.jax_program import Tree, jit_program, to_device
from benchmarks.race import Bench, Row


def half_padded(case: Case, bench: Bench) -> Iterator[Row]:
    steps, rows, *_ = case.shape
    lengths = np.random.default_rng(0).permutation(np.linspace(0, steps, rows).round().astype(np.int32))
    arrays = to_device(case, make_inputs(case))
    padded = jit_program(ours.operation(case), arrays | {"lengths": jax.device_put(lengths)}, case.mode)
    full = jit_program(ours.operation(case), arrays, case.mode)
    yield bench.compare("half padding / full batch", padded, full)


def variants(case: Case, bench: Bench) -> Iterator[Row]:
    steps, rows, _, hidden = case.shape
    arrays = to_device(case, make_inputs(case))
    name, shape = ("peepholes", (3, hidden)) if case.kind == "lstm" else ("attention", (steps, rows))
    left_padded = jnp.arange(steps)[:, None] >= jnp.linspace(0, steps, rows)
    plain = jit_program(ours.operation(case), arrays, case.mode)
    for what, more in (name, jnp.full(shape, 0.25)), ("mask", left_padded):
        variant = jit_program(ours.operation(case), arrays | {what: more}, case.mode)
        yield bench.compare(f"with {what} / plain", variant, plain)


def single_steps(case: Case, bench: Bench) -> Iterator[Row]:
    """T = 1 inside the user's own `scan`, as in acting and sampling."""
    arrays = to_device(case, make_inputs(case))
    zeros = jnp.zeros_like(arrays.pop("cotangent")[0])
    initial_state = (zeros, zeros) if case.kind == "lstm" else zeros
    cell = stock_flax.make_cell(case)

    def scan_ours(x: jax.Array, **weights: Any) -> jax.Array:
        def step(state: Any, x: jax.Array) -> tuple[Any, jax.Array]:
            outputs, state = getattr(jx, case.kind)(x[None], **weights, initial_state=state, time_major=True)
            return state, outputs[0]

        return jax.lax.scan(step, initial_state, x)[1]

    def scan_flax(x: jax.Array, params: Tree) -> jax.Array:
        step: Any = partial(cell.apply, {"params": params})
        return jax.lax.scan(step, initial_state, x)[1]

    flax = jit_program(scan_flax, {"x": arrays["x"], "params": stock_flax.split_gates(case.kind, arrays)}, case.mode)
    yield bench.compare("single steps / Flax cell", jit_program(scan_ours, arrays, case.mode), flax)
    packed = {name: jx.pack(arrays[name], gates=GATES[case.kind]) for name in ("kernel", "recurrent_kernel")}
    yield bench.compare("single steps, packed / Flax cell", jit_program(scan_ours, arrays | packed, case.mode), flax)


def denormals(case: Case, bench: Bench) -> Iterator[Row]:
    """With no biases and a tiny input kernel, every step's state is made of denormal products."""
    ordinary = make_inputs(case)
    tiny = {name: np.zeros_like(array) if name.endswith("bias") else array for name, array in ordinary.items()}
    tiny["kernel"] = np.copysign(np.float32(2e-38), ordinary["kernel"])  # Itself just above the denormal range.
    tiny["x"] = ordinary["x"] / 128
    program, baseline = ours.prepare(case, tiny), ours.prepare(case, ordinary)
    yield bench.compare("denormal / ordinary state", program, baseline)
