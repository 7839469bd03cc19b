"""A script for each framework, unedited under the command and with the manual's line, gives stock JAX's figures."""

import runpy
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

ROOT = Path(__file__).parents[2]
edits = runpy.run_path(ROOT / "benchmarks" / "edits.py")

# What `--explain` must show on the kernels.
LAYERS = {
    "keras_lstm": ["lstm backward"],
    "linen_resnet": ["batch_norm (residual, relu)", "conv backward", "max_pool"],
    "nnx_transformer": ["attention backward", "layer_norm backward", "dense (bias, gelu)", "random_bits"],
    "haiku_lstm": ["lstm backward"],
    "equinox_cnn": ["conv (3x3, bias, relu)", "group_norm backward"],
    "numpyro_vae": ["dense (bias, relu)", "dense backward"],
    "diffrax_ode": ["dense (bias, tanh)", "dense backward"],
    "rejax_ppo": ["dense (bias, tanh)", "dense backward"],
}
WATCHER = """
import runpy, sys
del sys.argv[0]
runpy.run_path(sys.argv[0], run_name="__main__")
from jax_xsmm import _extension
print("kernels", int(bool(_extension.last_call()[0])))
"""


def run(script, *command):
    """The figures that it prints, whether a kernel ran, and its standard error."""
    words = [sys.executable, *command, "-c", WATCHER, script, "3"]
    process = subprocess.run(words, capture_output=True, text=True, timeout=600)
    assert process.returncode == 0, process.stderr
    *figures, ran = (float(line.split()[1]) for line in process.stdout.splitlines() if " " in line)
    return figures, bool(ran), process.stderr


@pytest.fixture(autouse=True)
def _as_users_have_it(monkeypatch):
    monkeypatch.delenv("JAX_XSMM_ALWAYS_NATIVE")


@pytest.mark.sampled(8)
@pytest.mark.parametrize("name", edits["EDITS"])
def test_script(name, tmp_path):
    script = edits["FOLDER"] / f"{name}.py"
    assert "xsmm" not in script.read_text()
    expected, ran, _ = run(script)
    assert len(expected) >= 3 and expected[0] != expected[2] and not ran

    actual, ran, errors = run(script, "-m", "jax_xsmm", "--explain")
    np.testing.assert_allclose(actual, expected, rtol=2e-5)
    native = " ".join(part.partition("Left to XLA")[0] for part in errors.split("On the kernels")[1:])
    assert ran and all(layer in native for layer in LAYERS[name]), errors
    assert "stock JAX" not in errors and "backward pass already" not in errors
    if name == "keras_lstm":  # `fit`, `evaluate` and `predict`.
        assert errors.count("x lstm  [") == 3

    by_hand, ran, _ = run(edits["write_edited"](name, tmp_path))
    np.testing.assert_allclose(by_hand, expected, rtol=2e-5)
    assert ran


@pytest.mark.parametrize("name", edits["EDITS"])
def test_the_manual_shows_the_edit(name):
    page = (ROOT / "docs" / "frameworks.md").read_text()
    lines = [line for line in edits["EDITS"][name][1].splitlines() if "jx." in line]
    assert f"{name}.py" in page and lines and all(line in page for line in lines)


def test_the_product_imports_no_framework():
    names = "{'keras', 'flax', 'haiku', 'equinox', 'numpyro', 'diffrax', 'rejax'}"
    text = f"import sys, jax, jax_xsmm; jax_xsmm.enable(); jax.jit(abs)(1); sys.exit(len({names} & set(sys.modules)))"
    subprocess.run([sys.executable, "-c", text], check=True)
