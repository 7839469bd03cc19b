"""Whole linen models: `accelerate`, the lifted transformations, partitioning metadata and checkpoints."""

import functools
import subprocess
import sys

import flax.linen as nn
import jax
import pytest
from support import flax_cases as cases
from support.flax_cases import INPUTS, X, assert_same, run, scrambled

import jax_xsmm as jx
from jax_xsmm import linen as xnn

KEY = jax.random.key(0)
FORWARD = {"dense_forward", "batch_normalize", "recurrent_forward"}


class Block(nn.Module):
    library: object = nn
    kernel_init: object = scrambled

    @nn.compact
    def __call__(self, x, _=None):
        cell = nn.SimpleCell(INPUTS, kernel_init=self.kernel_init, recurrent_kernel_init=scrambled)
        x = self.library.RNN(cell)(x)
        x = self.library.BatchNorm(use_running_average=False)(x)
        return self.library.Dense(INPUTS, kernel_init=self.kernel_init)(x), None


def step(apply):
    return cases.with_gradients(lambda variables, x: apply(variables, x, mutable="batch_stats"))


def assert_matches(ours, stock, *, around=lambda function: function):
    (initial, variables), _ = run(lambda key: (around(ours.init)(key, X), stock.init(key, X)), KEY)
    assert_same(initial, variables, 0)
    actual, kernels = run(step(around(ours.apply)), variables, X)
    assert_same(actual, run(step(stock.apply), variables, X)[0], 1e-4)
    assert FORWARD | {"dense_backward", "recurrent_backward"} <= set(kernels)
    return variables


STACKED = {"variable_axes": {"params": 0, "batch_stats": 0}, "split_rngs": {"params": True}}
LIFTED = {
    "plain": lambda block: block,
    "jit": nn.jit,
    "remat": nn.remat,
    "vmap": functools.partial(nn.vmap, in_axes=None, axis_size=2, **STACKED),
    "scan": functools.partial(nn.scan, length=2, **STACKED),
}


@pytest.mark.sampled(3)
@pytest.mark.parametrize("lift", LIFTED)
@pytest.mark.parametrize("accelerated", [False, True])
def test_lifted_transformations(lift, accelerated):
    block = LIFTED[lift](Block)
    if accelerated:
        assert_matches(block(), block(), around=xnn.accelerate)
    else:
        assert_matches(block(xnn), block())


def test_partitioning_metadata():
    kernel_init = nn.with_partitioning(scrambled, (None, "model"))
    variables = assert_matches(Block(xnn, kernel_init), Block(nn, kernel_init))
    specs = nn.get_partition_spec(variables)["params"]
    assert specs["Dense_0"]["kernel"] == specs["SimpleCell_0"]["i"]["kernel"] == jax.P(None, "model")


@pytest.mark.parametrize(("writer", "reader"), [(nn, xnn), (xnn, nn)])
def test_orbax_checkpoint(writer, reader, tmp_path):
    saved = cases.disturbed(Block(writer).init(KEY, X))
    restored = cases.through_orbax(tmp_path / "model", saved, Block(reader).init(jax.random.key(1), X))
    assert_same(restored, saved, 0)
    assert_same(Block(reader).apply(restored, X, mutable=True), Block(writer).apply(saved, X, mutable=True))


@pytest.mark.parametrize("accelerated_first", [False, True])
@pytest.mark.parametrize("lifted", [False, True])
def test_accelerate_and_the_caches_of_jit(accelerated_first, lifted):
    model = (nn.jit(Block) if lifted else Block)()
    variables = jax.eval_shape(model.init, KEY, X)
    apply = functools.partial(model.apply, mutable="batch_stats")
    apply = apply if lifted else jax.jit(apply)
    for accelerated in (accelerated_first, not accelerated_first, accelerated_first):
        entries = jx.explain(xnn.accelerate(apply) if accelerated else apply, variables, X)
        assert {entry.native for entry in entries} == {accelerated}


def test_accelerate_reaches_subclasses_and_leaves_their_additions():
    class Gated(nn.Dense):
        activation: object = nn.sigmoid

        @nn.compact
        def __call__(self, x):
            return self.activation(super().__call__(x))

    class Model(nn.Module):
        def setup(self):
            self.gated, self.ours = Gated(INPUTS), xnn.Dense(INPUTS, activation="tanh")
            self.both = nn.Bidirectional(nn.RNN(nn.SimpleCell(2)), nn.RNN(nn.SimpleCell(2)))

        def __call__(self, x):
            return self.both(inputs=self.ours(self.gated(x)))

    expected, variables = Model().init_with_output(KEY, X)
    actual, kernels = run(xnn.accelerate(xnn.accelerate(Model().apply)), variables, X)
    assert_same(actual, expected)
    assert sorted(kernels) == ["dense_forward"] * 2 + ["recurrent_forward"] * 2


def test_accelerate_ends_with_an_error():
    with pytest.raises(ZeroDivisionError):
        xnn.accelerate(lambda: 1 / 0)()
    assert not any(entry.native for entry in jx.explain(nn.Dense(2).init, KEY, X))


def test_flax_is_optional():
    program = (
        "import sys; sys.modules['flax'] = None;"  # Any import of it now fails.
        "import jax_xsmm, numpy; x = numpy.float32([[3]]); print(jax_xsmm.dense(x, x))"
    )
    assert subprocess.check_output([sys.executable, "-c", program], text=True).strip() == "[[9.]]"
