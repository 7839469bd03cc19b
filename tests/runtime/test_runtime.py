"""The process around the kernels: import, settings, threads and memory."""

import functools
import mmap
import os
import subprocess
import sys
import textwrap
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import assert_close, normal, run_native, wide

import jax_xsmm as jx
from jax_xsmm import _extension
from jax_xsmm._core import machine

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc or sets Linux limits")


def python(*arguments, launcher=(), timeout=120, **variables):
    """A fresh interpreter that always calls the kernels, with no other setting of ours but those given."""
    environment = {name: value for name, value in os.environ.items() if not name.startswith("JAX_XSMM_")}
    environment |= {"JAX_XSMM_ALWAYS_NATIVE": "1", **variables}
    command = [*launcher, sys.executable, "-P", *arguments]
    return subprocess.run(command, env=environment, capture_output=True, text=True, timeout=timeout)


def output_of(program, **options):
    process = python("-c", textwrap.dedent(program), **options)
    assert process.returncode == 0, process.stderr
    return process.stdout.split()


def error_of(program, **options):
    process = python("-c", textwrap.dedent(program), **options)
    assert process.returncode == 1, process.stderr
    return process.stderr.splitlines()[-1]


# Each is large enough to be split over threads.
LAYERS = {
    "dense": (functools.partial(jx.dense, activation="gelu"), [(300, 200), (200, 150), (150,)]),
    "narrow_dense": (jx.dense, [(20000, 20), (20, 10), (10,)]),
    "deep_dense": (jx.dense, [(8, 20000), (20000, 16)]),
    "batch_norm": (functools.partial(jx.batch_norm, activation="relu"), [(64, 100, 40), (40,), (40,)]),
    "batch_norm_channels_first": (functools.partial(jx.batch_norm, axis=1), [(16, 5, 4000), (5,), (5,)]),
    "lstm": (jx.lstm, [(21, 12, 30), (30, 200), (50, 200), (200,)]),
    "wide_gru": (jx.gru, [(2, 4, 20), (20, 1200), (400, 1200), (1200,)]),
    "rnn": (jx.rnn, [(40, 12, 70), (70, 90), (90, 90), (90,)]),
    "brgemm": (jx.brgemm, [(40, 50, 60), (40, 60, 70)]),
}


@functools.cache
def training(name, dtype):
    """A call that gives the layer's results and its gradients."""
    layer, shapes = LAYERS[name]
    operands = [normal(seed, *shape, dtype=dtype, scale=0.1) for seed, shape in enumerate(shapes)]

    def step(*operands):
        results, pullback = jax.vjp(layer, *operands)
        return results, pullback(results)

    return functools.partial(jax.jit(step).lower(*operands).compile(), *operands)


def bits(tree):
    return [np.asarray(leaf).tobytes() for leaf in jax.tree.leaves(tree)]


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_the_same_bits_alone_and_among_more_callers_than_threads(backend, dtype):
    steps = [training(name, dtype) for name in LAYERS]
    alone = [bits(step()) for step in steps]
    with ThreadPoolExecutor(4 * jx.cpu_info().threads + 1) as callers:
        for index, actual in enumerate(callers.map(lambda step: bits(step()), steps * 4, timeout=120)):
            assert actual == alone[index % len(steps)], list(LAYERS)[index % len(steps)]


def on_threads(limit, step):
    """The results, and the number of threads that the step's last call had."""
    threads = jx.cpu_info().threads
    _extension.limit_threads(limit)
    _extension.forget_calls()
    try:
        return jax.block_until_ready(step()), _extension.last_call()[1]
    finally:
        _extension.limit_threads(threads)


@pytest.mark.skipif(jx.cpu_info().threads == 1, reason="needs two cores")
@pytest.mark.parametrize("name", LAYERS)
def test_the_thread_count_changes_no_more_than_rounding(name):
    (alone, one), (together, several) = (on_threads(n, training(name, "float32")) for n in (1, jx.cpu_info().threads))
    assert one == 1 < several
    assert_close(alone, together, 1e-4)


@pytest.mark.parametrize(("rows", "units"), [(1, 3), (64, 40), (2, 600)], ids=["alone", "by_rows", "by_units"])
def test_a_fading_state_skips_the_denormals_on_every_thread(backend, rows, units):
    """Arithmetic on them would take many times as long. The state halves at each step."""
    x, kernel, halving = np.zeros((rows, 140, 1), "f"), np.zeros((1, units), "f"), np.eye(units, dtype="f") / 2
    layer = functools.partial(jx.rnn, activation="relu", initial_state=np.ones((rows, units), "f"))
    outputs, _ = jax.block_until_ready(run_native(layer, x, kernel, halving))
    assert (_extension.last_call()[1] > 1) == (units > 3 and jx.cpu_info().threads > 1)
    exponents = np.maximum(126 - np.arange(140), 0)[:, None]
    np.testing.assert_array_equal(np.asarray(outputs).view(np.int32), np.broadcast_to(exponents << 23, outputs.shape))


@linux_only
def test_import_starts_no_thread_and_no_backend_so_a_fork_can_compute():
    program = """
        import os, jax, numpy as np
        before = len(os.listdir("/proc/self/task"))
        import jax_xsmm as jx
        jx.cpu_info(), jx.export_checks()
        print(len(os.listdir("/proc/self/task")) - before, flush=True)
        jax.config.update("jax_num_cpu_devices", 3)  # Raises once a backend has started.
        for child in (True, False):
            if child and os.fork():
                os.wait()
                continue
            ones = np.ones((300, 300), np.float32)
            print(np.asarray(jx.dense(ones, ones)).mean(), flush=True)
            if child:
                os._exit(0)
    """
    assert output_of(program) == ["0", "300.0", "300.0"]


def test_import_works_after_the_backend_has_started():
    program = """
        import jax.numpy as jnp
        ones = jnp.ones((3, 3))
        import jax_xsmm as jx
        print(jx.dense(ones, ones).sum())
    """
    assert output_of(program) == ["27.0"]


MANY_CALLERS = """
    from concurrent.futures import ThreadPoolExecutor
    import numpy as np, jax_xsmm as jx
    from jax_xsmm import _extension
    x, kernel = np.ones((8, 5, 300), np.float32), np.eye(300, dtype=np.float32)
    last = lambda _: np.asarray(jx.rnn(x, kernel, kernel, activation="relu")[1]).mean()
    print(jx.cpu_info().threads, *set(ThreadPoolExecutor(8).map(last, range(32))), _extension.last_call()[1])
"""


@linux_only
def test_one_core_gets_one_thread_and_serves_many_callers():
    assert output_of(MANY_CALLERS, launcher=["taskset", "-c", str(min(os.sched_getaffinity(0)))]) == ["1", "5.0", "1"]


@pytest.mark.slow
def test_a_quota_of_one_core_gets_one_thread_and_serves_many_callers(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2])
    from benchmarks.quota import may_set_quota, quota_of_one_core

    if not may_set_quota():
        pytest.skip("needs the right to make a control group")
    with quota_of_one_core() as launcher:
        assert output_of(MANY_CALLERS, launcher=launcher) == ["1", "5.0", "1"]


def test_the_module_prints_the_versions_and_the_settings():
    process = python("-m", "jax_xsmm", JAX_XSMM_ISA="portable", JAX_XSMM_NUM_THREADS="1")
    assert (process.returncode, process.stderr) == (0, "")
    assert f"jax_xsmm {jx.__version__}" in process.stdout
    assert f"jax {jax.__version__}" in process.stdout
    assert str(jx.cpu_info()._replace(isa="portable", threads=1)) in process.stdout


def test_the_settings_reach_the_handlers():
    program = """
        import numpy as np, jax_xsmm as jx
        from jax_xsmm import _extension
        jx.dense(*np.ones((2, 500, 500), np.float32)).block_until_ready()
        print(*_extension.last_call())
    """
    assert output_of(program, JAX_XSMM_ISA="portable", JAX_XSMM_NUM_THREADS="1") == ["portable", "1"]


def test_by_default_only_large_calls_run_the_kernels():
    program = """
        import os
        del os.environ["JAX_XSMM_ALWAYS_NATIVE"]
        import numpy as np, jax_xsmm as jx
        from jax_xsmm import _extension
        for size in 2, 200:
            jx.dense(*np.ones((2, size, size), np.float32)).block_until_ready()
            print(bool(_extension.last_call()[0]))
    """
    assert output_of(program) == ["False", "True"]


def test_always_native_is_zero_or_one(monkeypatch):
    for setting, meaning in ("", False), ("0", False), ("1", True):
        monkeypatch.setenv("JAX_XSMM_ALWAYS_NATIVE", setting)
        assert machine.switch_variable("JAX_XSMM_ALWAYS_NATIVE", "0") is meaning
    error = error_of("import jax_xsmm", JAX_XSMM_ALWAYS_NATIVE="yes")
    assert "JAX_XSMM_ALWAYS_NATIVE must be 0 or 1, got 'yes'" in error


@pytest.mark.parametrize("threads", ["", "9" * 30])
@pytest.mark.sampled(3)
def test_an_empty_or_huge_setting_leaves_the_default(threads):
    program = """
        from jax_xsmm import _extension, cpu_info
        info = cpu_info()
        _extension.limit_threads(1 << 30)
        print(info == cpu_info())
    """
    assert output_of(program, JAX_XSMM_NUM_THREADS=threads, JAX_XSMM_ISA="") == ["True"]


@pytest.mark.parametrize("threads", ["0", "-1", "1.5"])
@pytest.mark.sampled(3)
def test_a_bad_thread_count_is_named(threads):
    error = error_of("import jax_xsmm", JAX_XSMM_NUM_THREADS=threads)
    assert f"JAX_XSMM_NUM_THREADS must be a positive integer, got '{threads}'" in error


@pytest.mark.parametrize("isa", ["sse", *sorted(set(_extension.known_isas()) - set(jx.cpu_info().available))[:1]])
@pytest.mark.sampled(3)
def test_an_unknown_or_missing_instruction_set_is_named_with_the_choices(isa):
    error = error_of("import jax_xsmm", JAX_XSMM_ISA=isa)
    assert all(word in error for word in ("JAX_XSMM_ISA", repr(isa), *jx.cpu_info().available))


def test_a_jaxlib_older_than_the_extensions_headers_is_refused_and_goes_on_working():
    program = """
        import jax, jaxlib.version
        jaxlib.version.__version__, jaxlib.version.__version_info__ = "0.10.1", (0, 10, 1)
        registered, jax.ffi.register_ffi_target = [], lambda name, *_, **__: registered.append(name)
        try:
            import jax_xsmm
        finally:
            assert not registered and jax.numpy.ones(2).sum() == 2
    """
    error = error_of(program)
    assert error.startswith(f"ImportError: jax_xsmm needs jaxlib {_extension.built_with_jaxlib()} or newer")
    assert "0.10.1 is installed" in error


@linux_only
def test_kept_memory_is_not_faulted_in_again_and_huge_pages_can_be_declined():
    program = """
        import resource, jax, jax_xsmm as jx, numpy as np
        print({})
        step, x = jax.jit(jx.layer_norm), jax.device_put(np.ones((2048, 5000), np.float32))

        def faults():
            before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
            step(x).block_until_ready()
            return resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before

        print(min(faults() for _ in range(20)))  # The heap takes a few steps to settle.
        y = step(x).block_until_ready()
        print(open("/proc/self/smaps").read().count(" hg"))
    """
    declined = {"JAX_XSMM_HUGE_PAGES": "0", "NUMPY_MADVISE_HUGEPAGE": "0"}
    _, without, _ = output_of(program.format(None), **declined)
    took_effect, kept, advised = output_of(program.format("jx.keep_memory()"), **declined)
    assert took_effect == "True" and int(kept) < int(without) / 4 and advised == "0"


@pytest.mark.sampled(2)
@linux_only
@pytest.mark.parametrize(("environment", "works"), [({}, False), ({"MALLOC_ARENA_MAX": "1"}, True)])
def test_keep_memory_says_whether_it_works_after_threads_have_run(environment, works):
    program = """
        import resource, jax, jax_xsmm as jx, numpy as np
        step, x = jax.jit(jx.layer_norm), jax.device_put(np.ones((4096, 5000), np.float32))
        step(x).block_until_ready()
        print(jx.keep_memory())

        def faults():
            before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
            step(x).block_until_ready()
            return resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before

        print(min(faults() for _ in range(20)))
    """
    answer, faults = output_of(program, JAX_XSMM_HUGE_PAGES="0", **environment)
    assert answer == str(works) and (int(faults) < 1000 or not works)


@pytest.mark.skipif("amx" not in jx.cpu_info().available, reason="it needs a CPU with AMX")
@pytest.mark.parametrize(("isa", "asks"), [("amx", True), ("avx512", False)])
def test_the_tiles_are_asked_for_only_if_they_may_be_used(isa, asks):
    program = """
        import ctypes, jax_xsmm
        arch_prctl, get_permissions, tile_data, permitted = 158, 0x1022, 18, ctypes.c_uint64()
        ctypes.CDLL(None).syscall(arch_prctl, get_permissions, ctypes.byref(permitted))
        print(bool(permitted.value >> tile_data & 1))
    """
    assert output_of(program, JAX_XSMM_ISA=isa) == [str(asks)]


def test_empty_arrays_with_a_huge_axis_take_no_time():
    program = """
        import jax, jax.numpy as jnp, jax_xsmm as jx
        huge = 2**40
        print(jax.jit(lambda: jx.brgemm(jnp.zeros((huge, 2, 0)), jnp.zeros((huge, 0, 3))).sum())())
        print(jax.jit(lambda: jx.batch_statistics(jnp.zeros((huge, 0, 3))).count.sum())())
    """
    assert output_of(program, timeout=30) == ["0.0", "0.0"]


@linux_only
def test_under_a_memory_cap_a_call_that_is_too_large_raises_and_the_next_works():
    program = """
        import resource, jax, jax.numpy as jnp, numpy as np, jax_xsmm as jx

        def compiled(hidden):
            operands = jnp.ones((8, 4, 1)), jnp.ones((1, hidden)), jnp.zeros((hidden, hidden))
            program = jax.jit(lambda *operands: jx.rnn(*operands, activation="relu")[1]).lower(*operands).compile()
            jax.block_until_ready(operands)
            return lambda: np.asarray(program(*operands)).mean()

        small, large = compiled(512), compiled(8192)  # The large one packs 256 MB of weights.
        small()
        _, hard = resource.getrlimit(resource.RLIMIT_AS)
        used = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
        resource.setrlimit(resource.RLIMIT_AS, (used + (100 << 20), hard))
        try:
            large()
        except (jax.errors.JaxRuntimeError, ValueError) as error:
            print("jax_xsmm: out of memory" in str(error))
        print(small())
        resource.setrlimit(resource.RLIMIT_AS, (hard, hard))
        print(large())
    """
    assert output_of(program) == ["True", "1.0", "1.0"]


@linux_only
def test_scratch_that_is_kept_stays_within_its_bound():
    program = """
        import resource, jax, jax.numpy as jnp, jax_xsmm as jx

        resident = lambda: int(open("/proc/self/statm").read().split()[1]) * resource.getpagesize() >> 20
        # Each call packs its weights, of 95 to 187 MiB, into a larger block than any before it.
        cases = [(jnp.ones((8, 4, 1)), jnp.ones((1, h)), jnp.zeros((h, h))) for h in (5000, 6000, 7000)]
        programs = [jax.jit(jx.rnn).lower(*operands).compile() for operands in jax.block_until_ready(cases)]
        before = resident()
        for program, operands in zip(programs, cases):
            jax.block_until_ready(program(*operands))
        print(resident() - before, jx.cpu_info().threads)
    """
    kept, threads = map(int, output_of(program))
    assert 187 <= kept <= 256 + 4 * (threads + 1)


@pytest.mark.slow
@linux_only
def test_ten_thousand_steps_over_changing_shapes_leave_memory_flat():
    program = """
        import resource, jax, numpy as np, jax_xsmm as jx

        @jax.jit
        @jax.grad
        def step(kernel, x):
            y, _ = jx.batch_norm(jx.dense(x, kernel, activation="gelu"), activation="relu")
            y, _ = jx.rnn(y, kernel, kernel)
            return jx.brgemm(y, y.swapaxes(1, 2)).sum()

        rng = np.random.default_rng(0)
        sizes = [*rng.integers(1, (24, 12, 200), (18, 3)), (2, 2, 1100), (2, 2, 1300)]  # Two need large scratch.
        cases = [jax.device_put((np.eye(c, dtype="f"), rng.standard_normal((n, t, c), "f"))) for n, t, c in sizes]
        for _ in range(10):
            for index in rng.integers(len(cases), size=1000):
                step(*cases[index]).block_until_ready()
            print(int(open("/proc/self/statm").read().split()[1]) * resource.getpagesize())
    """
    # A fixed threshold keeps glibc from holding on to the buffers that XLA frees.
    resident = np.int64(output_of(program, timeout=900, MALLOC_MMAP_THRESHOLD_="131072"))
    assert resident[-3:].min() - resident[1:4].max() < 4 << 20, resident >> 20


def zeros_ending_with(last, *shape):
    """A bfloat16 array whose last row alone takes memory, as the other pages are never written."""
    array = np.frombuffer(mmap.mmap(-1, 2 * np.prod(shape), flags=mmap.MAP_PRIVATE), jnp.bfloat16).reshape(shape)
    array[-1] = last
    assert array[:-1].size >= 2**31
    return jax.device_put(array, may_alias=True)


def small_integers(seed, *shape):
    return np.random.default_rng(seed).integers(-2, 3, shape).astype(jnp.bfloat16)


@pytest.mark.slow
def test_dense_beyond_two_to_the_31_elements():
    rows, inputs = 2**20 + 1, 2**11
    last, kernel, dy = small_integers(0, inputs), small_integers(1, inputs, 3), small_integers(2, rows, 3)

    def step(x, kernel, dy):
        y, pullback = jax.vjp(jx.dense, x, kernel)
        return y, *pullback(dy)

    y, dx, dkernel = map(np.asarray, run_native(step, zeros_ending_with(last, rows, inputs), kernel, dy))
    assert not y[:-1].any()
    assert_close(y[-1], (wide(last) @ wide(kernel)).astype(jnp.bfloat16), 0)
    assert_close(dkernel, np.outer(wide(last), wide(dy[-1])), 0)
    assert_close(dx[:: 2**10], wide(dy[:: 2**10]) @ wide(kernel).T, 0)


@pytest.mark.slow
def test_a_recurrent_layer_beyond_two_to_the_31_elements():
    rows, steps, inputs = 2**16 + 1, 2**4, 2**11
    last = small_integers(0, steps, inputs)
    weights = small_integers(1, inputs, 3) / 64, small_integers(2, 3, 3) / 4
    weights = [weight.astype(jnp.bfloat16) for weight in weights]

    def step(ops, x, *weights):
        y, pullback = jax.vjp(lambda *operands: ops.rnn(*operands)[0], x, *weights)
        return y, *pullback(y)

    actual = run_native(functools.partial(step, jx), zeros_ending_with(last, rows, steps, inputs), *weights)
    y, dx, *dweights = map(np.asarray, actual)
    with jax.enable_x64():
        expected = wide(step(jx.reference, *wide([last[None], *weights])))
    assert not y[:-1].any()
    assert not dx[: -1 : 2**6].any()
    assert_close((y[-1:], dx[-1:], *dweights), expected, 2e-2)
