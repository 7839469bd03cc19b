"""Runs a script with its JAX programs accelerated. With no script, prints what a bug report needs."""

import argparse
import os
import platform
import re
import sys
from pathlib import Path
from typing import NoReturn

import jax
import jaxlib.version

import jax_xsmm as jx
from jax_xsmm._core.memory import KEEPING_VARIABLES

_USAGE = "python -m jax_xsmm [--bfloat16] [--keep-memory] [--explain] (script.py | -m module) [its arguments]"
_FLAGS = {
    "--bfloat16": "compute float32 products in bfloat16, with float32 sums",
    "--keep-memory": "keep freed memory in the process, as jax_xsmm.keep_memory() does",
    "--explain": "print each program's summary to standard error",
}


def _print_versions() -> None:
    print(f"jax_xsmm {jx.__version__}")
    print(f"jax {jax.__version__}, jaxlib {jaxlib.version.__version__}, Python {platform.python_version()}")
    print(jx.cpu_info())


def _interpreter_options() -> list[str]:
    """Such as the `-u` of `python -u -m jax_xsmm`, which may also be written `-um jax_xsmm` or `-umjax_xsmm`."""
    *options, last = sys.orig_argv[1 : len(sys.orig_argv) - len(sys.argv) + 1]
    joined = last if last.startswith("-") else options.pop()
    rest = re.sub("m.*", "", joined)
    return options if rest == "-" else [*options, rest]


def _run(options: argparse.Namespace, command: list[str]) -> NoReturn:
    """Becomes a plain `python script.py`, as this process has imported JAX before the script could configure it."""
    folders = str(Path(__file__).with_name("_startup")), os.environ.get("PYTHONPATH")
    variables = {
        "PYTHONPATH": os.pathsep.join(filter(None, folders)),
        "JAX_XSMM_COMMAND": f"{'bfloat16' if options.bfloat16 else 'float32'} {sys.prefix}",
        **(KEEPING_VARIABLES if options.keep_memory else {}),
        **({"JAX_XSMM_EXPLAIN": "1"} if options.explain else {}),
    }
    os.execve(sys.executable, [sys.executable, *_interpreter_options(), *command], os.environ | variables)


def main() -> None:
    parser = argparse.ArgumentParser("python -m jax_xsmm", _USAGE, __doc__, allow_abbrev=False)
    for flag, text in _FLAGS.items():
        parser.add_argument(flag, action="store_true", help=text)
    words = sys.argv[1:]
    # All from the script on is the script's, whatever it looks like.
    start = next(
        (i for i, word in enumerate(words) if not word.startswith("-") or word[:2] in ("-m", "-c")), len(words)
    )
    options, command = parser.parse_args(words[:start]), words[start:]
    if not words:
        return _print_versions()
    if command in ([], ["-m"]):
        parser.error("name a script, or a module after -m")
    if sys.flags.ignore_environment or sys.flags.no_site:
        parser.error("it cannot work under Python's -E, -I or -S. Call jax_xsmm.enable() in the script instead")
    _run(options, command)


if __name__ == "__main__":
    main()
