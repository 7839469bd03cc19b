"""`accelerate` keeps no trace of its own: a call sees what the bare function would, and changes what it would."""

import functools
import gc
import os
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from rewrite.checks import KERNEL, XS, X, assert_alike, compilations, found, layer, noise, recurrent
from support import on_mesh

import jax_xsmm as jx

pytestmark = [pytest.mark.smoke, pytest.mark.usefixtures("by_size")]


def test_a_keras_model_after_set_weights():
    os.environ["KERAS_BACKEND"] = "jax"
    import keras

    model = keras.Sequential([keras.Input((4,)), keras.layers.Dense(4, "tanh", kernel_initializer="zeros")])
    accelerated = jx.accelerate(lambda model, x: model(x))
    assert not accelerated(model, X).any()
    model.set_weights([KERNEL, KERNEL[0]])
    assert_alike(accelerated(model, X), layer(KERNEL, X))


def test_objects_that_change_in_place():
    class Holder:
        __slots__ = ("kernel",)

    holder, table = Holder(), np.ones(4, np.float32)
    accelerated = jx.accelerate(lambda holder, x: layer(holder.kernel, x) * table)
    for scale in 1, 2:
        holder.kernel, table[:] = scale * KERNEL, scale
        assert_alike(accelerated(holder, X), scale * layer(scale * KERNEL, X))


def test_a_new_jit_sees_a_closure_as_it_is_now():
    loss = jx.accelerate(lambda x: scale * x.sum())
    for scale in 2.0, 3.0:
        assert (jax.jit(jax.grad(loss))(X) == scale).all()


def test_each_call_runs_the_functions_python():
    calls = []
    accelerated = jx.accelerate(lambda x: calls.append(0))
    assert [accelerated(X) for _ in range(3)] == [None] * 3 and len(calls) == 3


@pytest.mark.parametrize("call", [lambda f: f, jax.jit, jax.grad], ids=["eager", "jit", "grad"])
def test_nothing_outlives_the_function(call):
    def closing_over(kernel):
        def step(h, x):
            return jnp.tanh(h @ kernel + x), None

        inner = jax.jit(lambda x: layer(kernel, x))
        return jx.accelerate(lambda xs: inner(jax.lax.scan(step, X, xs)[0]).sum()), weakref.ref(kernel)

    function, kernel = closing_over(jnp.array(KERNEL))
    call(function)(XS)
    del function
    gc.collect()
    assert kernel() is None


def test_rules_that_print_alike_are_kept_apart():
    def with_slope(slope):
        identity = jax.custom_vjp(lambda x: x)
        identity.defvjp(lambda x: (x, None), lambda _, cotangent: (slope * cotangent,))
        return jax.jit(lambda x: jax.lax.map(lambda x: identity(x @ np.eye(4, dtype="f")), x).sum())

    gradient = jax.grad(jx.accelerate(lambda x, function: function(x)))
    assert [gradient(XS, with_slope(slope)).max() for slope in (2.0, 3.0)] == [2, 3]


WIDE, LONG = noise(0, 128, 128, scale=0.1), noise(1, 6, 64, 128)


def step(carry, x):
    h, kernel = carry
    return (jnp.tanh(h @ WIDE + x), kernel), h


@jax.jit
def long_function(x):
    return functools.reduce(lambda x, _: layer(WIDE, x), range(12), x)


def positive(x):
    return jnp.abs(x).sum() > 0


REPEATED = {
    "layers": lambda xs: jax.nn.standardize(layer(WIDE, xs)),
    "windows": lambda xs: jax.lax.conv(xs, WIDE[:8, :64, None], (1,), "SAME"),
    "dropout": lambda xs: xs * jax.random.bernoulli(jax.random.key(0), 0.5, xs.shape),
    "cell": lambda xs: jax.lax.scan(step, (xs[0], WIDE), xs)[1],
    "jitted cell": functools.partial(jax.jit(recurrent), WIDE),
    "long jit": long_function,
    "branch": lambda xs: jax.lax.cond(positive(xs), long_function, jnp.sin, xs),
    "checkpoint": jax.checkpoint(long_function),
}


@pytest.mark.sampled(3)
@pytest.mark.parametrize("name", REPEATED)
@pytest.mark.parametrize("outside", [lambda f: f, jax.grad], ids=["value", "grad"])
def test_an_eager_call_compiles_no_more_than_the_bare_one(name, outside, kernels):
    def loss(xs):
        return jnp.sin(REPEATED[name](xs)).mean()

    counts, results = [], []
    for function in outside(jx.accelerate(loss)), outside(loss):
        function(2 * LONG)
        with compilations() as compiled:
            results.append(function(LONG))
        counts.append(len(compiled))
    assert counts[0] <= counts[1]
    assert_alike(*results, 1e-4)


def test_an_eager_call_on_an_explicit_mesh_compiles_nothing_again():
    with on_mesh(jax.sharding.AxisType.Explicit):
        accelerated, x = jx.accelerate(layer), jax.device_put(LONG[0], jax.P("a"))
        accelerated(WIDE, x)
        with compilations() as compiled:
            y = accelerated(WIDE, x)
        assert not compiled and y.sharding == layer(WIDE, x).sharding
        assert_alike(y, layer(WIDE, x))


def test_a_kept_loop_does_not_keep_what_was_known_of_its_operands():
    def masked(h, inputs):
        return jnp.tanh((h * inputs[1]) @ WIDE + inputs[0]), None

    def function(xs, most, reverse):
        masks = most - (xs[..., :1] > 0).astype(np.float32)
        return jax.lax.scan(masked, xs[0], (xs, masks), reverse=reverse)[0]

    for settings in (1, False), (2, False), (1, True):
        assert_alike(jx.accelerate(function)(LONG, *settings), function(LONG, *settings))


def test_an_eager_call_frees_its_intermediate_arrays():
    def count():
        alive.append(sum(array.shape == (7, 11) for array in jax.live_arrays()))

    def function(x):
        x = functools.reduce(lambda x, _: jnp.sin(x), range(20), x)
        jax.debug.callback(lambda _: count(), x[0, 0])
        return x

    alive = []
    jx.accelerate(function)(jnp.ones((7, 11)))
    jax.effects_barrier()
    assert alive[0] < 5


class Model(nnx.Module):
    def __init__(self):
        rngs = nnx.Rngs(0)
        self.first, self.second = (nnx.Linear(4, 4, rngs=rngs) for _ in range(2))
        self.norm, self.dropout = nnx.BatchNorm(4, rngs=rngs), nnx.Dropout(0.5, rngs=rngs)
        self.attention = nnx.MultiHeadAttention(2, 4, decode=True, rngs=rngs)
        self.seen, self.total, self.steps = nnx.Intermediate(jnp.ones(2)), jnp.zeros(()), 0

    def __call__(self, x):
        return self.dropout(self.norm(self.second(self.first(x))))


def count_steps(model):
    model.steps += 1
    model.total += model(X).sum()


def tie(model):
    model.second.kernel = model.first.kernel


def swap(model):
    model.first, model.second = model.second, model.first


def grow(model):
    model.third = nnx.Linear(4, 2, rngs=nnx.Rngs(1))
    model.third.bias = model.first.bias
    model.first.bias[...] += 1
    return model.third


def decode(model):
    model.attention.init_cache((1, 3, 4))
    return [model.attention(X[None, index : index + 1]) for index in range(2)]


CHANGES = {
    "call": lambda model: model(X),
    "eval": lambda model: model.eval(),
    "pop": lambda model: nnx.pop(model, nnx.Intermediate),
    "delete": lambda model: delattr(model, "second"),
    "part": lambda model: model.norm,
    "new model": lambda model: nnx.Sequential(model.first, nnx.Linear(4, 2, rngs=nnx.Rngs(1))),
    **{function.__name__: function for function in (count_steps, tie, swap, grow, decode)},
}


@pytest.fixture(scope="module")
def original():
    return Model()


@pytest.mark.sampled(4)
@pytest.mark.parametrize("name", CHANGES)
@pytest.mark.parametrize("outside", [lambda f: f, nnx.jit], ids=["eager", "jit"])
def test_an_nnx_model_ends_up_as_under_nnx_jit(original, name, outside):
    def after(function):
        model = nnx.clone(original)
        first, kernel = model.first, model.second.kernel
        result = function(model)
        # Ties show in the graph, and so does which of the old objects each attribute now holds.
        return nnx.split((model, result, first, kernel))

    with jax.checking_leaks():
        graph, state = after(outside(jx.accelerate(CHANGES[name])))
    expected_graph, expected_state = after(nnx.jit(CHANGES[name]))
    assert graph == expected_graph
    assert_alike(state, expected_state, 1e-4)


@pytest.mark.parametrize("outside", [lambda f: f, nnx.jit], ids=["eager", "jit"])
def test_variables_that_are_mutable_arrays(outside):
    with nnx.var_defaults(ref=True):
        ours, theirs = (nnx.BatchNorm(4, rngs=nnx.Rngs(0)) for _ in range(2))
    mean = ours.mean.get_raw_value()
    assert_alike(outside(jx.accelerate(lambda model, x: model(x)))(ours, X), theirs(X), 1e-4)
    assert ours.mean.get_raw_value() is mean and mean[...].any()
    assert_alike(ours.mean[...], theirs.mean[...])


def test_a_model_that_is_only_read_may_be_of_an_outer_trace(original):
    student, teacher = nnx.clone(original), nnx.clone(original)

    @jx.accelerate
    def loss(student, teacher):
        student.steps += 1
        return jnp.square(student(X) - teacher.first(X)).mean()

    nnx.jit(nnx.grad(lambda student: loss(student, teacher)))(student)
    teacher.steps = 5  # It would raise if the teacher had moved to the inner trace.
    assert student.steps == 1 and student.norm.mean[...].any()
    assert not any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves((student, teacher)))


def test_changing_a_model_of_an_outer_trace_raises_as_without(original):
    model = nnx.clone(original)
    with pytest.raises(Exception, match="trace level"):
        jax.jit(lambda x: jx.accelerate(model)(x))(X)
    assert not any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(model))


def test_layers_are_found_in_an_nnx_model():
    assert found(jx.accelerate(nnx.Linear(128, 128, rngs=nnx.Rngs(0))), LONG) == ["dense"]


def test_a_submodule_that_is_detached_and_changed():
    def detach(model):
        norm = model.layers.pop()
        norm.eval()
        return norm

    model = nnx.Sequential(norm := nnx.BatchNorm(4, rngs=nnx.Rngs(0)))
    assert jx.accelerate(detach)(model) is norm and norm.use_running_average and not model.layers


def test_a_model_that_is_built_inside_keeps_its_ties():
    def build(key):
        return nnx.Sequential(*[nnx.Linear(4, 4, rngs=nnx.Rngs(key))] * 2)

    first, second = jx.accelerate(build)(jax.random.key(0)).layers
    assert first is second


@pytest.mark.parametrize("outside", [lambda f: f, jax.jit], ids=["eager", "jit"])
def test_a_model_of_hijax_variables(outside):
    with nnx.var_defaults(hijax=True):
        model = nnx.Linear(4, 4, rngs=nnx.Rngs(0))
    assert_alike(outside(jx.accelerate(lambda model, x: model(x)))(model, X), model(X))


def test_equal_results_of_an_eager_call_can_be_donated():
    moments = jx.accelerate(lambda x: (jnp.zeros_like(x), jnp.zeros_like(x)))(X)
    assert not any(one.any() for one in jax.jit(lambda pair: pair, donate_argnums=0)(moments))


def test_an_inner_jit_donates_nothing():
    consume, x = jax.jit(lambda x: x + 1, donate_argnums=0), jnp.asarray(X)
    assert_alike(jx.accelerate(lambda x: consume(x) + x)(x), 2 * x + 1)


def test_an_inner_jit_of_an_eager_call_runs_as_one_program():
    with jax.debug_nans():  # `var` holds a NaN, which it does not select.
        assert_alike(jx.accelerate(jnp.var)(X), jnp.var(X))
    branch = jax.jit(lambda x: jax.lax.cond(x[0, 0] > 0, jnp.sin, jnp.cos, x).sum())
    gradient = jax.grad(jx.accelerate(lambda x: branch(x)))
    gradient(X)
    with compilations() as lowered:
        gradient(X)
    assert not lowered
