"""`python -m jax_xsmm script.py` runs the script as `python` does."""

import os
import signal
import subprocess
import sys
import textwrap

import pytest

pytestmark = pytest.mark.smoke

TRAINING = """
import jax, numpy as np

def loss(weights, x):
    return jax.numpy.tanh(x @ weights["kernel"] + 1).sum()

def train():
    from jax_xsmm import _extension

    step, ones = jax.jit(lambda *args: jax.grad(loss)(*args)), np.ones((8, 8), np.float32)
    results = [step({"kernel": ones / 333}, ones)["kernel"] for _ in range(2)]
    return float(results[0][0, 0]), bool(_extension.last_call()[0])
"""


@pytest.fixture
def python(tmp_path):
    """Runs it in a folder with `scripts/train.py`, which has the given text."""
    (tmp_path / "scripts").mkdir()

    def run(text, *words, **variables):
        (tmp_path / "scripts" / "train.py").write_text(textwrap.dedent(text))
        options = {"cwd": tmp_path, "env": os.environ | variables, "capture_output": True, "text": True}
        return subprocess.run([sys.executable, *words], **options, timeout=120)

    return run


def outcome(process):
    return process.returncode, process.stdout, process.stderr


@pytest.mark.parametrize(
    ("options", "script"),
    [
        (["-m", "jax_xsmm"], ["scripts/train.py"]),
        (["-Wignore", "-OOm", "jax_xsmm"], ["-m", "scripts.train"]),
        (["-X", "utf8", "-Omjax_xsmm"], ["scripts/train.py"]),
    ],
)
def test_the_script_sees_no_difference(options, script, python, tmp_path):
    (tmp_path / "sitecustomize.py").write_text("import builtins; builtins.customised = True")
    text = """
        import sys
        print(sys.argv, sys.path, sys.flags, __name__, __file__, __package__, sorted(globals()), customised)
        print("jax" in sys.modules, sys.modules["__main__"].sys is sys, sys.warnoptions)
        print(sorted(set(__import__("os").environ) - {"JAX_XSMM_COMMAND"}))
        def fail(): raise KeyError("its own")
        fail()
    """
    plain = [one for word in options if (one := word.removesuffix("jax_xsmm").removesuffix("m")) not in ("", "-")]
    words = *script, "--explain", "-m", "a b", "--help"
    expected = outcome(python(text, *plain, *words, PYTHONPATH=str(tmp_path)))
    assert outcome(python(text, *options, *words, PYTHONPATH=str(tmp_path))) == expected
    assert "its own" in expected[2] and "True" in expected[1]


@pytest.mark.parametrize(
    ("text", "status"), [("raise SystemExit(7)", 7), ("import os; os.kill(os.getpid(), 15)", -signal.SIGTERM)]
)
def test_exit_status(text, status, python):
    assert outcome(python(text, "-m", "jax_xsmm", "scripts/train.py")) == (status, "", "")


def test_the_script_configures_jax_and_its_children_are_accelerated(python):
    text = f"""
import multiprocessing, os
os.environ["JAX_ENABLE_X64"] = "1"
from jax import config
config.update("jax_num_cpu_devices", 3)
{TRAINING}
if __name__ == "__main__":
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        print(jax.numpy.ones(1).dtype, jax.device_count(), train()[1], pool.apply(train)[1])
"""
    assert outcome(python(text, "-m", "jax_xsmm", "scripts/train.py")) == (0, "float64 3 True True\n", "")


def test_the_options_with_a_script_that_imports_us_first(python):
    text = f"import jax_xsmm, os\n{TRAINING}\nprint(*train(), *train(), os.environ.get('MALLOC_ARENA_MAX'))"
    stock = python(text, "scripts/train.py").stdout.split()
    process = python(text, "-m", "jax_xsmm", "--bfloat16", "--keep-memory", "--explain", "scripts/train.py")
    ours = process.stdout.split()
    assert stock[1] == "False" and (ours[1], ours[4]) == ("True", "1")
    assert 1e-6 < abs(float(ours[0]) - float(stock[0])) < 2e-2
    assert (
        process.stderr.count("jax_xsmm explains <lambda> (") == 1 and "dense (bias, tanh)  [kernel]" in process.stderr
    )


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["-m", "jax_xsmm", "--explain"], "name a script"),
        (["-m", "jax_xsmm", "--check", "scripts/train.py"], "--check takes no script"),
        (["-m", "jax_xsmm", "--fast", "scripts/train.py"], "unrecognized arguments: --fast"),
        (["-m", "jax_xsmm", "missing.py"], "can't open file"),
        (["-E", "-m", "jax_xsmm", "scripts/train.py"], "jax_xsmm.enable()"),
    ],
)
@pytest.mark.sampled(2)
def test_bad_commands(words, message, python):
    process = python("print('ran')", *words)
    assert (process.returncode, process.stdout) == (2, "") and message in process.stderr


def test_a_notebook(python):
    cells = [
        "from jax import grad, jit; import jax, numpy as np, jax_xsmm as jx",
        "def loss(w): return jax.numpy.tanh(np.ones((8, 8)) @ w + 1).sum()",
        "before = jit(grad(loss))(w := np.eye(8, dtype='float32'))",
        "jx.enable()",
        "step = jit(grad(loss)); assert np.allclose(step(w), before)",
        "print(jx.explain(step, w).summary, jx.profile(step, w))",
    ]
    text = f"""
        from IPython.core.interactiveshell import InteractiveShell
        for cell in {cells!r}:
            InteractiveShell.instance().run_cell(cell, store_history=True).raise_error()
    """
    process = python(text, "scripts/train.py", IPYTHONDIR=".")
    assert process.returncode == 0, process.stdout + process.stderr
    assert "100% of" in process.stdout and "ms  dense backward" in process.stdout
