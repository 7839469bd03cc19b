"""Whole nnx models: `accelerate`, the transformations, partitioning metadata and checkpoints."""

import pickle

import jax
import pytest
from flax import nnx
from support import flax_cases as cases
from support.flax_cases import INPUTS, RESETS, X, assert_same, run, scrambled

import jax_xsmm as jx
from jax_xsmm import nnx as xnnx

pytestmark = pytest.mark.smoke

FORWARD = {"dense_forward", "batch_normalize", "recurrent_forward"}


class Block(nnx.Module):
    def __init__(self, library, seed=0, kernel_init=scrambled):
        rngs = nnx.Rngs(seed)
        cell = nnx.SimpleCell(INPUTS, INPUTS, kernel_init=kernel_init, recurrent_kernel_init=scrambled, rngs=rngs)
        self.rnn = library.RNN(cell, rngs=rngs)
        self.norm = library.BatchNorm(INPUTS, rngs=rngs)
        self.linear = library.Linear(INPUTS, INPUTS, kernel_init=kernel_init, rngs=rngs)

    def __call__(self, x):
        return self.linear(self.norm(self.rnn(x)))


def forward(model, x):
    return model(x)


def training_step(model, apply=forward):
    """The outputs, the gradients and the new state, and the kernels that computed them."""

    def step(model):
        def loss(model):
            y = apply(model, X)
            return (y * X).sum(), y

        model = nnx.clone(model)
        return nnx.grad(loss, has_aux=True)(model), nnx.state(model)

    return run(step, model)


def assert_matches(ours, stock, apply=forward):
    assert_same(nnx.state(ours), nnx.state(stock), 0)
    (actual, kernels), (expected, stock_kernels) = training_step(ours, apply), training_step(stock, apply)
    assert_same(actual, expected, 1e-4)
    assert FORWARD | {"dense_backward", "recurrent_backward"} <= set(kernels) and not stock_kernels


TRANSFORMED = {
    "jit": nnx.jit(forward),
    "remat": nnx.remat(forward),
    "vmap": nnx.vmap(forward, in_axes=(0, None)),
    "scan": nnx.scan(forward, in_axes=(0, nnx.Carry), out_axes=nnx.Carry),
}


@pytest.mark.sampled(4)
@pytest.mark.parametrize("transformation", TRANSFORMED)
@pytest.mark.parametrize("accelerated", [False, True])
def test_transformations(transformation, accelerated):
    def build(library):
        if transformation in ("vmap", "scan"):
            return nnx.vmap(lambda key: Block(library, key))(jax.random.split(jax.random.key(0)))
        return Block(library)

    assert_matches(xnnx.accelerate(build(nnx)) if accelerated else build(xnnx), build(nnx), TRANSFORMED[transformation])


def test_partitioning_metadata():
    with jax.set_mesh(jax.make_mesh((2, 2), ("data", "model"), (jax.sharding.AxisType.Auto,) * 2)):
        ours, stock = (Block(one, kernel_init=nnx.with_partitioning(scrambled, (None, "model"))) for one in (xnnx, nnx))
        assert ours.linear.kernel[...].sharding.spec == jax.P(None, "model")
        assert_matches(ours, stock)


@pytest.mark.parametrize(("writer", "reader"), [(nnx, xnnx), (xnnx, nnx)])
def test_orbax_checkpoint(writer, reader, tmp_path):
    trained, fresh = Block(writer), Block(reader, seed=1)
    trained(X)
    nnx.update(fresh, cases.through_orbax(tmp_path / "model", nnx.state(trained), nnx.state(fresh)))
    assert_same(nnx.state(fresh), nnx.state(trained), 0)
    for model in (trained, fresh):
        model.eval()
    assert_same(fresh(X), trained(X))
    assert_same(nnx.state(fresh), nnx.state(trained), 0)


def test_accelerate_shares_the_variables_and_leaves_the_model():
    model = Block(nnx)
    twin = xnnx.accelerate(model)
    assert twin.linear.kernel is model.linear.kernel and twin.norm.mean is model.norm.mean
    jitted = nnx.jit(forward)
    for one in (model, twin, model, xnnx.accelerate(twin)):
        assert {entry.native for entry in jx.explain(jitted, one, X)} == {one is not model}
    jitted(twin, X)
    assert model.norm.mean[...].all()


def test_accelerate_reaches_subclasses_and_leaves_their_additions():
    class Gated(nnx.Linear):
        def __init__(self, rngs):
            super().__init__(INPUTS, INPUTS, rngs=rngs)
            self.activation = nnx.sigmoid

        def __call__(self, x):
            return self.activation(super().__call__(x))

    rngs = nnx.Rngs(0)
    gated, rnn = Gated(rngs), nnx.RNN(nnx.SimpleCell(INPUTS, INPUTS, rngs=rngs))
    ours = xnnx.Linear(INPUTS, INPUTS, activation="tanh", rngs=rngs)
    model = nnx.Sequential(gated, gated, ours, nnx.Bidirectional(rnn, nnx.clone(rnn)))
    twin = xnnx.accelerate(model)
    assert isinstance(twin.layers[0], Gated) and twin.layers[0] is twin.layers[1]
    actual, kernels = run(lambda x: nnx.clone(twin)(x), X)
    assert_same(actual, model(X))
    assert sorted(kernels) == ["dense_forward"] * 3 + ["recurrent_forward"] * 2


def test_accelerate_keeps_a_subclass_that_is_no_pytree():
    class Shifted(nnx.Linear, pytree=False):
        def __init__(self, rngs):
            super().__init__(INPUTS, INPUTS, rngs=rngs)
            self.shifts = [nnx.Param(X[0, 0])]

        def __call__(self, x):
            return super().__call__(x) + self.shifts[0]

    model = Shifted(nnx.Rngs(0))
    twin = xnnx.accelerate(model)
    assert jax.tree.leaves(twin) == [twin]
    assert_same(nnx.state(twin), nnx.state(model), 0)
    actual, kernels = run(twin, X)
    assert_same(actual, model(X))
    assert kernels == ["dense_forward"]


def test_an_attribute_named_activation_is_the_users_own():
    model = nnx.Linear(INPUTS, INPUTS, rngs=nnx.Rngs(0))
    model.activation = nnx.relu
    assert_same(xnnx.accelerate(model)(X), model(X))


def test_an_accelerated_subclass_can_be_pickled():
    model = nnx.LoRALinear(INPUTS, 3, lora_rank=2, rngs=nnx.Rngs(0))
    actual, kernels = run(pickle.loads(pickle.dumps(xnnx.accelerate(model))), X)
    assert kernels == ["dense_forward"]
    assert_same(actual, model(X))


def test_a_bidirectional_keeps_its_halves_and_gives_them_arrays_and_resets():
    class Doubling(xnnx.RNN):
        def __call__(self, x, **arguments):
            return super().__call__(2 * x, **arguments)

    cells = [nnx.GRUCell(INPUTS, 2, rngs=nnx.Rngs(seed)) for seed in range(2)]
    halves = list(map(nnx.RNN, cells))
    plain, ours = xnnx.Bidirectional(*halves), xnnx.Bidirectional(*map(Doubling, cells))
    assert plain.forward_rnn is halves[0] and plain.backward_rnn is halves[1]
    assert_same(ours(X, resets=RESETS), plain(2 * X, resets=RESETS))


def test_an_epsilon_that_is_an_array_is_left_to_flax_under_jit():
    layers = (library.BatchNorm(INPUTS, epsilon=jax.numpy.float32(0.1), rngs=nnx.Rngs(0)) for library in (xnnx, nnx))
    assert_same(*map(nnx.jit(lambda layer: layer(X)), layers))


def test_accelerate_refuses_what_holds_no_module():
    with pytest.raises(TypeError, match="nnx.Module"):
        xnnx.accelerate(lambda x: x)
