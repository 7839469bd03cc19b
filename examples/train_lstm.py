"""Train a character-level language model with jx.lstm, jx.gru or jx.rnn, and print a sample of its writing.

The text is the Python language reference that comes with the standard library (pydoc_data.topics), or your own file.
Training is truncated backpropagation through time: each window starts from the state that the previous one ended in.
"""

import argparse
import functools
import math
from collections.abc import Callable

import characters
import jax
import jax.numpy as jnp
import optax

import jax_xsmm as jx
import training
from training import PyTree

LAYERS: dict[str, Callable[..., tuple[jax.Array, PyTree]]] = {"lstm": jx.lstm, "gru": jx.gru, "rnn": jx.rnn}
GATES = {"lstm": 4, "gru": 3, "rnn": 1}
EMBEDDING_SIZE = 64
EVALUATION_ROWS = 16

# (params, state, tokens) -> (logits, state); a state of None stands for zeros.
Model = Callable[[PyTree, PyTree, jax.Array], tuple[jax.Array, PyTree]]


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
        token = jax.random.categorical(key, logits / characters.SAMPLE_TEMPERATURE)
        return model(params, state, token), token[0, 0]

    logits, state = model(params, None, prompt[None])
    return jax.lax.scan(draw, (logits[:, -1:], state), jax.random.split(key, length))[1]


def parse_arguments() -> argparse.Namespace:
    parser = training.make_parser(__doc__, steps=800, batch_size=32, hidden=256, learning_rate=0.01)
    training.add_dtype_flag(parser)
    parser.add_argument("--cell", choices=LAYERS, default="lstm", help="recurrent layer (default: lstm)")
    characters.add_flags(parser, window=64)
    return parser.parse_args()


def main() -> None:
    args = parse_arguments()
    alphabet, training_tokens, held_out = characters.load(args)

    model = functools.partial(predict, cell=args.cell, dtype=jnp.dtype(args.dtype))

    def loss(params: PyTree, state: PyTree, inputs: jax.Array, targets: jax.Array) -> tuple[jax.Array, PyTree]:
        logits, state = model(params, state, inputs)
        return training.cross_entropy(logits, targets), state

    weights_key, sample_key = jax.random.split(jax.random.key(args.seed))
    run = training.fit(
        loss,
        initialize(weights_key, len(alphabet), args.hidden, GATES[args.cell]),
        zero_state(args.cell, args.batch_size, args.hidden),
        characters.windows(training_tokens, args.batch_size, args.window),
        # The text is small enough to learn by heart, so the weight decay is strong.
        optax.chain(optax.clip_by_global_norm(1.0), training.adamw(args, weight_decay=0.2)),
        args.steps,
    )

    written = sample(model, run.params, sample_key, held_out[: args.window], args.sample_length)
    characters.show(alphabet, written.tolist())

    whole_held_out = next(characters.windows(held_out, EVALUATION_ROWS, (len(held_out) - 1) // EVALUATION_ROWS))
    nats, _ = jax.jit(loss)(run.params, None, *whole_held_out)
    throughput = args.batch_size * args.window / run.seconds_per_step
    print(f"held-out bits per character {nats / math.log(2):.3f}, {throughput:,.0f} characters/s")


if __name__ == "__main__":
    main()
