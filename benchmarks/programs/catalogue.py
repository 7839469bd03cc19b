"""Every program, by its kind and its name."""

from collections.abc import Callable, Mapping
from typing import Any

from benchmarks.programs import cnn, mlp, recurrent, transformers

KINDS: dict[str, Mapping[str, Callable[[], Any]]] = {
    "recurrent": recurrent.PROGRAMS,
    "mlp": mlp.PROGRAMS,
    "cnn": cnn.PROGRAMS,
    "transformer": transformers.PROGRAMS,
}
PROGRAMS = {name: program for own in KINDS.values() for name, program in own.items()}
