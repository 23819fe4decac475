"""What every name on the API page must have."""

import ast
import inspect
import re
from typing import Any

import pytest

pytest.importorskip("torch_geometric")

from tools import api_page, public


def public_definitions():
    for module in public.MODULES:
        for member in filter(callable, public.members(module).values()):
            yield inspect.getmodule(member), public.definition_of(member)


def annotations_of(definition):
    """Pairs of a place in the signature, and its annotation or None."""
    if isinstance(definition, ast.FunctionDef):
        yield f"{definition.name}'s result", definition.returns
        for node in ast.walk(definition.args):
            if isinstance(node, ast.arg) and node.arg not in ("self", "cls"):
                yield f"{definition.name}({node.arg})", node.annotation
        return
    for field in public.fields_of(definition):
        yield f"{definition.name}.{field.target.id}", field.annotation
    for method in filter(None, (public.constructor_of(definition), *public.methods_of(definition))):
        for place, annotation in annotations_of(method):
            yield f"{definition.name}.{place}", annotation


def says_any(annotation, module):
    """Also under another name. An alias such as `Params` may hold `Any` deeper down."""
    # A name after a dot, as in `jax.Array`, is not the module's own.
    names = re.findall(r"(?<![\w.])\w+", ast.unparse(annotation)) if annotation else ["Any"]
    return any(name == "Any" or getattr(module, name, None) is Any for name in names)


def test_every_public_function_has_an_example():
    missing = "\n".join(
        f"{module.__name__}: {definition.name}"
        for module, definition in public_definitions()
        if isinstance(definition, ast.FunctionDef)
        if not re.search(r"^Example:\n+ +>>> ", ast.get_docstring(definition) or "", re.MULTILINE)
    )
    assert not missing, missing


def test_no_public_signature_says_any():
    vague = "\n".join(
        f"{module.__name__}: {place}"
        for module, definition in public_definitions()
        for place, annotation in annotations_of(definition)
        if says_any(annotation, module)
    )
    assert not vague, vague


def test_the_api_page_matches_the_docstrings():
    assert api_page.PAGE.read_text("utf-8") == api_page.render(), "run: python -m tools.api_page"
