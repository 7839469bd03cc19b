"""Runs the Python blocks of the README and of each page under docs/, top to bottom, in one namespace per page."""

import inspect
import re
import sys
import textwrap
import types
from pathlib import Path

import pytest

import jax_xsmm as jx
from jax_xsmm import linen, nnx

ROOT = Path(__file__).parents[2]
REFERENCE = (ROOT / "docs" / "reference.md").read_text(encoding="utf-8")
PYTHON_BLOCK = re.compile(r"^( *)```python\n(?P<code>.*?)^\1```$", re.MULTILINE | re.DOTALL)


def python_blocks(markdown):
    """Each block starts with blank lines, so that a traceback gives the line of the page."""
    return [
        "\n" * markdown.count("\n", 0, match.start("code")) + textwrap.dedent(match["code"])
        for match in PYTHON_BLOCK.finditer(markdown)
    ]


PAGES = {
    page.relative_to(ROOT).as_posix(): blocks
    for page in sorted([*ROOT.glob("README.md"), *ROOT.glob("docs/*.md")])
    if (blocks := python_blocks(page.read_text(encoding="utf-8")))
}


def test_blocks_are_found():
    markdown = "```sh\nmake\n```\n```python\na = 1\n```\n- In a list:\n  ```python\n  b = 2\n  ```\n"
    assert python_blocks(markdown) == ["\n" * 4 + "a = 1\n", "\n" * 8 + "b = 2\n"]
    assert "docs/recurrent.md" in PAGES


def test_the_reference_has_every_public_name():
    words = set(re.findall(r"\w+", " ".join(re.findall("`(.*?)`", REFERENCE))))
    assert {"__version__", "reference", *linen.__all__, *nnx.__all__} <= words


def test_the_reference_has_every_signature_as_it_is():
    def without_types(function):
        parameters = inspect.signature(function).parameters.values()
        return str(inspect.Signature([one.replace(annotation=one.empty) for one in parameters])).replace("'", '"')

    documented = dict(re.findall(r"^jx\.(\w+)(\(.*\))$", REFERENCE.replace("\n    ", " "), re.MULTILINE))
    assert documented == {name: without_types(getattr(jx, name)) for name in jx.__all__ if callable(getattr(jx, name))}


@pytest.mark.parametrize("page", PAGES)
def test_page_runs(page, tmp_path, monkeypatch, request):
    request.addfinalizer(jx.disable)
    monkeypatch.chdir(tmp_path)  # Snippets may write checkpoints.
    module = types.ModuleType("snippets")
    monkeypatch.setitem(sys.modules, module.__name__, module)  # Dataclasses look their module up by name.
    for block in PAGES[page]:
        exec(compile(block, ROOT / page, "exec"), vars(module))  # noqa: S102
