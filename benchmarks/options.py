"""The options that all entry points take."""

import argparse
import re
from pathlib import Path


def make_parser(prog: str, description: str | None, example: str) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog, description=description)
    parser.add_argument("--only", type=_pattern, default="", metavar="REGEX", help=f"names to run, as in {example!r}")
    parser.add_argument("--rounds", type=positive, default=3, metavar="N", help="turns for each (default: 3)")
    parser.add_argument(
        "--output", type=Path, default=Path("build/benchmarks"), metavar="DIR", help="default: %(default)s"
    )
    parser.add_argument("--list", action="store_true", help="print the names and run nothing")
    return parser


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"expected at least 1, got {text}")
    return int(text)


def _pattern(text: str) -> re.Pattern[str]:
    try:
        return re.compile(text)
    except re.error as error:
        raise argparse.ArgumentTypeError(f"not a regular expression: {error}") from error
