"""The signature and the checks."""

import dataclasses
import enum
import functools
import math
import operator
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike, DTypeLike

from jax_xsmm._core import arguments
from jax_xsmm._core.arguments import Arrays, Shape, present
from jax_xsmm._core.sharding import on_auto_axes, spec_of

HEADS = "query", "key", "value"
_LONGEST = 2**30  # A window's side that leaves int32 room for a position.


class Shutting(enum.IntEnum):
    """What a mask does to the score of a pair that it shuts. The values are the codes in the native calls."""

    REPLACES_SCORE = 0  # fill
    REPLACES_PRODUCT = 1  # fill + bias
    ADDS = 2  # product * scale + fill + bias


@dataclasses.dataclass(frozen=True)
class Scoring:
    """An open pair's score is `product * scale + bias`. Its weight is the softmax of that, times `gain` unless dropped.

    `query` is `[examples, T, N, H]`, `key` `[examples, S, K, H]` and `value` `[examples, S, K, V]`. The optional
    `bias`, `mask` and `keep` broadcast to `[examples, N, T, S]`, and `bounds` to `[examples, N, T, 2]`. A pair is open
    if its mask is true and its key lies in the half-open range of its bounds. It is dropped where `keep` is false.
    """

    compute: np.dtype
    out_dtype: np.dtype
    scale: float
    fill: float = float(np.float32(-0.7 * np.finfo(np.float32).max))  # As in `jax.nn`.
    shutting: Shutting = Shutting.REPLACES_SCORE
    drops_shut: bool = False  # Whether shut pairs are dropped too.
    gain: float = 1.0  # It must be 1 if nothing is dropped.


Evaluate = Callable[[Scoring, Arrays], jax.Array]


def over_batch(evaluate: Evaluate, scoring: Scoring, arrays: Arrays) -> jax.Array:
    """For arrays that have any number of batch axes in the place of `examples`, all the same number."""
    rank = arrays["query"].ndim
    if rank == 3:
        return evaluate(scoring, {name: array[None] for name, array in arrays.items()})[0]
    if rank == 4:
        return evaluate(scoring, arrays)
    axes = {name: 0 if name in HEADS or array.shape[0] != 1 else None for name, array in arrays.items()}
    mapped = jax.vmap(functools.partial(over_batch, evaluate, scoring), [axes])
    return mapped({name: array if axes[name] == 0 else array[0] for name, array in arrays.items()})


def _checked_heads(**given: ArrayLike) -> Arrays:
    query, key, value = arrays = [arguments.array(name, one) for name, one in given.items()]
    if query.ndim < 3:
        raise ValueError(f"query must have shape [..., T, N, H], got {query.shape}")
    if key.ndim != query.ndim or (key.shape[:-3], key.shape[-1]) != (query.shape[:-3], query.shape[-1]):
        raise ValueError(f"key must have shape [..., S, K, H] for query {query.shape}, got {key.shape}")
    if query.shape[-2] != 0 if key.shape[-2] == 0 else query.shape[-2] % key.shape[-2] != 0:
        raise ValueError(f"key must have heads that divide the {query.shape[-2]} of query, got {key.shape[-2]}")
    if value.shape[:-1] != key.shape[:-1]:
        raise ValueError(f"value must have shape [..., S, K, V] for key {key.shape}, got {value.shape}")
    return dict(zip(given, arrays))


def _broadcasting(name: str, value: ArrayLike, shape: Shape) -> jax.Array:
    """With the rank of `shape`. `jax.nn` also takes a batch axis of 1 where the query has none."""
    array = arguments.array(name, value)
    if array.ndim > len(shape) and math.prod(array.shape[: array.ndim - len(shape)]) == 1:
        array = array.reshape(array.shape[array.ndim - len(shape) :])
    return jax.lax.broadcast_to_rank(arguments.broadcastable(name, array, shape), len(shape))


def _booleans(name: str, value: ArrayLike | None, shape: Shape) -> jax.Array | None:
    array = None if value is None else _broadcasting(name, value, shape)
    if array is not None and array.dtype != bool:
        raise TypeError(f"{name} must be booleans, got {array.dtype}; a mask that is added is a bias")
    return array


def _window(size: Any, is_causal: bool) -> tuple[int, int] | None:
    """How far a query sees to its left and to its right."""
    if size is None:
        return (_LONGEST, 0) if is_causal else None
    try:
        left, right = (
            min(max(operator.index(side), -_LONGEST), _LONGEST) for side in (size if np.ndim(size) else [size] * 2)
        )
    except (TypeError, ValueError) as error:
        raise TypeError(f"local_window_size must be an integer or a pair of them, got {size!r}") from error
    return left, min(right, 0) if is_causal else right


def _bounds(shape: Shape, window: tuple[int, int] | None, lengths: Arrays) -> jax.Array | None:
    *_, queries, keys = shape
    if window is None and not lengths:
        return None
    position = jax.lax.broadcast_to_rank(jnp.arange(queries, dtype=np.int32), len(shape) - 1)
    first, end = (position - window[0], position + window[1] + 1) if window else (0, jnp.full_like(position, keys))
    if "key_value_seq_lengths" in lengths:
        end = jnp.minimum(end, lengths["key_value_seq_lengths"][..., None, None])
    return jnp.stack(jnp.broadcast_arrays(jnp.int32(first), end), -1)


@dataclasses.dataclass(frozen=True)
class Functions:
    """What is public, over the native form or over the equations."""

    evaluate: Evaluate

    def dot_product_attention(
        self,
        query: ArrayLike,
        key: ArrayLike,
        value: ArrayLike,
        bias: ArrayLike | None = None,
        mask: ArrayLike | None = None,
        *,
        scale: ArrayLike | None = None,
        is_causal: bool = False,
        query_seq_lengths: ArrayLike | None = None,
        key_value_seq_lengths: ArrayLike | None = None,
        local_window_size: int | tuple[int, int] | None = None,
        dropout_mask: ArrayLike | None = None,
        dropout_rate: float = 0.0,
        dtype: DTypeLike | None = None,
    ) -> jax.Array:
        """`softmax(query @ key.T * scale + bias) @ value` for each head, as `jax.nn.dot_product_attention` has it.

        No array of T x S is stored but those that are passed. A query that may see no key gets the mean of the values.

        Args:
            query: `[..., T, N, H]`.
            key: `[..., S, K, H]`. K divides N, and each key head serves N / K neighbouring heads of the query.
            value: `[..., S, K, V]`.
            bias: Added to the scores. It broadcasts to `[..., N, T, S]`, as the two masks do.
            mask: Booleans, true where a query may see a key.
            scale: By default `1 / sqrt(H)`.
            is_causal: Whether query t sees only the keys up to t.
            query_seq_lengths: Whole numbers of the batch's shape. The result is zero from there on.
            key_value_seq_lengths: Likewise. No key is seen from there on.
            local_window_size: How far a query sees to each side, or to its left and its right.
            dropout_mask: Booleans. Where they are false a weight is zeroed, and the others are divided by
                `1 - dropout_rate`.
            dropout_rate: At least 0 and below 1. Any but 0 needs a `dropout_mask`.
            dtype: The type that operands of products are rounded to, and the result's; by default the promotion of
                `query`, `key` and `value`.

        Returns:
            `[..., T, N, V]`.
        """
        arrays = _checked_heads(query=query, key=key, value=value)
        compute, _ = arguments.layer_types(dtype, None, **arrays)
        if jnp.issubdtype(compute, jnp.complexfloating):
            raise TypeError(f"query, key, value and dtype must be real, got {compute}")
        *batch, queries, heads, depth = arrays["query"].shape
        shape = (*batch, heads, queries, arrays["key"].shape[-3])

        if not 0 <= (rate := arguments.number("dropout_rate", dropout_rate)) < 1:
            raise ValueError(f"dropout_rate must be at least 0 and below 1, got {rate}")
        if rate and dropout_mask is None:
            raise ValueError(f"dropout_rate is {rate}, which needs a dropout_mask")
        if bias is not None:
            arrays["bias"] = _broadcasting("bias", bias, shape)
            arguments.require_real(compute, bias=arrays["bias"])
        arrays |= present(mask=_booleans("mask", mask, shape), keep=_booleans("dropout_mask", dropout_mask, shape))
        given = {"query_seq_lengths": query_seq_lengths, "key_value_seq_lengths": key_value_seq_lengths}
        lengths = {
            name: _broadcasting(name, arguments.counts(name, one), tuple(batch))
            for name, one in given.items()
            if one is not None
        }
        window = _window(local_window_size, bool(is_causal))
        if isinstance(scale, jax.core.Tracer):
            arrays["query"], scale = arrays["query"] * arguments.array("scale", scale, ()), 1
        scale = 1 / math.sqrt(max(depth, 1)) if scale is None else arguments.number("scale", scale)
        scoring = Scoring(compute, compute, scale, gain=1 / (1 - rate))

        def function(given: tuple[Arrays, Arrays]) -> jax.Array:
            arrays, lengths = given
            bounds = _bounds(shape, window, lengths)
            if "query_seq_lengths" not in lengths:
                return over_batch(self.evaluate, scoring, arrays | present(bounds=bounds))
            assert bounds is not None
            is_real = (
                jax.lax.broadcast_to_rank(jnp.arange(queries), len(batch) + 1) < lengths["query_seq_lengths"][..., None]
            )
            y = over_batch(
                self.evaluate, scoring, arrays | {"bounds": jnp.where(is_real[..., None, :, None], bounds, 0)}
            )
            return jnp.where(is_real[..., None, None], y, 0)

        return on_auto_axes(function, (arrays, lengths), jax.P(*spec_of(arrays["query"])[:-1], None))
