"""Four CPU devices give the values and gradients of one, and each keeps its rows to itself."""

import functools
import os
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from contracts.meshes import TOLERANCE, communication, instructions, make_mesh, run_on, step
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P
from support import assert_close, normal, run_native, targets

import jax_xsmm as jx

pytestmark = pytest.mark.sampled(2)
# No other axis has a size in BATCHES, so a shape tells which axis is the batch.
ROWS, STEPS, INPUTS, UNITS = 128, 5, 12, 10
BATCHES = (ROWS, 6, 7)

both_kinds = pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit], ids=["auto", "explicit"])


def chance(probability, *shape):
    return np.random.default_rng(0).random(shape) < probability


def dense(rows, leading=(), layout=jnp.asarray):
    kernel = layout(normal(1, INPUTS, UNITS, scale=0.3))
    operands = {"x": normal(0, rows, *leading, INPUTS), "kernel": kernel, "bias": normal(2, UNITS)}
    return functools.partial(jx.dense, activation="tanh"), operands


def batch_norm(rows, shape, axis, **options):
    x = normal(0, rows, *shape) + np.linspace(-2, 2, rows, dtype=np.float32).reshape(-1, *[1] * len(shape))
    channels = np.take(x.shape, axis).tolist()
    operands = {"x": x, "scale": normal(1, *channels), "bias": normal(2, *channels)}
    return functools.partial(jx.batch_norm, axis=axis, **options), operands


def masked_batch_norm(rows):
    function, operands = batch_norm(rows, (INPUTS, STEPS), (1,), activation="tanh")
    # The devices count different numbers of values, and the first counts none.
    mask = chance(0.7, rows, 1, STEPS) & (np.arange(rows) >= rows // 4)[:, None, None]
    return function, operands | {"residual": normal(3, rows, INPUTS, STEPS), "mask": mask}


def frozen_batch_norm(rows):
    function, operands = batch_norm(rows, (3, STEPS, 8), (1, -1), activation="relu")
    return function, operands | {"statistics": jx.Statistics(normal(3, 3, 8), 1 + normal(4, 3, 8) ** 2)}


def recurrent(rows, function, gates, layout=lambda kernel, gates: kernel, time_major=False, **options):
    steps = (STEPS, rows) if time_major else (rows, STEPS)
    h = normal(4, rows, UNITS)
    return functools.partial(function, time_major=time_major, **options), {
        "x": normal(0, *steps, INPUTS),
        "kernel": layout(normal(1, INPUTS, gates * UNITS, scale=0.3), gates=gates),
        "recurrent_kernel": layout(normal(2, UNITS, gates * UNITS, scale=0.3), gates=gates),
        "bias": normal(3, gates * UNITS),
        "initial_state": (normal(5, rows, UNITS), h) if function is jx.lstm else h,
        "lengths": np.arange(rows, dtype=np.int32) % (STEPS + 1),
        "resets": chance(0.2, *steps),
    }


def bare_lstm(rows):
    function, operands = recurrent(rows, jx.lstm, 4)
    return function, {name: operands[name] for name in ("x", "kernel", "recurrent_kernel")}


LAYERS = {
    "dense": functools.partial(dense, leading=(STEPS,)),
    "packed dense": functools.partial(dense, layout=jx.pack),
    "batch norm": functools.partial(batch_norm, shape=(STEPS, INPUTS), axis=(-1,), activation="relu"),
    "masked batch norm, channels first": masked_batch_norm,
    "frozen batch norm, blocked": frozen_batch_norm,
    "lstm": bare_lstm,
    "packed lstm, time-major": functools.partial(recurrent, function=jx.lstm, gates=4, layout=jx.pack, time_major=True),
    "reversed gru": functools.partial(recurrent, function=jx.gru, gates=3, reverse=True),
    "rnn, time-major": functools.partial(recurrent, function=jx.rnn, gates=1, time_major=True),
}
OPERATIONS = ["dense", "batch norm", "lstm", "rnn, time-major"]
every_operation = pytest.mark.parametrize("name", OPERATIONS)


def call(function, **options):
    return lambda operands: function(**operands, **options)


@functools.cache
def on_one_device(name, rows=ROWS):
    function, operands = LAYERS[name](rows)
    return function, *jax.device_get((operands, run_native(step(call(function)), operands)))


def synchronised(function, axis_name):
    return call(function, axis_name=axis_name) if function.func is jx.batch_norm else call(function)


def by_rows(tree, axes="a"):
    return jax.tree.map(lambda array: P(*(axes if size in BATCHES else None for size in array.shape)), tree)


def assert_rows_stay_put(compiled, operands):
    elements = communication(compiled)
    assert elements.keys() == {"all-reduce"}
    assert elements["all-reduce"] < operands["x"].size / 2
    if "scale" in operands:  # The budget in docs/scaling.md: scale, bias, and four vectors in each pass.
        assert elements["all-reduce"] <= 10 * operands["scale"].size


@pytest.mark.parametrize("name", LAYERS)
def test_shard_map(name):
    function, operands, expected = on_one_device(name)
    specs = by_rows(operands)
    layer = jax.shard_map(
        synchronised(function, "a"), in_specs=(specs,), out_specs=by_rows(expected[0]), check_vma=True
    )
    actual, compiled = run_on(make_mesh(AxisType.Explicit, 4), step(layer), operands, specs)
    assert_close(actual, expected, TOLERANCE)
    assert_rows_stay_put(compiled, operands)


@every_operation
def test_gradients_taken_inside_shard_map_over_two_axes(name):
    function, operands, expected = on_one_device(name)
    axes = ("a", "b")
    specs = by_rows(operands, axes)
    sharded_step = jax.shard_map(
        step(synchronised(function, axes)), in_specs=(specs,), out_specs=by_rows(expected, axes)
    )
    actual, _ = run_on(make_mesh(AxisType.Auto, 2, 2), sharded_step, operands, specs)
    assert_close(actual, expected, TOLERANCE)


@every_operation
def test_scan_inside_shard_map(name):
    function, operands, _ = on_one_device(name)

    def twice(layer, operands):
        def feed_back(x, _):
            outputs, *_ = jax.tree.leaves(layer(operands | {"x": x}))
            return x + outputs[..., :1], None

        return jax.lax.scan(feed_back, operands["x"], length=2)[0]

    specs = by_rows(operands)
    sharded = functools.partial(twice, synchronised(function, "a"))
    layer = jax.shard_map(sharded, in_specs=(specs,), out_specs=specs["x"], check_vma=True)
    actual, _ = run_on(make_mesh(AxisType.Auto, 4), step(layer), operands, specs)
    assert_close(actual, run_native(step(functools.partial(twice, call(function))), operands), TOLERANCE)


def test_without_an_axis_name_each_device_has_its_own_statistics():
    x = on_one_device("batch norm")[1]["x"]
    measure = jax.shard_map(jx.batch_statistics, in_specs=P("a"), out_specs=P("a"))
    statistics, compiled = run_on(make_mesh(AxisType.Auto, 4), measure, x, P("a"))
    parts = x.astype(np.float64).reshape(4, -1, INPUTS)
    assert_close(statistics[:2], (parts.mean(1).ravel(), parts.var(1).ravel()), TOLERANCE)
    assert not communication(compiled)


@pytest.mark.sampled(4)
@both_kinds
@pytest.mark.parametrize(
    ("name", "shape", "axes"),
    [*((name, (4,), "a") for name in LAYERS), *((name, (2, 2), "b") for name in OPERATIONS)],
    ids=str,
)
def test_plain_jit_gathers_nothing(shape, axes, kind, name):
    function, operands, expected = on_one_device(name)
    mesh = make_mesh(kind, *shape)
    actual, compiled = run_on(mesh, step(call(function)), operands, by_rows(operands, axes))
    assert_close(actual, expected, TOLERANCE)
    assert_rows_stay_put(compiled, operands)
    for result, spec in zip(jax.tree.leaves(actual), jax.tree.leaves(by_rows(actual, axes)), strict=True):
        assert result.sharding.is_equivalent_to(NamedSharding(mesh, spec), result.ndim)


@every_operation
@both_kinds
def test_rows_over_two_mesh_axes_with_no_mesh_set(kind, name):
    function, operands, expected = on_one_device(name)
    mesh = make_mesh(kind, 2, 2)
    shardings = jax.tree.map(lambda spec: NamedSharding(mesh, spec), by_rows(operands, ("a", "b")))
    operands = jax.device_put(operands, shardings)
    compiled = jax.jit(step(call(function))).lower(operands).compile()
    assert_close(compiled(operands), expected, TOLERANCE)
    assert_rows_stay_put(compiled, operands)


@functools.cache
def ensemble_on_one_device(name, mapped):
    """Four members that differ in the operands named in `mapped`, and share the rest."""
    function, operands, _ = on_one_device(name)
    operands = operands | {name: np.stack([operands[name] * k for k in (1, -1, 0.5, 0.25)]) for name in mapped}
    ensemble = jax.vmap(call(function), ({name: 0 if name in mapped else None for name in operands},))
    specs = {name: P("a") if name in mapped else P() for name in operands}
    return ensemble, operands, specs, jax.device_get(run_native(step(ensemble), operands))


@both_kinds
@pytest.mark.parametrize(
    ("name", "mapped"),
    [
        ("dense", ("x",)),
        ("dense", ("x", "kernel", "bias")),
        ("batch norm", ("x",)),
        ("lstm", ("kernel", "recurrent_kernel")),
        ("rnn, time-major", ("x",)),
    ],
    ids=str,
)
def test_vmap_over_a_sharded_axis(name, mapped, kind):
    ensemble, operands, specs, expected = ensemble_on_one_device(name, mapped)
    actual, compiled = run_on(make_mesh(kind, 4), step(ensemble), operands, specs)
    assert_close(actual, expected, TOLERANCE)
    assert communication(compiled).keys() <= {"all-reduce"}


@pytest.mark.parametrize(("name", "weight"), [("dense", "bias"), ("batch norm", "scale"), ("lstm", "recurrent_kernel")])
def test_shard_map_where_only_a_weight_varies(name, weight):
    ensemble, operands, specs, expected = ensemble_on_one_device(name, (weight,))
    layer = jax.shard_map(ensemble, in_specs=(specs,), out_specs=P("a"), check_vma=True)
    actual, _ = run_on(make_mesh(AxisType.Auto, 4), step(layer), operands, specs)
    assert_close(actual, expected, TOLERANCE)


@both_kinds
@pytest.mark.parametrize(
    ("name", "specs"),
    [
        ("dense", {"x": P("a", None, "b"), "kernel": P("b")}),
        ("dense", {"kernel": P("a", "b"), "bias": P("b")}),
        ("batch norm", {"x": P("a", None, "b"), "scale": P("b")}),
        ("masked batch norm, channels first", {"x": P(None, "a"), "residual": P("b"), "mask": P("a")}),
        ("lstm", {"x": P("a", None, "b"), "kernel": P(None, "b"), "recurrent_kernel": P("a")}),
        ("rnn, time-major", {"x": P(None, "a"), "initial_state": P("b", "a"), "lengths": P("b")}),
    ],
    ids=["contracted", "weights", "channels", "unlike", "gates", "state"],
)
def test_any_other_sharding_gives_the_right_answer(name, specs, kind):
    function, operands, expected = on_one_device(name)
    specs = dict.fromkeys(operands, P()) | specs
    actual, _ = run_on(make_mesh(kind, 2, 2), step(call(function)), operands, specs)
    assert_close(actual, expected, TOLERANCE)


@pytest.mark.parametrize("mapped", [False, True], ids=["alone", "mapped"])
@pytest.mark.parametrize("name", ["dense", "batch norm"])
def test_a_batch_on_the_second_axis_of_an_explicit_mesh_stays_put(name, mapped):
    function, operands, _ = on_one_device(name)
    operands = operands | {"x": operands["x"].swapaxes(0, 1)}
    if mapped:
        operands["x"] = np.stack([operands["x"], -2 * operands["x"]])
    layer = (
        jax.vmap(call(function), ({name: 0 if name == "x" else None for name in operands},))
        if mapped
        else call(function)
    )
    actual, compiled = run_on(make_mesh(AxisType.Explicit, 2, 2), step(layer), operands, by_rows(operands, ("a", "b")))
    assert_close(actual, run_native(step(layer), operands), TOLERANCE)
    assert communication(compiled).keys() == {"all-reduce"}


@every_operation
@pytest.mark.parametrize(
    ("rows", "axes", "kind"),
    [(6, "a", AxisType.Auto), (6, "a", AxisType.Explicit), (7, None, AxisType.Auto)],
    ids=["6-auto", "6-explicit", "7-replicated"],
)
def test_rows_that_do_not_divide_by_the_devices(rows, axes, kind, name):
    function, operands, expected = on_one_device(name, rows)
    actual, _ = run_on(make_mesh(kind, 2, 2), step(call(function)), operands, by_rows(operands, axes))
    assert_close(actual, expected, TOLERANCE)


@every_operation
def test_one_device_pays_nothing_for_the_others(name):
    function, operands, expected = on_one_device(name)
    compiled = jax.jit(step(call(function))).lower(operands).compile()
    assert not communication(compiled)
    # Split into a group per device, a kernel's results would have a leading axis of 4.
    results = [result for result, opcode in instructions(compiled) if opcode == "custom-call"]
    assert results
    assert not [result for result in results if "[4," in result]

    actual, on_a_mesh = run_on(make_mesh(AxisType.Explicit, 1), step(call(function)), operands, by_rows(operands))
    assert_close(actual, expected, 0)
    assert sorted(instructions(on_a_mesh)) == sorted(instructions(compiled))


@every_operation
@pytest.mark.parametrize("devices", [1, 4])
def test_export(devices, name):
    function, operands, expected = on_one_device(name)
    mesh = make_mesh(AxisType.Auto, devices)
    operands = jax.device_put(operands, jax.tree.map(lambda spec: NamedSharding(mesh, spec), by_rows(operands)))
    exported = jax.export.export(jax.jit(step(call(function))), disabled_checks=jx.export_checks())(operands)
    assert exported.nr_devices == devices
    compiled = jax.jit(exported.call).lower(operands).compile()
    assert_close(compiled(operands), expected, TOLERANCE)
    assert targets(compiled)
    assert communication(compiled).keys() <= {"all-reduce"}


@pytest.mark.no_kernel
def test_export_needs_the_checks_disabled():
    with pytest.raises(ValueError, match="jax_xsmm_batch_statistics"):
        jax.export.export(jax.jit(jx.batch_statistics))(normal(0, 8, 3))


CACHED_PROGRAM = """
import sys
import jax, numpy as np
import jax_xsmm as jx

jax.config.update("jax_num_cpu_devices", 4)
jax.config.update("jax_compilation_cache_dir", sys.argv[1])
jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)

def loss(kernel, x):
    y, _ = jx.batch_norm(jx.dense(x, kernel), activation="relu")
    y, _ = jx.rnn(y, kernel, kernel)
    y, _ = jx.gru(y, *[jax.numpy.tile(kernel, 3)] * 2)
    y, _ = jx.lstm(y, *[jax.numpy.tile(kernel, 4)] * 2)
    gates = jax.numpy.tile(kernel, 4).astype("bfloat16")
    state = (y[:, 0].astype("bfloat16"), y[:, 1].astype("bfloat16"))
    y += jx.lstm(y.astype("bfloat16"), gates, gates, gates[0], initial_state=state)[0] / 4096
    return jx.brgemm(y, y.mT).sum()

random = np.random.default_rng(0)
with jax.set_mesh(jax.make_mesh((4,), ("a",), (jax.sharding.AxisType.Auto,))):
    x = jax.device_put(random.standard_normal((8, 3, 5), np.float32), jax.P("a"))
    kernel = random.standard_normal((5, 5), np.float32) / 3
    jax.monitoring.register_event_listener(lambda event, **_: print(event))
    np.save(sys.argv[2], jax.jit(jax.grad(loss))(kernel, x))
"""


@pytest.mark.slow
@pytest.mark.no_kernel
def test_the_persistent_cache_serves_another_process_on_another_backend(tmp_path):
    """The two order their sets differently."""

    def run(isa, seed, output):
        command = [sys.executable, "-P", "-c", CACHED_PROGRAM, tmp_path / "cache", output]
        environment = os.environ | {"JAX_XSMM_ISA": isa, "PYTHONHASHSEED": seed}
        events = subprocess.check_output(command, env=environment, text=True, timeout=120)
        return (events.count("/cache_misses"), events.count("/cache_hits")), np.load(output)

    first, computed = run(jx.cpu_info().isa, "1", tmp_path / "first.npy")
    second, from_cache = run("portable", "3", tmp_path / "second.npy")
    assert (first, second) == ((1, 0), (0, 1))
    assert_close(from_cache, computed, TOLERANCE)
