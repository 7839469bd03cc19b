"""The names of an operation's arrays where it has several layers: `bias_1` is the `bias` of the second."""

from collections.abc import Iterable, Mapping
from typing import TypeVar

Value = TypeVar("Value")


def outer(name: str, index: int) -> str:
    return name if name in ("x", "dx") else f"{name}_{index}"


def inner(names: Iterable[str], index: int) -> dict[str, str]:
    """Those of one layer, by its own names for them."""
    suffix = f"_{index}"
    return {name.removesuffix(suffix): name for name in names if name in ("x", "dx") or name.endswith(suffix)}


def of_layer(values: Mapping[str, Value], index: int) -> dict[str, Value]:
    return {own: values[name] for own, name in inner(values, index).items()}
