"""The report. Kernels run in other processes, so that a crash or a hang on an untried CPU becomes a line of it."""

import os
import platform
import re
import signal
import subprocess
import sys
from pathlib import Path

import jax
import jaxlib.version

import jax_xsmm as jx

_TIMEOUT_SECONDS = 300


def print_versions() -> None:
    print(f"jax_xsmm {jx.__version__}")
    print(f"jax {jax.__version__}, jaxlib {jaxlib.version.__version__}, Python {platform.python_version()}")
    print(jx.cpu_info())


def _processor() -> str:
    if sys.platform == "darwin":
        return subprocess.check_output(["sysctl", "-n", "machdep.cpu.brand_string"], text=True).strip()
    pattern = r"^(model name|cpu family|model|CPU implementer|CPU part)\s*: (.*)$"
    fields = dict(re.findall(pattern, Path("/proc/cpuinfo").read_text(), re.MULTILINE))
    return ", ".join(f"{name} {value}" for name, value in fields.items()).replace("model name ", "")


def thread_counts(most: int) -> list[int]:
    """One, all, and up to two powers of two that lie evenly between those."""
    return sorted({1, most, *(2 ** round((most.bit_length() - 1) * third / 3) for third in (1, 2))})


def _run_part(part: str, **variables: str) -> bool:
    sys.stdout.flush()
    command = [sys.executable, "-m", "jax_xsmm._check.parts", part]
    environment = os.environ | {"JAX_PLATFORMS": "cpu"} | variables
    try:
        status = subprocess.run(command, env=environment, timeout=_TIMEOUT_SECONDS).returncode
    except subprocess.TimeoutExpired:
        print(f"FAILED: no answer in {_TIMEOUT_SECONDS} s")
        return False
    if status < 0:
        print(f"FAILED: {signal.strsignal(-status)}")
    return status == 0


def check() -> bool:
    """Prints the report, and returns whether all went well."""
    print_versions()
    print(f"{_processor()}; {platform.platform()}")
    print("\nValues and gradients against plain JAX in float64, with the largest relative errors:")
    passed = _run_part("verify", JAX_XSMM_ALWAYS_NATIVE="1")
    print(f"\nMilliseconds for a step with every gradient, on {jx.cpu_info().isa} and in plain JAX:")
    print(
        f"  threads  {'layer':28}"
        + "  ".join(f"{dtype:>8} {'plain':>8} {'gain':>6}" for dtype in ("float32", "bfloat16"))
    )
    for threads in map(str, thread_counts(jx.cpu_info().threads)):
        passed &= _run_part("time", PJRT_NPROC=threads, JAX_XSMM_NUM_THREADS=threads)  # The first sizes XLA's pool.
    print("\nAll checks passed." if passed else "\nA check FAILED. Please report it, with all of this text.")
    return passed
