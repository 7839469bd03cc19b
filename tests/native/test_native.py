"""Builds and runs the C++ tests in this folder: on this CPU, under sanitizers, and on emulated CPUs."""

import fcntl
import functools
import os
import platform
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

SOURCE = Path(__file__).resolve().parent
BUILDS = SOURCE.parents[1] / "build" / "native"
X86_LINUX = sys.platform == "linux" and platform.machine() == "x86_64"
PROGRAM_TESTS = [
    "cores",
    "team",
    "blocking",
    "gemm",
    "dense",
    "brgemm",
    "batch_norm",
    "recurrent",
    "windows",
    "row_norm",
    "scans",
    "sparse",
    "attention",
]
EMULATOR_TESTS = ["tiles", "emulated"]

# The compiler, its flags, and more options for CMake. Optimising the instrumented kernels would take many minutes.
CONFIGURATIONS = {
    "default": ("c++", "-O3"),
    "gcc": ("g++", "-O3 -Werror"),
    "clang": ("clang++", "-O3 -Werror"),
    "address": (
        "clang++",
        "-O0 -gline-tables-only -fsanitize=address,undefined -fno-sanitize-recover=all -DJAX_XSMM_FRESH_SCRATCH",
    ),
    "gcc_address": ("g++", "-O0 -g1 -fsanitize=address -DJAX_XSMM_FRESH_SCRATCH"),
    "thread": ("clang++", "-O1 -gline-tables-only -fsanitize=thread"),
    "aarch64": (
        "aarch64-linux-gnu-g++",
        "-O3 -Werror -static",
        "-DCMAKE_SYSTEM_NAME=Linux",
        "-DCMAKE_SYSTEM_PROCESSOR=aarch64",
    ),
}

x86_only = pytest.mark.skipif(not X86_LINUX, reason="needs x86-64 Linux")
narrow_cpus = pytest.mark.parametrize(("cpu", "isa"), [("Nehalem", "portable"), ("Haswell", "avx2")])


def tool(name):
    path = shutil.which(name, path=Path(sys.executable).parent) or shutil.which(name)
    if path is None:
        pytest.fail(f"this test needs {name}: install it, or put it on PATH", pytrace=False)
    return path


def run(*command, env=None):
    result = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, env=env, timeout=1800)
    assert result.returncode == 0, result.stdout
    return result.stdout


@functools.cache
def build(name):
    """The test program, brought up to date. With xdist, one worker builds it while the others wait."""
    compiler, flags, *options = CONFIGURATIONS[name]
    directory = BUILDS / name
    directory.mkdir(parents=True, exist_ok=True)
    launcher = {"CMAKE_CXX_COMPILER_LAUNCHER": "ccache"} if shutil.which("ccache") else {}
    settings = {
        "BUILD_TYPE": "None",
        "CXX_COMPILER": tool(compiler),
        "CXX_FLAGS": flags,
        "MAKE_PROGRAM": tool("ninja"),
    }
    options += [f"-DCMAKE_{key}={value}" for key, value in settings.items()]
    with open(BUILDS / f"{name}.lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        run(tool("cmake"), "-S", SOURCE, "-B", directory, "-GNinja", *options, env=launcher | os.environ)
        run(tool("ninja"), "-C", directory)
    return directory / "native_tests"


@pytest.fixture
def program(pytestconfig):
    """The optimised test program: from the extension's own build, if that is named."""
    directory = pytestconfig.getoption("--native-build")
    return directory.resolve() / "native_tests" if directory else build("default")


@pytest.mark.parametrize("name", PROGRAM_TESTS + [pytest.param(name, marks=x86_only) for name in EMULATOR_TESTS])
def test_program(program, name):
    output = run(program, name)
    if "no layers were emulated" in output:
        pytest.skip("emulating the BF16 and AMX backends takes a CPU with AVX-512 VNNI")
    assert f"{name}: passed" in output


@pytest.mark.skipif(sys.platform != "linux", reason="reads ELF objects")
def test_instruction_sets_export_no_weak_symbols(program):
    """The linker could keep such a copy, built for a wide instruction set, for callers on any CPU."""
    objects = list(program.parent.glob("ffi/**/kernels/isa/*.o"))
    assert len(objects) == (6 if X86_LINUX else 4)
    for path in objects:
        symbols = [line.split(maxsplit=2) for line in run(tool("nm"), "--defined-only", "-g", path).splitlines()]
        assert symbols
        weak = [name for _, kind, name in symbols if kind in "WVu" and not name.startswith("DW.ref.")]
        assert not weak, path.name


@pytest.mark.slow
@pytest.mark.parametrize("compiler", ["gcc", "clang"])
def test_builds_without_warnings(compiler):
    assert "dense: passed" in run(build(compiler), "--brief")


@pytest.mark.slow
@pytest.mark.parametrize("sanitizer", ["gcc_address", "address", "thread"])
def test_sanitizers_find_nothing(sanitizer):
    assert "dense: passed" in run(build(sanitizer), "--brief", *PROGRAM_TESTS)


@pytest.mark.slow
@pytest.mark.parametrize(("cpu", "isa"), [("cortex-a72", "neon"), ("neoverse-n1", "neon_dot"), ("max", "neon_bf16")])
def test_aarch64(cpu, isa):
    tests = [] if cpu == "max" else ["brgemm"]  # The widest runs the narrower backends too.
    assert f"widest backend: {isa}\n" in run(tool("qemu-aarch64"), "-cpu", cpu, build("aarch64"), "--brief", *tests)


def inner_loops(program, objdump, isa, tiles):
    """The text of each loop without a branch inside, in the tiles whose names match."""
    (path,) = program.parent.glob(f"ffi/**/isa/{isa}.cc.o")
    listing = run(tool(objdump), "-dC", "--no-show-raw-insn", path)
    for function in filter(re.compile(rf"[^\n]*::Tile<{tiles}.*Whole>").match, listing.split("\n\n")):
        lines = {int(address, 16): text for address, text in re.findall(r"\n +(\w+):\t(.*)", function)}
        jumps = {end: re.match(r"(?:b\.\w+|cbn?z|j\w+)\s+(?:\w+, )?(\w+) <", text) for end, text in lines.items()}
        spans = [[at for at in lines if int(jump[1], 16) <= at <= end] for end, jump in jumps.items() if jump]
        yield from ("\n".join(lines[at] for at in span) for span in spans if not any(map(jumps.get, span[:-1])))


@pytest.mark.slow
@pytest.mark.parametrize("isa", ["neon", "neon_dot", "neon_bf16"])
def test_no_neon_tile_spills_in_its_inner_loop(isa):
    loops = inner_loops(build("aarch64"), "aarch64-linux-gnu-objdump", isa, "")
    products = [body for body in loops if re.search("fmla|dot|smull", body)]
    assert len(products) >= 5 and not [body for body in products if "[sp" in body]


@x86_only
@pytest.mark.parametrize("isa", ["avx2", "avx512"])
def test_no_float32_tile_spills_in_its_inner_loop(program, isa):
    products = [body for body in inner_loops(program, "objdump", isa, ".*F32(ByColumns)?Product") if "vfmadd" in body]
    assert len(products) >= 5 and not [
        body for body in products if re.search(r"%[yz]mm.*%r[sb]p\)|%r[sb]p\).*%[yz]mm", body)
    ]


@pytest.mark.slow
@x86_only
@narrow_cpus
def test_program_on_narrow_cpu(program, cpu, isa):
    assert f"widest backend: {isa}\n" in run(tool("qemu-x86_64"), "-cpu", cpu, program, "--brief", "--gap")


@pytest.mark.slow
@x86_only
@narrow_cpus
def test_extension_on_narrow_cpu(cpu, isa):
    environment = os.environ | {"PYTHONPATH": str(SOURCE.parent)}
    output = run(tool("qemu-x86_64"), "-cpu", cpu, sys.executable, SOURCE / "narrow_cpu.py", env=environment)
    assert f"passed on {isa}\n" in output
