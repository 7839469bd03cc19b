"""Prints what a bug report needs. With a script, `_command` has taken over by now."""

import platform

import jax
import jaxlib.version

import jax_xsmm as jx

print(f"jax_xsmm {jx.__version__}")
print(f"jax {jax.__version__}, jaxlib {jaxlib.version.__version__}, Python {platform.python_version()}")
print(jx.cpu_info())
