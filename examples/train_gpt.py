"""Train a small character-level GPT, written in plain Flax, and print samples of its writing.

The model knows nothing of jax_xsmm. One line, jx.accelerate round the loss, finds its attention and its other layers.
The text is the Python language reference that comes with the standard library (pydoc_data.topics), or your own file.
"""

import argparse
import math
from collections.abc import Callable

import characters
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax

import jax_xsmm as jx
import plotting
import training
from training import PyTree

HEADS, SAMPLES = 4, 2
AS_WRITTEN, ACCELERATED = "as written", "with jx.accelerate"


def rotated(x: jax.Array) -> jax.Array:
    """Rotary positions, for [rows, time, heads, size]."""
    first, second = jnp.split(x, 2, -1)
    angles = jnp.arange(x.shape[1])[:, None, None] * 1000 ** -jnp.linspace(0, 1, first.shape[-1])
    return jnp.concatenate(
        [first * jnp.cos(angles) - second * jnp.sin(angles), second * jnp.cos(angles) + first * jnp.sin(angles)], -1
    )


class Gpt(nn.Module):
    alphabet_size: int
    width: int
    layers: int

    @nn.compact
    def __call__(self, tokens: jax.Array) -> jax.Array:
        x, head = nn.Embed(self.alphabet_size, self.width)(tokens), (HEADS, self.width // HEADS)
        for _ in range(self.layers):
            y = nn.LayerNorm()(x)
            query, key, value = (nn.DenseGeneral(head)(y) for _ in range(3))
            y = jax.nn.dot_product_attention(rotated(query), rotated(key), value, is_causal=True)
            x += nn.DenseGeneral(self.width, (-2, -1))(y)
            x += nn.Dense(self.width)(nn.gelu(nn.Dense(4 * self.width)(nn.LayerNorm()(x))))
        return nn.Dense(self.alphabet_size)(nn.LayerNorm()(x))


@jax.jit(static_argnames=["model", "length"])
@jx.accelerate
def sample(model: Gpt, params: PyTree, key: jax.Array, prompts: jax.Array, length: int) -> jax.Array:
    """Continue each prompt, from a window that slides on by each drawn character."""

    def draw(window: jax.Array, key: jax.Array) -> tuple[jax.Array, jax.Array]:
        logits = jnp.asarray(model.apply(params, window))[:, -1]
        tokens = jax.random.categorical(key, logits / characters.SAMPLE_TEMPERATURE)
        return jnp.column_stack([window[:, 1:], tokens]), tokens

    return jax.lax.scan(draw, prompts, jax.random.split(key, length))[1].T


def parse_arguments() -> argparse.Namespace:
    parser = training.make_parser(__doc__, steps=600, batch_size=8, hidden=128, learning_rate=0.004)
    parser.add_argument("--layers", type=training.positive_int, default=3, help="blocks (default: 3)")
    characters.add_flags(parser, window=256)
    args = plotting.parse_arguments(parser, "also train without the one line, from the same seed", "loss")
    if args.hidden % (2 * HEADS):
        parser.error(f"--hidden must be a multiple of {2 * HEADS}, got {args.hidden}")
    return args


def main() -> None:
    args = parse_arguments()
    alphabet, training_tokens, held_out = characters.load(args)
    model = Gpt(len(alphabet), args.hidden, args.layers)
    weights_key, sample_key = jax.random.split(jax.random.key(args.seed))

    def loss(params: PyTree, state: None, inputs: jax.Array, targets: jax.Array) -> tuple[jax.Array, None]:
        return training.cross_entropy(jnp.asarray(model.apply(params, inputs)), targets), state

    def train(name: str, loss: Callable[..., tuple[jax.Array, None]]) -> training.Run:
        params = jax.jit(model.init)(weights_key, np.zeros((1, 1), np.int32))
        batches = characters.windows(training_tokens, args.batch_size, args.window)
        optimizer = optax.chain(optax.clip_by_global_norm(1.0), training.adamw(args, weight_decay=0.1))
        return training.fit(loss, params, None, batches, optimizer, args.steps, name=name)

    runs = {AS_WRITTEN: train(AS_WRITTEN, loss)} if args.compare else {}
    runs[ACCELERATED] = run = train(ACCELERATED, jx.accelerate(loss))

    prompts, _ = next(characters.windows(held_out, SAMPLES, args.window))
    for written in sample(model, run.params, sample_key, prompts, args.sample_length).tolist():
        characters.show(alphabet, written)
    if args.plot:
        curves = {name: (run.seconds, run.losses) for name, run in runs.items()}
        plotting.plot(curves, args.plot, ylabel="training loss", yscale="linear")
    whole_held_out = next(characters.windows(held_out, math.ceil(len(held_out) / args.window), args.window))
    for name, run in runs.items():
        nats, _ = jax.jit(jx.accelerate(loss))(run.params, None, *whole_held_out)
        speed = f"{run.seconds_per_step * 1000:.1f} ms per step"
        print(f"{name}: held-out bits per character {nats / math.log(2):.3f}, {speed}")


if __name__ == "__main__":
    main()
