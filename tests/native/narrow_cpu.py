"""Runs the installed extension as far as this CPU allows. test_native.py starts it on emulated ones."""

import importlib.machinery
import importlib.util
import sys
import sysconfig
from pathlib import Path


def load_extension_alone():
    """Without the package around it, which imports JAX."""
    folders = [str(Path(folder, "jax_xsmm")) for folder in [sysconfig.get_path("platlib"), *sys.path]]
    spec = importlib.machinery.PathFinder.find_spec("jax_xsmm._extension", folders)
    sys.modules[spec.name] = extension = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(extension)
    return extension


def compare_every_target():
    import jax
    from support import assert_close, targets
    from support.every_target import LATER_STEPS, inputs, training_step

    import jax_xsmm as jx

    called = set()
    for step, operands in [(training_step, inputs), *LATER_STEPS.values()]:
        ours = jax.jit(step(jx)).lower(*operands()).compile()
        assert_close(ours(*operands()), jax.jit(step(jx.reference))(*operands()), 1e-4)
        called.update(targets(ours))
    assert called == set(extension.targets())


extension = load_extension_alone()
assert extension.available_isas()[-1] == extension.isa()
assert extension.targets()
if extension.isa() != "portable":  # jaxlib itself refuses a CPU without AVX.
    compare_every_target()
print("passed on", extension.isa())
