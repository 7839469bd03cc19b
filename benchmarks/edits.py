"""For each script in `scripts/`, where `accelerate` goes by hand: a part of the script, and what replaces it."""

from pathlib import Path

FOLDER = Path(__file__).with_name("scripts")

EDITS = {
    "keras_lstm": (
        "model.compile(",
        "model.stateless_call = jx.accelerate(model.stateless_call)\nmodel.compile(",
    ),
    "linen_resnet": ("jax.value_and_grad(loss_fn, ", "jax.value_and_grad(jx.accelerate(loss_fn), "),
    "nnx_transformer": ("nnx.value_and_grad(loss_fn)", "nnx.value_and_grad(jx.accelerate(loss_fn))"),
    "haiku_lstm": ("value_and_grad(loss_fn.apply)", "value_and_grad(jx.accelerate(loss_fn.apply))"),
    "equinox_cnn": ("eqx.filter_value_and_grad(loss_fn)", "eqx.filter_value_and_grad(jx.accelerate(loss_fn))"),
    "numpyro_vae": (
        "def model(",
        "encoder, decoder = ((init, jx.accelerate(apply)) for init, apply in (encoder, decoder))\ndef model(",
    ),
    "diffrax_ode": ("ODETerm(vector_field)", "ODETerm(jx.accelerate(vector_field))"),
    "rejax_ppo": (
        "algorithm = ",
        "grad = jax.grad\njax.grad = lambda loss, **options: grad(jx.accelerate(loss), **options)\nalgorithm = ",
    ),
}


def write_edited(name: str, folder: Path) -> Path:
    text, (old, new) = (FOLDER / f"{name}.py").read_text(), EDITS[name]
    if text.count(old) != 1:
        raise ValueError(f"{name} must have {old!r} once")
    path = folder / f"{name}.py"
    path.write_text("import jax_xsmm as jx\n" + text.replace(old, new))
    return path
