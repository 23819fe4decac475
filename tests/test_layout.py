import ast
from pathlib import Path

PACKAGE = Path(__file__).parents[1] / "jax_filler"
ORDER = """version errors files ops graph linalg core models training evaluation methods
baselines datasets adapters storage checkpoints experiment console run predict __init__""".split()  # noqa: SIM905


def imports():
    """Pairs of a top-level part of the package, and a dotted name that it imports."""
    for path in PACKAGE.rglob("*.py"):
        part = path.relative_to(PACKAGE).parts[0].removesuffix(".py")
        for node in ast.walk(ast.parse(path.read_text("utf-8"))):
            if isinstance(node, ast.Import):
                yield from ((part, alias.name) for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                yield from ((part, f"{node.module}.{alias.name}") for alias in node.names)


def test_imports_go_in_one_direction():
    own = {(part, name.split(".")[1]) for part, name in imports() if name.startswith("jax_filler.")}
    assert own
    assert not {pair for pair in own if ORDER.index(pair[1]) > ORDER.index(pair[0])}


def test_only_models_and_adapters_know_flax_and_nothing_uses_private_jax():
    assert {part for part, name in imports() if name.startswith("flax")} == {"models", "adapters"}
    assert not [name for _, name in imports() if name.startswith("jax._")]
