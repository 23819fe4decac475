import ast
import graphlib
import re
from pathlib import Path

import pytest

from jax_filler.core.corrections import KINDS

PACKAGE = Path(__file__).parents[1] / "jax_filler"
ORDER = """version startup unstable errors support ops graph linalg params heads core models
training evaluation methods baselines datasets adapters pytorch storage serving checkpoints cli run
predict extend __init__""".split()  # noqa: SIM905

LATE_IMPORT = re.compile(r"(import_module|__import__)$")


def names_imported(path):
    """The dotted names that a file imports anywhere, in functions and for type checking too."""
    for node in ast.walk(ast.parse(path.read_text("utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, f"{path} has a relative import"
            yield from (f"{node.module}.{alias.name}" for alias in node.names)
        elif isinstance(node, ast.Call) and LATE_IMPORT.search(ast.unparse(node.func)):
            assert isinstance(node.args[0], ast.Constant), f"{path} imports a computed name"
            yield node.args[0].value


def imports():
    """Pairs of a top-level part of the package, and a dotted name that it imports."""
    for path in PACKAGE.rglob("*.py"):
        part = path.relative_to(PACKAGE).parts[0].removesuffix(".py")
        yield from ((part, name) for name in names_imported(path))


def circles(package):
    """Circles of files that import each other. Each is cut once it is found."""
    files = {
        ".".join(path.relative_to(package.parent).with_suffix("").parts).removesuffix(
            ".__init__"
        ): path
        for path in sorted(package.rglob("*.py"))
    }
    needs = {
        module: {
            name if name in files else name.rpartition(".")[0] for name in names_imported(path)
        }
        for module, path in files.items()
    }
    while True:
        try:
            return graphlib.TopologicalSorter(needs).prepare()
        except graphlib.CycleError as error:
            circle = error.args[1][::-1]
            needs[circle[0]].remove(circle[1])
            yield " -> ".join(circle)


def test_packages_import_in_one_direction():
    pairs = {(part, name.split(".")[1]) for part, name in imports() if "jax_filler." in name}
    assert pairs
    assert not {pair for pair in pairs if ORDER.index(pair[1]) > ORDER.index(pair[0])}


def test_no_files_import_each_other_in_a_circle():
    found = "\n".join(circles(PACKAGE))
    assert not found, found


@pytest.mark.parametrize(
    ("text", "count"),
    [
        ("import os", 0),
        ("if TYPE_CHECKING:\n    from toy.first import Thing", 1),
        ("def later():\n    from toy import first", 1),
        ("from toy import thing", 1),
        ("importlib.import_module('toy.first')", 1),
    ],
)
def test_a_circle_is_found_however_it_is_written(tmp_path, text, count):
    files = {"__init__": "from toy.first import thing", "first": "import toy.last", "last": text}
    (tmp_path / "toy").mkdir()
    for name, source in files.items():
        (tmp_path / "toy" / f"{name}.py").write_text(source)
    assert len(list(circles(tmp_path / "toy"))) == count


def test_few_files_outside_their_package_import_the_classes_of_partitions():
    users = {
        path.relative_to(PACKAGE).as_posix()
        for path in PACKAGE.rglob("*.py")
        if path.parent.name != "partitioning"
        if any(re.search(r"\.(partitioning|Partitioned)\b", name) for name in names_imported(path))
    }
    allowed = {"graph/__init__.py", "heads/links.py", "storage/parts.py", "training/placement.py"}
    assert users <= allowed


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
