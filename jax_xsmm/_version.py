"""The package's version, and the check on jaxlib's, which comes before anything is registered with it."""

import jaxlib.version

__version__ = "0.1.0"

# The extension is built against this release's header. An older jaxlib would fail to start its whole CPU backend.
if jaxlib.version.__version_info__ < (0, 10, 2):
    raise ImportError(f"jax_xsmm needs jaxlib 0.10.2 or newer, but {jaxlib.version.__version__} is installed")
