"""Every operation on a mesh. Shardings are part of an array's type on an Explicit one, and in `shard_map`."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from contracts.cases import as_vector, fixture_over, loss_of
from contracts.operations import OPERATIONS, ROWS
from jax import P
from jax.sharding import AxisType
from support import assert_close, on_mesh, run_native

pytestmark = pytest.mark.sampled(3)
TOLERANCE = 2e-5
case = fixture_over(OPERATIONS)


def gradients(function):
    """Of a list of operands."""
    return jax.grad(lambda operands: loss_of(function)(*operands))


def over_data(function, operands, **options):
    return jax.vmap(function, (0, *[None] * len(operands[1:])), **options)


def four_of(data):
    return np.stack([data, 1 - data, 2 * data, -data])


def by_rows(case, axes):
    return [P(*(axes if size is ROWS else None for size in shape)) for shape in case.entry.shapes]


def on_each_device(case, axis, **options):
    """The results have a new first axis, with those of each device's own rows."""

    def own_rows(*operands):
        return jax.tree.map(lambda result: result[None], case.native(*operands))

    return jax.shard_map(own_rows, in_specs=tuple(by_rows(case, axis)), out_specs=P(axis), **options)


def in_halves(case):
    """What `on_each_device` gives on two devices, as a list."""

    def half(index, operand, shape):
        return jnp.split(operand, 2, shape.index(ROWS))[index] if ROWS in shape else operand

    def halves(*operands):
        return [case.reference(*map(functools.partial(half, i), operands, case.entry.shapes)) for i in range(2)]

    return halves


@pytest.mark.sampled(8)
@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit], ids=["auto", "explicit"])
@pytest.mark.parametrize("manual", [True, False], ids=["shard_map", "sharded_jit"])
def test_each_device_has_data_of_its_own(case, manual, kind):
    data, *others = case.operands
    datas = four_of(data)

    def losses(function, datas, others):
        return jax.vmap(lambda data: jnp.sin(as_vector(function(data, *others))).sum())(datas)

    expected = jax.jit(jax.grad(lambda *operands: losses(case.reference, *operands).sum(), (0, 1)))(datas, others)
    with jax.set_mesh(jax.make_mesh((4,), ("a",), (kind,))):
        native = functools.partial(losses, case.native)
        native = jax.shard_map(native, in_specs=(P("a"), P()), out_specs=P("a")) if manual else native
        gradients = jax.grad(lambda *operands: native(*operands).sum(), (0, 1))
        actual = run_native(gradients, jax.device_put(datas, P("a")), others)
    assert_close(actual, expected, TOLERANCE)


@pytest.mark.sampled(6)
def test_gradients_per_example_with_weights_that_are_on_no_mesh(case):
    def per_example(function):
        return over_data(lambda *operands: gradients(function)(operands), case.operands)

    datas, others = four_of(case.operands[0]), list(map(jnp.asarray, case.operands[1:]))
    expected = jax.jit(per_example(case.reference))(datas, *others)
    with on_mesh(AxisType.Explicit):
        actual = run_native(per_example(case.native), jax.device_put(datas, P("a")), *others)
    assert_close(actual, expected, TOLERANCE)


@pytest.mark.sampled(6)
def test_shard_map_that_leaves_an_explicit_axis(case):
    operands = case.entry.operands(rows=8)
    expected = jax.jit(gradients(in_halves(case)))(operands)
    with on_mesh(AxisType.Explicit):
        native = on_each_device(case, "a", axis_names={"a"})
        actual = run_native(gradients(native), jax.device_put(operands, by_rows(case, ("a", "b"))))
    assert_close(actual, expected, TOLERANCE)


@pytest.mark.sampled(6)
def test_vmap_over_a_mesh_axis_around_shard_map(case):
    operands = case.entry.operands(rows=8)
    operands[0] = four_of(operands[0])
    expected = jax.jit(gradients(over_data(in_halves(case), operands)))(operands)
    with on_mesh(AxisType.Auto):
        actual = run_native(gradients(over_data(on_each_device(case, "b"), operands, spmd_axis_name="a")), operands)
    assert_close(actual, expected, TOLERANCE)


def test_an_eager_call_needs_no_mesh_to_be_set(case):
    mesh, operands = jax.make_mesh((4,), ("a",), (AxisType.Explicit,)), case.entry.operands(rows=4)
    data = jax.device_put(operands[0], jax.NamedSharding(mesh, by_rows(case, "a")[0]))
    assert_close(case.native(data, *operands[1:]), case.reference(*operands), TOLERANCE)
