"""Train a character-level language model with jx.lstm, jx.gru or jx.rnn, and print a sample of its writing.

The text is the Python language reference that comes with the standard library (pydoc_data.topics), or your own file.
Training is truncated backpropagation through time: each window starts from the state that the previous one ended in.
"""

import argparse
import functools
import itertools
import math
from collections.abc import Callable, Iterator
from pathlib import Path
from pydoc_data.topics import topics

import jax
import jax.numpy as jnp
import numpy as np
import optax

import jax_xsmm as jx
import training
from training import Batch, PyTree

LAYERS: dict[str, Callable[..., tuple[jax.Array, PyTree]]] = {"lstm": jx.lstm, "gru": jx.gru, "rnn": jx.rnn}
GATES = {"lstm": 4, "gru": 3, "rnn": 1}
EMBEDDING_SIZE = 64
MIN_CHARACTERS = 1_000
MAX_HELD_OUT_CHARACTERS = 100_000
EVALUATION_ROWS = 16
SAMPLE_TEMPERATURE = 0.6

# (params, state, tokens) -> (logits, state); a state of None stands for zeros.
Model = Callable[[PyTree, PyTree, jax.Array], tuple[jax.Array, PyTree]]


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


def initialize(key: jax.Array, alphabet_size: int, hidden: int, gates: int) -> PyTree:
    keys = jax.random.split(key, 4)
    lecun_normal = jax.nn.initializers.lecun_normal()
    return {
        "embedding": jax.random.normal(keys[0], (alphabet_size, EMBEDDING_SIZE)),
        "recurrent": {
            "kernel": lecun_normal(keys[1], (EMBEDDING_SIZE, gates * hidden)),
            "recurrent_kernel": lecun_normal(keys[2], (hidden, gates * hidden)),
            "bias": jnp.zeros(gates * hidden),
        },
        "output": {"kernel": lecun_normal(keys[3], (hidden, alphabet_size)), "bias": jnp.zeros(alphabet_size)},
    }


def predict(
    params: PyTree, state: PyTree, tokens: jax.Array, *, cell: str, dtype: jnp.dtype
) -> tuple[jax.Array, PyTree]:
    """The logits of the character after each of `tokens`, which is [rows, time], and the final state."""
    outputs, state = LAYERS[cell](params["embedding"][tokens], **params["recurrent"], initial_state=state, dtype=dtype)
    return jx.dense(outputs, **params["output"], dtype=dtype, out_dtype=jnp.float32), state


def zero_state(cell: str, rows: int, hidden: int) -> PyTree:
    shape = (rows, hidden)
    return (jnp.zeros(shape), jnp.zeros(shape)) if cell == "lstm" else jnp.zeros(shape)


@jax.jit(static_argnames=["model", "length"])
def sample(model: Model, params: PyTree, key: jax.Array, prompt: jax.Array, length: int) -> jax.Array:
    """Continue `prompt`, feeding each drawn character back in as a sequence of one step."""

    def draw(carry: tuple[jax.Array, PyTree], key: jax.Array) -> tuple[tuple[jax.Array, PyTree], jax.Array]:
        logits, state = carry
        token = jax.random.categorical(key, logits / SAMPLE_TEMPERATURE)
        return model(params, state, token), token[0, 0]

    logits, state = model(params, None, prompt[None])
    return jax.lax.scan(draw, (logits[:, -1:], state), jax.random.split(key, length))[1]


def parse_arguments() -> argparse.Namespace:
    parser = training.make_parser(__doc__, steps=800, batch_size=32, hidden=256, learning_rate=0.01)
    training.add_dtype_flag(parser)
    parser.add_argument("--cell", choices=LAYERS, default="lstm", help="recurrent layer (default: lstm)")
    parser.add_argument("--text", type=read_text, metavar="FILE", help="UTF-8 text to learn")
    parser.add_argument("--window", type=training.positive_int, default=64, help="characters per row (default: 64)")
    parser.add_argument(
        "--sample-length", type=training.positive_int, default=400, help="characters to write (default: 400)"
    )
    return parser.parse_args()


def main() -> None:
    args = parse_arguments()
    alphabet, tokens = tokenize(args.text or python_reference())
    training_tokens, held_out = split(tokens)
    print(f"{len(tokens):,} characters of {len(alphabet)} kinds, {len(held_out):,} held out")

    model = functools.partial(predict, cell=args.cell, dtype=jnp.dtype(args.dtype))

    def loss(params: PyTree, state: PyTree, inputs: jax.Array, targets: jax.Array) -> tuple[jax.Array, PyTree]:
        logits, state = model(params, state, inputs)
        return training.cross_entropy(logits, targets), state

    weights_key, sample_key = jax.random.split(jax.random.key(args.seed))
    run = training.fit(
        loss,
        initialize(weights_key, len(alphabet), args.hidden, GATES[args.cell]),
        zero_state(args.cell, args.batch_size, args.hidden),
        windows(training_tokens, args.batch_size, args.window),
        # The text is small enough to learn by heart, so the weight decay is strong.
        optax.chain(optax.clip_by_global_norm(1.0), training.adamw(args, weight_decay=0.2)),
        args.steps,
    )

    written = sample(model, run.params, sample_key, held_out[: args.window], args.sample_length)
    print("\n" + "".join(alphabet[token] for token in written.tolist()) + "\n")

    whole_held_out = next(windows(held_out, EVALUATION_ROWS, (len(held_out) - 1) // EVALUATION_ROWS))
    nats, _ = jax.jit(loss)(run.params, None, *whole_held_out)
    throughput = args.batch_size * args.window / run.seconds_per_step
    print(f"held-out bits per character {nats / math.log(2):.3f}, {throughput:,.0f} characters/s")


if __name__ == "__main__":
    main()
