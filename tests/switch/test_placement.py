"""In a process that has a GPU, what is placed on the CPU runs on the kernels, and the rest is stock JAX.

With `JAX_PLATFORMS=cuda,cpu` the GPU is real. Otherwise JAX only says that it has one.
"""

import enum
import functools

import flax.linen as nn
import jax
import jax.export
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from flax.core import FrozenDict
from jax.experimental import io_callback
from rewrite.checks import KERNEL, XS, X
from support import assert_close, targets
from switch.odd_programs import descend, loss

import jax_xsmm as jx
import jax_xsmm.linen
import jax_xsmm.nnx
from jax_xsmm import _extension

pytestmark = pytest.mark.smoke

CPU = jax.devices("cpu")[0]
ON_CPU = jax.NamedSharding(jax.sharding.Mesh([CPU], "a"), jax.P())
CELL = ["recurrent_forward", "recurrent_backward"]


@pytest.fixture(autouse=True)
def _with_a_gpu(monkeypatch):
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    with jax.default_matmul_precision("highest"):
        yield


def ran_on_kernels(function, *args):
    _extension.forget_calls()
    result = jax.block_until_ready(function(*args))
    return result, bool(_extension.last_call()[0])


def for_gpu(function, *args):
    return jax.export.export(jax.jit(function), platforms=["cuda"])(*args).mlir_module()


def by_default_device(step):
    with jax.default_device(CPU):
        return jax.jit(step)(KERNEL)


def by_name_of_default_device(step):
    with jax.default_device("cpu"):
        return jax.jit(step)(KERNEL)


def by_argument(step):
    return jax.jit(step)(jax.device_put(KERNEL, CPU))


def by_mesh(step):
    return jax.jit(step)(jax.device_put(KERNEL, ON_CPU))


def by_sharding_of_result(step):
    return jax.jit(step, out_shardings=ON_CPU)(KERNEL)


def by_sharding_of_shape(step):
    return jax.jit(step).lower(jax.ShapeDtypeStruct(KERNEL.shape, KERNEL.dtype, sharding=ON_CPU)).compile()(KERNEL)


def by_carry_of_loop(step):
    return jax.lax.fori_loop(0, 1, lambda _, kernel: step(kernel), jax.device_put(KERNEL, CPU))


PLACEMENTS = [value for name, value in dict(globals()).items() if name.startswith("by_")]


@pytest.mark.parametrize("place", PLACEMENTS)
@pytest.mark.parametrize("way", ["enable", "accelerate"])
def test_a_program_on_the_cpu_is_accelerated(way, place):
    expected = descend(KERNEL)
    jx.enable() if way == "enable" else None
    wrapped = loss if way == "enable" else jx.accelerate(loss)
    actual, is_native = ran_on_kernels(place, lambda kernel: kernel - 0.1 * jax.grad(wrapped)(kernel))
    assert is_native and actual.devices() == {CPU}
    assert_close(actual, expected, 1e-5)


def test_one_jitted_function_follows_its_arguments_under_the_switch():
    jx.enable(dtype=jnp.bfloat16)
    step = jax.jit(functools.partial(descend))
    for _ in range(2):
        text = step.lower(KERNEL).as_text()
        assert "xsmm" not in text and "bf16" not in text
        assert targets(step.lower(jax.device_put(KERNEL, CPU)).compile()) == CELL


def test_on_the_gpu_an_accelerated_function_is_the_users_own():
    with jax.default_matmul_precision(None):
        ours, stock = (for_gpu(jax.grad(function), KERNEL) for function in (jx.accelerate(loss), loss))
    assert "HIGHEST" not in ours and "custom_call" not in ours
    assert all(ours.count(name) == stock.count(name) > 0 for name in ("stablehlo.dot_general", "stablehlo.while"))
    compiled = jax.jit(jax.grad(jx.accelerate(loss))).lower(KERNEL).compile()
    assert " conditional(" not in compiled.as_text()
    assert_close(compiled(KERNEL), jax.grad(loss)(KERNEL), 1e-5)


def test_outside_jit_the_arguments_decide():
    assert not ran_on_kernels(jx.accelerate(loss), KERNEL)[1]
    assert ran_on_kernels(jx.accelerate(loss), jax.device_put(KERNEL, CPU))[1]


def test_a_function_with_effects_can_be_mapped_and_follows_the_default_device():
    seen = []

    def logged(kernel):
        io_callback(seen.append, None, kernel[0, 0])
        return loss(kernel)

    mapped = jax.jit(jax.vmap(jx.accelerate(logged)))
    assert not ran_on_kernels(mapped, np.stack([KERNEL] * 2))[1]
    with jax.default_device(CPU):
        assert ran_on_kernels(mapped, np.stack([KERNEL] * 2))[1]
    jax.effects_barrier()
    assert len(seen) == 4


def logging_its_cotangent(log):
    function = jax.custom_vjp(lambda x: x)
    function.defvjp(lambda x: (x, None), lambda _, dy: (log(dy), (dy,))[1])
    return function


def logging_by_custom_gradient(log):
    return jax.custom_gradient(lambda x: (x, lambda dy: (log(dy), dy)[1]))


def logging_its_point(log):
    function = jax.custom_jvp(lambda x: x)
    function.defjvp(lambda xs, dxs: (log(*xs), (*xs, *dxs))[1])
    return jax.jit(function)


@pytest.mark.parametrize("rule", [logging_its_cotangent, logging_by_custom_gradient, logging_its_point])
def test_a_rule_with_effects_can_be_mapped(rule):
    seen = []
    function = rule(functools.partial(io_callback, seen.append, None))
    gradients = jax.jit(jax.vmap(jax.grad(jx.accelerate(lambda x: function(x) ** 2))))(np.float32([1, 2]))
    jax.effects_barrier()
    assert list(gradients) == [2, 4] and len(seen) == 2


def test_a_backward_rule_may_write_to_a_ref():
    @jax.jit
    def last_cotangent(x):
        seen = jax.new_ref(jnp.zeros(()))
        function = jax.custom_vjp(lambda seen, x: x)
        function.defvjp(lambda seen, x: (x, seen), lambda seen, dy: (seen.set(dy), (None, dy))[1])
        return jax.grad(jx.accelerate(lambda x: function(seen, x) ** 2))(x), seen[...]

    assert last_cotangent(3.0) == (6, 6)


def test_jaxs_own_rules_leave_the_choice_to_lowering():
    step = jax.jit(jax.grad(jx.accelerate(lambda kernel: loss(jax.nn.relu(kernel) + jax.nn.softplus(kernel)))))
    assert ran_on_kernels(step, jax.device_put(KERNEL, CPU))[1]


def test_static_arguments_are_not_taken_for_pytrees():
    jx.enable()
    x = jax.device_put(X, CPU)
    assert jx.accelerate(jax.jit(lambda x, rows: x[:rows], static_argnums=1))(x, 2).shape == X[:2].shape
    unsortable = FrozenDict(dict.fromkeys(enum.Enum("Key", "A B"), 1))
    assert np.array_equal(jax.jit(lambda _, x: x, static_argnums=0)(unsortable, x), X)


@pytest.mark.parametrize("way", ["enable", "accelerate"])
def test_explain_follows_the_arguments(way):
    jx.enable() if way == "enable" else None
    function = loss if way == "enable" else jx.accelerate(loss)
    (entry,) = jx.explain(function, jax.device_put(KERNEL, CPU))
    assert entry.name == "rnn" and entry.native
    entries = jx.explain(function, KERNEL)
    assert entries and not any(entry.native for entry in entries)


def with_linen(layers, x):
    class Model(nn.Module):
        @nn.compact
        def __call__(self, x):
            x = layers.max_pool(layers.LayerNorm()(layers.Conv(4, (3,))(x)), (2,))
            return layers.Dense(3)(layers.RNN(nn.GRUCell(4))(layers.BatchNorm(False)(x)))

    return Model().init_with_output(jax.random.key(0), x)[0]


def with_nnx(layers, x):
    rngs = nnx.Rngs(0)
    x = layers.LayerNorm(4, rngs=rngs)(layers.Conv(x.shape[-1], 4, (3,), rngs=rngs)(x))
    x = layers.RNN(nnx.GRUCell(4, 4, rngs=rngs))(layers.BatchNorm(4, rngs=rngs)(x))
    return layers.Linear(4, 3, rngs=rngs)(x)


@pytest.mark.parametrize(("model", "ours", "stock"), [(with_linen, jx.linen, nn), (with_nnx, jx.nnx, nnx)])
def test_the_flax_layers_are_flaxs_own_unless_the_cpu_is_the_default_device(model, ours, stock):
    with jax.default_matmul_precision(None):
        assert "HIGHEST" not in for_gpu(functools.partial(model, ours), XS)
    expected = jax.jit(model, static_argnums=0)(stock, XS)
    step = functools.partial(jax.jit(model, static_argnums=0), ours, XS)
    actual, is_native = ran_on_kernels(step)
    assert not is_native and np.array_equal(actual, expected)
    with jax.default_device(CPU):
        actual, is_native = ran_on_kernels(step)
    assert is_native
    assert_close(actual, expected, 1e-4)


def test_an_operation_is_native_on_the_cpu():
    actual, is_native = ran_on_kernels(jx.dense, jax.device_put(X, CPU), KERNEL)
    assert is_native
    assert_close(actual, X @ KERNEL, 1e-5)
