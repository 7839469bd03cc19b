"""Each way of installing gives a package that trains a model, in a clean environment outside the checkout."""

import os
import re
import subprocess
import sys
import tomllib
import zipfile
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow

CHECKOUT = Path(__file__).parents[2]
TRAINING = """
import sys
import jax, numpy as np
import jax_xsmm as jx

assert jx.__file__.startswith(sys.prefix), jx.__file__
rng = np.random.default_rng(0)
x = rng.standard_normal((32, 4, 6), np.float32)
weights = [rng.standard_normal(shape, np.float32) / 3 for shape in [(6, 32), (8, 32), (8, 1), (3, 6, 6)]]

@jax.jit
@jax.value_and_grad
def step(weights):
    _, (_, h) = jx.lstm(x + jx.layer_norm(jx.conv(x, weights[3])) / 8, *weights[:2])
    return ((jx.dense(jx.batch_norm(h)[0], weights[2]) - x[:, -1, :1]) ** 2).mean()

for layer in "dense", "conv", "recurrent":
    assert f"jax_xsmm_{layer}_backward" in step.lower(weights).as_text()
for _ in range(200):
    loss, gradients = step(weights)
    weights = [weight - 0.1 * gradient for weight, gradient in zip(weights, gradients)]
    print(loss)
"""


def run(*command, cwd, **variables):
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"} | variables
    process = subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True, timeout=1800)
    assert process.returncode == 0, process.stdout + process.stderr
    return process.stdout


def environment_with(directory, *requirements):
    """The interpreter of a new virtual environment."""
    run(sys.executable, "-m", "venv", "venv", cwd=directory)
    python = directory / "venv" / "bin" / "python"
    run(python, "-m", "pip", "install", *requirements, cwd=directory)
    return python


@pytest.fixture(scope="module")
def tools(tmp_path_factory):
    return environment_with(tmp_path_factory.mktemp("tools"), "abi3audit", "auditwheel", "build", "cibuildwheel")


def build(tools, kind, directory, compiler="g++"):
    """Any warning fails the build."""
    command = tools, "-m", "build", f"--{kind}", "--outdir", directory, CHECKOUT
    run(*command, cwd=directory, CXX=compiler, CXXFLAGS="-Werror")
    (built,) = directory.iterdir()
    return built


@pytest.fixture(scope="module")
def wheel(tools, tmp_path_factory):
    return build(tools, "wheel", tmp_path_factory.mktemp("wheel"))


@pytest.fixture
def clang_wheel(tools, tmp_path_factory):
    return build(tools, "wheel", tmp_path_factory.mktemp("clang_wheel"), "clang++")


@pytest.fixture(scope="module")
def sdist(tools, tmp_path_factory):
    return build(tools, "sdist", tmp_path_factory.mktemp("sdist"))


@pytest.fixture
def git_url():
    """It installs the last commit, not the working tree."""
    if not (CHECKOUT / ".git").exists():
        pytest.skip("not a git checkout")
    return f"git+{CHECKOUT.resolve().as_uri()}"


@pytest.mark.parametrize("source", ["wheel", "clang_wheel", "sdist", "git_url"])
def test_it_installs_and_trains_a_model(source, request, tmp_path):
    python = environment_with(tmp_path, request.getfixturevalue(source))
    first, *_, last = map(float, run(python, "-c", TRAINING, cwd=tmp_path, JAX_XSMM_ALWAYS_NATIVE="1").split())
    assert last < first / 10


def test_the_build_takes_its_own_headers_and_not_those_of_the_environment(tmp_path):
    python = environment_with(tmp_path, "jax", "nanobind")
    for header in tmp_path.glob("venv/lib/*/site-packages/*/include/**/*.h"):
        header.write_text("#error This is not the build's header.\n")
    run(python, "-m", "pip", "install", CHECKOUT, cwd=tmp_path)
    version = run(python, "-c", "import jax_xsmm; print(jax_xsmm._extension.built_with_jaxlib())", cwd=tmp_path)
    pins = tomllib.loads((CHECKOUT / "pyproject.toml").read_text())["build-system"]["requires"]
    assert any(pin.startswith(f"jaxlib=={version.strip()};") for pin in pins)


def test_the_wheel_holds_one_extension_which_from_python_3_12_has_the_stable_abi(tools, wheel):
    stable = sys.version_info >= (3, 12)
    assert (
        "-cp315-abi3-" if sys.version_info >= (3, 15) else "-cp312-abi3-" if stable else "-cp311-cp311-"
    ) in wheel.name
    with zipfile.ZipFile(wheel) as archive:
        names = archive.namelist()
    (extension,) = (name for name in names if name.endswith(".so"))
    assert extension.endswith(".abi3.so") == stable
    if stable:
        run(tools, "-m", "abi3audit", "--strict", wheel, cwd=wheel.parent)
    assert "jax_xsmm/py.typed" in names
    assert all(name.startswith(("jax_xsmm/", "jax_xsmm-")) for name in names)


@pytest.mark.skipif(sys.platform != "linux", reason="auditwheel is for Linux")
def test_auditwheel_finds_a_manylinux_tag(tools, wheel):
    report = " ".join(run(tools, "-m", "auditwheel", "show", wheel, cwd=wheel.parent).split())
    assert re.search(r'consistent with the following platform tag: "manylinux_', report), report


@pytest.mark.parametrize(("system", "machine", "tag"), [("linux", "x86_64", "manylinux"), ("macos", "arm64", "macosx")])
def test_cibuildwheel_plans_one_wheel_for_python_3_11_and_one_for_the_rest(tools, system, machine, tag):
    options = "--print-build-identifiers", "--platform", system, "--archs", machine
    planned = run(tools, "-m", "cibuildwheel", *options, cwd=CHECKOUT).split()
    assert planned == [f"{python}-{tag}_{machine}" for python in ("cp311", "cp312")]
