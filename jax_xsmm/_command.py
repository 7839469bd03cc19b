"""Runs a script with its JAX programs accelerated. With no script, prints the versions and the backend."""

import argparse
import os
import re
import sys
from pathlib import Path

_USAGE = """python -m jax_xsmm [--bfloat16] [--keep-memory] [--explain] (script.py | -m module) [its arguments]
       python -m jax_xsmm --check"""
_FLAGS = {
    "--bfloat16": "compute float32 products in bfloat16, with float32 sums",
    "--keep-memory": "keep freed memory in the process, as jax_xsmm.keep_memory() does",
    "--explain": "print each program's summary to standard error",
    "--check": "verify and time the kernels on this CPU, and print a report; it takes about a minute",
}
_KEEP_MEMORY = {"MALLOC_ARENA_MAX": "1", "MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(1 << 62)}


def _interpreter_options() -> list[str] | None:
    """Such as the `-u` of `python -u -m jax_xsmm`, also written `-umjax_xsmm`. None if Python is not starting that."""
    if sys.argv[:1] != ["-m"]:
        return None
    words = sys.orig_argv[1 : len(sys.orig_argv) - len(sys.argv) + 1]
    count = 1 if words[-1].startswith("-") else 2
    if not (found := re.fullmatch(r"-([^m]*)mjax_xsmm", "".join(words[-count:]))):
        return None
    return words[:-count] + [f"-{found[1]}"] * bool(found[1])


def start_any_script() -> None:
    """Under the command, becomes a plain `python script.py`. JAX must not be imported first: that sets variables."""
    if (interpreter_options := _interpreter_options()) is None or (words := sys.argv[1:]) in ([], ["--check"]):
        return
    parser = argparse.ArgumentParser("python -m jax_xsmm", _USAGE, __doc__, allow_abbrev=False)
    for flag, text in _FLAGS.items():
        parser.add_argument(flag, action="store_true", help=text)
    # All from the script on is the script's, whatever it looks like.
    start = next((i for i, word in enumerate(words) if not re.match("-[^mc]", word)), len(words))
    options, command = parser.parse_args(words[:start]), words[start:]
    if options.check:
        parser.error("--check takes no script and no other option")
    if command in ([], ["-m"]):
        parser.error("name a script, or a module after -m")
    if sys.flags.ignore_environment or sys.flags.no_site:
        parser.error("it cannot work under Python's -E, -I or -S. Call jax_xsmm.enable() in the script instead")
    folders = str(Path(__file__).with_name("_startup")), os.environ.get("PYTHONPATH")
    variables = {
        "PYTHONPATH": os.pathsep.join(filter(None, folders)),
        "JAX_XSMM_COMMAND": f"{'bfloat16' if options.bfloat16 else 'float32'} {sys.prefix}",
        **(_KEEP_MEMORY if options.keep_memory else {}),
        **({"JAX_XSMM_EXPLAIN": "1"} if options.explain else {}),
    }
    os.execve(sys.executable, [sys.executable, *interpreter_options, *command], os.environ | variables)
