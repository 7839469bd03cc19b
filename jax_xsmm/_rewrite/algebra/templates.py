"""The thing to match is written as ordinary JAX, and traced into a polynomial with holes.

`sigmoid(a + b) * h`, with holes `a` and `b`, matches whatever equals it once the holes are filled.
"""

import dataclasses
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jax.ad_checkpoint import checkpoint_name

from jax_xsmm._rewrite.algebra.axes import View
from jax_xsmm._rewrite.algebra.expand import Algebra, Applied, Product
from jax_xsmm._rewrite.algebra.polynomial import Polynomial
from jax_xsmm._rewrite.program.graph import Graph, Node


@dataclasses.dataclass(frozen=True)
class Hole:
    """Stands for a part of the program. One that has a `left` stands for products of that with matrices."""

    name: str
    index: int = 0
    left: Polynomial | None = None


Filling = Mapping[Any, Polynomial]  # What each hole, and each function, of a template is in the program.
# Whether a term with these atoms may be part of a hole. The hole's `left` is given as the program has it.
Fits = Callable[[Hole, list[Any]], bool]


def times_a_matrix(left: jax.Array, name: str, index: int) -> jax.Array:
    """In a function that is traced as a template, a hole for products of `left`."""
    return checkpoint_name(left, f"{name} {index}")


class _Tracing(Algebra):
    def __init__(self, graph: Graph, holes: Sequence[Hole]) -> None:
        super().__init__(graph)
        self._holes = dict(zip(graph.inputs, holes, strict=True))

    def atom_for(self, view: View) -> Hole | None:
        return self._holes.get(view.value)

    def computed(self, view: View, node: Node) -> Polynomial:
        if node.name != "name":
            return super().computed(view, node)
        name, index = node.params["name"].split()
        return Polynomial.of(Hole(name, int(index), self.expand(view.on(node.inputs[0]))))


def trace(function: Callable[..., Any], *holes: Any) -> list[Polynomial]:
    """Its results, for arguments that are pytrees of holes. It must be element-wise."""
    arrays = jax.tree.map(lambda _: jax.ShapeDtypeStruct((2,), np.float32), holes)
    graph = Graph.of(jax.make_jaxpr(function)(*arrays))
    algebra = _Tracing(graph, jax.tree.leaves(holes))
    return [algebra.expand(View.whole(value)) for value in graph.outputs]


def composed(template: Polynomial, filling: Filling) -> Polynomial:
    """With some holes filled, inside its functions too."""
    inner = {
        atom: Polynomial.of(Applied(atom.function, tuple(composed(one, filling) for one in atom.arguments)))
        for atom in template.atoms(Applied)
    }
    return template.substituted({**inner, **filling})


def match(pairs: Sequence[tuple[Polynomial, Polynomial]], known: Filling, fits: Fits, coarse: bool) -> Filling | None:
    """A filling that makes each template equal its part of the program. bfloat16's constants are `coarse`.

    It pairs the outermost functions, fills the holes beside them, demands equality, and goes on with their arguments.
    """
    if not pairs:
        return known
    (template, actual), *others = pairs
    own, candidates = _functions(template), _functions(actual)
    if len(candidates) > len(own):  # So that there are few ways to try.
        return None
    unknown = [one for one in own if one not in known]
    for readings in itertools.product(*(list(_readings(one, candidates)) for one in unknown)):
        values = {one: value for one, (value, _) in zip(unknown, readings)}
        if (filling := _filled(template, actual, {**known, **values}, fits, coarse)) is not None:
            inside = [pair for one, (_, arguments) in zip(unknown, readings) for pair in zip(one.arguments, arguments)]
            if (found := match([*inside, *others], filling, fits, coarse)) is not None:
                return found
    return None


def _functions(polynomial: Polynomial) -> list[Applied]:
    """Those that are inside no other."""
    lefts = [atom.left for atom in polynomial.atoms((Hole, Product)) if isinstance(atom.left, Polynomial)]
    found = dict.fromkeys(atom for one in (polynomial, *lefts) for atom in one.atoms(Applied))
    return sorted(found, key=lambda atom: atom.function)


def _readings(wanted: Applied, candidates: Sequence[Applied]) -> Iterator[tuple[Polynomial, Sequence[Polynomial]]]:
    """What a template's function may be in the program, and its arguments then."""
    alike = [
        one for one in candidates if (one.function, len(one.arguments)) == (wanted.function, len(wanted.arguments))
    ]
    yield from ((Polynomial.of(one), one.arguments) for one in alike)
    if wanted.function == "logistic":  # sigmoid(-a) = 1 - sigmoid(a), so a gate may open where the template's shuts.
        yield from ((Polynomial.of(1) - one, [one.argument * -1]) for one in alike)
    if wanted.function == "erf":
        yield from ((Polynomial.of(one) * -1, [one.argument * -1]) for one in alike)


def _filled(template: Polynomial, actual: Polynomial, known: Filling, fits: Fits, coarse: bool) -> Filling | None:
    """Each hole takes the terms that fit it, out of those that have its factor."""
    filling, template = dict(known), template.substituted(known)
    for hole in template.atoms(Hole):
        number, atoms = next(iter(template.divided(hole)[0]), (1.0, []))
        terms = actual - template.where(lambda atom: not isinstance(atom, Hole))
        for atom in atoms:
            terms = terms.divided(atom)[0]
        seen = dataclasses.replace(hole, left=hole.left and hole.left.substituted(filling))
        filling[hole] = terms.filtered(lambda atoms: fits(seen, atoms)) * (1 / number)  # noqa: B023 (it is called at once)
        template = template.substituted({hole: filling[hole]})
    return filling if template.is_close(actual, coarse) else None
