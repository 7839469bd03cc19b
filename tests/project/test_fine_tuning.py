"""The fine-tuning example: the files that it reads, and what it computes from real weights."""

import functools
import importlib
import os
import subprocess
import sys
from pathlib import Path

import huggingface_hub
import jax
import numpy as np
import pytest
import safetensors.numpy
from PIL import Image
from project.launching import EXAMPLES, numbers_after, output_of, usage_error_of
from sklearn.datasets import load_sample_images
from support import assert_close

import jax_xsmm as jx

SIDE = 16
UPRIGHT = np.kron(np.uint8([[0, 255], [255, 255]]), np.ones((SIDE // 2,) * 2, np.uint8))


@pytest.fixture
def example(monkeypatch):
    monkeypatch.syspath_prepend(EXAMPLES)
    return importlib.import_module


def write_classes(folder, save, names=("a.png", "b.png")):
    for label in "cats", "Hunde und Wölfe":
        (folder / label).mkdir(parents=True)
        for name in names:
            save(folder / label / name)
    return folder


def turned(path):
    exif = Image.Exif()
    exif[0x0112] = 6  # As a phone saves it: to be shown after a quarter turn to the right.
    Image.fromarray(np.rot90(UPRIGHT)).save(path, exif=exif, quality=100)


SAVED_AS = {
    "grey.png": Image.fromarray(UPRIGHT).save,
    "COLOUR.JPG": functools.partial(Image.fromarray(UPRIGHT).convert("RGB").save, quality=100),
    "print.tif": Image.fromarray(UPRIGHT).convert("CMYK").save,
    "palette.gif": Image.fromarray(UPRIGHT).convert("P").save,
    "deep.png": Image.fromarray(np.where(UPRIGHT, 65535, 255).astype(np.uint16)).save,
    "transparent.png": Image.fromarray(np.stack([0 * UPRIGHT, 255 - UPRIGHT], -1)).save,
    "turned.jpeg": turned,
    "wide.bmp": Image.fromarray(np.pad(UPRIGHT, [(0, 0), (5, 5)])).save,
}


@pytest.mark.parametrize("name", SAVED_AS)
def test_an_image_is_read_as_it_is_shown(example, tmp_path, name):
    write_classes(tmp_path, SAVED_AS[name], [name, f"copy of {name}"])
    for litter in ".DS_Store", f"cats/._{name}", "cats/Thumbs.db", "cats/notes.txt", f"__MACOSX/cats/{name}":
        (tmp_path / litter).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / litter).write_text("no image")
    for own in example("pictures").from_folder(tmp_path, SIDE):
        assert own.labels.tolist() == [0, 1]
        np.testing.assert_allclose(own.images, np.broadcast_to(UPRIGHT[..., None], (2, SIDE, SIDE, 3)), atol=2)


def write_weights(example, folder, **changes):
    rng, shapes = np.random.default_rng(0), example("resnet18").shapes()
    weights = {
        name: rng.standard_normal(shape, np.float32) / np.float32(np.prod(shape[1:]) ** 0.5)
        if len(shape) == 4
        else np.full(shape, name.endswith(("weight", "var")), np.float32)
        for name, shape in shapes.items()
    }
    safetensors.numpy.save_file(weights | changes, folder / "model.safetensors")
    return folder


@pytest.mark.sampled(6)
@pytest.mark.parametrize("fault", ["no classes", "one image", "cut image", "no weights", "cut weights", "other model"])
def test_unusable_files_are_named_with_the_cause(example, tmp_path, fault):
    images, weights = write_classes(tmp_path / "images", SAVED_AS["grey.png"]), tmp_path / "model.safetensors"
    image = images / "cats" / "a.png"
    spoil, culprit, cause = {
        "no classes": (lambda: (images / "cats").rename(images / ".cats"), images, "at least two classes"),
        "one image": (image.unlink, image.parent, "at least two images"),
        "cut image": (lambda: image.write_bytes(image.read_bytes()[:50]), image, "cannot be read as an image"),
        "no weights": (lambda: None, weights, "No such file"),
        "cut weights": (lambda: weights.write_bytes(b"version https"), weights, "cannot be read"),
        "other model": (lambda: write_weights(example, tmp_path, extra=np.ones(3)), weights, "no ResNet-18: extra"),
    }[fault]
    spoil()
    message = usage_error_of("finetune_resnet.py", f"--images={images}", f"--weights={tmp_path}")
    assert str(culprit) in message and cause in message


@pytest.mark.slow
def test_it_learns_a_folder_of_images(example, tmp_path):
    for label, pattern in ("corner", UPRIGHT), ("bar", UPRIGHT & UPRIGHT[::-1]):
        (folder := tmp_path / "images" / label).mkdir(parents=True)
        for index in range(5):
            Image.fromarray(pattern // 255 * (200 + 10 * index)).save(folder / f"{index}.png")
    flags = [f"--images={tmp_path / 'images'}", f"--weights={write_weights(example, tmp_path)}", "--side=32"]
    output = output_of(
        "finetune_resnet.py", *flags, "--steps=20", "--batch-size=8", "--stages=0", "--learning-rate=0.03"
    )
    assert "8 images to learn from, and 2 held out" in output and numbers_after("accuracy", output) == [100]


@pytest.mark.slow
def test_it_learns_the_digits():
    assert numbers_after("accuracy", output_of("finetune_resnet.py"))[0] > 95


@pytest.mark.slow
def test_it_learns_as_it_does_without_jax_xsmm(tmp_path):
    flags = ["--steps=4", "--side=32", "--batch-size=8", "--compare", f"--plot={tmp_path / 'loss.png'}"]
    stock, ours = numbers_after("->", output_of("finetune_resnet.py", *flags))
    assert ours == pytest.approx(stock, abs=0.01)


@pytest.mark.slow
@pytest.mark.usefixtures("by_size", "kernels")
def test_the_trained_model_gives_the_logits_of_pytorch(example, tmp_path):
    """`TORCH_PYTHON` names an interpreter that has PyTorch. The photographs are scikit-learn's samples."""
    resnet18 = example("resnet18")
    images = np.stack([photo[100:324, 200:424] for photo in load_sample_images().images])
    saved = safetensors.numpy.load_file(huggingface_hub.hf_hub_download(resnet18.REPOSITORY, resnet18.FILE))
    np.savez(arrays := tmp_path / "arrays.npz", images=images, **saved)
    command = [os.environ.get("TORCH_PYTHON", sys.executable), Path(__file__).with_name("resnet18_in_pytorch.py")]
    subprocess.run([*command, arrays, tmp_path / "logits.npy"], check=True)
    weights, expected = resnet18.load(None), np.load(tmp_path / "logits.npy")
    assert_close(jax.jit(jx.accelerate(resnet18.logits))(weights, images), expected, 1e-5)
    assert_close(jax.jit(jx.accelerate(functools.partial(resnet18.logits, weights)))(images), expected, 1e-5)
