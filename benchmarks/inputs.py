"""Seeded NumPy inputs, the same for every contender."""

import math

import numpy as np

from benchmarks.cases import GATES, POOLS, ROW_NORMS, Case, Shape

Arrays = dict[str, np.ndarray]

EPSILON = 1e-5
# Norms keep these in float32 whatever the type of the data, as mixed-precision training does.
PER_CHANNEL = ("scale", "offset", "mean", "var")
NOT_DIFFERENTIATED = ("cotangent", "image", "mean", "var", "lengths", "mask", "open")


def make_inputs(case: Case) -> Arrays:
    """Floats are float32 arrays whose values the case's type holds exactly."""
    draw = _Draw(case.dtype)
    if case.kind in GATES:
        return _recurrent(case, draw)
    if case.kind in ROW_NORMS:
        return _row_norm(case, draw)
    if case.kind in POOLS:
        return {"x": draw.normal(case.window.image), "cotangent": draw.normal(case.window.result)}
    return {"attention": _attention, "dense": _dense, "conv": _conv, "batch_norm": _batch_norm, "brgemm": _brgemm}[
        case.kind
    ](case, draw)


def stored_type(case: Case, name: str) -> str:
    return "bool" if name == "open" else "float32" if name in PER_CHANNEL else case.dtype


def join_blocks(a: np.ndarray, b: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The two plain matrices whose product is the sum of `a[i] @ b[i]`."""
    return np.concatenate(list(a), axis=1), np.concatenate(list(b), axis=0)


class _Draw:
    def __init__(self, dtype: str) -> None:
        self.rng = np.random.default_rng(0)
        self.dtype = dtype

    def normal(self, shape: Shape, deviation: float = 1.0) -> np.ndarray:
        values = self.rng.standard_normal(shape, np.float32) * np.float32(deviation)
        if self.dtype == "bfloat16":
            return (values.view(np.uint32) & 0xFFFF0000).view(np.float32)
        return values

    def kernel(self, rows: int, columns: int) -> np.ndarray:
        return self.normal((rows, columns), rows**-0.5)

    def relu_cotangent(self, before_relu: np.ndarray) -> np.ndarray:
        """Zero near the kink, where rounding decides the derivative and right answers would differ widely."""
        return np.where(np.abs(before_relu) < 0.03, np.float32(0), self.normal(before_relu.shape))


def _dense(case: Case, draw: _Draw) -> Arrays:
    rows, features, units = case.shape
    x, kernel, bias = draw.normal((rows, features)), draw.kernel(features, units), draw.normal((units,), 0.1)
    return {"x": x, "kernel": kernel, "bias": bias, "cotangent": draw.relu_cotangent(x @ kernel + bias)}


def _attention(case: Case, draw: _Draw) -> Arrays:
    """Heads lie as a projection leaves them."""
    batch, queries, keys, heads, key_heads, size = case.shape
    inputs = {name: draw.normal((batch, queries, heads, size)) for name in ("query", "cotangent")}
    inputs |= {name: draw.normal((batch, keys, key_heads, size)) for name in ("key", "value")}
    if case.variant == "padded":
        inputs["open"] = np.arange(keys) < draw.rng.integers(keys // 8, keys + 1, (batch, 1, 1, 1))
    return inputs | ({"bias": draw.normal((1, heads, queries, keys))} if case.variant == "biased" else {})


def _conv(case: Case, draw: _Draw) -> Arrays:
    window = case.window
    x, bias = draw.normal(window.image), draw.normal((window.outputs,), 0.1)
    kernel = draw.kernel(math.prod(window.kernel[:-1]), window.outputs).reshape(window.kernel)
    spread = np.zeros(
        [len(x), *((side - 1) * window.input_dilation + 1 for side in x.shape[1:-1]), x.shape[-1]], x.dtype
    )
    spread[:, *[slice(None, None, window.input_dilation)] * window.axes] = x
    padded, before_relu = np.pad(spread, [(0, 0), *[(window.padding,) * 2] * window.axes, (0, 0)]), bias
    for tap in np.ndindex(kernel.shape[:-2]):
        first = padded[:, *(slice(place * window.dilation, None, window.stride) for place in tap)]
        pixels = first[:, *map(slice, window.result[1:-1])]
        groups = zip(np.split(pixels, window.groups, -1), np.split(kernel[tap], window.groups, -1))
        before_relu = before_relu + np.concatenate([np.tensordot(*pair, 1) for pair in groups], -1)
    images = {"image" if case.variant == "first" else "x": x, "cotangent": draw.relu_cotangent(before_relu)}
    if case.variant.endswith("channels_first"):
        images = {name: np.moveaxis(image, -1, 1).copy() for name, image in images.items()}
    return images | {"kernel": kernel, "bias": bias}


def _batch_norm(case: Case, draw: _Draw) -> Arrays:
    x, residual = draw.normal(case.shape), draw.normal(case.shape)
    other_axes = tuple(axis for axis in range(x.ndim) if axis != case.channel_axis)
    mean, var = x.mean(other_axes, keepdims=True), x.var(other_axes, keepdims=True)
    scale, offset = 1 + draw.normal(mean.shape, 0.1), draw.normal(mean.shape, 0.1)
    inputs = {"x": x, "residual": residual, "scale": scale.ravel(), "offset": offset.ravel()}
    if case.variant == "inference":
        mean, var = mean + 0.25, var * 1.5  # Unlike the batch's own, so that ignoring them shows.
        inputs |= {"mean": mean.ravel(), "var": var.ravel()}
    before_relu = (x - mean) * (scale / np.sqrt(var + EPSILON)) + offset + residual
    return inputs | {"cotangent": draw.relu_cotangent(before_relu)}


def _row_norm(case: Case, draw: _Draw) -> Arrays:
    channels = (case.shape[case.channel_axis],)
    inputs = {
        "x": draw.normal(case.shape),
        "scale": 1 + draw.normal(channels, 0.1),
        "cotangent": draw.normal(case.shape),
    }
    return inputs | ({} if case.kind == "rms_norm" else {"offset": draw.normal(channels, 0.1)})


def _recurrent(case: Case, draw: _Draw) -> Arrays:
    """Time-major, so that no peer pays for a transpose."""
    steps, rows, features, hidden = case.shape
    width, size = GATES[case.kind] * hidden, case.h_size
    inputs = {
        "x": draw.normal((steps, rows, features)),
        "kernel": draw.kernel(features, width),
        "recurrent_kernel": draw.kernel(size, width),
        "bias": draw.normal((width,), 0.1),
        "cotangent": draw.normal((steps, rows, size)),
    }
    if case.variant == "projected":
        inputs["projection"] = draw.kernel(hidden, size)
    if case.kind == "gru":
        inputs["recurrent_bias"] = draw.normal((width,), 0.1)
        inputs["recurrent_bias"][: 2 * hidden] = 0  # Flax has one for the candidate only.
    return inputs


def _brgemm(case: Case, draw: _Draw) -> Arrays:
    blocks, rows, depth, columns = case.shape
    return {
        "a": draw.rng.integers(-128, 128, (blocks, rows, depth), np.int8),
        "b": draw.rng.integers(-128, 128, (blocks, depth, columns), np.int8),
    }
