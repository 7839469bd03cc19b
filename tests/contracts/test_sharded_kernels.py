"""A dense layer leaves a sharded kernel where it is."""

import functools

import jax
import pytest
from contracts.meshes import TOLERANCE, communication, make_mesh, run_on, step
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P
from support import assert_close, normal, targets

import jax_xsmm as jx

pytestmark = pytest.mark.sampled(2)


def block(operands, ops=jx):
    """A transformer's feed-forward block."""
    hidden = ops.dense(operands["x"], operands["up"], operands["bias"], activation="gelu")
    return ops.dense(hidden, operands["down"], operands["shift"], activation="tanh")


def tied_block(operands, ops=jx):
    return block(operands | {"down": operands["down"].T}, ops)


def mapped_block(operands, ops=jx):
    return jax.vmap(lambda x: block(operands | {"x": x}, ops))(operands["x"])


@functools.cache
def block_on_one_device(function, shape):
    down = normal(2, 512, 256, scale=0.05)
    operands = {"x": normal(0, *shape, 256), "up": normal(1, 256, 512, scale=0.05), "bias": normal(3, 512)}
    operands |= {"down": down.T if function is tied_block else down, "shift": normal(4, 256)}
    return jax.device_get((operands, jax.jit(step(functools.partial(function, ops=jx.reference)))(operands)))


@pytest.mark.parametrize(
    ("mesh", "function", "shape", "specs"),
    [
        ((4,), block, (4,), {"up": P(None, "a"), "bias": P("a"), "down": P("a")}),
        ((2, 2), block, (4,), {"x": P("a"), "up": P(None, "b"), "bias": P("b"), "down": P("b")}),
        (
            (2, 2),
            mapped_block,
            (2, 2),
            {"x": P(None, "a"), "up": P(None, "b"), "bias": P("b"), "down": P("b")},
        ),
        ((4,), tied_block, (4,), {"up": P(None, "a"), "bias": P("a"), "down": P(None, "a")}),
    ],
    ids=["plain", "2-D", "mapped", "tied"],
)
def test_sharded_kernels_stay_put(mesh, function, shape, specs):
    operands, expected = block_on_one_device(function, shape)
    specs = dict.fromkeys(operands, P()) | specs
    actual, compiled = run_on(make_mesh(AxisType.Explicit, *mesh), step(function), operands, specs)
    assert_close(actual, expected, TOLERANCE)
    moved = communication(compiled)
    assert moved.keys() == {"all-reduce"}
    if specs["x"] == P():  # Else the kernels' gradients are summed.
        assert sum(moved.values()) < operands["up"].size / 4


@pytest.mark.no_kernel
@pytest.mark.parametrize(
    ("function", "shape", "specs"),
    [
        (block, (4,), {"up": P(None, "a"), "bias": P("a"), "down": P("a")}),
        (block, (4,), {"up": P("a"), "down": P("a")}),
        (mapped_block, (2, 2), {"up": P(None, "a"), "down": P(None, "a")}),
        (tied_block, (4,), {"up": P(None, "a"), "down": P("a")}),
    ],
    ids=["columns", "rows", "mapped", "tied"],
)
def test_on_auto_axes_a_large_kernel_is_left_to_xla(function, shape, specs, by_size):
    operands, expected = block_on_one_device(function, shape)
    specs, mesh = dict.fromkeys(operands, P()) | specs, make_mesh(AxisType.Auto, 4)
    placed = {name: jax.device_put(array, NamedSharding(mesh, specs[name])) for name, array in operands.items()}
    compiled, plain = (
        jax.jit(step(functools.partial(function, ops=ops))).lower(placed).compile() for ops in (jx, jx.reference)
    )
    assert_close(compiled(placed), expected, TOLERANCE)
    assert not targets(compiled) and sum(communication(compiled).values()) <= sum(communication(plain).values())
    assert all("several devices" in entry.reason for entry in jx.explain(function, placed))
    assert all(entry.native for entry in jx.explain(function, operands))


@pytest.mark.parametrize("third", [AxisType.Explicit, AxisType.Auto], ids=["explicit", "mixed"])
def test_sharded_kernels_under_a_vmap_over_a_sharded_axis(third):
    operands, expected = block_on_one_device(mapped_block, (2, 2))
    mesh = jax.make_mesh((2, 2, 1), ("a", "b", "c"), (AxisType.Explicit, AxisType.Explicit, third))
    specs = dict.fromkeys(operands, P()) | {"x": P("a"), "up": P(None, "b"), "down": P("b")}
    assert_close(run_on(mesh, step(mapped_block), operands, specs)[0], expected, TOLERANCE)


def test_sharded_kernels_inside_a_shard_map_over_another_axis():
    operands, expected = block_on_one_device(block, (4,))
    rows = dict.fromkeys(operands, P()) | {"x": P("a")}
    layer = jax.shard_map(block, in_specs=(rows,), out_specs=P("a"), axis_names={"a"})
    specs = rows | {"up": P(None, "b"), "down": P("b")}
    assert_close(run_on(make_mesh(AxisType.Explicit, 2, 2), step(layer), operands, specs)[0], expected, TOLERANCE)


def test_an_eager_call_follows_a_sharded_kernel_with_no_mesh_set():
    operands, (expected, _) = block_on_one_device(block, (4,))
    mesh, specs = make_mesh(AxisType.Explicit, 4), {"up": P(None, "a"), "down": P("a")}
    operands = operands | {name: jax.device_put(operands[name], NamedSharding(mesh, specs[name])) for name in specs}
    assert jx.dense(operands["x"], operands["up"]).sharding.spec == P(None, "a")
    assert_close(block(operands), expected, TOLERANCE)
