"""Python values on their way through a trace: arrays are traced, nnx models updated, and the rest passed as it is."""

import dataclasses
import sys
import types
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax
import numpy as np

from jax_xsmm._core.arguments import static


def _contents(value: Any) -> Iterable[Any]:
    if isinstance(value, dict):
        return *value, *value.values()
    if isinstance(value, list | tuple | set):
        return value
    return () if is_array(value) else getattr(value, "__dict__", {}).values()


class Static:
    """A key of jit's cache. `1`, `1.0` and `True` differ. What has no hash equals only itself, until it changes."""

    def __init__(self, value: Any, depth: int = 4) -> None:
        self.value = value
        self._key: tuple[type, int, Any]
        try:
            self._key = type(value), hash(value), repr(value) if isinstance(value, float) else value
        except TypeError:
            self._key = type(value), id(value), depth and [Static(part, depth - 1) for part in _contents(value)]

    def __hash__(self) -> int:
        return hash(self._key[:2])

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Static) and self._key == other._key


def is_array(leaf: Any) -> bool:
    return isinstance(leaf, jax.Array) or isinstance(leaf, np.ndarray | np.generic) and leaf.dtype.kind not in "OSUMm"


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Packed:
    """A pytree whose leaves are only the arrays of another. What is `Static` already is not looked into."""

    arrays: list[jax.Array]
    tree: Any = static()
    others: tuple[Static | None, ...] = static()

    @classmethod
    def of(cls, value: Any) -> "Packed":
        leaves, tree = jax.tree.flatten(value)
        others = (None if is_array(one) else one if isinstance(one, Static) else Static(one) for one in leaves)
        return cls(list(filter(is_array, leaves)), tree, tuple(others))

    def unpack(self) -> Any:
        arrays = iter(self.arrays)
        return self.tree.unflatten([next(arrays) if one is None else one.value for one in self.others])


@dataclasses.dataclass(frozen=True)
class _Model:
    """Stands for one of a call's nnx objects."""

    index: int


def _is_model(value: Any) -> bool:
    nnx = sys.modules.get("flax.nnx")  # Whoever has a model has imported it.
    return nnx is not None and isinstance(value, nnx.Pytree | nnx.Variable)


def _without_models(tree: Any, models: Sequence[Any]) -> Any:
    places = {id(model): _Model(index) for index, model in enumerate(models)}
    return jax.tree.map(lambda leaf: places.get(id(leaf), leaf), tree, is_leaf=lambda one: id(one) in places)


def _with_models(tree: Any, models: Sequence[Any]) -> Any:
    return jax.tree.map(lambda leaf: models[leaf.index] if isinstance(leaf, _Model) else leaf, tree)


def call_purely(packed: Packed) -> Packed:
    """Makes the call that `call_through` has packed. Gives its result, and the variables that it changed."""
    call, parts = packed.unpack()
    if parts is None:
        return Packed.of((call[0](*call[1], **call[2]), None))
    from flax import nnx

    # A model may only be changed in the trace that made it.
    models = nnx.merge(*parts, copy=True)
    fn, args, kwargs = _with_models(call, models)
    result = fn(*args, **kwargs)
    before = {path: list(map(id, jax.tree.leaves(variable))) for path, variable in nnx.to_flat_state(parts[1])}
    after = nnx.to_flat_state(nnx.state(models))
    changed = [(path, one) for path, one in after if before.get(path) != list(map(id, jax.tree.leaves(one)))]
    return Packed.of((_without_models(result, models), nnx.from_flat_state(changed)))


def call_through(pure: Callable[[Packed], Packed], fn: Any, args: Sequence[Any], kwargs: Any) -> Any:
    """`fn(*args, **kwargs)`, by way of a transformation of `call_purely`."""
    if isinstance(fn, types.MethodType) and _is_model(fn.__self__):
        fn, args = fn.__func__, (fn.__self__, *args)
    call = fn, args, kwargs
    models = list(filter(_is_model, jax.tree.leaves(call, _is_model))) if "flax.nnx" in sys.modules else []
    if not models:
        return pure(Packed.of((call, None))).unpack()[0]
    from flax import nnx

    result, changed = pure(Packed.of((_without_models(call, models), nnx.split(models)))).unpack()
    nnx.update(models, changed)
    return _with_models(result, models)
