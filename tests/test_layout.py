import ast
import re
from pathlib import Path

from jax_filler.core.corrections import KINDS

PACKAGE = Path(__file__).parents[1] / "jax_filler"
ORDER = """version startup unstable errors files ops graph linalg core heads models training
evaluation methods baselines serving datasets adapters pytorch storage checkpoints experiment
console run predictions predict __init__""".split()  # noqa: SIM905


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


def test_unstable_interfaces_of_jax_are_in_one_module():
    unstable = re.compile(
        r"jax\.(core|extend|interpreters|experimental)\b|manual_ax|get_bind_params|config\.values|__gpu"
    )
    users = {
        path.name for path in PACKAGE.rglob("*.py") if unstable.search(path.read_text("utf-8"))
    }
    assert users == {"unstable.py"}


def test_the_core_and_storage_name_no_kind_of_correction():
    for path in (*PACKAGE.glob("core/*.py"), *PACKAGE.glob("storage/*.py")):
        texts = {
            node.value
            for node in ast.walk(ast.parse(path.read_text("utf-8")))
            if isinstance(node, ast.Constant)
        }
        assert texts.isdisjoint(KINDS), path


def test_only_models_and_adapters_know_flax_and_nothing_uses_private_jax():
    assert {part for part, name in imports() if name.startswith("flax")} == {"models", "adapters"}
    assert not [name for _, name in imports() if name.startswith("jax._")]
