"""Programs that stock JAX runs. Each jits its own functions when it is called, and gives what it computed."""

import concurrent.futures
import copy
import dataclasses
import functools
import pickle

import cloudpickle
import equinox as eqx
import flax.linen as nn
import haiku as hk
import jax
import jax.export
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from jax import grad, jit
from jax.experimental import checkify, io_callback, jet
from jax.lax import scan
from rewrite.checks import KERNEL, XS, X, layer, noise, recurrent

import jax_xsmm as jx

ON_KERNELS, AS_STOCK, LEFT_WITH_A_WARNING = {}, {}, {}


def into(table):
    return lambda program: table.setdefault(program.__name__, program)


def loss(kernel, xs=XS):
    return (recurrent(kernel, xs) ** 2).sum()


def descend(kernel):
    return kernel - 0.1 * jax.grad(loss)(kernel)


@into(ON_KERNELS)
def names_that_were_imported():
    return jit(grad(loss))(KERNEL), scan(lambda kernel, _: (descend(kernel), None), KERNEL, length=2)[0]


@into(ON_KERNELS)
def every_differentiator():
    @jax.jit
    def all_of_them(kernel):
        value, push = jax.linearize(loss, kernel)
        pulled = jax.vjp(recurrent, kernel, XS)[1](X)
        by_keyword = jax.value_and_grad(fun=loss, argnums=(0, -1))(kernel, XS)
        return value, push(kernel), pulled, by_keyword, jax.jacrev(recurrent)(kernel, XS), jax.hessian(loss)(kernel)

    return all_of_them(KERNEL)


@into(ON_KERNELS)
def a_gradient_penalty():
    return jax.jit(jax.grad(lambda kernel: (jax.grad(loss, 1)(kernel, XS) ** 2).sum()))(KERNEL)


@into(ON_KERNELS)
def gradients_of_each_example():
    return jax.jit(jax.vmap(jax.grad(loss), (None, 0)))(KERNEL, np.stack([XS, 2 * XS]))


@into(ON_KERNELS)
def transformations_outside_the_jit():
    jitted = jax.jit(loss)
    return jax.grad(jitted)(KERNEL), jax.vmap(jitted)(KERNEL[None]), jax.jvp(jitted, [KERNEL], [KERNEL])


@into(ON_KERNELS)
def loops_that_python_calls():
    counted = jax.lax.while_loop(lambda one: one[0] < 2, lambda one: (one[0] + 1, descend(one[1])), (0, KERNEL))
    by_keyword = jax.lax.fori_loop(0, 2, body_fun=lambda _, kernel: descend(kernel), init_val=KERNEL)
    return counted, by_keyword, jax.lax.map(descend, np.stack([KERNEL, -KERNEL]), batch_size=2)


@into(ON_KERNELS)
def a_loop_under_an_eager_grad():
    return jax.grad(loss)(KERNEL)


@into(ON_KERNELS)
def a_convolution_under_an_eager_grad_with_control_flow():
    model, images = nn.Conv(8, (3, 3)), noise(0, 2, 5, 5, 4)

    def branching(params):
        y = model.apply(params, images)
        return (y**2).sum() if y.max() > 0 else y.sum()

    return jax.grad(branching)(model.init(jax.random.key(0), images))


@into(ON_KERNELS)
def several_devices():
    mapped = jax.pmap(lambda kernel: jax.lax.pmean(jax.grad(loss)(kernel), "i"), "i")
    mesh = jax.make_mesh((2,), ("a",), (jax.sharding.AxisType.Auto,), devices=jax.devices()[:2])
    rows = jax.NamedSharding(mesh, jax.P(None, "a"))
    sharded = jax.jit(jax.grad(loss), in_shardings=(None, rows), out_shardings=jax.NamedSharding(mesh, jax.P()))
    own = jax.shard_map(jax.grad(loss), mesh=mesh, in_specs=(jax.P(), rows.spec), out_specs=jax.P())
    kernels = np.stack([KERNEL, -KERNEL])
    return mapped(kernels), mapped.lower(kernels).compile()(kernels), sharded(KERNEL, XS), jax.jit(own)(KERNEL, XS)


@into(ON_KERNELS)
def static_and_donated_arguments():
    @functools.partial(jax.jit, static_argnames="times", donate_argnames="kernel")
    def step(kernel, times, *, unused=None):
        return functools.reduce(lambda kernel, _: descend(kernel), range(times), kernel)

    given = jnp.array(KERNEL)
    return step(given, 2), np.asarray(given.is_deleted()), step(kernel=jnp.array(KERNEL), times=1)


@into(ON_KERNELS)
def a_decorator_with_options():
    return jax.jit(static_argnums=1)(lambda kernel, sign: descend(kernel if sign > 0 else -kernel))(KERNEL, 1)


@into(ON_KERNELS)
def methods_and_callable_objects():
    @dataclasses.dataclass(frozen=True)
    class Trainer:
        rate: float

        def __call__(self, kernel):
            return self.rate * descend(kernel)

        step = jax.jit(__call__, static_argnums=0)

    kept = (
        jax.jit(Trainer(3.0).__call__),
        jax.jit(Trainer(3.0)),
        jax.jit(Trainer(3.0)),
        jax.jit(functools.partial(descend)),
    )
    return Trainer(2.0).step(KERNEL), [one(KERNEL) for one in kept]


@into(ON_KERNELS)
def a_wrapper_that_copies_a_jitted_functions_attributes():
    inner = jax.jit(descend)
    inner.rate = 2.0
    outer = jax.jit(functools.wraps(inner)(lambda kernel: inner.rate * inner(kernel)))
    return outer(KERNEL), outer.rate, outer.__name__ == "descend", isinstance(outer, jax.stages.Wrapped)


@into(ON_KERNELS)
def ahead_of_time():
    step = jax.jit(descend)
    return step.trace(KERNEL).lower().compile()(KERNEL), step.eval_shape(KERNEL).shape


@into(ON_KERNELS)
def odd_aux():
    def with_aux(kernel, label, count):
        return loss(kernel), {
            "none": None,
            "count": count,
            "table": np.arange(3),
            "zero": jnp.zeros(()),
            "big": kernel > 0,
        }

    @jax.jit
    def step(kernel):
        gradient, aux = jax.grad(with_aux, has_aux=True)(kernel, "label", 3)
        assert aux["count"] == 3 and aux["table"][2] == 2
        return gradient, aux["zero"].at[...].add(1), aux["big"], 1.5, None

    return step(KERNEL)


@into(ON_KERNELS)
def arguments_that_stay_concrete():
    def branching(kernel, lengths, options):
        return loss(kernel, XS[: lengths[0]]) if options[1] else 0.0

    return jax.jit(lambda kernel: jax.grad(branching)(kernel, np.array([4]), {1: True, "unsortable": 0}))(KERNEL)


@into(ON_KERNELS)
def callbacks_happen_once():
    seen = []

    def logging(kernel):
        jax.debug.callback(lambda: seen.append("debug"), ordered=True)
        return loss(kernel)

    @jax.jit
    def step(kernel):
        seen.append("traced")
        io_callback(lambda: seen.append("io"), None, ordered=True)
        return jax.grad(logging)(kernel)

    results = step(KERNEL), step(KERNEL)
    jax.effects_barrier()
    return results, [seen.count(one) for one in ("traced", "io", "debug")]


@into(ON_KERNELS)
def mutable_arrays():
    total = jax.new_ref(jnp.zeros(()))

    def counting(kernel, count):
        count[...] += 1
        total[...] += jax.lax.stop_gradient(value := loss(kernel))
        return value

    count = jax.new_ref(jnp.zeros(()))
    return jax.jit(jax.grad(counting))(KERNEL, count), count[...], total[...]


@into(ON_KERNELS)
def a_users_derivative_rule():
    @jax.custom_vjp
    def reversed_layer(kernel, x):
        return layer(kernel, x)

    reversed_layer.defvjp(lambda *args: jax.vjp(layer, *args), lambda pull, dy: jax.tree.map(jnp.negative, pull(dy)))
    forward = jax.jit(lambda kernel: reversed_layer(kernel, X).sum())
    return forward(KERNEL), jax.grad(forward)(KERNEL), jax.jit(jax.grad(forward))(KERNEL)


@into(ON_KERNELS)
def checkpoint_and_cond():
    def step(kernel, go):
        return jax.lax.cond(go, jax.grad(jax.checkpoint(loss)), jnp.zeros_like, kernel)

    return jax.jit(step)(KERNEL, True)


@into(ON_KERNELS)
def checkify_inside():
    def checked(kernel):
        checkify.check(kernel[0, 0] > 9, "too small")
        return descend(kernel)

    error, result = jax.jit(checkify.checkify(checked, errors=checkify.all_checks))(KERNEL)
    return result, "too small" in error.get()


@into(ON_KERNELS)
def debug_nans():
    with jax.debug_nans(True):
        try:
            return jax.jit(lambda kernel: jnp.log(-jnp.abs(descend(kernel))))(KERNEL)
        except FloatingPointError as error:
            return "log" in str(error)


@into(ON_KERNELS)
def threads():
    step = jax.jit(descend)
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        return list(pool.map(lambda size: step(KERNEL * size), range(8))), step(KERNEL)


@into(ON_KERNELS)
def a_loss_that_is_accelerated_already():
    return jax.jit(jax.grad(jx.accelerate(loss)))(KERNEL), jx.accelerate(jax.jit(descend))(KERNEL)


@into(ON_KERNELS)
def copies_and_pickles():
    step = copy.deepcopy({"step": jax.jit(descend)})["step"]
    return (
        [cloudpickle.loads(cloudpickle.dumps(one))(KERNEL) for one in (jax.jit(lambda x: 2 * x), jax.grad(jnp.sum))],
        [pickle.loads(pickle.dumps(one)) is one for one in (jax.jit, jax.grad, jax.lax.scan)],
        step(KERNEL),
    )


@into(ON_KERNELS)
def nnx_models_as_pytrees():
    model = nnx.Sequential(nnx.Linear(4, 4, rngs=nnx.Rngs(0)), nnx.BatchNorm(4, rngs=nnx.Rngs(0)))

    @jax.jit
    def step(model):
        gradients, after = jax.grad(lambda model: ((model(X) ** 3).sum(), model), has_aux=True)(model)
        after(X)
        model(X)
        return gradients, after, model

    return jax.tree.leaves(step(model))


@into(ON_KERNELS)
def nnx_transformations():
    model = nnx.Sequential(nnx.Linear(4, 4, rngs=nnx.Rngs(0)), nnx.Dropout(0.5, rngs=nnx.Rngs(1)))
    optimizer = nnx.Optimizer(model, optax.sgd(0.1), wrt=nnx.Param)

    def update(model, optimizer, x):
        optimizer.update(model, nnx.grad(lambda model: model(x).var())(model))

    nnx.cached_partial(nnx.jit(update), model, optimizer)(X)
    nnx.scan(lambda both, x: (update(*both, x), both)[1], in_axes=(nnx.Carry, 0), out_axes=nnx.Carry)(
        (model, optimizer), XS
    )
    return jax.tree.leaves(nnx.state(model))


@into(ON_KERNELS)
def equinox_filters():
    model = eqx.nn.MLP(4, "scalar", 8, 1, key=jax.random.key(0))
    step = eqx.filter_jit(lambda model, text: (eqx.filter_grad(lambda own: jax.vmap(own)(X).var())(model), text))
    gradients, text = step(model, "text")
    return jax.tree.leaves(gradients), text == "text", jax.jit(descend)(KERNEL)


@into(ON_KERNELS)
def a_jaxpr_that_the_program_reads():
    @jax.jit
    def step(kernel):
        return descend(kernel), "xsmm" in str(jax.make_jaxpr(descend)(kernel))

    return step(KERNEL)


@into(ON_KERNELS)
def rules_that_read_pythons_state():
    mode = {}

    @jax.custom_vjp
    def scaled(x):
        return x * mode["scale"]

    scaled.defvjp(lambda x: (scaled(x), jnp.float32(mode["scale"])), lambda scale, dy: (dy * scale,))

    def changing(kernel):
        for scale in 0.5, 2.0:
            mode["scale"], late = scale, jax.custom_jvp(lambda x: x * scale)  # noqa: B023
            late.defjvps(lambda dx, y, x: dx * scale**2)  # noqa: B023
            kernel = jax.vmap(scaled)(late(kernel)) + jax.custom_gradient(lambda x: (x * scale, jnp.sin))(kernel)  # noqa: B023
        mode["scale"] = 7.0
        return loss(kernel / 9)

    return jax.jit(jax.value_and_grad(changing))(KERNEL)


@into(ON_KERNELS)
def a_rule_that_raises_but_is_not_needed():
    guarded = jax.custom_jvp(lambda x: x)
    guarded.defjvp(lambda *_: 1 / 0)
    return jax.jit(lambda kernel, xs: jax.grad(lambda kernel: loss(kernel, guarded(xs)))(kernel))(KERNEL, XS)


@into(ON_KERNELS)
def functions_that_only_compare_equal():
    @dataclasses.dataclass(frozen=True)
    class Scaled:
        scale: float = dataclasses.field(compare=False)

        def __call__(self, x):
            return layer(KERNEL, x * self.scale)

    first, second = jax.jit(Scaled(1.0)), jax.jit(Scaled(2.0))
    return first(X), second(X[:3])


@into(AS_STOCK)
def eager_control_flow():
    log = []

    def branching(kernel):
        log.append(float(jax.lax.stop_gradient(y := layer(kernel, X)).sum()))
        return y.sum() if y[0, 0] > 0 else y.var()

    return jax.grad(branching)(KERNEL), log


@into(AS_STOCK)
def jit_that_is_disabled():
    def step(h, x):
        return layer(KERNEL, h) if h[0, 0] > x[0, 0] else x, None

    with jax.disable_jit():
        return jax.jit(jax.grad(lambda h: jax.lax.scan(step, h, XS)[0].sum()))(X), jax.jit(descend)(KERNEL)


@into(AS_STOCK)
def export():
    step, model = jax.jit(descend), nnx.Linear(4, 4, rngs=nnx.Rngs(0))
    rows = jax.ShapeDtypeStruct(jax.export.symbolic_shape("rows, 4"), np.float32)
    nested = jax.export.export(jax.jit(lambda x: step(KERNEL) + model(x).sum()))(rows)
    saved = jax.export.deserialize(jax.export.export(step)(KERNEL).serialize(vjp_order=1))
    return nested.call(X), jax.grad(lambda kernel: saved.call(kernel).sum())(KERNEL)


@into(AS_STOCK)
def interpreters_outside_the_jit():
    jitted = jax.jit(functools.partial(layer, x=X))
    _, checked = checkify.checkify(jitted, errors=checkify.float_checks)(KERNEL)
    transposed = jax.linear_transpose(jax.jit(lambda x: x @ KERNEL), X)(jnp.asarray(X))
    return jet.jet(jitted, [KERNEL], [[KERNEL]]), checked, transposed, "xsmm" in str(jax.make_jaxpr(jitted)(KERNEL))


@into(AS_STOCK)
def float64():
    with jax.enable_x64(True):
        return jax.jit(jax.grad(loss))(KERNEL.astype(np.float64), XS.astype(np.float64))


@into(AS_STOCK)
def results_that_are_arguments_or_constants():
    return jax.jit(lambda x, key: (x, key, 2, np.ones(2, np.float32), x + 0, x + 0))(X, jax.random.key(0))


@into(AS_STOCK)
def functions_that_are_not_pythons():
    return (
        jax.jit(abs)(X),
        jax.jit(jnp.add)(X, 1),
        jax.jit(jax.tree_util.Partial(jnp.sin))(X),
        jax.jit(jax.jit(jnp.cos))(X),
    )


@into(LEFT_WITH_A_WARNING)
def a_logged_metric():
    @jax.jit
    def step(kernel, xs):
        metrics = {}

        def logging(kernel):
            metrics["mean"] = xs.mean()
            return loss(kernel, xs)

        return jax.grad(logging)(kernel), metrics

    return step(KERNEL, XS), step(KERNEL, XS[:4])


@into(LEFT_WITH_A_WARNING)
def arguments_that_are_changed_in_place():
    @jax.jit
    def step(state, batches, log):
        def counting(kernel):
            state["count"] += 1
            return loss(kernel, batches.pop())

        log["calls"] = log.get("calls", 0) + 1
        return jax.grad(counting)(state["kernel"]), state, log

    return step({"kernel": KERNEL, "count": 0}, [XS, 2 * XS], {})


@into(LEFT_WITH_A_WARNING)
def a_custom_function_that_draws_keys():
    class Noisy(nn.Module):
        @nn.compact
        def __call__(self, x):
            def noisy(module, x):
                return x * jax.random.normal(module.make_rng("noise"), x.shape)

            custom = nn.custom_vjp(noisy, lambda module, x: nn.vjp(noisy, module, x), lambda pull, dy: pull(dy))
            return layer(KERNEL, noisy(self, custom(self, x))).sum()

    return jax.jit(jax.value_and_grad(lambda x, key: Noisy().apply({}, x, rngs={"noise": key})))(X, jax.random.key(0))


@into(LEFT_WITH_A_WARNING)
def haikus_keys():
    @hk.transform
    def forward(x):
        gradient = jax.grad(lambda x: hk.dropout(hk.next_rng_key(), 0.5, layer(KERNEL, x)).sum())(x)
        return gradient + jax.random.normal(hk.next_rng_key(), x.shape)

    return jax.jit(forward.apply)({}, jax.random.key(0), X)


@into(LEFT_WITH_A_WARNING)
def haikus_init():
    init, _ = hk.transform(lambda x: jax.grad(lambda x: hk.Linear(4)(x).var())(x))
    return jax.jit(init)(jax.random.key(0), X)


@into(LEFT_WITH_A_WARNING)
def linens_init():
    class Force(nn.Module):
        @nn.compact
        def __call__(self, x):
            return jax.grad(lambda x: nn.Dense(4)(x).var())(x)

    return jax.jit(Force().init)(jax.random.key(0), X)


@into(LEFT_WITH_A_WARNING)
def numpyros_handlers():
    import numpyro
    from numpyro.distributions import Normal

    def model(kernel):
        gradient = jax.grad(lambda kernel: loss(kernel) * numpyro.sample("inside", Normal()))(kernel)
        return gradient + numpyro.sample("after", Normal())

    return jax.jit(lambda kernel, key: numpyro.handlers.seed(model, key)(kernel))(KERNEL, jax.random.key(0))


@into(LEFT_WITH_A_WARNING)
def a_rule_that_closes_over_a_value():
    def clipping(kernel, xs):
        bound, identity = jnp.abs(xs).mean(), jax.custom_vjp(lambda x: x)
        identity.defvjp(lambda x: (x, None), lambda _, dy: (jnp.clip(dy, -bound, bound),))
        return loss(identity(kernel), xs)

    return jax.jit(jax.grad(clipping))(KERNEL, XS)


@into(LEFT_WITH_A_WARNING)
def an_interpreter_that_lacks_our_primitives():
    return jax.jit(lambda kernel: jet.jet(jax.jit(jax.grad(lambda own: layer(own, X).sum())), [kernel], [[kernel]]))(
        KERNEL
    )
