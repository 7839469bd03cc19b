"""Each way of installing gives a command that trains a model, in a clean environment outside the checkout."""

import functools
import os
import re
import shutil
import subprocess
import tempfile
import tomllib
import zipfile
from pathlib import Path

import numpy as np
import pytest

pytestmark = pytest.mark.slow

CHECKOUT = Path(__file__).parents[2]
SCRIPT = Path(__file__).with_name("plain_training.py")
PROJECT = tomllib.loads((CHECKOUT / "pyproject.toml").read_text())

# The oldest Python gets the oldest JAX, and the newest the newest. One wheel serves all from the second.
OLDEST, STABLE_ABI, NEWEST = "3.11", "3.12", "3.15"

# Any warning fails a build. With the same relative paths in each, ccache compiles the kernels once.
BUILDING = {"CXXFLAGS": "-Werror", "SKBUILD_BUILD_DIR": "build/package", "CCACHE_BASEDIR": tempfile.gettempdir()}
BUILDING |= {"CMAKE_CXX_COMPILER_LAUNCHER": "ccache"} if shutil.which("ccache") else {}


def run(*command, cwd, **variables):
    kept = {name: value for name, value in os.environ.items() if not re.match("PYTHONPATH|JAX_XSMM|XLA_FLAGS", name)}
    environment = kept | BUILDING | variables
    process = subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True, timeout=1800)
    assert process.returncode == 0, process.stdout + process.stderr
    return process


@pytest.fixture(scope="module")
def new_environment(tmp_path_factory):
    """Gives the interpreter of an empty virtual environment."""

    @functools.cache
    def interpreter(version):
        folder = tmp_path_factory.mktemp("python")
        options = "--quiet", "--yes", "--prefix", folder / version, "--channel", "conda-forge"
        run("micromamba", "create", *options, f"python={version}", cwd=folder)
        return folder / version / "bin" / "python"

    def make(version):
        folder = tmp_path_factory.mktemp("environment")
        run(interpreter(version), "-m", "venv", folder, cwd=folder)
        return folder / "bin" / "python"

    return make


def pip(python, *arguments, **variables):
    run(python, "-m", "pip", *arguments, cwd=python.parent, **variables)


@pytest.fixture(scope="module")
def tools(new_environment):
    python = new_environment(STABLE_ABI)
    pip(python, "install", "abi3audit", "auditwheel", "build", "cibuildwheel", "patchelf")
    return python


@pytest.fixture(scope="module")
def sdist(tools, tmp_path_factory):
    folder = tmp_path_factory.mktemp("sdist")
    run(tools, "-m", "build", "--sdist", "--outdir", folder, CHECKOUT, cwd=folder)
    (built,) = folder.iterdir()
    return built


@pytest.fixture
def git_url():
    """It installs the last commit, not the working tree."""
    if not (CHECKOUT / ".git").exists():
        pytest.skip("not a git checkout")
    return f"git+{CHECKOUT.resolve().as_uri()}"


@pytest.fixture(scope="module")
def wheel_for(new_environment, tools, sdist, tmp_path_factory):
    @functools.cache
    def build(version, compiler):
        folder = tmp_path_factory.mktemp("wheel")
        pip(new_environment(version), "wheel", "--no-deps", "--wheel-dir", folder, sdist, CXX=compiler)
        path = f"{tools.parent}{os.pathsep}{os.environ['PATH']}"
        run(tools, "-m", "auditwheel", "repair", *folder.iterdir(), cwd=folder, PATH=path)
        (repaired,) = (folder / "wheelhouse").iterdir()
        return repaired

    return build


def assert_the_command_trains(python, **variables):
    def train(*options):
        process = run(python, *options, SCRIPT, cwd=python.parent, **variables)
        return np.array(process.stdout.split(), float), process.stderr

    (stock, _), (ours, explanation) = train(), train("-m", "jax_xsmm", "--explain")
    np.testing.assert_allclose(ours, stock, rtol=1e-3)
    assert ours[-1] < ours[0] / 10
    on_kernels, _ = explanation.split("Left to XLA")
    assert "rnn backward" in on_kernels and "conv backward" in on_kernels, explanation


@pytest.mark.parametrize("version", [OLDEST, NEWEST])
@pytest.mark.parametrize("source", ["sdist", "git_url"])
def test_the_source_installs_and_trains(source, version, new_environment, request):
    python = new_environment(version)
    pip(python, "install", request.getfixturevalue(source))
    assert_the_command_trains(python)


@pytest.mark.parametrize(
    ("built_for", "compiler", "version"),
    [(OLDEST, "g++", OLDEST), (OLDEST, "clang++", OLDEST), (STABLE_ABI, "g++", NEWEST)],
)
def test_a_manylinux_wheel_installs_and_trains_with_no_compiler(
    built_for, compiler, version, wheel_for, new_environment
):
    wheel, python = wheel_for(built_for, compiler), new_environment(version)
    assert "-manylinux_" in wheel.name
    pip(python, "install", "--only-binary=:all:", wheel, PATH=python.parent)
    assert_the_command_trains(python, PATH=python.parent)


def test_the_build_takes_its_own_headers_and_not_those_of_the_environment(new_environment, sdist):
    python = new_environment(STABLE_ABI)
    pip(python, "install", "jax", "nanobind")
    headers = list(python.parents[1].glob("lib/*/site-packages/*/include/**/*.h"))
    assert headers
    for header in headers:
        header.write_text("#error This is not the build's header.\n")
    pip(python, "install", sdist)
    asked = run(python, "-c", "import jax_xsmm; print(jax_xsmm._extension.built_with_jaxlib())", cwd=python.parent)
    assert any(pin.startswith(f"jaxlib=={asked.stdout.strip()};") for pin in PROJECT["build-system"]["requires"])


@pytest.mark.parametrize(("version", "tag"), [(OLDEST, "-cp311-cp311-"), (STABLE_ABI, "-cp312-abi3-")])
def test_a_wheel_holds_one_extension_which_from_python_3_12_has_the_stable_abi(version, tag, tools, wheel_for):
    wheel = wheel_for(version, "g++")
    assert tag in wheel.name
    with zipfile.ZipFile(wheel) as archive:
        names = archive.namelist()
    (extension,) = (name for name in names if name.endswith(".so"))
    assert extension.endswith(".abi3.so") == (version == STABLE_ABI)
    if version == STABLE_ABI:
        run(tools, "-m", "abi3audit", "--strict", wheel, cwd=wheel.parent)
    assert "jax_xsmm/py.typed" in names
    assert all(name.startswith(("jax_xsmm/", "jax_xsmm-")) for name in names)


@pytest.mark.parametrize(("system", "machine", "tag"), [("linux", "x86_64", "manylinux"), ("macos", "arm64", "macosx")])
def test_cibuildwheel_plans_one_wheel_for_python_3_11_and_one_for_the_rest(tools, system, machine, tag):
    options = "--print-build-identifiers", "--platform", system, "--archs", machine
    planned = run(tools, "-m", "cibuildwheel", *options, cwd=CHECKOUT).stdout.split()
    assert planned == [f"{python}-{tag}_{machine}" for python in ("cp311", "cp312")]
