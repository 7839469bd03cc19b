"""`accelerate` finds linear recurrences, Mamba's layer and half-real products, in many spellings, and nothing else."""

import functools
import itertools
import math
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from rewrite.checks import assert_alike, assert_same, derivatives, noise, only

import jax_xsmm as jx
from jax_xsmm._rewrite.patterns.loop import selective

SCANS = "linear_scan", "selective_scan"
T, B, D, N = 7, 3, 5, 4
DECAY, DRIVE = np.tanh(noise(0, T, B, D)), noise(1, T, B, D)
DONE = noise(2, T, B, 1) > 0.4


def scans(function, *args, **options):
    return only(assert_same(function, *args, **options), *SCANS)


def combine(i, j):
    return i[0] * j[0], j[0] * i[1] + j[1]


def in_tree(a, b, combine=combine, **options):
    return lax.associative_scan(combine, (a, b), **options)[1]


def in_loop(step, initial, *xs, **options):
    return lax.scan(lambda h, own: (step(h, *own),) * 2, initial, xs, **options)


def affine(h, a, b):
    return a * h + b


@pytest.mark.smoke
@pytest.mark.sampled(6)
@pytest.mark.parametrize(("length", "reverse"), [*itertools.product([1, 2, 3, 4, 5, 6, 8, 11, 17], [False, True])])
def test_trees_of_any_length(length, reverse):
    a, b = np.tanh(noise(0, 2, length, 3)), noise(1, 2, length, 3)
    assert scans(lambda a, b: in_tree(a, b, axis=1, reverse=reverse), a, b) == ["linear_scan"] * (length > 1)


def with_resets_as_floats(i, j):
    (a, b, c), (p, q, r) = i, j
    return (p * a) * (1 - r) + p * r, (p * b + q) * (1 - r) + q * r, c * (1 - r) + r


def with_resets_as_booleans(i, j):
    (a, b, c), (p, q, r) = i, j
    return jnp.where(r, p, a * p), jnp.where(r, q, q + b * p), c | r


def _after_a_state(a, b):
    done = jnp.concatenate([jnp.zeros((1, B, 1)), DONE])
    elements = jnp.concatenate([jnp.ones_like(a[:1]), a]), jnp.concatenate([b[-1:], b]), done
    return lax.associative_scan(with_resets_as_floats, elements)[1][1:]


def _complex(a, b):
    h = in_tree(jnp.exp(1j * a[0, 0] - 0.1) * jnp.ones((T, B, D)), b + 1j * a, reverse=True)
    return h.real, h.imag


TREES = {
    "last axis": lambda a, b: in_tree(a, b, axis=2),
    "mapped combination": lambda a, b: in_tree(a, b, jax.vmap(combine)),
    "mapped, with one decay": lambda a, b: jax.vmap(in_tree, (None, 1))(a[:, 0], b),
    "mapped twice": lambda a, b: jax.vmap(jax.vmap(in_tree, 1), (1, 1), 2)(a, b),
    "a repeated decay": lambda a, b: in_tree(jnp.repeat(a[:1], T, 0), b, reverse=True),
    "a decay for each step": lambda a, b: in_tree(a[:, :1, :1], b),
    "a dictionary": lambda a, b: lax.associative_scan(
        lambda i, j: {"h": j["h"] + i["h"] * j["gate"], "gate": j["gate"] * i["gate"]}, {"h": b, "gate": a}
    )["h"],
    "products that are read too": lambda a, b: (lambda p, h: h + p * b[0])(*lax.associative_scan(combine, (a, b))),
    "resets as floats": lambda a, b: lax.associative_scan(with_resets_as_floats, (a, b, (b > 0).astype(b.dtype)))[1],
    "resets as booleans": lambda a, b: lax.associative_scan(with_resets_as_booleans, (a, b, DONE), reverse=True)[1],
    "resets after a state": _after_a_state,
    "reversed before only": lambda a, b: in_tree(a[::-1], b[::-1]),
    "reversed, and read before that": lambda a, b: (lambda h: (h, h[::-1]))(in_tree(a[::-1], b[::-1])),
    "reversed but for the decay": lambda a, b: in_tree(a, b[::-1])[::-1],
    "one array for both": lambda a, b: in_tree(a, a),
    "complex": _complex,
    "a real decay of complex numbers": lambda a, b: abs(in_tree(a, b + 1j * a)),
}
OTHER_TREES = {
    "swapped": lambda a, b: in_tree(a, b, lambda i, j: combine(j, i)),
    "the left decay": lambda a, b: in_tree(a, b, lambda i, j: (i[0] * j[0], i[0] * i[1] + j[1])),
    "decays that are added": lambda a, b: in_tree(a, b, lambda i, j: (i[0] + j[0], combine(i, j)[1])),
    "decays that are not combined": lambda a, b: in_tree(a, b, lambda i, j: (j[0], combine(i, j)[1])),
    "a scaled drive": lambda a, b: in_tree(a, b, lambda i, j: (i[0] * j[0], j[0] * i[1] + 2 * j[1])),
    "a squashed state": lambda a, b: in_tree(a, b, lambda i, j: (i[0] * j[0], jnp.tanh(combine(i, j)[1]))),
    "a stopped gradient": lambda a, b: in_tree(a, b, lambda i, j: combine(lax.stop_gradient(i), j)),
    "features that are mixed": lambda a, b: in_tree(a, b, lambda i, j: combine((i[0], i[1][..., ::-1]), j)),
    "resets of any size": lambda a, b: lax.associative_scan(with_resets_as_floats, (a, b, a / 2))[1],
    "resets that are not passed on": lambda a, b: lax.associative_scan(
        lambda i, j: (*with_resets_as_booleans(i, j)[:2], j[2]), (a, b, DONE)
    )[1],
    "a sum": lambda a, b: lax.associative_scan(jnp.add, b),
    "a maximum": lambda a, b: lax.associative_scan(jnp.maximum, b),
}


@pytest.mark.smoke
@pytest.mark.sampled(6)
@pytest.mark.parametrize("name", TREES | OTHER_TREES)
def test_trees(name):
    assert scans((TREES | OTHER_TREES)[name], DECAY, DRIVE) == ["linear_scan"] * (name in TREES)


def test_a_tree_that_is_nearly_one_is_explained():
    (entry,) = jx.explain(jx.accelerate(OTHER_TREES["swapped"]), DECAY, DRIVE)
    assert entry.name == "linear_scan" and "near miss" in entry.reason


def _two_layers(a, b):
    def step(state, own):
        first = affine(state[0], *own)
        second = affine(state[1], jax.nn.sigmoid(first), jnp.tanh(first @ b[0, :1].T @ b[1, :1]))
        return (first, second), second

    return lax.scan(step, (a[0], b[0]), (a, b))


def _complex_loop(a, b):
    final, h = in_loop(lambda h, x: jnp.exp(1j * a[0, 0] - 0.1) * h + x, jnp.zeros((B, D), "complex64"), b)
    return final.imag, h.real


LOOPS = {
    "plain": lambda a, b: in_loop(affine, b[0], a, b),
    "reversed": lambda a, b: in_loop(affine, b[0], a, b, reverse=True),
    "a fixed decay": lambda a, b: in_loop(lambda h, x: x + h * a[0, 0], jnp.zeros((B, D)), b),
    "a number": lambda a, b: in_loop(lambda h, x: 0.9 * h + 0.1 * x, b[0], b),
    "a gate": lambda a, b: in_loop(lambda h, z, x: h + jax.nn.sigmoid(z) * (jnp.tanh(x) - h), b[0], a, b),
    "a scalar": lambda a, b: in_loop(affine, 0.5, a[:, 0, 0], b[:, 0, 0]),
    "no drive": lambda a, b: in_loop(lambda h, a: h * a, b[0], a),
    "reset by where": lambda a, b: in_loop(lambda h, a, b, done: affine(jnp.where(done, 0, h), a, b), b[0], a, b, DONE),
    "reset to a state": lambda a, b: in_loop(
        lambda h, p, q, done: affine(jnp.where(done, b[1], h), p, q), b[0], a, b, DONE
    ),
    "advantages": lambda a, b: in_loop(lambda h, x, done: x + 0.9 * (1 - done) * h, b[0], b, DONE, reverse=True),
    "masked": lambda a, b: in_loop(lambda h, a, b, valid: jnp.where(valid, affine(h, a, b), h), b[0], a, b, ~DONE),
    "the old state is shown": lambda a, b: lax.scan(lambda h, own: (affine(h, *own), jnp.sin(h)), b[0], (a, b)),
    "mapped": lambda a, b: jax.vmap(lambda a, b: in_loop(affine, b[0], a, b), 1)(a, b),
    "complex": _complex_loop,
    "complex, by parts": lambda a, b: abs(
        in_loop(lambda h, a, b: lax.complex(a * h.real + b, a * h.imag), 1j * b[0], a, b)[1]
    ),
}
OTHER_LOOPS = {
    "a square": lambda a, b: in_loop(lambda h, a, b: a * h * h / 9 + b, b[0], a, b),
    "a gate of the state": lambda a, b: in_loop(lambda h, b: jax.nn.sigmoid(h) * h + b, b[0], b),
    "selected by the state": lambda a, b: in_loop(lambda h, a, b: jnp.where(h > 0, a * h, b), b[0], a, b),
    "shifted": lambda a, b: in_loop(lambda h, a, b: a * jnp.roll(h, 1, 1) + b, b[0], a, b),
    "transposed": lambda a, b: in_loop(lambda h, a, b: a * h.T + b, b[0, :, :B], a[..., :B], b[..., :B]),
    "its first row": lambda a, b: in_loop(lambda h, a, b: a * h[:1] + b, b[0], a, b),
    "a stopped gradient": lambda a, b: in_loop(lambda h, a, b: a * lax.stop_gradient(h) + b, b[0], a, b),
    "rounded": lambda a, b: in_loop(lambda h, b: h.astype(jnp.float16).astype(h.dtype) / 2 + b, b[0], b),
    "conjugated": lambda a, b: abs(
        in_loop(lambda h, a, b: lax.complex(a * h.real + b, -a * h.imag), 1j * b[0], a, b)[1]
    ),
    "parts that swap": lambda a, b: abs(in_loop(lambda h, a: lax.complex(a * h.imag, a * h.real), 1j * b[0], a)[1]),
    "a sum": lambda a, b: in_loop(jnp.add, b[0], b),
    "only the last state": lambda a, b: lax.scan(lambda h, own: (affine(h, *own), None), b[0], (a, b))[0],
}


@pytest.mark.smoke
@pytest.mark.sampled(6)
@pytest.mark.parametrize("name", LOOPS | OTHER_LOOPS)
def test_loops(name):
    assert scans((LOOPS | OTHER_LOOPS)[name], DECAY, DRIVE) == ["linear_scan"] * (name in LOOPS)


def test_two_layers_in_one_loop():
    assert scans(_two_layers, DECAY, DRIVE) == ["linear_scan"] * 2


@pytest.mark.parametrize("function", [in_tree, lambda a, b: in_loop(affine, b[0], a, b)], ids=["tree", "loop"])
def test_bfloat16(function):
    assert scans(function, DECAY.astype(jnp.bfloat16), DRIVE.astype(jnp.bfloat16), tolerance=3e-2) == ["linear_scan"]


@pytest.mark.parametrize("name", ["reset by where", "resets as booleans"])
@pytest.mark.parametrize("sizes", ["kernels", "by_size"])
def test_a_reset_forgets_what_is_not_finite(name, sizes, request):
    request.getfixturevalue(sizes)
    function, drive = (LOOPS | TREES)[name], DRIVE.copy()
    drive[3] = np.where(noise(3, B, D) > 0, np.nan, np.inf)
    expected, actual = (jax.tree.leaves(jax.jit(one)(DECAY, drive))[-1] for one in (function, jx.accelerate(function)))
    assert 0 < np.isfinite(expected[np.r_[:3, 4:T]]).mean() < 1
    np.testing.assert_allclose(actual[np.isfinite(expected)], expected[np.isfinite(expected)], atol=1e-5)


def test_a_tree_never_reads_its_first_decay(kernels):
    decay = np.concatenate([DECAY[:1] * np.nan, DECAY[1:]])
    assert_alike(jx.accelerate(in_tree)(decay, DRIVE), in_tree(decay, DRIVE))


# x, delta, a, b and c, with the batch first.
MAMBA = noise(0, B, T, D), np.abs(noise(1, B, T, D)), -np.abs(noise(2, D, N)), noise(3, B, T, N), noise(4, B, T, N)
RESETS = DONE[..., 0].T


def wide(x, delta, a, b):
    return jnp.exp(jnp.einsum("btd,dn->btdn", delta, a)), jnp.einsum("btd,btn,btd->btdn", delta, b, x)


def time_first(*arrays):
    return [jnp.swapaxes(array, 0, 1) for array in arrays]


def mamba_in_tree(x, delta, a, b, c, **options):
    return jnp.einsum("btdn,btn->btd", in_tree(*wide(x, delta, a, b), axis=1, **options), c)


def mamba_in_loop(x, delta, a, b, c, resets=None, shown=lambda h, y: y, **options):
    def step(h, own):
        x, delta, b, c, *reset = own
        h = jnp.where(reset[0][:, None, None], 0, h) if reset else h
        h = jnp.exp(delta[..., None] * a) * h + (delta * x)[..., None] * b[:, None]
        return h, shown(h, (h * c[:, None]).sum(-1) + x)

    xs = time_first(x, delta, b, c, *[resets] * (resets is not None))
    return lax.scan(step, x[:, 0, :, None] * b[:, :1], xs, **options)


def _discretised_outside(x, delta, a, b, c):
    def step(h, own):
        return (h := affine(h, *own[:2])), jnp.einsum("bdn,bn->bd", h, own[2])

    return lax.scan(step, jnp.zeros((B, D, N)), time_first(*wide(x, delta, a, b), c))


def _read_out_afterwards(x, delta, a, b, c):
    final, h = in_loop(affine, jnp.ones((B, D, N)), *time_first(*wide(x, delta, a, b)))
    return final, jnp.einsum("btn,tbdn->btd", c, h)


def _one_example(x, delta, a, b, c):
    h = in_tree(jnp.exp(delta[:, None] * a.T), delta[:, None] * b[..., None] * x[:, None])
    return jax.vmap(jnp.dot)(c, h)


def _with_heads(x, delta, a, b, c):
    """Mamba-2: one decay for each head."""
    decay = jnp.exp(delta * a[:, 0])[..., None, None]
    drive = jnp.stack([x, delta], -1)[..., None] * b[:, :, None, None]
    return (in_tree(decay, drive, axis=1) * c[:, :, None, None]).sum(-1)


def _reset_in_the_decay(x, delta, a, b, c):
    decay, drive = wide(x, delta, a, b)
    return jnp.einsum("btdn,btn->btd", in_tree(decay * ~RESETS[..., None, None], drive, axis=1), c)


MAMBAS = {
    "tree": mamba_in_tree,
    "reversed tree": lambda *args: mamba_in_tree(*args, reverse=True),
    "mapped tree": jax.vmap(_one_example, (0, 0, None, 0, 0)),
    "an ensemble": lambda x, delta, a, b, c: jax.vmap(_one_example)(x, delta, jnp.stack([a, a / 2, 2 * a]), b, c),
    "heads": _with_heads,
    "reset in the decay": _reset_in_the_decay,
    "loop": mamba_in_loop,
    "reversed loop with resets": lambda *args: mamba_in_loop(*args, RESETS, reverse=True),
    "discretised outside": _discretised_outside,
    "read out afterwards": _read_out_afterwards,
}
NEARLY_MAMBAS = {
    "states that are shown": lambda *args: mamba_in_loop(*args, shown=lambda h, y: (h, y)),
    "a decay that is no power": lambda x, delta, a, b, c: jnp.einsum(
        "btdn,btn->btd", in_tree(jax.nn.sigmoid(delta[..., None] * a), wide(x, delta, a, b)[1], axis=1), c
    ),
    "a drive for each channel and state": lambda x, delta, a, b, c: jnp.einsum(
        "btdn,btn->btd", in_tree(wide(x, delta, a, b)[0], x[..., None] * a, axis=1), c
    ),
    "a decay for each step and state": lambda x, delta, a, b, c: jnp.einsum(
        "btdn,btn->btd", in_tree(jnp.exp(-delta[..., None] * b[:, :, None] ** 2), wide(x, delta, a, b)[1], axis=1), c
    ),
    "summed over time": lambda x, delta, a, b, c: (in_tree(*wide(x, delta, a, b), axis=1) * c[:, :, None]).sum(1),
    "read out by its own final state": lambda x, delta, a, b, c: (lambda final, h: (h * final[:, :1]).sum(-1))(
        *in_loop(affine, jnp.ones((B, D, N)), *time_first(*wide(x, delta, a, b)))
    ),
}


@pytest.mark.smoke
@pytest.mark.sampled(4)
@pytest.mark.parametrize("name", MAMBAS | NEARLY_MAMBAS)
def test_mamba(name):
    assert scans((MAMBAS | NEARLY_MAMBAS)[name], *MAMBA) == ["selective_scan" if name in MAMBAS else "linear_scan"]


@pytest.mark.parametrize("name", ["reversed loop with resets", "read out afterwards"])
def test_mamba_in_chunks(name, monkeypatch):
    monkeypatch.setattr(selective, "steps_in_room", lambda *_: 4)
    assert scans(lambda *args: MAMBAS[name](*args), *MAMBA) == ["selective_scan"] * 2


@pytest.mark.parametrize("name", ["tree", "loop", "discretised outside"])
def test_mamba_stores_no_state_for_each_step(name, by_size):
    shapes = (B, 512, 64), (B, 512, 64), (64, 64), (B, 512, 64), (B, 512, 64)
    function = MAMBAS[name]
    if name == "discretised outside":
        shapes = (B, 512, D), (B, 512, D), (D, N), (B, 512, N), (B, 512, N)
    loss = jx.accelerate(lambda *args: jax.tree.leaves(function(*args))[-1].var())
    step = jax.jit(jax.grad(loss, range(5))).lower(*(jax.ShapeDtypeStruct(one, np.float32) for one in shapes))
    text, (channels, states) = step.compile().as_text(), shapes[2]
    sizes = {math.prod(map(int, shape.split(","))) for shape in re.findall(r"f32\[([\d,]+)\]", text)}
    assert "selective_scan_backward" in text and max(sizes) < B * 512 * channels * states


def lru(x, angle, into, out):
    decay, kernel = jnp.exp(1j * angle - 0.2), (into[0] + 1j * into[1]) * angle[:, None]

    def one(x):
        h = in_tree(jnp.repeat(decay[None], len(x), 0), jax.vmap(lambda u: kernel @ u)(x))
        return jax.vmap(lambda h, u: ((out[0] + 1j * out[1]) @ h).real + u)(h, x)

    return jax.vmap(one)(x)


LRU = noise(0, B, T, D), noise(1, N), noise(2, 2, N, D), noise(3, 2, D, N)


@pytest.mark.smoke
def test_an_lru_has_no_complex_sequence():
    assert assert_same(lru, *LRU) == ["dense", "linear_scan", "dense"]
    text = jax.jit(jax.grad(lambda *args: jx.accelerate(lru)(*args).var(), range(4))).lower(*LRU).compile().as_text()
    assert not [shape for shape in re.findall(r"c64\[([\d,]+)\]", text) if str(T) in shape.split(",")]


PRODUCTS = {
    "real left": (lambda x, z: abs(x[0] @ z[1].T), 1),
    "converted, in a batch": (lambda x, z: jnp.einsum("tbd,tcd->tbc", z, x.astype("complex64")).imag, 1),
    "two axes summed": (lambda x, z: jnp.einsum("tbd,sbd->st", z, z.conj()).real, 1),
    "one after another": (lambda x, z: ((x[0] @ z[1].T).T @ z[2]).real, 2),
    "the imaginary part": (lambda x, z: (z[0] @ z[1].T).imag, 0),
    "both parts": (lambda x, z: (lambda y: y.real * y.imag)(z[0] @ z[1].T), 0),
}


@pytest.mark.parametrize("name", PRODUCTS)
def test_complex_products(name):
    function, count = PRODUCTS[name]
    assert assert_same(lambda x, y: function(x, y + 1j * x[::-1]), DECAY, DRIVE) == ["dense"] * count


@pytest.mark.sampled(2)
@pytest.mark.parametrize("name", ["lru", "tree", "loop"])
def test_second_derivatives(name):
    function, args = (lru, LRU) if name == "lru" else (MAMBAS[name], MAMBA)

    def gradient(function):
        return jax.grad(lambda *args: jnp.sin(jax.tree.leaves(function(*args))[-1] / 9).sum(), range(len(args)))

    assert_alike(derivatives(gradient(jx.accelerate(function)), *args), derivatives(gradient(function), *args), 1e-4)


@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize("sizes", ["kernels", "by_size"])
def test_mamba_in_a_tree_never_reads_its_first_decay(reverse, sizes, request):
    request.getfixturevalue(sizes)
    x, delta, *others = MAMBA
    delta = np.where(np.arange(T)[:, None] == (T - 1) * reverse, -1e4, delta).astype(np.float32)
    function = functools.partial(mamba_in_tree, reverse=reverse)
    expected = function(x, delta, *others)
    assert np.isfinite(expected).all()
    assert_alike(jax.jit(jx.accelerate(function))(x, delta, *others), expected)
