"""Where something stands in a user's program: its source line, its name scopes, and the paths of its weights."""

import functools
import sysconfig
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import jax
from jax.extend import source_info_util
from jax.extend.core import Literal

from jax_xsmm._rewrite.program.graph import opened

_PACKAGE = Path(__file__).parents[2]
_LIBRARIES = sysconfig.get_path("purelib"), sysconfig.get_path("stdlib"), str(_PACKAGE)
_SCOPE = type(source_info_util.new_name_stack("any").stack[0])  # The other parts of a name stack are transformations.

# A weight is still that weight after these.
_REARRANGING = frozenset(
    "broadcast_in_dim concatenate convert_element_type copy name reshape slice split squeeze stack transpose".split()
)

source_info_util.register_exclusion(str(_PACKAGE))  # So that JAX's messages, too, cite the user's lines.


@functools.cache
def _is_users(file: str) -> bool:
    path = Path(file)
    return not (
        any(map(path.is_relative_to, _LIBRARIES)) or "site-packages" in path.parts or file.startswith("<frozen")
    )


def users_line(frames: Iterable[tuple[str, int]]) -> str | None:
    """The first that belongs to no installed library."""
    return next((f"{file}:{line}" for file, line in frames if _is_users(file)), None)


def line_of(equation: Any) -> str:
    traceback = equation.source_info.traceback
    frames = ((frame.file_name, frame.line_num) for frame in (traceback.frames if traceback else ()))
    return users_line(frames) or source_info_util.summarize(equation.source_info)


def scopes_of(equation: Any) -> list[str]:
    return [part.name for part in equation.source_info.name_stack.stack if isinstance(part, _SCOPE)]


def paths_in(arguments: Sequence[Any]) -> dict[int, str]:
    """By the `id` of each leaf, its path within its argument, if that ends in a name rather than a number."""
    paths = {}
    for path, leaf in (pair for argument in arguments for pair in jax.tree.leaves_with_path(argument)):
        text = jax.tree_util.keystr(path, simple=True, separator="/").removesuffix("/value")
        if text and not text.rpartition("/")[2].isdecimal():
            paths[id(leaf)] = text
    return paths


class Origins:
    """The paths of the arguments that a jaxpr's variables are made of."""

    def __init__(self, paths: Mapping[Any, str | None]) -> None:
        self._paths = dict(paths)

    def of(self, atom: Any) -> str | None:
        return None if isinstance(atom, Literal) else self._paths.get(atom)

    def follow(self, equation: Any) -> None:
        if equation.primitive.name in _REARRANGING and equation.invars:
            self._paths.update(dict.fromkeys(equation.outvars, self.of(equation.invars[0])))

    def inside(self, equation: Any, body: Any) -> "Origins":
        """What a body does not read, such as a branch's index, comes first among the operands."""
        return Origins(dict(zip(reversed(opened(body)[0].invars), map(self.of, reversed(equation.invars)))))
