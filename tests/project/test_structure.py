"""Imports run one way, and every public name is documented."""

import ast
import re
from pathlib import Path

import pytest

import jax_xsmm as jx
import jax_xsmm.linen
import jax_xsmm.nnx

ROOT = Path(__file__).parents[2]

# A file may use its own level and those below it. docs/architecture.md has the same order.
PYTHON_LEVELS = [
    {"linen", "nnx"},
    {"_flax_recurrent"},
    {"_flax"},
    {"_dense", "_batch_norm", "_recurrent", "_brgemm"},
    {"_explain", "_kernel_operands"},
    {"reference"},
    {"_primitive", "_native_call"},
    {"_kernel_layouts", "_statistics"},
    {"_arguments", "_activations", "_sharding", "_machine", "_version", "_extension"},
]
NATIVE_LEVELS = [{"module"}, {"xla"}, {"layers"}, {"kernels"}, {"base"}]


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
    assert_downwards({(user, used) for user, used in inner if not user.startswith("__")}, PYTHON_LEVELS)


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
