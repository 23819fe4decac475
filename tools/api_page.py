"""`python -m tools.api_page` writes the API page from the docstrings of the public names."""

import ast
import re
import textwrap
from pathlib import Path

import jax_filler as jf
from tools import public
from tools.example_names import SETUP

PAGE = Path(__file__).parents[1] / "docs" / "reference" / "api.md"
INTRODUCTION = f"""# API

Made from the docstrings by `python -m tools.api_page`. These names are public, and keep working in
later versions. Whatever else can be imported is internal.

Arguments come in the order `model, params, graph, labels, split`, and all others are keywords.
A `graph` is a `jraph.GraphsTuple` or a prepared `Graph`. A batch of keys gives results with a
leading seed axis.

The tests run every example below, after these lines:

```python
{SETUP}```
"""
_SECTION = re.compile(
    r"^(Args|Attributes|Returns|Raises|Example):\n((?:(?: +.*)?\n)+)", re.MULTILINE
)


def render() -> str:
    parts = [INTRODUCTION]
    for module in public.MODULES:
        parts.append(f"## {module.__name__}\n")
        for name, member in public.members(module).items():
            if callable(member):
                parts.append(_entry(name, member))
            elif isinstance(member, tuple | dict):
                parts.append(f"### {name}\n\n{', '.join(f'`{each}`' for each in member)}\n")
    return "\n".join(parts)


def _entry(name: str, member: object) -> str:
    definition = public.definition_of(member)
    text = _SECTION.sub(_section, (ast.get_docstring(definition) or "") + "\n")
    lines = [f"### {name}\n"]
    if isinstance(definition, ast.FunctionDef):
        return "\n".join([*lines, _code(_call(name, definition)), text.rstrip() + "\n"])
    fields = [
        node.target.id + (f"={ast.unparse(default)}" if (default := _default(node)) else "")
        for node in public.fields_of(definition)
    ]
    inherited = ["..."] * (issubclass(member, jf.models.GNN) and member is not jf.models.GNN)
    if constructor := public.constructor_of(definition):
        lines.append(_code(_call(name, constructor)))
    elif fields or inherited:
        lines.append(_code(f"{name}({', '.join(inherited + fields)})"))
    lines.append(text.rstrip() + "\n")
    methods = [
        f"- `{_call(node.name, node)}`: {ast.get_docstring(node).splitlines()[0]}"
        for node in public.methods_of(definition)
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


def _section(section: re.Match[str]) -> str:
    title, body = section[1], textwrap.dedent(section[2]).strip()
    if title == "Example":
        return f"```pycon\n{body}\n```\n\n"
    if title == "Returns":
        return f"Returns: {body}\n\n"
    items = re.sub(r"^(\S+): ", r"- `\1`: ", re.sub(r"\n +", "\n  ", body), flags=re.MULTILINE)
    return f"{'Arguments' if title == 'Args' else title}:\n\n{items}\n\n"


if __name__ == "__main__":
    PAGE.write_text(render(), "utf-8")
