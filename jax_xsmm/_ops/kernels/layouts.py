"""Kernels stored in the layouts that the native code reads. docs/formats.md specifies the formats."""

import dataclasses
import functools
import importlib.util
import json
from typing import Any, ClassVar, Self

import jax
import jax.export
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike, DTypeLike

from jax_xsmm._core.arguments import BFLOAT16, NATIVE_FLOATS, array, float_type, require_real

PANEL = 16  # Columns in a panel.


def _panels(columns: int) -> int:
    return -(-columns // PANEL)


class _StoredKernel:
    """A pytree whose keys spell out its format and shape, so that restoring a checkpoint of another one fails."""

    _LEAVES: ClassVar[tuple[str, ...]]
    shape: tuple[int, int]

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        _register_with_flax(cls)  # type: ignore[arg-type]
        return super().__new__(cls)

    def _format(self) -> str:
        raise NotImplementedError

    def _by_key(self) -> dict[str, Any]:
        return {f"{name}_{self._format()}": getattr(self, name) for name in self._LEAVES}

    def _static(self) -> tuple[Any, ...]:
        return tuple(value for name, value in vars(self).items() if name not in self._LEAVES)

    def _restore(self, state: dict[str, Any]) -> Self:
        keys = list(self._by_key())
        if sorted(state) != sorted(keys):
            raise ValueError(f"the saved kernel has another format or shape: found {sorted(state)}, expected {keys}")
        return type(self)(*(state[key] for key in keys), *self._static())


@dataclasses.dataclass(frozen=True, eq=False)
class PackedKernel(_StoredKernel):
    """A `[C, K]` kernel in panels of 16 columns, made by `pack`. Its gradient is a `PackedKernel` too."""

    _LEAVES = ("panels",)
    panels: jax.Array
    shape: tuple[int, int]
    gates: int
    interleave: int  # Consecutive rows stored side by side: 2 if packed as bfloat16, else 1.

    @property
    def dtype(self) -> np.dtype:
        return self.panels.dtype

    def _format(self) -> str:
        return f"v1_{self.shape[0]}x{self.shape[1]}_gates{self.gates}_interleave{self.interleave}"


@dataclasses.dataclass(frozen=True, eq=False)
class CompressedKernel(_StoredKernel):
    """A bfloat16 `[C, K]` kernel as a bitmask and its non-zero values, made by `compress`."""

    _LEAVES = ("mask", "values")
    mask: jax.Array
    values: jax.Array
    shape: tuple[int, int]

    @property
    def dtype(self) -> np.dtype:
        return BFLOAT16

    def _format(self) -> str:
        return f"v1_{self.shape[0]}x{self.shape[1]}"


Kernel = jax.Array | PackedKernel | CompressedKernel
KernelLike = ArrayLike | PackedKernel | CompressedKernel


def _panels_shape(shape: tuple[int, int], gates: int, interleave: int) -> tuple[int, ...]:
    # No axis is empty, because Orbax refuses to save such arrays.
    return gates * max(_panels(shape[1] // gates), 1), max(-(-shape[0] // interleave), 1), PANEL * interleave


def to_panels(kernel: Any, gates: int, interleave: int) -> Any:
    """`[..., C, K]` as `[..., panels, C / interleave, 16 * interleave]`, with each gate padded by zeros.

    It takes NumPy's arrays too.
    """
    xp, (*groups, inputs, outputs) = kernel.__array_namespace__(), kernel.shape
    panels, words, width = _panels_shape((inputs, outputs), gates, interleave)
    padding = [(0, words * interleave - inputs), (0, 0), (0, (panels * PANEL - outputs) // gates)]
    padded = xp.pad(kernel.reshape(*groups, inputs, gates, outputs // gates), [(0, 0)] * len(groups) + padding)
    blocks = padded.reshape(*groups, words, interleave, panels, PANEL)
    return xp.moveaxis(blocks, (-4, -3), (-3, -1)).reshape(*groups, panels, words, width)


def from_panels(packed: jax.Array, shape: tuple[int, int], gates: int) -> jax.Array:
    *groups, panels, words, width = packed.shape
    blocks = jnp.einsum("...pwci->...wipc", packed.reshape(*groups, panels, words, PANEL, width // PANEL))
    padded = blocks.reshape(*groups, words * width // PANEL, gates, panels // gates * PANEL)
    return padded[..., : shape[0], :, : shape[1] // gates].reshape(*groups, *shape)


def from_mask(mask: jax.Array, values: jax.Array, shape: tuple[int, int]) -> jax.Array:
    """A traced mask that disagrees with its values cannot raise, so it gives NaN."""
    kept = (mask.reshape(-1, 1) >> jnp.arange(PANEL, dtype=mask.dtype)[None] & 1).astype(bool).ravel()
    count = jnp.cumsum(kept)
    bits = jnp.where(kept, jnp.take(values, count - 1, mode="clip"), 0)
    elements = jnp.where(count[-1] + 1 == values.size, jax.lax.bitcast_convert_type(bits, BFLOAT16), jnp.nan)
    return from_panels(elements.reshape(*mask.shape, PANEL), shape, gates=1)


def checked_kernel(name: str, kernel: KernelLike) -> Kernel:
    """A kernel in any layout, with arrays that fit its logical shape."""
    if isinstance(kernel, PackedKernel):
        if kernel.gates < 1 or kernel.shape[1] % kernel.gates or kernel.interleave not in (1, 2):
            raise ValueError(f"{name} has gates or an interleave that no packed kernel has: {kernel._format()}")
        panels = array(f"{name}.panels", kernel.panels, _panels_shape(kernel.shape, kernel.gates, kernel.interleave))
        float_type(f"{name}.panels", panels.dtype)
        return dataclasses.replace(kernel, panels=panels)
    if isinstance(kernel, CompressedKernel):
        mask = array(f"{name}.mask", kernel.mask, _panels_shape(kernel.shape, 1, 1)[:2])
        values = array(f"{name}.values", kernel.values)
        if mask.dtype != np.uint16 or values.dtype != np.uint16 or values.ndim != 1 or values.size == 0:
            raise TypeError(f"{name} must hold a uint16 mask and values, got {jax.typeof(mask)}, {jax.typeof(values)}")
        return CompressedKernel(mask, values, kernel.shape)
    plain = array(name, kernel)
    if plain.ndim != 2:
        raise ValueError(f"{name} must have two axes, got shape {plain.shape}")
    return plain


def pack(kernel: KernelLike, *, dtype: DTypeLike | None = None, gates: int = 1) -> PackedKernel:
    """Lays a `[C, K]` kernel out as the native code reads it, so that calls need not pack it again.

    `dtype` is float32 or bfloat16, by default the kernel's. `gates` is 4 for an LSTM's kernels and 3 for a GRU's.
    """
    plain = unpack(kernel)
    stored = plain.dtype if dtype is None else float_type("dtype", dtype)
    if stored not in NATIVE_FLOATS:
        raise TypeError(f"the dtype of a packed kernel must be float32 or bfloat16, got {stored}")
    if not isinstance(gates, int | np.integer) or gates < 1 or plain.shape[1] % gates:
        raise ValueError(f"gates must be a positive divisor of the kernel's {plain.shape[1]} columns, got {gates!r}")
    require_real(stored, kernel=plain)
    interleave = 4 // stored.itemsize
    panels = to_panels(plain.astype(stored), int(gates), interleave)
    return PackedKernel(panels, (plain.shape[0], plain.shape[1]), int(gates), interleave)


def compress(kernel: KernelLike) -> CompressedKernel:
    """Keeps a bfloat16 `[C, K]` kernel as a bitmask and its non-zero values, without loss. Call it outside `jit`."""
    plain = unpack(kernel)
    if plain.dtype != BFLOAT16:
        raise TypeError(f"kernel must be bfloat16 to be compressed, got {plain.dtype}")
    panels = to_panels(jax.lax.bitcast_convert_type(plain, np.uint16), gates=1, interleave=1)
    if isinstance(panels, jax.core.Tracer):
        raise TypeError("kernel must not be traced: call compress outside jit, as its size depends on the values")
    bits = np.asarray(panels)
    kept = bits & 0x7FFF != 0  # Pruning by multiplication leaves -0.0, which is a zero too.
    mask = np.packbits(kept, axis=-1, bitorder="little").view("<u2")[..., 0]
    values = np.append(bits[kept], np.uint16(0))  # The closing zero keeps the array from being empty.
    return CompressedKernel(jnp.asarray(mask), jnp.asarray(values), (plain.shape[0], plain.shape[1]))


def unpack(kernel: KernelLike) -> jax.Array:
    """The plain `[C, K]` array of a packed or compressed kernel."""
    kernel = checked_kernel("kernel", kernel)
    if isinstance(kernel, PackedKernel):
        return from_panels(kernel.panels, kernel.shape, kernel.gates)
    if isinstance(kernel, CompressedKernel):
        count = jax.lax.population_count(kernel.mask).sum()
        if not isinstance(count, jax.core.Tracer) and count + 1 != kernel.values.size:
            raise ValueError(f"kernel.mask marks {count} values, but kernel.values holds {kernel.values.size - 1}")
        return from_mask(kernel.mask, kernel.values, kernel.shape)
    return kernel


def _static_from_json(text: bytes) -> tuple[Any, ...]:
    shape, *others = json.loads(text)
    return tuple(shape), *others


def _register(kind: type[_StoredKernel]) -> None:
    jax.tree_util.register_pytree_with_keys(
        kind,
        lambda kernel: ([(jax.tree_util.DictKey(k), leaf) for k, leaf in kernel._by_key().items()], kernel._static()),
        lambda static, leaves: kind(*leaves, *static),
    )
    jax.export.register_pytree_node_serialization(
        kind,
        serialized_name=f"jax_xsmm.{kind.__name__}.v1",
        serialize_auxdata=lambda static: json.dumps(static).encode(),
        deserialize_auxdata=_static_from_json,
    )


@functools.cache
def _register_with_flax(kind: type[_StoredKernel]) -> None:
    """Not at import: under the command, that happens in the middle of the script's own imports, perhaps of Flax."""
    if importlib.util.find_spec("flax"):
        from flax import serialization

        serialization.register_serialization_state(kind, kind._by_key, kind._restore)


_register(PackedKernel)
_register(CompressedKernel)
