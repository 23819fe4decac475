"""`python -m tools.api_page` writes the API page from the docstrings of the public names."""

import ast
import inspect
import re
import textwrap
from pathlib import Path
from typing import Any

import jax_filler as jf
from jax_filler import pytorch

PAGE = Path(__file__).parents[1] / "docs" / "reference" / "api.md"
INTRODUCTION = """# API

Made from the docstrings by `python -m tools.api_page`. These names are public, and keep working in
later versions. Whatever else can be imported is internal.

Arguments come in the order `model, params, graph, labels, split`, and all others are keywords.
A `graph` is a `jraph.GraphsTuple` or a prepared `Graph`. A batch of keys gives results with a
leading seed axis.
"""
_INTERNAL_MEMBERS = {
    *(
        "Checkpoints.load",
        "Checkpoints.save",
        "Checkpoints.resumption",
        "Graph.given_loops",
        "NeighborSampling.by_hop",
    ),
    *("Graph.whole", "Graph.for_layers", "Graph.own_linear", "Graph.link_fields"),
}
_SECTION = re.compile(r"^(Args|Attributes|Returns|Raises):\n((?:(?: +.*)?\n)+)", re.MULTILINE)


def render() -> str:
    modules = (jf, jf.models, jf.datasets, jf.adapters, pytorch, jf.baselines, jf.ops)
    parts = [INTRODUCTION]
    for module in modules:
        parts.append(f"## {module.__name__}\n")
        members = {name: getattr(module, name) for name in sorted(module.__all__, key=str.lower)}
        for name, member in members.items():
            if callable(member):
                parts.append(_entry(name, member))
            elif isinstance(member, tuple | dict):
                parts.append(f"### {name}\n\n{', '.join(f'`{each}`' for each in member)}\n")
    return "\n".join(parts)


def _entry(name: str, member: Any) -> str:
    definition: Any = ast.parse(textwrap.dedent(inspect.getsource(member))).body[0]
    text = _SECTION.sub(_as_list, inspect.cleandoc(ast.get_docstring(definition) or "") + "\n")
    lines = [f"### {name}\n"]
    if isinstance(definition, ast.FunctionDef):
        return "\n".join([*lines, _code(_call(name, definition)), text.rstrip() + "\n"])
    fields = [
        node.target.id + (f"={ast.unparse(default)}" if (default := _default(node)) else "")
        for node in definition.body
        if isinstance(node, ast.AnnAssign) and not node.target.id.startswith("_")
    ]
    inherited = ["..."] * (issubclass(member, jf.models.GNN) and member is not jf.models.GNN)
    if start := next((n for n in definition.body if getattr(n, "name", "") == "__init__"), None):
        lines.append(_code(_call(name, start)))
    elif fields or inherited:
        lines.append(_code(f"{name}({', '.join(inherited + fields)})"))
    lines.append(text.rstrip() + "\n")
    methods = [
        f"- `{_call(node.name, node)}`: {ast.get_docstring(node).splitlines()[0]}"
        for node in definition.body
        if isinstance(node, ast.FunctionDef) and node.name[0] != "_" and ast.get_docstring(node)
        if f"{name}.{node.name}" not in _INTERNAL_MEMBERS
    ]
    return "\n".join([*lines, *(["Members:\n", *methods, ""] if methods else [])])


def _default(field: ast.AnnAssign) -> ast.expr | None:
    if isinstance(field.value, ast.Call) and ast.unparse(field.value.func) == "dataclasses.field":
        return next((word.value for word in field.value.keywords if word.arg == "default"), None)
    return field.value


def _call(name: str, function: ast.FunctionDef) -> str:
    """The signature without annotations."""
    if any(ast.unparse(decorator).endswith("property") for decorator in function.decorator_list):
        return name
    for node in ast.walk(function.args):
        if isinstance(node, ast.arg):
            node.annotation = None
    return f"{name}({re.sub(r'^(self|cls)(, )?', '', ast.unparse(function.args))})"


def _code(signature: str) -> str:
    return "```\n" + textwrap.fill(signature, 96, subsequent_indent="    ") + "\n```\n"


def _as_list(section: re.Match[str]) -> str:
    title, body = section[1], textwrap.dedent(section[2]).strip()
    if title == "Returns":
        return f"Returns: {body}\n\n"
    items = re.sub(r"^(\S+): ", r"- `\1`: ", re.sub(r"\n +", "\n  ", body), flags=re.MULTILINE)
    return f"{'Arguments' if title == 'Args' else title}:\n\n{items}\n\n"


if __name__ == "__main__":
    PAGE.write_text(render(), "utf-8")
