"""The package's version, and the check on jaxlib's, which comes before anything is registered with it."""

import re

import jaxlib.version

from jax_xsmm import _extension

__version__ = "0.2.0"

# A handler that is built on a newer header would stop jaxlib's whole CPU backend from starting.
_built_with = _extension.built_with_jaxlib()
if jaxlib.version.__version_info__ < tuple(map(int, re.findall(r"\d+", _built_with)[:3])):
    raise ImportError(
        f"jax_xsmm needs jaxlib {_built_with} or newer, as it was built on that release's headers, but "
        f"{jaxlib.version.__version__} is installed. Upgrade JAX, or build jax_xsmm again."
    )
