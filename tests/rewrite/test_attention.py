"""`accelerate` finds attention however it is written, and nothing that only resembles it."""

import functools

import equinox as eqx
import flax.linen as nn
import haiku as hk
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from rewrite import attention_programs
from rewrite.checks import FLAVOURS, assert_alike, assert_same, found, noise, only
from rewrite.test_generated import seeds
from rewrite.test_libraries import KEY, filled, keras  # noqa: F401
from support import buffers, targets

import jax_xsmm as jx

pytestmark = pytest.mark.usefixtures("kernels")

X, TOKENS = noise(0, 3, 20, 8), np.arange(20) < np.array([[20], [3], [17]])
Q, K, V = noise(1, 2, 18, 4, 4), noise(2, 2, 20, 2, 4), noise(3, 2, 20, 2, 4)


def assert_found(function, *args, **options):
    names = assert_same(function, *args, **options)
    assert only(names, "attention") == ["attention"], jx.explain(jx.accelerate(function), *args)


@pytest.mark.sampled(4)
@pytest.mark.parametrize("seed", seeds(20, 400))
def test_spellings(seed):
    attention_programs.program(seed).check()


@pytest.mark.sampled(2)
@pytest.mark.parametrize("flavour", FLAVOURS)
@pytest.mark.parametrize("seed", seeds(1, 8))
def test_data_that_is_not_noise(seed, flavour):
    attention_programs.program(1000 + seed + len(flavour), None, FLAVOURS[flavour]).check()


@pytest.mark.sampled(4)
@pytest.mark.parametrize("miss", attention_programs.MISSES)
@pytest.mark.parametrize("seed", seeds(1, 3))
def test_near_misses(seed, miss):
    attention_programs.program(seed, miss).check()


def plain(query, key, value, scores=lambda scores: scores, weights=lambda weights: weights):
    return weights(jax.nn.softmax(scores(query @ key.T))) @ value


@pytest.mark.sampled(3)
@pytest.mark.parametrize("name", attention_programs.MASKS)
def test_each_mask_opens_the_same_pairs(name):
    """With one-hot values, the result is the weights."""

    def function(lengths):
        mask = attention_programs.MASKS[name](7, 19, lengths)
        scores = jnp.einsum("bnth,bnsh->bnts", jnp.zeros((2, 1, 7, 2)), jnp.ones((2, 1, 19, 2)))
        return jax.nn.softmax(jnp.where(mask, scores, -1e9)) @ jnp.eye(19)

    for lengths in np.int32([[0, 5], [2, 19], [-(2**31), 2**31 - 1]]):
        np.testing.assert_allclose(jax.jit(jx.accelerate(function))(lengths), function(lengths), 1e-6)
    assert [entry.name for entry in jx.explain(jx.accelerate(function), lengths)] == ["attention"]


@pytest.mark.sampled(3)
@pytest.mark.parametrize("masking", attention_programs.MASKINGS)
@pytest.mark.parametrize("fill", [-1e9, -np.inf])
def test_fills_that_leave_no_weight(masking, fill):
    def shut(scores):
        own = fill if masking not in ("times", "blended") else -1e30  # Zero times infinity is NaN.
        return attention_programs.MASKINGS[masking](scores, jnp.tri(60, dtype=bool), own)

    assert_found(functools.partial(plain, scores=shut), *noise(0, 3, 60, 4))


@pytest.mark.parametrize("guard", [True, False])
def test_a_softmax_whose_maximum_has_a_gradient_or_is_left_out(guard):
    def function(query, key, value):
        scores = query @ key.T
        powers = jnp.exp(scores - scores.max(-1, keepdims=True) if guard else scores)
        return (powers * (1 / powers.sum(-1)[:, None])) @ value

    assert_found(function, *X)


REAL, TRI = np.arange(20) < 13, np.tri(20, dtype=bool)
PAIRS = REAL[:, None] & REAL
ZEROED_ROWS = {
    "by query": lambda s: jnp.where(REAL[:, None], jax.nn.softmax(jnp.where(PAIRS, s, -np.inf)), 0),
    "by any": lambda s: jnp.where(jnp.any(PAIRS, -1, keepdims=True), jax.nn.softmax(jnp.where(PAIRS, s, -np.inf)), 0),
    "two masks": lambda s: jax.nn.softmax(jnp.where(TRI, s, -np.inf), where=PAIRS),
    "a bias": lambda s: jnp.where(REAL[:, None], jax.nn.softmax(s + np.where(PAIRS, 0, -np.inf).astype("f")), 0),
    "NaN": lambda s: jnp.where(REAL[:, None], jax.nn.softmax(s + np.where(REAL[:, None], 0, np.nan).astype("f")), 0),
}


@pytest.mark.parametrize("name", ZEROED_ROWS)
def test_rows_with_no_softmax_that_are_zeroed_afterwards(name, backend):
    def function(query, key, value):
        return ZEROED_ROWS[name](query @ key.T) @ value

    def with_gradient(function):
        return jax.jit(
            lambda *args: (function(*args), jax.grad(lambda *args: jnp.sin(function(*args)).sum(), 2)(*args))
        )(*X)

    assert found(jx.accelerate(function), *X) == ["attention"]
    actual = with_gradient(jx.accelerate(function))
    assert np.isfinite(actual).all()
    assert_alike(actual, with_gradient(function))


SCORES = {
    "a mask that is added twice": lambda s: s + (mask := jnp.where(REAL, 0.0, -2.0)) + mask,
    "less their maximum": lambda s: (s := jnp.where(TRI, s / 2, -3)) - s.max(-1, keepdims=True),
}


@pytest.mark.parametrize("name", SCORES)
def test_other_scores(name):
    assert_found(functools.partial(plain, scores=SCORES[name]), *X)


def test_a_maximum_that_is_taken_away_before_a_mask_matters():
    assert_same(functools.partial(plain, scores=lambda s: jnp.where(TRI, s - s.max(-1, keepdims=True), -1)), *X)


def test_a_bfloat16_temperature_under_strict_promotion():
    def function(x, temperature):
        return plain(*x, scores=lambda scores: scores * temperature)

    with jax.numpy_dtype_promotion("strict"):
        args = jnp.asarray(X, jnp.bfloat16), jnp.bfloat16(0.3)
        assert_alike(jax.jit(jx.accelerate(function))(*args), function(*args), 0.05)


def test_a_row_whose_added_fill_rounds_its_scores_away():
    def function(query):
        shut = functools.partial(jnp.add, jnp.where(query[:, :1] > 5, 0, -1e9) * np.ones(2, np.float32))
        return plain(query, np.float32([[0], [1]]), np.float32([[1], [3]]), shut).sum()

    assert jax.jit(jax.value_and_grad(jx.accelerate(function)))(jnp.ones((1, 1))) == (2, 0.5)


def test_weights_that_are_also_returned():
    def function(query, key, value):
        weights = jax.nn.softmax(query @ key.T)
        return weights @ value, weights

    assert "attention" not in assert_same(function, *X)
    (entry,) = (one for one in jx.explain(jx.accelerate(function), *X) if one.name == "attention")
    assert "near miss: its scores or weights are also read elsewhere" in entry.reason
    assert_found(lambda *args: (both := function(*args), both[1].mean())[0][0], *X)


OPTIONS = {
    "plain": {},
    "causal window": {"is_causal": True, "local_window_size": (5, 2)},
    "lengths": {"query_seq_lengths": np.int32([18, 3]), "key_value_seq_lengths": np.int32([0, 17])},
    "mask and bias": {"mask": noise(4, 2, 1, 18, 20) > 0, "bias": noise(5, 1, 4, 18, 20)},
}


@pytest.mark.sampled(2)
@pytest.mark.smoke
@pytest.mark.parametrize("dtype", [np.float32, jnp.bfloat16])
@pytest.mark.parametrize("name", OPTIONS)
def test_jaxs_own(name, dtype):
    function = functools.partial(jax.nn.dot_product_attention, **OPTIONS[name])
    assert_found(function, *(one.astype(dtype) for one in (Q, K, V)), tolerance=2e-5 if dtype == np.float32 else 0.05)


@pytest.mark.smoke
@pytest.mark.parametrize(
    "options", [{}, {"dropout_rate": 0.3}, {"dropout_rate": 0.3, "broadcast_dropout": False}], ids=str
)
def test_linen(options):
    model = nn.MultiHeadDotProductAttention(2, deterministic=False, **options)

    def function(variables, x, tokens):
        mask = nn.combine_masks(nn.make_causal_mask(tokens), nn.make_attention_mask(tokens, tokens))
        return model.apply(variables, x, mask=mask, rngs={"dropout": KEY})

    assert_found(function, filled(model.init, KEY, X), X, TOKENS)


def test_linen_decoding_against_its_cache():
    model = nn.MultiHeadDotProductAttention(2, decode=True)
    variables = filled(model.init, KEY, X)
    variables["cache"]["cache_index"] = np.int32(17)
    assert_found(lambda variables, x: model.apply(variables, x, mutable="cache"), variables, X[:, :1])


@pytest.mark.parametrize("rate", [0.0, 0.3])
def test_nnx(rate):
    model = nnx.eval_shape(
        lambda: nnx.MultiHeadAttention(2, 8, dropout_rate=rate, decode=False, keep_rngs=False, rngs=nnx.Rngs(0))
    )
    graph, state = nnx.split(model)

    def function(state, x):
        mask = nnx.make_causal_mask(x[..., 0])
        return nnx.merge(graph, state)(x, mask=mask, deterministic=False, rngs=nnx.Rngs(0))

    assert_found(function, filled(lambda state: state, state), X)


def test_haiku():
    model = hk.transform(lambda x: hk.MultiHeadAttention(2, 3, w_init=jnp.ones)(x[:, :7], x, x, TOKENS[:, None, None]))
    assert_found(lambda parameters, x: model.apply(parameters, KEY, x), filled(model.init, KEY, X), X)


@pytest.mark.smoke
def test_equinox():
    model = eqx.filter_jit(lambda: eqx.nn.MultiheadAttention(2, 8, dropout_p=0.3, key=KEY))()

    def function(model, x):
        return jax.vmap(lambda x, key: model(x, x, x, jnp.tri(20, dtype=bool), key=key))(x, jax.random.split(KEY, 3))

    assert_found(function, model, X)


@pytest.mark.sampled(4)
@pytest.mark.parametrize("kind", ["plain", "dropout", "grouped", "images"])
def test_keras(keras, kind):  # noqa: F811
    layer = keras.layers.MultiHeadAttention(2, 3, dropout=0.3 * (kind == "dropout"), seed=1)
    layer = keras.layers.GroupQueryAttention(3, 4, 2) if kind == "grouped" else layer
    x = X.reshape(3, 4, 5, 8) if kind == "images" else X
    options = {} if kind == "images" else {"use_causal_mask": True, "attention_mask": TOKENS[:, None]}
    layer(x, x)

    def function(variables, x):
        return layer.stateless_call(
            variables, [one.value for one in layer.non_trainable_variables], x, x, training=True, **options
        )

    assert_found(
        function, [noise(seed, *one.shape, scale=0.5) for seed, one in enumerate(layer.trainable_variables)], x
    )


def by_hand(name, masking="where"):
    def function(query, key, value, lengths):
        mask = attention_programs.MASKS[name](query.shape[1], key.shape[1], lengths)
        scores = attention_programs.MASKINGS[masking](jnp.einsum("btnh,bsnh->bnts", query, key), mask, -1e9)
        return jnp.einsum("bnts,bsnh->btnh", jax.nn.softmax(scores), value)

    return function


def flax_padding(query, key, value, lengths):
    is_real = jnp.arange(key.shape[1]) * lengths[:, None] % 7 > 0
    mask = nn.combine_masks(nn.make_causal_mask(is_real), nn.make_attention_mask(is_real, is_real))
    return nn.dot_product_attention(query, key, value, mask=mask)


LONG = {
    **{
        name: by_hand(name)
        for name in ("tril", "tril of floats", "triu", "tri", "window", "sliding", "lengths", "offset")
    },
    **{masking: by_hand("tril", masking) for masking in ("added", "times", "blended", "where not")},
    "flax": flax_padding,
    "jax.nn": lambda *operands: jax.nn.dot_product_attention(
        *operands[:3],
        is_causal=True,
        local_window_size=99,
        query_seq_lengths=operands[3],
        key_value_seq_lengths=operands[3],
    ),
}


@pytest.mark.no_kernel
@pytest.mark.parametrize("name", LONG)
def test_a_mask_of_positions_is_never_stored(name, by_size):
    step = jax.grad(jx.accelerate(lambda *operands: jnp.sin(LONG[name](*operands)).sum()), (0, 1, 2))
    compiled = jax.jit(step).lower(*[jax.ShapeDtypeStruct((1, 16384, 2, 32), np.float32)] * 3, np.int32([9])).compile()
    assert targets(compiled) == ["attention_forward", "attention_backward"]
    assert "bounds" in buffers(compiled.as_text())
    assert compiled.memory_analysis().temp_size_in_bytes < 32 << 20


@pytest.mark.no_kernel
def test_repeated_key_heads_are_not_copied():
    def function(query, key, value):
        return by_hand("tril")(query, jnp.repeat(key, 2, 2), jnp.repeat(value, 2, 2), None)

    (entry,) = jx.explain(jx.accelerate(function), Q, K, V)
    assert "key float32[2,20,2,4]" in entry.arrays


@pytest.mark.no_kernel
@pytest.mark.parametrize(
    ("queries", "keys", "size", "reason"),
    [(16, 16, 16, "native"), (4, 4, 8, "too few"), (1, 400, 64, "too few"), (64, 64, 512, "too wide")],
)
def test_heads_that_would_not_gain_are_left(by_size, queries, keys, size, reason):
    operands = (jax.ShapeDtypeStruct((64, length, size), np.float32) for length in (queries, keys, keys))
    (entry,) = (one for one in jx.explain(jx.accelerate(jax.vmap(plain)), *operands) if one.name == "attention")
    assert reason in entry.reason


def test_tiled_key_heads_are_not_taken_for_repeated_ones():
    def function(query, *others):
        key, value = (jnp.broadcast_to(one[:, :, None], (2, 20, 2, 2, 4)).reshape(2, 20, 4, 4) for one in others)
        return by_hand("tril")(query, key, value, None)

    assert_found(function, Q, K, V)


def test_mixed_precision_and_checkpoint():
    function, arrays = by_hand("tril"), (Q[:, :, :2], K, V, None)
    assert_found(function, *arrays, outside=jax.checkpoint)
    (entry,) = jx.explain(jx.accelerate(function, dtype=jnp.bfloat16), *arrays)
    assert "in bfloat16" in entry.reason and "y float32" in entry.arrays
    np.testing.assert_allclose(
        jax.jit(jx.accelerate(function, dtype=jnp.bfloat16))(*arrays), function(*arrays), atol=0.05
    )
