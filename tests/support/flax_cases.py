"""The cases that the linen and nnx layers share, and how each is compared with stock Flax."""

import dataclasses
import inspect

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
import pytest
from jax.sharding import PartitionSpec
from support import assert_close, normal, targets

import jax_xsmm as jx

BF16 = jnp.bfloat16
ROWS, STEPS, INPUTS, HIDDEN = 4, 5, 6, 3
SHAPE = ROWS, STEPS, INPUTS
X = normal(0, *SHAPE)
LENGTHS = np.array([5, 1, 3, 4])
RESETS = np.array([[0, 0, 1, 0, 1], [1, 0, 0, 0, 0], [0, 1, 0, 1, 0], [0, 0, 0, 0, 0]], bool)
CELLS = "LSTMCell", "OptimizedLSTMCell", "GRUCell", "SimpleCell"


def scrambled(key, shape, dtype):
    """An initializer that depends on its key, and compiles much faster than a random one."""
    phase = jax.random.key_data(key)[0] % 1000
    return (jnp.sin(phase + 9 * normal(1, *shape)) / 2).astype(dtype)


@dataclasses.dataclass(frozen=True)
class Case:
    """A layer's constructor and call arguments. `reason` is part of what `explain` says if it falls back."""

    init: dict = dataclasses.field(default_factory=dict)
    call: dict = dataclasses.field(default_factory=dict)
    cell: object = "GRUCell"
    cell_init: dict = dataclasses.field(default_factory=dict)
    shape: tuple = SHAPE
    dtype: object = jnp.float32
    reason: str | None = None

    @property
    def x(self):
        return normal(0, *self.shape, dtype=self.dtype, scale=1.5)

    @property
    def cell_arguments(self):
        return {"kernel_init": scrambled, "recurrent_kernel_init": scrambled} | self.cell_init

    @property
    def tolerance(self):
        """Flax rounds every intermediate to bfloat16, where the kernels round once."""
        values = self.dtype, *self.init.values(), *self.cell_init.values()
        return 5e-2 if any(value is BF16 for value in values) else 2e-5

    def without_padding(self, result):
        """Flax's result, with zeros past each row's length."""
        options = self.init | self.call
        if "seq_lengths" not in options or self.reason:
            return result
        valid = np.arange(STEPS) < options["seq_lengths"][..., None]
        valid = (valid.T if options.get("time_major") else valid)[..., None]
        return (result[0], result[1] * valid) if options.get("return_carry") else result * valid


def halved_dot(*args, **kwargs):
    return jax.lax.dot_general(*args, **kwargs) / 2


def carry(seed):
    return normal(seed, ROWS, HIDDEN)


DENSE = {
    "default": Case(),
    "no bias": Case({"use_bias": False}),
    "initializers": Case({"kernel_init": scrambled, "bias_init": scrambled}),
    "bfloat16 compute": Case({"dtype": BF16, "bias_init": scrambled}),
    "bfloat16 parameters": Case({"param_dtype": BF16}),
    "bfloat16 input": Case(dtype=BF16),
    "all bfloat16": Case({"param_dtype": BF16}, dtype=BF16),
    "integer input": Case(dtype=jnp.int32),
    "vector": Case(shape=(INPUTS,)),
    "precision": Case({"precision": "highest"}),
    "two precisions": Case({"precision": (jax.lax.Precision.HIGH, jax.lax.Precision.HIGHEST)}),
    "algorithm": Case({"precision": "F32_F32_F32"}, reason="precision is an algorithm"),
    "dot_general": Case({"dot_general": halved_dot}, reason="dot_general is custom"),
    "float16": Case({"dtype": jnp.float16}, reason="no float16"),
    "float64": Case({"param_dtype": jnp.float64}, reason="no float64"),
}

BATCH_NORM = {
    "training": Case(),
    "frozen": Case({"use_running_average": True}),
    "frozen by the call": Case({"use_running_average": None}, {"use_running_average": True}),
    "momentum and epsilon": Case({"momentum": 0.6, "epsilon": 0.3}),
    "initializers": Case({"scale_init": scrambled, "bias_init": scrambled}),
    "no scale": Case({"use_scale": False, "bias_init": scrambled}),
    "no bias": Case({"use_bias": False, "use_fast_variance": False}),
    "channels first": Case({"axis": 1}, shape=(ROWS, INPUTS, STEPS)),
    "mask": Case(call={"mask": ~RESETS[..., None]}),
    "bfloat16 compute": Case({"dtype": BF16}),
    "bfloat16 input": Case(dtype=BF16),
    "all bfloat16": Case({"param_dtype": BF16, "dtype": BF16}, dtype=BF16),
    "bfloat16 but for the statistics": Case({"param_dtype": BF16}, dtype=BF16),
    "integer input": Case(dtype=jnp.int32),
    "axis_name": Case({"axis_name": "devices"}),
    "groups": Case({"axis_name": "devices", "axis_index_groups": ((0, 3), (1, 2))}),
    "float16": Case({"dtype": jnp.float16}, reason="no float16"),
    "float64": Case(dtype=jnp.float64, reason="no float64"),
}

TIME_MAJOR = STEPS, ROWS, INPUTS
EVERYTHING = {"time_major": True, "return_carry": True, "reverse": True, "keep_order": True}
INITIALIZERS = dict.fromkeys(("kernel_init", "recurrent_kernel_init", "bias_init", "carry_init"), scrambled)

RNN = {
    **{cell: Case({"return_carry": True}, {"seq_lengths": LENGTHS}, cell, INITIALIZERS) for cell in CELLS},
    "default": Case({"unroll": 2}, cell_init={"recurrent_kernel_init": nn.initializers.orthogonal()}),
    "options": Case(EVERYTHING, {"seq_lengths": LENGTHS}, shape=TIME_MAJOR),
    "options of the call": Case(call=EVERYTHING, shape=TIME_MAJOR),
    "options overridden": Case(EVERYTHING, dict.fromkeys(EVERYTHING, False)),
    "reversed order": Case({"reverse": True}, {"seq_lengths": LENGTHS}),
    "two batch axes": Case({"reverse": True}, {"seq_lengths": LENGTHS.reshape(2, 2)}, shape=(2, 2, STEPS, INPUTS)),
    "no batch axis": Case({"reverse": True, "return_carry": True}, shape=(STEPS, INPUTS)),
    "initial_carry": Case(call={"initial_carry": (carry(1), carry(2))}, cell="OptimizedLSTMCell"),
    "residual relu": Case(cell="SimpleCell", cell_init={"residual": True, "activation_fn": nn.relu}),
    "bfloat16 compute": Case({"return_carry": True}, cell="OptimizedLSTMCell", cell_init={"dtype": BF16}),
    "all bfloat16": Case({"return_carry": True}, cell_init={"param_dtype": BF16} | INITIALIZERS, dtype=BF16),
    "gate_fn": Case(call={"seq_lengths": LENGTHS}, cell_init={"gate_fn": nn.hard_sigmoid}, reason="gate_fn"),
    "activation_fn": Case(cell_init={"activation_fn": nn.relu}, reason="activation_fn"),
    "simple activation_fn": Case(cell="SimpleCell", cell_init={"activation_fn": jnp.sin}, reason="activation_fn"),
    "bfloat16 residual": Case(cell="SimpleCell", cell_init={"residual": True, "dtype": BF16}, reason="residual"),
    "float64": Case(cell_init={"param_dtype": jnp.float64}, reason="no float64"),
}

BIDIRECTIONAL = {
    "default": Case(),
    "options": Case({"merge_fn": jnp.subtract, "time_major": True, "return_carry": True}, shape=TIME_MAJOR),
    "options of the call": Case(
        call=EVERYTHING | {"seq_lengths": LENGTHS, "initial_carry": (carry(1), carry(2))}, shape=TIME_MAJOR
    ),
}


def each(**layers):
    """Test parameters: every case of every layer."""
    return [
        pytest.param(layer, case, id=f"{layer}: {name}") for layer in layers for name, case in layers[layer].items()
    ]


def arguments(function):
    return set(inspect.signature(function).parameters) - {"self", "inputs", "x", "parent", "name"}


def covered(cases, field):
    return {name for case in cases.values() for name in getattr(case, field)}


def run(function, *args):
    """The result, and the kernels that it called."""
    compiled = jax.jit(function).lower(*args).compile()
    return compiled(*args), targets(compiled)


def types(tree):
    return jax.tree.map(lambda leaf: leaf.dtype, tree)


def plain(tree):
    is_key = lambda leaf: jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key)  # noqa: E731
    return jax.tree.map(lambda leaf: jax.random.key_data(leaf) if is_key(leaf) else leaf, tree)


def assert_same(actual, expected, tolerance=2e-5):
    assert types(actual) == types(expected)
    assert_close(plain(actual), plain(expected), tolerance)


def disturbed(tree):
    """Moves the floats off their initial zeros and ones, which would hide a mix-up."""
    leaves, structure = jax.tree.flatten(tree)
    return structure.unflatten(
        leaf + abs(normal(seed, *leaf.shape, dtype=leaf.dtype, scale=0.2))
        if jnp.issubdtype(leaf.dtype, jnp.floating)
        else leaf
        for seed, leaf in enumerate(leaves)
    )


def with_gradients(apply):
    """From `apply(*args) -> (outputs, state)`, a function that also gives the gradients of the float arguments."""

    def loss(args):
        outputs, state = apply(*args)
        leaves = enumerate(jax.tree.leaves(outputs))
        # Weights that average zero would leave gradients smaller than Flax's own bfloat16 rounding.
        return sum((leaf * (1 + normal(seed + 50, *leaf.shape))).sum() for seed, leaf in leaves), (outputs, state)

    def observed(*args):
        gradients, results = jax.grad(loss, has_aux=True, allow_int=True)(args)
        return results, jax.tree.map(lambda leaf: None if leaf.dtype == jax.dtypes.float0 else leaf, gradients)

    return observed


def across_devices(apply):
    mesh, split = jax.sharding.Mesh(jax.devices(), ("devices",)), PartitionSpec("devices")
    return jax.shard_map(apply, mesh=mesh, in_specs=(PartitionSpec(), split, None), out_specs=split, check_vma=False)


def compare(case, ours, stock, parameters, kernel):
    """`ours` and `stock` take the parameters, the input and the call's arguments, and give outputs and new state."""

    def observed(apply, finish):
        def called(parameters, x, initial_carry):
            given = {} if initial_carry is None else {"initial_carry": initial_carry}
            outputs, state = apply(parameters, x, **case.call | given)
            return finish(outputs), state

        return with_gradients(across_devices(called) if "axis_name" in case.init else called)

    args = parameters, case.x, case.call.get("initial_carry")
    expected, stock_kernels = run(observed(stock, case.without_padding), *args)
    actual, kernels = run(observed(ours, lambda outputs: outputs), *args)
    assert_same(actual, expected, case.tolerance)
    assert not stock_kernels
    if case.reason is None:
        assert kernel in kernels
    else:
        assert kernel not in kernels
        reasons = [entry.reason for entry in jx.explain(ours, *args[:2], **case.call) if not entry.native]
        assert reasons and all("stock Flax" in reason and case.reason in reason for reason in reasons)


def needs_x64(case):
    return jax.enable_x64(case.reason == "no float64")


def episode_by_episode(rnn, x, resets, lengths, reverse):
    """The outputs of `rnn` on each episode alone. An episode that starts at step 0 of a row is like any other."""
    outputs = np.zeros((ROWS, STEPS, HIDDEN), np.float32)
    episodes = []
    for row, length in enumerate(lengths):
        starts = [0, *(step for step in range(1, length) if resets[row, step]), length]
        episodes += [(row, start, end) for start, end in zip(starts, starts[1:])]
    padded = np.stack([np.roll(x[row], -start, axis=0) for row, start, _ in episodes])
    sizes = np.array([end - start for _, start, end in episodes])
    alone = rnn(padded, seq_lengths=sizes, reverse=reverse, keep_order=True)
    for (row, start, end), episode in zip(episodes, np.asarray(alone)):
        outputs[row, start:end] = episode[: end - start]
    return outputs


def through_orbax(directory, saved, template):
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(directory, saved)
        checkpointer.wait_until_finished()
        return checkpointer.restore(directory, template)
