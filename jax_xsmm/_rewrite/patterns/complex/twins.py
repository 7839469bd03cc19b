"""How one replacement hands a complex value to another without ever making it. Its twin holds it as pairs of reals."""

import jax
import jax.numpy as jnp

from jax_xsmm._core.arguments import FLOAT32
from jax_xsmm._rewrite.algebra.axes import Order, Part, View, earliest
from jax_xsmm._rewrite.program.graph import Value
from jax_xsmm._rewrite.program.offers import Site

PAIR = 1000  # The label of the axis of the two parts.
_PAIR_RUN = (Part(PAIR, 2, 2),)


def _twin_of(value: Value) -> Value:
    sharding = value.aval.sharding.update(spec=jax.P(*value.aval.sharding.spec, None))
    return Value(value.aval.update(shape=(*value.shape, 2), dtype=FLOAT32, weak_type=False, sharding=sharding))


def offer_twin(site: Site, value: Value) -> Value:
    """It must be among the outputs of the replacement that makes the value."""
    twin = site.twins[value] = _twin_of(value)
    site.graph.makers[twin] = site.graph.makers[value]
    return twin


def written(view: View, twin: Value, pairs: jax.Array, order: Order) -> list[jax.Array]:
    """The value's array and its twin's, from one with these axes."""
    array = View(twin, (*view.runs, _PAIR_RUN)).written(pairs, order)
    return [jax.lax.complex(*jnp.unstack(array, axis=-1)), array]


def with_twin(site: Site, view: View) -> View:
    """The view to read: that of the twin, if there is one."""
    source = earliest(site.graph, view)
    if source.value not in site.twins or source.size != view.size:
        return view
    return View(site.twins[source.value], (*source.runs, _PAIR_RUN))


def read_pairs(view: View, array: jax.Array, order: Order) -> jax.Array:
    """For any view that `with_twin` gives, of a real value too."""
    if PAIR in view.labels:
        return view.read(array, order)
    pairs = jnp.stack([jnp.real(array), jnp.imag(array)], -1).astype(FLOAT32)
    return View(_twin_of(view.value), (*view.runs, _PAIR_RUN)).read(pairs, order)
