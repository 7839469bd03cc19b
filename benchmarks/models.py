"""The models of the whole training steps. Each maps a batch to its loss."""

from types import ModuleType
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax

from benchmarks.cases import Shape
from benchmarks.inputs import VOCABULARY

Batch = dict[str, jax.Array]


class Model(nn.Module):
    """Built from `flax.linen` or `jax_xsmm.linen`, with the same variables either way."""

    layers: ModuleType
    shape: Shape
    dtype: Any

    @property
    def is_stock(self) -> bool:
        return self.layers is nn

    @nn.nowrap
    def dense(self, features: int, x: jax.Array, **options: Any) -> jax.Array:
        return self.layers.Dense(features, dtype=self.dtype, **options)(x)

    @nn.nowrap
    def with_relu(self, layer: str, x: jax.Array, **options: Any) -> jax.Array:
        build = getattr(self.layers, layer)
        if self.is_stock:
            return nn.relu(build(dtype=self.dtype, **options)(x))
        return build(dtype=self.dtype, activation="relu", **options)(x)

    @nn.nowrap
    def lstm(self) -> nn.RNN:
        return self.layers.RNN(nn.OptimizedLSTMCell(self.shape[-1], dtype=self.dtype))


class Classifier(Model):
    @nn.compact
    def __call__(self, batch: Batch) -> jax.Array:
        _, _, *widths, classes = self.shape
        x = batch["x"]
        for width in widths:
            x = self.with_relu("BatchNorm", self.dense(width, x, use_bias=False), use_running_average=False)
        return _cross_entropy(self.dense(classes, x), batch["labels"])


class Regressor(Model):
    @nn.compact
    def __call__(self, batch: Batch) -> jax.Array:
        _, _, *widths, outputs = self.shape
        x = batch["x"]
        for width in widths:
            x = self.with_relu("Dense", x, features=width)
        return _squared_error(self.dense(outputs, x), batch["targets"]).mean()


class Ensemble(Model):
    @nn.compact
    def __call__(self, batch: Batch) -> jax.Array:
        size, *shape = self.shape
        members = nn.vmap(
            Regressor, variable_axes={"params": 0}, split_rngs={"params": True}, in_axes=None, axis_size=size
        )
        return members(self.layers, tuple(shape), self.dtype)(batch).mean()


class CharacterModel(Model):
    @nn.compact
    def __call__(self, batch: Batch) -> jax.Array:
        x = nn.Embed(VOCABULARY, self.shape[2], dtype=self.dtype)(batch["tokens"])
        for _ in range(2):
            x = self.lstm()(x)
        return _cross_entropy(self.dense(VOCABULARY, x), batch["labels"])


class BidirectionalTagger(Model):
    @nn.compact
    def __call__(self, batch: Batch) -> jax.Array:
        x = self.layers.Bidirectional(self.lstm(), self.lstm())(batch["x"], seq_lengths=batch["lengths"])
        errors = _squared_error(self.dense(1, x), batch["targets"])
        return errors.mean(where=jnp.arange(x.shape[1]) < batch["lengths"][:, None])


class EpisodicCritic(Model):
    @nn.compact
    def __call__(self, batch: Batch) -> jax.Array:
        cell = nn.GRUCell(self.shape[-1], dtype=self.dtype)
        if self.is_stock:
            x = _scan_with_resets(cell, batch["x"], batch["resets"])
        else:
            x = self.layers.RNN(cell)(batch["x"], resets=batch["resets"])
        return _squared_error(self.dense(1, x), batch["targets"]).mean()


MODELS: dict[str, type[Model]] = {
    "train_mlp": Classifier,
    "train_mlp_ensemble": Ensemble,
    "train_lstm_characters": CharacterModel,
    "train_lstm_bidirectional": BidirectionalTagger,
    "train_gru_resets": EpisodicCritic,
}


def _scan_with_resets(cell: nn.GRUCell, x: jax.Array, resets: jax.Array) -> jax.Array:
    """Flax's `RNN` has no resets, so its users scan the cell themselves."""

    def step(cell: nn.GRUCell, h: jax.Array, x: jax.Array, reset: jax.Array) -> tuple[jax.Array, jax.Array]:
        return cell(jnp.where(reset[:, None], 0, h), x)

    scan = nn.scan(step, variable_broadcast="params", split_rngs={"params": False}, in_axes=1, out_axes=1)
    return scan(cell, jnp.zeros((x.shape[0], cell.features)), x, resets)[1]


def _cross_entropy(logits: jax.Array, labels: jax.Array) -> jax.Array:
    return optax.softmax_cross_entropy_with_integer_labels(logits.astype(jnp.float32), labels).mean()


def _squared_error(predictions: jax.Array, targets: jax.Array) -> jax.Array:
    return jnp.square(predictions.astype(jnp.float32) - targets).sum(axis=-1)
