"""The text that the language models learn: the Python language reference of the standard library, or your own file."""

import argparse
import itertools
from collections.abc import Iterator
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np

import training
from training import Batch

MIN_CHARACTERS = 1_000
MAX_HELD_OUT_CHARACTERS = 100_000
SAMPLE_TEMPERATURE = 0.6


def python_reference() -> str:
    """The help topics overlap. Keeping each paragraph once stops held-out text from also being trained on."""
    paragraphs = (paragraph for topic in topics.values() for paragraph in topic.strip("\n").split("\n\n"))
    return "\n\n".join({" ".join(paragraph.split()): paragraph for paragraph in paragraphs}.values())


def read_text(path: str) -> str:
    try:
        text = Path(path).read_text(encoding="utf-8-sig")
    except OSError as error:
        raise argparse.ArgumentTypeError(f"cannot read {path}: {error.strerror}") from error
    except UnicodeDecodeError as error:
        raise argparse.ArgumentTypeError(f"{path} is not UTF-8 ({error.reason}); save it as UTF-8") from error
    if not text.strip():
        raise argparse.ArgumentTypeError(f"{path} is empty")
    if len(text) < MIN_CHARACTERS:
        raise argparse.ArgumentTypeError(f"{path} is too short: {len(text)} characters, {MIN_CHARACTERS:,} needed")
    return text


def tokenize(text: str) -> tuple[list[str], np.ndarray]:
    alphabet = sorted(set(text))
    token_of = {character: token for token, character in enumerate(alphabet)}
    return alphabet, np.array([token_of[character] for character in text], np.int32)


def split(tokens: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Hold out the last tenth of the text."""
    held_out_size = min(len(tokens) // 10, MAX_HELD_OUT_CHARACTERS)
    return tokens[:-held_out_size], tokens[-held_out_size:]


def windows(tokens: np.ndarray, rows: int, length: int) -> Iterator[Batch]:
    """Endless (characters, next characters). Rows start evenly spaced and read on, wrapping round at the end."""
    positions = np.arange(rows)[:, None] * len(tokens) // rows + np.arange(length + 1)
    for offset in itertools.count(step=length):
        window = tokens[(positions + offset) % len(tokens)]
        yield window[:, :-1], window[:, 1:]


def add_flags(parser: argparse.ArgumentParser, window: int) -> None:
    parser.add_argument("--text", type=read_text, metavar="FILE", help="UTF-8 text to learn")
    for flag, default, meaning in (
        ("--window", window, "characters per row"),
        ("--sample-length", 400, "characters to write"),
    ):
        parser.add_argument(flag, type=training.positive_int, default=default, help=f"{meaning} (default: {default})")


def load(args: argparse.Namespace) -> tuple[list[str], np.ndarray, np.ndarray]:
    """The alphabet, the tokens to train on, and those held out."""
    alphabet, tokens = tokenize(args.text or python_reference())
    training_tokens, held_out = split(tokens)
    print(f"{len(tokens):,} characters of {len(alphabet)} kinds, {len(held_out):,} held out")
    return alphabet, training_tokens, held_out


def show(alphabet: list[str], tokens: list[int]) -> None:
    print("\n" + "".join(alphabet[token] for token in tokens) + "\n")
