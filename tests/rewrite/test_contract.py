"""What `accelerate` promises of any function: its arguments, results, effects, random bits and types."""

import dataclasses
import inspect
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import io_callback
from rewrite.checks import BIAS, KERNEL, XS, X, assert_alike, assert_same, compilations, found, layer, recurrent
from support import targets

import jax_xsmm as jx
from jax_xsmm._core.machine import always_native


def test_it_has_the_functions_signature_and_decorates_methods():
    def function(x, /, scale=2, *, name):
        """Scales."""

    accelerated = jx.accelerate(function)
    assert (inspect.signature(accelerated), accelerated.__doc__) == (inspect.signature(function), "Scales.")

    class Model:
        @jx.accelerate
        def __call__(self, x):
            return x

    assert_alike(Model()(X), X)


@pytest.mark.smoke
def test_what_is_no_array_passes_through():
    token = object()

    def function(x, times, *, options):
        assert (type(times), options["token"]) == (int, token)
        for _ in range(times):
            x = options["layer"](KERNEL, x)
        return {"x": x, "others": (times, 0.5, True, "text", None, token, np, [])}

    options = {"layer": layer, "token": token, "unhashable": {1}}
    ours, theirs = jx.accelerate(function)(X, 2, options=options), function(X, 2, options=options)
    assert_alike(ours["x"], theirs["x"])
    assert [(type(one), one) for one in ours["others"]] == [(type(one), one) for one in theirs["others"]]


def test_equal_numbers_of_other_types_are_other_arguments():
    accelerated = jx.accelerate(lambda number: repr(number))
    assert list(map(accelerated, [1, 1.0, True, 0.0, -0.0])) == ["1", "1.0", "True", "0.0", "-0.0"]


def test_settings_that_change_between_calls_are_seen():
    @dataclasses.dataclass
    class Settings:
        scale: int
        names: set

    settings, accelerated = Settings(2, set()), jx.accelerate(lambda own: own.scale + len(own.names))
    assert accelerated(settings) == 2
    settings.scale = 3
    assert accelerated(settings) == 3
    settings.names.add("a")
    assert accelerated(settings) == 4


def test_weak_types_keys_and_inputs_come_back_as_they_are():
    def function(x, weak, key):
        return x, weak * 2, jnp.asarray(1.0), key, jnp.full((2, 2), 1.0) @ jnp.full((2, 2), 2.0)

    args = X, jnp.asarray(1.0), jax.random.key(0)
    assert_alike(jx.accelerate(function)(*args), jax.jit(function)(*args))
    assert_alike(jx.accelerate(function, dtype=jnp.bfloat16)(*args), jax.jit(function)(*args))


def test_float64_is_left():
    with jax.enable_x64():
        wide = [array.astype(np.float64) for array in (KERNEL, XS)]
        assert not found(jx.accelerate(recurrent, dtype=jnp.bfloat16), *wide)
        assert assert_same(recurrent, KERNEL, XS) == ["rnn"]


def test_bad_arguments():
    with pytest.raises(TypeError, match="fn must be"):
        jx.accelerate(3)
    for dtype in jnp.float16, jnp.int8, "no type":
        with pytest.raises(TypeError, match="dtype"):
            jx.accelerate(layer, dtype=dtype)
    with pytest.raises(ZeroDivisionError):
        jx.accelerate(lambda x: 1 // 0)(X)


def test_calling_again_compiles_nothing():
    accelerated = jx.accelerate(lambda kernel, xs, name: recurrent(kernel, xs).sum())
    for function in accelerated, jax.grad(accelerated):
        function(KERNEL, XS, "name")
        with compilations() as compiled:
            function(KERNEL + 1, XS, "name")
        assert not compiled


@pytest.mark.sampled(2)
@pytest.mark.parametrize("partitionable", [False, True])
def test_random_bits_are_the_same(partitionable, backend):
    def function(key):
        keys, shapes = jax.random.split(key, (2, 3)), [(), (0,), (3, 5), (4, 6), (2, 4099), (64, 1040)]
        draws = [jax.random.bits(key, shape, dtype) for shape in shapes for dtype in (np.uint8, np.uint16, np.uint32)]
        return draws, jax.vmap(jax.vmap(lambda key: jax.random.bits(key, (70,))))(keys)

    with jax.threefry_partitionable(partitionable):
        accelerated, key = jx.accelerate(function), jax.random.key(7)
        assert_alike(jax.jit(accelerated)(key), jax.jit(function)(key))
        assert found(accelerated, key) == ["random_bits"] * (16 if partitionable else 8)


@pytest.mark.parametrize("partitionable", [False, True])
def test_random_bits_on_another_platform_and_under_vmap(partitionable):
    def draw(key):
        return jax.random.bits(key, (6, 512))

    with jax.threefry_partitionable(partitionable):
        keys = jax.random.split(jax.random.key(7), 3)
        assert_alike(jax.vmap(jx.accelerate(draw))(keys), jax.vmap(draw)(keys))
        (equation,) = (one for one in jax.make_jaxpr(jx.accelerate(draw))(keys[0]).eqns if "step" in one.params)
        seeds = np.arange(equation.invars[0].aval.size, dtype=np.uint32).reshape(-1, 3)
        assert_alike(equation.params["step"].by_rules(seeds), equation.primitive.bind(seeds, **equation.params))


def test_random_bits_of_64_bits_and_of_a_setting_made_inside():
    def function(key):
        with jax.threefry_partitionable(False):
            inside = jax.random.bits(key, (3,), np.uint32)
        return inside, jax.random.bits(key, (), np.uint64)

    with jax.enable_x64():
        key = jax.random.PRNGKey(7)
        assert_alike(jx.accelerate(function)(key), jax.jit(function)(key))


@pytest.mark.parametrize("generator", ["rbg", "unsafe_rbg"])
def test_other_generators_draw_the_same_in_a_loop(generator):
    def function(key):
        def step(h, key):
            return jnp.tanh(h @ KERNEL + jax.random.uniform(key, (4, 4)) @ KERNEL), h

        return jax.lax.scan(step, X, jax.random.split(key, 4))

    key = jax.random.key(0, impl=generator)
    assert_alike(jx.accelerate(function)(key), jax.jit(function)(key))


@pytest.mark.smoke
@pytest.mark.parametrize("reverse", [False, True])
def test_callbacks_happen_as_often_and_in_order(reverse):
    seen = []

    def note(name, array):
        jax.debug.callback(lambda array: seen.append((name, round(float(array.sum()), 3))), array, ordered=True)

    def function(kernel, xs):
        def step(h, x):
            note("input", x)
            h = jnp.tanh(h @ kernel + x @ kernel)
            note("state", h)
            return h, None

        note("first", kernel)
        h, _ = jax.lax.scan(step, X, xs, reverse=reverse)
        jax.lax.scan(step, X, xs[:2])  # Nothing reads it.
        note("mean", mean := h.mean(0))
        note("last", (h - mean) * jax.lax.rsqrt(h.var(0) + 1))
        return h.sum()

    def notes(function):
        seen.clear()
        jax.block_until_ready(jax.jit(jax.grad(function))(KERNEL, XS))
        jax.effects_barrier()
        return list(seen)

    assert notes(jx.accelerate(function)) == notes(function) and len(seen) == 17
    assert "rnn" in found(jx.accelerate(function), KERNEL, XS)


def test_prints_and_a_callback_that_feeds_a_cell(capsys):
    def run(wrap):
        numbers = iter(np.arange(9, dtype=np.float32))

        def step(h, x):
            jax.debug.print("step", ordered=True)
            number = io_callback(lambda: next(numbers), jax.ShapeDtypeStruct((), np.float32), ordered=True)
            return jnp.tanh(h @ KERNEL + (x * number) @ KERNEL), h

        result = jax.block_until_ready(wrap(lambda xs: jax.lax.scan(step, X, xs))(XS))
        jax.effects_barrier()
        assert capsys.readouterr().out == "step\n" * 5
        return result

    assert_alike(run(jx.accelerate), run(jax.jit))


def test_a_mutable_array_in_a_loop():
    def function(xs):
        total = jax.new_ref(jnp.zeros((4, 4)))

        def step(h, x):
            total[...] += h
            return jnp.tanh(h @ KERNEL + x @ KERNEL), total[...] @ KERNEL

        return jax.lax.scan(step, X, xs), total[...]

    assert_alike(jx.accelerate(function)(XS), jax.jit(function)(XS))


def rounded(array):
    return jax.lax.reduce_precision(array, 8, 7)


def convolve(x, kernel, precision=None):
    return jax.lax.conv(x[None], kernel[None, :, :2], (1,), "SAME", precision)


PRODUCTS = {
    "matrices": jnp.matmul,
    "vectors": lambda x, kernel, **options: jnp.dot(x[0], kernel[0], **options),
    "batched": lambda x, kernel, **options: jnp.einsum("bi,bi->b", x, kernel, **options),
    "in a branch": lambda x, kernel, **options: jax.lax.cond(
        x[0, 0] > 0, lambda: jnp.matmul(x, kernel, **options), lambda: x
    ),
    "in a loop": lambda x, kernel, **options: jax.lax.map(lambda row: jnp.dot(row, kernel, **options), x),
    "as a bias": lambda x, kernel, **options: jnp.dot(x, kernel, **options) + jnp.dot(x[0], kernel, **options),
    "convolution": convolve,
}


@pytest.mark.parametrize("backend_name", ["cpu", "gpu"])
def test_bfloat16_holds_for_every_product_unless_it_asks_for_highest(backend_name, monkeypatch):
    def function(x, kernel, **options):
        return {name: product(x, kernel, **options) for name, product in PRODUCTS.items()}

    monkeypatch.setattr(jax, "default_backend", lambda: backend_name)
    with always_native(False):
        narrow = jx.accelerate(function, dtype=jnp.bfloat16)
        exact = jax.jit(function)
        assert_alike(narrow(X, KERNEL), exact(rounded(X), rounded(KERNEL)), 1e-6)
        assert_alike(narrow(X, KERNEL, precision="highest"), exact(X, KERNEL), 1e-6)


def test_bfloat16_keeps_the_types_of_states_and_gradients():
    def loss(kernel, xs):
        return (recurrent(kernel, xs) + convolve(xs[0], kernel)).sum()

    narrow = jx.accelerate(loss, dtype=jnp.bfloat16)
    assert_alike(*(jax.jit(jax.value_and_grad(one, (0, 1)))(KERNEL, XS) for one in (narrow, loss)), 0.03)
    assert "in bfloat16" in jx.explain(narrow, KERNEL, XS)[0].reason
    with jax.default_matmul_precision("highest"):
        assert "in float32" in jx.explain(narrow, KERNEL, XS)[0].reason


def test_on_another_platform_nothing_is_rewritten(monkeypatch):
    def function(kernel, xs, key):
        y = layer(kernel, recurrent(kernel, xs))
        return (y - y.mean(0)) * jax.lax.rsqrt(y.var(0) + 1), jax.random.bits(key, (2048,))

    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    entries = jx.explain(jx.accelerate(function), KERNEL, XS, jax.random.key(0))
    assert [entry.name for entry in entries] == ["scan", *["dot_general"] * 3]
    assert all("CPU" in entry.reason for entry in entries)


def test_explain_gives_the_users_lines():
    def function(kernel, xs):
        h, _ = jax.lax.scan(lambda h, x: (jnp.sin(h @ kernel), None), xs[0], xs)
        h = jax.lax.conv(h[None], kernel[..., None], (1,), "SAME")[0]
        h = jnp.einsum("bi,io->bo", h.astype(jnp.float16), kernel.astype(jnp.float16))
        return jax.lax.while_loop(lambda h: h.sum() > 0, lambda h: h @ h, h)

    entries, first = jx.explain(jx.accelerate(function), KERNEL, XS), function.__code__.co_firstlineno
    expected = [("scan", 1), ("packed_product", 1), ("conv", 2), ("dot_general", 3), ("while", 4)]
    assert [(entry.name, entry.reason.rpartition(" at ")[2]) for entry in entries] == [
        (name, f"{__file__}:{first + line}") for name, line in [*expected, ("dot_general", 4)]
    ]
    assert "sin" in entries[0].reason and "float16" in entries[3].reason
    assert entries[0]._fields == ("name", "arrays", "native", "reason")


def shaped(*shapes):
    return [jax.ShapeDtypeStruct(shape, np.float32) for shape in shapes]


def test_the_cost_rules_leave_what_would_not_gain():
    def dense(x, kernel, bias):
        return jax.nn.relu(x @ kernel + bias)

    def draws(size):
        return found(jx.accelerate(lambda key: jax.random.bits(key, size)), key)

    key = jax.random.key(0)
    with always_native(False):
        assert found(jx.accelerate(dense), *shaped((512, 512), (512, 512), (512,))) == ["dense"]
        assert found(jx.accelerate(recurrent), *shaped((128, 128), (64, 32, 128))) == ["rnn"]
        assert found(jx.accelerate(jnp.matmul), *shaped((512, 512), (512, 512))) == ["dense"]
        assert not found(jx.accelerate(jnp.matmul), *shaped((32, 32), (32, 32)))
        assert "short" in jx.explain(jx.accelerate(recurrent), *shaped((128, 128), (2, 32, 128)))[0].reason
        assert not targets(jax.jit(jx.accelerate(dense)).lower(X, KERNEL, BIAS).compile())
        assert draws((1 << 14,)) and not draws((4,))
        assert_same(lambda kernel, xs: layer(kernel, recurrent(kernel, xs)), KERNEL, XS)


@pytest.mark.parametrize(
    ("subscripts", "left", "right", "pays"),
    [
        ("bi,bi->b", (8192, 256), (8192, 256), False),
        ("bi,bi->bi", (2048, 1024), (2048, 1024), False),
        ("i,j->ij", (2048,), (1024,), False),
        ("bij,bj->bi", (512, 64, 64), (512, 64), False),
        ("bij,bjk->bik", (65536, 3, 3), (65536, 3, 3), False),
        ("bij,bjk->bik", (64, 64, 64), (64, 64, 64), True),
        ("ij,j->i", (2048, 2048), (2048,), False),
        ("i,ij->j", (2048,), (2048, 2048), True),
    ],
)
def test_thin_products_are_left(by_size, subscripts, left, right, pays):
    function = jx.accelerate(lambda *operands: jnp.einsum(subscripts, *operands))
    assert bool(found(function, *(jax.ShapeDtypeStruct(shape, np.float32) for shape in (left, right)))) == pays


def test_a_long_program():
    def function(x, kernel):
        for index in range(20_000):
            x = x @ kernel if index % 5000 == 0 else jax.lax.add(x, kernel)
        return jax.lax.rsqrt(x - x.mean(0))

    def in_a_loop(x, kernel):
        def step(h, _):
            for _ in range(2 * sys.getrecursionlimit()):
                h = jax.lax.add(h, kernel)
            return h @ kernel, None

        return jax.lax.scan(step, x, length=4)

    assert found(jx.accelerate(function), X, KERNEL) == ["dense"] * 4
    assert "too long" in jx.explain(jx.accelerate(in_a_loop), X, KERNEL)[0].reason


def test_it_needs_no_library_of_models():
    code = """
import sys
sys.modules["flax"] = None  # As if it were not installed.
import jax, jax_xsmm as jx
jax.eval_shape(jx.accelerate(lambda x: x @ x), jax.ShapeDtypeStruct((2, 2), "float32"))
assert not {"haiku", "equinox", "keras"} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", code], check=True)
