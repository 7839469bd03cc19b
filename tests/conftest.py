import collections
import gc
import importlib.metadata
import os
import re
import shutil
import subprocess
import tempfile
import zlib
from pathlib import Path

# Compiling takes far longer than running. XLA's own passes, whose results some tests inspect, are left on.
FAST_COMPILING = [
    "--xla_backend_optimization_level=0",
    "--xla_llvm_disable_expensive_passes=true",
    "--xla_cpu_parallel_codegen_split_count=1",
]
if importlib.metadata.version("jaxlib").startswith("0.10."):  # XLA aborts on a flag that it has dropped.
    FAST_COMPILING.append("--xla_cpu_use_fusion_emitters=false")

# These are read at import, and subprocesses inherit them.
os.environ.setdefault("JAX_PLATFORMS", "cpu")
os.environ["XLA_FLAGS"] = " ".join([*FAST_COMPILING, os.environ.get("XLA_FLAGS", "")])
os.environ["JAX_XSMM_ALWAYS_NATIVE"] = "1"  # Most test cases are so small that they would compile to plain JAX.

import jax  # noqa: E402
import pytest  # noqa: E402
from jax.interpreters import mlir  # noqa: E402

import jax_xsmm as jx  # noqa: E402
from jax_xsmm import _extension  # noqa: E402
from jax_xsmm._core.machine import always_native  # noqa: E402

jax.config.update("jax_num_cpu_devices", 4)
gc.set_threshold(200_000, 50, 100)  # Tracing makes many objects, and JAX's caches keep most of them.

KERNEL_FOLDERS = [Path(__file__).parent / name for name in ("ops", "contracts")]


def pytest_addoption(parser):
    parser.addoption("--native-build", type=Path, help="a build folder that holds an up-to-date native_tests program")


def pytest_configure(config):
    """The workers of one run share a compilation cache, which starts empty."""
    if not hasattr(config, "workerinput"):
        os.environ["TESTS_COMPILATION_CACHE"] = directory = tempfile.mkdtemp(prefix="jax_xsmm_tests_")
        config.add_cleanup(lambda: shutil.rmtree(directory))
    jax.config.update("jax_compilation_cache_dir", os.environ["TESTS_COMPILATION_CACHE"])
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Each test starts at another case, and at another one for each commit. A case keeps all its backends."""
    commit = subprocess.run(["git", "rev-parse", "HEAD"], cwd=Path(__file__).parent, capture_output=True).stdout
    tests = collections.defaultdict(lambda: collections.defaultdict(list))
    for item in items:
        if (marker := item.get_closest_marker("sampled")) and hasattr(item, "callspec"):
            case = re.sub(rf"\b{item.callspec.params.get('backend', '$^')}\b", "", item.callspec.id)
            tests[f"{item.path.name} {item.originalname}", *marker.args][case].append(item)
    for (name, step), cases in tests.items():
        first = zlib.crc32(name.encode() + commit) % min(step, len(cases))
        for index, case in enumerate(cases.values()):
            for item in case if index % step != first else ():
                item.add_marker("slow")


def pytest_collection_finish():
    gc.freeze()  # The check for leaked tracers collects all garbage, and need not walk the modules each time.


def pytest_runtest_teardown():
    """JAX's caches keep an MLIR context for each program, and each one alive makes the next slower to fill."""
    if mlir.ir.Context._get_live_count() > 600:
        jax.clear_caches()
        gc.collect()


@pytest.fixture
def kernels():
    """Fails the test unless a kernel runs in it. Tests in ops/ and contracts/ are held to that without asking."""


@pytest.fixture
def by_size():
    """Leaves small calls to XLA, as users have it."""
    with always_native(False):
        yield


@pytest.fixture(params=jx.cpu_info().available)
def backend(request, kernels):
    """Runs the test on each backend of this CPU. Compiled programs are shared: the choice is made at each call."""
    default = jx.cpu_info().isa
    _extension.use_isa(request.param)
    yield request.param
    _extension.use_isa(default)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item):
    """Plain JAX gives the right answers too, and so does every backend. Only the handlers know what really ran."""
    _extension.forget_calls()
    result = yield
    ran_on, _ = _extension.last_call()
    wants_kernels = "kernels" in item.fixturenames or any(map(item.path.is_relative_to, KERNEL_FOLDERS))
    if wants_kernels and not item.get_closest_marker("no_kernel"):
        assert ran_on, "no kernel ran: if none is meant to, mark the test no_kernel"
    if ran_on and "backend" in item.funcargs:
        assert ran_on == item.funcargs["backend"], f"the kernels ran on {ran_on}, not on the backend of the test"
    return result
