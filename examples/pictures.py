"""Labelled colour images of one size, from a folder with a subfolder for each class, or from the digits."""

from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageOps

import digits


class Pictures(NamedTuple):
    images: np.ndarray  # [N, side, side, 3], uint8
    labels: np.ndarray  # [N]


def _square(image: Image.Image, side: int) -> np.ndarray:
    """Its middle, as a viewer shows it: upright, and on white."""
    image = ImageOps.exif_transpose(image)
    if image.mode.startswith("I"):  # Pillow would clip 16 bits to 8.
        image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    opaque = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA")).convert("RGB")
    return np.asarray(ImageOps.fit(opaque, (side, side)))


def _read(path: Path, side: int) -> np.ndarray:
    try:
        with Image.open(path) as image:
            return _square(image, side)
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        raise ValueError(f"{path} cannot be read as an image: {error}") from error


def _is_shown(path: Path) -> bool:
    """Not what file managers and archivers leave behind."""
    return not any(
        part.startswith((".", "__MACOSX")) or part.lower() in ("thumbs.db", "desktop.ini") for part in path.parts
    )


def from_folder(folder: Path, side: int) -> tuple[Pictures, Pictures]:
    """The training images, and every fifth of each class."""
    classes = sorted(one for one in folder.iterdir() if one.is_dir() and _is_shown(one.relative_to(folder)))
    if len(classes) < 2:
        raise ValueError(f"{folder} must hold a subfolder for each of at least two classes")
    images, labels, held_out = [], [], []
    for label, own in enumerate(classes):
        files = sorted(one for one in own.rglob("*") if one.is_file() and _is_shown(one.relative_to(folder)))
        paths = [one for one in files if one.suffix.lower() in Image.registered_extensions()]
        if others := sorted({*files} - {*paths}):
            print(f"{own}: left out {len(others)} files of other kinds, such as {others[0].name}")
        if len(paths) < 2:
            raise ValueError(f"{own} must hold at least two images")
        images += [_read(path, side) for path in paths]
        labels += [label] * len(paths)
        held_out += [index % 5 == 0 for index in range(len(paths))]
    everything, chosen = Pictures(np.stack(images), np.array(labels, np.int32)), np.array(held_out)
    return Pictures(*(array[~chosen] for array in everything)), Pictures(*(array[chosen] for array in everything))


def from_digits(side: int) -> tuple[Pictures, Pictures]:
    def enlarged(own: digits.Digits) -> Pictures:
        grey = np.round(255 * own.images).astype(np.uint8).reshape(-1, digits.SIDE, digits.SIDE)
        return Pictures(np.stack([_square(Image.fromarray(one), side) for one in grey]), own.labels)

    training, held_out = digits.load()
    return enlarged(training), enlarged(held_out)


def batches(pictures: Pictures, batch_size: int, seed: int) -> Iterator[Pictures]:
    rng = np.random.default_rng(seed)
    while True:
        chosen = rng.integers(len(pictures.labels), size=batch_size)
        yield Pictures(pictures.images[chosen], pictures.labels[chosen])
