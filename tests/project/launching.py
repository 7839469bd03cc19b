"""Starts an example as a user would."""

import os
import re
import signal
import subprocess
import sys
from pathlib import Path

EXAMPLES = Path(__file__).parents[2] / "examples"
TIMEOUT_SECONDS = 180


def launch(script, *flags):
    command = [sys.executable, EXAMPLES / script, *flags]
    environment = {**os.environ, "PYTHONIOENCODING": "utf-8"}
    del environment["JAX_XSMM_ALWAYS_NATIVE"]
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, encoding="utf-8", env=environment, process_group=0
    ) as process:
        try:
            stdout, stderr = process.communicate(timeout=TIMEOUT_SECONDS)
        except BaseException:
            os.killpg(process.pid, signal.SIGKILL)  # The group includes the distributed example's workers.
            raise
    return subprocess.CompletedProcess(command, process.returncode, stdout, stderr)


def output_of(script, *flags):
    result = launch(script, *flags)
    assert result.returncode == 0, result.stderr
    return result.stdout


def usage_error_of(script, *flags):
    result = launch(script, *flags)
    assert result.returncode == 2, result.stderr
    return result.stderr.splitlines()[-1]


def numbers_after(label, output):
    return [float(number) for number in re.findall(rf"{label} (\d+\.\d+)", output)]
