"""`python -m jax_xsmm --check` passes on this CPU, and fails where it should."""

import functools
import re
import subprocess
import sys

import jax.numpy as jnp
import pytest

import jax_xsmm as jx
from jax_xsmm import _extension
from jax_xsmm._check import parts, report
from jax_xsmm._check.layers import TIMED, Layer


@pytest.mark.slow
def test_the_whole_report(tmp_path):
    output = subprocess.check_output([sys.executable, "-m", "jax_xsmm", "--check"], cwd=tmp_path, text=True)
    assert tuple(re.findall(r"^  (\w+) +ok ", output, re.MULTILINE)) == jx.cpu_info().available
    timed = re.findall(r"^ +(\d+)  (\w+) .*x .*x$", output, re.MULTILINE)
    assert timed == [(str(n), name.split()[0]) for n in report.thread_counts(jx.cpu_info().threads) for name in TIMED]
    assert output.endswith("All checks passed.\n")


@pytest.mark.parametrize(
    ("native", "verdict"),
    [
        (jx.dense, "ok "),
        (lambda x, w: jx.dense(x, w) * 1.001, "FAILED: layer in float32 is off by 1.0e-03"),
        (lambda x, w: jx.dense(x, w).at[0, 0].set(jnp.nan), "FAILED: layer in float32 is off by nan"),
        (jnp.matmul, "FAILED: layer in float32 did not run on the kernels"),
    ],
    ids=["right", "wrong", "nan", "not_native"],
)
def test_each_backend_gets_its_verdict(native, verdict, monkeypatch, capsys, request):
    request.addfinalizer(functools.partial(_extension.use_isa, jx.cpu_info().isa))
    layer = Layer(lambda ops, x, w: (native if ops is jx else ops.dense)(x, w), ((3, 4), (4, 5)), ("float32",))
    monkeypatch.setattr(parts, "CHECKED", {"layer": layer})
    assert parts.verify() == (verdict == "ok ")
    assert capsys.readouterr().out.count(verdict) == len(jx.cpu_info().available)


@pytest.mark.parametrize(
    ("script", "line"), [("kill -ILL $$", "FAILED: Illegal instruction"), ("exec sleep 9", "FAILED: no answer")]
)
def test_a_crash_or_a_hang_is_a_line_of_the_report(script, line, monkeypatch, capsys, tmp_path):
    (python := tmp_path / "python").write_text(f"#!/bin/sh\nulimit -c 0\n{script}\n")
    python.chmod(0o700)
    monkeypatch.setattr(sys, "executable", str(python))
    monkeypatch.setattr(report, "_TIMEOUT_SECONDS", 0.3 if "sleep" in script else 60)
    assert not report.check()
    assert line in (output := capsys.readouterr().out) and "A check FAILED" in output


def test_the_thread_counts_are_few():
    assert [report.thread_counts(most) for most in (1, 2, 6, 64)] == [[1], [1, 2], [1, 2, 6], [1, 4, 16, 64]]
