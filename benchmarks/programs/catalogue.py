"""Every program, by its kind and its name."""

from collections.abc import Callable, Mapping
from typing import Any

from benchmarks.programs import classifiers, cnn, linear_recurrent, mlp, other_cells, recurrent, transformers

KINDS: dict[str, Mapping[str, Callable[[], Any]]] = {
    "recurrent": recurrent.PROGRAMS,
    "linear recurrent": linear_recurrent.PROGRAMS,
    "other cells": other_cells.PROGRAMS,
    "mlp": mlp.PROGRAMS,
    "cnn": cnn.PROGRAMS,
    "fine-tuning": classifiers.PROGRAMS,
    "transformer": transformers.PROGRAMS,
}
PROGRAMS = {name: program for own in KINDS.values() for name, program in own.items()}
WITHOUT_TWINS = {*linear_recurrent.PROGRAMS, *other_cells.PROGRAMS}  # PyTorch would run their loops in Python.
