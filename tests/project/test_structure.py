"""Imports run one way, and every public name is documented."""

import ast
import inspect
import itertools
import pickle
import pydoc
import re
from pathlib import Path

import pytest

import jax_xsmm as jx
import jax_xsmm.linen
import jax_xsmm.nnx

ROOT = Path(__file__).parents[2]

# A file may use its own level and those below it. docs/architecture.md has the same order.
PYTHON_LEVELS = [
    {"__init__", "__main__", "_check", "_command", "_startup", "_pickles", "linen", "nnx", "reference"},
    {"_flax"},
    {"_rewrite"},
    {"_ops"},
    {"_core"},
    {"_version", "_extension"},
]
NATIVE_LEVELS = [{"module"}, {"xla"}, {"layers"}, {"gemm"}, {"kernels"}, {"base"}]
# Within an operation, so that `jx.reference` cannot come to depend on a kernel.
OPERATION_LEVELS = [{"native", "tangents"}, {"equations"}, {"spec"}]


def sources(folder, *suffixes):
    """The text of each file, with the name of the module or subfolder that it belongs to."""
    paths = [path for path in (ROOT / folder).rglob("*") if path.suffix in suffixes]
    return [(Path(path.relative_to(ROOT / folder).parts[0]).stem, path.read_text()) for path in paths]


def imported(text):
    for node in ast.walk(ast.parse(text)):
        if isinstance(node, ast.Import | ast.ImportFrom):
            prefix = [node.module] if isinstance(node, ast.ImportFrom) else []
            yield from (".".join([*prefix, alias.name]) for alias in node.names)


def assert_downwards(uses, levels):
    depth = {name: index for index, level in enumerate(levels) for name in level}
    assert uses
    assert not {(user, used) for user, used in uses if depth[used] < depth[user]}


def test_python_imports_run_one_way_and_use_only_public_jax():
    uses = {(user, name) for user, text in sources("jax_xsmm", ".py") for name in imported(text)}
    assert not {name for _, name in uses if name.startswith("jax._")}
    inner = {(user, name.split(".")[1]) for user, name in uses if name.startswith("jax_xsmm.")}
    assert_downwards(inner, PYTHON_LEVELS)


def test_specs_and_equations_do_not_use_native_forms():
    names = set().union(*OPERATION_LEVELS)
    files = [path for path in (ROOT / "jax_xsmm" / "_ops").rglob("*.py") if path.stem in names]
    uses = {(path.stem, part) for path in files for name in imported(path.read_text()) for part in name.split(".")[3:4]}
    assert_downwards({(user, used) for user, used in uses if used in names}, OPERATION_LEVELS)


def words(text):
    """Those of its names too, such as "batch", "norm" and "batchnorm" for both `BatchNorm` and `batch_norm_p`."""
    parts = [part.lower() for part in re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])", text)]
    return {*parts, *map("".join, itertools.pairwise(parts))}


@pytest.mark.parametrize("folder", ["jax_xsmm/_core", "jax_xsmm/_rewrite/algebra", "ffi/gemm", "ffi/base"])
def test_the_core_knows_no_operation(folder):
    assert {"dense", "batchnorm", "lstm"} <= words("kDenseRows, batch_norm_p, OptimizedLSTMCell")
    layers = {"dense", "batchnorm", "layernorm", "rownorm", "conv", "winograd", "maxpool", "lstm", "gru", "recurrent"}
    files = sources(folder, ".py", ".cc", ".h")
    assert files and not {name: words(text) & layers for name, text in files if words(text) & layers}


def test_the_rewriters_imports_run_one_way():
    uses = {(user, name) for user, text in sources("jax_xsmm/_rewrite", ".py") for name in imported(text)}
    inner = {(user, name.split(".")[2]) for user, name in uses if name.startswith("jax_xsmm._rewrite.")}
    assert_downwards(inner, [{"entry"}, {"report"}, {"patterns"}, {"program", "algebra"}])
    assert not {name for user, name in uses if user in ("program", "algebra") and name.startswith("jax_xsmm._ops")}


@pytest.mark.parametrize("name", sorted(set(jx.reference.__all__) - {"merge_statistics"}))
def test_an_operation_and_its_reference_show_the_same_real_arguments(name):
    native, reference = getattr(jx, name), getattr(jx.reference, name)
    assert inspect.signature(native) == inspect.signature(reference)
    assert next(iter(inspect.signature(native).parameters)) in ("x", "a", "query")
    assert "evaluate" not in pydoc.render_doc(native)
    assert [pickle.loads(pickle.dumps(one)) for one in (native, reference)] == [native, reference]


def test_native_includes_run_one_way_and_only_kernels_see_intrinsics():
    files = sources("ffi", ".cc", ".h")
    uses = {(user, used) for user, text in files for used in re.findall(r'#include "(\w+)/', text)}
    assert_downwards(uses, NATIVE_LEVELS)
    assert {user for user, text in files if re.search(r"intrin\.h|arm_neon\.h", text)} == {"kernels"}


@pytest.mark.parametrize("module", [jx, jx.reference, jax_xsmm.linen, jax_xsmm.nnx], ids=lambda module: module.__name__)
def test_every_public_name_has_a_docstring_of_its_own(module):
    public = {name: getattr(module, name) for name in module.__all__}
    # Dataclasses and named tuples make up one that starts with their name.
    texts = {name: value.__doc__ or name for name, value in public.items() if callable(value)}
    assert not [name for name, text in texts.items() if text.startswith(name)]
