"""Python imports this as it starts, because `python -m jax_xsmm` has put its folder on PYTHONPATH.

It enables jax_xsmm once the script has imported JAX, which reads its variables only then. The script's child processes
inherit it, and any version of Python may run it.
"""

from __future__ import annotations

import importlib
import os
import sys
from typing import Any


class _Finder:
    """Finds nothing of its own. It adds a step to the loading of `jax` and of `jax_xsmm`, whichever comes first."""

    def __init__(self, dtype: str) -> None:
        self._dtype = dtype

    def find_spec(self, name: str, *_: Any) -> Any:
        if name not in ("jax", "jax_xsmm"):
            return None
        specs = (one.find_spec(name, None) for one in sys.meta_path if one is not self and hasattr(one, "find_spec"))
        spec: Any = next(filter(None, specs), None)
        if spec and spec.loader:
            load = spec.loader.exec_module

            def load_and_enable(module: Any) -> None:
                del spec.loader.exec_module
                sys.meta_path[:] = [one for one in sys.meta_path if one is not self]
                load(module)
                importlib.import_module("jax_xsmm").enable(dtype=self._dtype)

            spec.loader.exec_module = load_and_enable
        return spec


_dtype, _, _prefix = os.environ.get("JAX_XSMM_COMMAND", "").partition(" ")
if _prefix == sys.prefix:  # A child in another environment may have no jax_xsmm.
    sys.meta_path.insert(0, _Finder(_dtype))

# Makes way for the environment's own module of this name. Python takes no notice if there is none.
sys.path[:] = [folder for folder in sys.path if folder != os.path.dirname(__file__)]
del sys.modules[__name__]
importlib.import_module(__name__)
