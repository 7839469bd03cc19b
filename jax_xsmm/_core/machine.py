"""The native extension: its targets, and the instruction set and threads that they use."""

import os
from typing import NamedTuple

import jax
import jax.export

from jax_xsmm import _extension

TARGET_PREFIX = "jax_xsmm_"


class CpuInfo(NamedTuple):
    """The instruction set in use, those available (narrowest first), and the most threads that one call uses."""

    isa: str
    available: tuple[str, ...]
    threads: int


def cpu_info() -> CpuInfo:
    """What the kernels run on. `JAX_XSMM_ISA` and `JAX_XSMM_NUM_THREADS`, read at import, change it."""
    return CpuInfo(_extension.isa(), tuple(_extension.available_isas()), _extension.threads())


def export_checks() -> list[jax.export.DisabledSafetyCheck]:
    """The `disabled_checks` that let `jax.export.export` save a program with native calls in it."""
    return [jax.export.DisabledSafetyCheck.custom_call(TARGET_PREFIX + name) for name in _extension.targets()]


def switch_variable(variable: str, default: str) -> bool:
    setting = os.environ.get(variable) or default
    if setting not in ("0", "1"):
        raise ValueError(f"{variable} must be 0 or 1, got {setting!r}")
    return setting == "1"


# Whether even the calls that are too small to pay run the kernels. It is part of the key of jit's caches.
always_native = jax.make_user_context(default_value=switch_variable("JAX_XSMM_ALWAYS_NATIVE", "0"))


def _read_environment() -> None:
    _extension.allow_huge_pages(switch_variable("JAX_XSMM_HUGE_PAGES", "1"))
    if isa := os.environ.get("JAX_XSMM_ISA"):
        if isa not in _extension.known_isas():
            raise ValueError(f"JAX_XSMM_ISA must be one of {_extension.known_isas()}, got {isa!r}")
        if isa not in _extension.available_isas():
            raise ValueError(f"JAX_XSMM_ISA is {isa!r}, but this CPU has only {_extension.available_isas()}")
        _extension.use_isa(isa)
    if threads := os.environ.get("JAX_XSMM_NUM_THREADS"):
        if not threads.strip().isdecimal() or int(threads) < 1:
            raise ValueError(f"JAX_XSMM_NUM_THREADS must be a positive integer, got {threads!r}")
        _extension.limit_threads(min(int(threads), _extension.threads()))


def _register_targets() -> None:
    for name, handler in _extension.targets().items():
        jax.ffi.register_ffi_target(TARGET_PREFIX + name, handler, platform="cpu")
        jax.ffi.register_ffi_target_as_batch_partitionable(TARGET_PREFIX + name)


_read_environment()
_register_targets()
