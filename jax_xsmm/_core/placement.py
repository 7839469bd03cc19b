"""Where a program will run, as far as that can be told before it is lowered."""

import contextlib
from collections.abc import Iterator
from typing import Any

import jax
from jax.sharding import AbstractMesh, Sharding


def _platform_named_by(leaf: Any) -> str | None:
    if isinstance(leaf, jax.core.Tracer):
        return None
    if isinstance(leaf, jax.ShapeDtypeStruct) or isinstance(leaf, jax.Array) and leaf.committed:
        leaf = leaf.sharding
    if isinstance(leaf, Sharding) and not isinstance(getattr(leaf, "mesh", None), AbstractMesh):
        leaf = next(iter(leaf.device_set))
    return leaf.platform if isinstance(leaf, jax.Device) else None


def _leaves(trees: tuple[Any, ...]) -> Iterator[Any]:
    for tree in trees:
        with contextlib.suppress(Exception):  # A static argument need not flatten. If another fails, JAX will say so.
            yield from jax.tree.leaves(tree)


def has_accelerator() -> bool:
    return jax.default_backend() != "cpu"


def platform_of(*placed: Any) -> str:
    """That of the first committed array, sharding or device in these pytrees, and else that of the default device."""
    if not has_accelerator():
        return "cpu"
    default = jax.default_device.value or jax.default_backend()
    named = filter(None, map(_platform_named_by, _leaves(placed)))
    return next(named, default if isinstance(default, str) else default.platform)
