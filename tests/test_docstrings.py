"""Runs the `>>>` examples in the package's docstrings, with the names that the API page lists."""

import ast
import doctest
from pathlib import Path

import jax
import pytest

import jax_filler.methods.registry  # noqa: F401  (its kinds outlive each example)
from tools.example_names import SETUP

PACKAGE = Path(__file__).parents[1] / "jax_filler"
DOCUMENTED = (ast.Module, ast.ClassDef, ast.FunctionDef)


def docstrings_with_examples():
    for path in sorted(PACKAGE.rglob("*.py")):
        module = ".".join(path.relative_to(PACKAGE).with_suffix("").parts)
        for node in ast.walk(ast.parse(path.read_text("utf-8"))):
            if isinstance(node, DOCUMENTED) and ">>>" in (text := ast.get_docstring(node) or ""):
                name = f"{module}.{getattr(node, 'name', '')}".rstrip(".")
                yield pytest.param(text, path, node.body[0].lineno - 1, id=name)


def failures(text, names, path="<text>", line=0):
    test = doctest.DocTestParser().get_doctest(text, names, Path(path).name, str(path), line)
    runner = doctest.DocTestRunner(
        verbose=False, optionflags=doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE
    )
    report = []
    runner.run(test, out=report.append)
    return "".join(report)


@pytest.fixture(scope="module")
def names():
    made = {"__name__": __name__}
    exec(SETUP, made)
    return made


@pytest.mark.parametrize(("text", "path", "line"), list(docstrings_with_examples()))
def test_example(text, path, line, names, tmp_path, monkeypatch, private_methods):
    for word, library in {
        "torch": "torch_geometric",
        "pyg": "torch_geometric",
        "haiku": "haiku",
        "equinox": "equinox",
        "networkx": "networkx",
    }.items():
        if word in text or word in str(path.relative_to(PACKAGE)):
            pytest.importorskip(library)
    monkeypatch.chdir(tmp_path)
    params = jax.tree.map(lambda leaf: leaf, names["params"])  # fresh dicts, which it may change
    if report := failures(text, names | {"params": params}, path, line):
        pytest.fail(report, pytrace=False)


def test_the_runner_provides_the_names_and_notices_a_wrong_output(names):
    example = ">>> model.apply(params, graph).shape == (len(data.labels), data.num_classes)\n"
    assert not failures(example + "True", names)
    assert "Expected" in failures(example + "False", names)
