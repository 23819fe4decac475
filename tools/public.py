"""The public names, which the API page shows and the tests hold to a standard."""

import ast
import inspect
import textwrap
from types import ModuleType

import jax_filler as jf
from jax_filler import pytorch

Definition = ast.FunctionDef | ast.ClassDef

MODULES = (jf, jf.models, jf.datasets, jf.adapters, pytorch, jf.baselines, jf.ops)
# `prepare` and `from_coordinates` make these, and their fields are internal.
MADE_BY_FUNCTIONS = {"Graph", "SparseIndex"}
_INTERNAL_METHODS = {
    "Checkpoints": {"load", "save", "resumption"},
    "Graph": {"given_loops", "whole", "for_layers", "receiver_linear", "given_edges"},
    "NeighborSampling": {"by_hop"},
}


def members(module: ModuleType) -> dict[str, object]:
    return {name: getattr(module, name) for name in sorted(module.__all__, key=str.lower)}


def definition_of(member: object) -> Definition:
    return ast.parse(textwrap.dedent(inspect.getsource(member))).body[0]


def fields_of(definition: ast.ClassDef) -> list[ast.AnnAssign]:
    return [
        node
        for node in definition.body
        if isinstance(node, ast.AnnAssign) and not node.target.id.startswith("_")
        if definition.name not in MADE_BY_FUNCTIONS
    ]


def constructor_of(definition: ast.ClassDef) -> ast.FunctionDef | None:
    return next((node for node in definition.body if getattr(node, "name", "") == "__init__"), None)


def methods_of(definition: ast.ClassDef) -> list[ast.FunctionDef]:
    """Those with a docstring, but for the few that only the package calls."""
    return [
        node
        for node in definition.body
        if isinstance(node, ast.FunctionDef) and node.name[0] != "_" and ast.get_docstring(node)
        if node.name not in _INTERNAL_METHODS.get(definition.name, ())
    ]
