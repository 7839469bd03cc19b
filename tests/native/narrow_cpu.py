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
    import numpy as np

    import jax_xsmm as jx

    def loss(ops, x, kernel, gates):
        y, _ = ops.batch_norm(ops.dense(x, kernel, activation="gelu"), activation="tanh")
        y = ops.conv(ops.layer_norm(y), gates[:, :63].reshape(3, 21, 21))
        y = ops.avg_pool(ops.max_pool(y, (2,), 1), (2,), 1)
        h, _ = ops.lstm(y, gates, gates)
        return (ops.brgemm(h, h.mT) ** 2).mean()

    random = np.random.default_rng(0)
    arrays = [random.standard_normal(shape, np.float32) / 3 for shape in [(3, 5, 19), (19, 21), (21, 84)]]
    step = jax.value_and_grad(loss, (1, 2, 3))
    ours, theirs = (jax.jit(step, static_argnums=0).lower(ops, *arrays).compile() for ops in (jx, jx.reference))
    assert all(f'"jax_xsmm_{target}"' in ours.as_text() for target in extension.targets())
    for actual, expected in zip(jax.tree.leaves(ours(*arrays)), jax.tree.leaves(theirs(*arrays))):
        np.testing.assert_allclose(actual, expected, rtol=0, atol=1e-4 * np.abs(expected).max())


extension = load_extension_alone()
assert extension.available_isas()[-1] == extension.isa()
assert extension.targets()
if extension.isa() != "portable":  # jaxlib itself refuses a CPU without AVX.
    compare_every_target()
print("passed on", extension.isa())
