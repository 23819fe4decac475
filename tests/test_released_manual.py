"""A program that follows the latest release's manual keeps working, or the changelog says how."""

import inspect
import pkgutil
import re

import pytest

from tools import released_manual

RELEASED = released_manual.released()
# Only `prepare` and `from_coordinates` made these in any example.
INTERNAL_CONSTRUCTORS = {"jax_filler:Graph", "jax_filler.ops:SparseIndex"}


def has_upgrade_step(name):
    changelog = released_manual.ROOT / "CHANGELOG.md"
    quoted = re.findall(r"`[^`]+`", changelog.read_text("utf-8")) if changelog.exists() else []
    return re.search(rf"(?<![\w-]){name}(?![\w-])", " ".join(quoted)) is not None


def parameters_of(signature):
    """The names that could be passed by position, and those that could not."""
    signature = re.sub(r"=field\((\(\)|[^()])*\)", "", signature)  # whose own keywords are none
    without_defaults = re.sub(r"=[^,(]*(\([^=]*?\)+|\(.*?\))?|\*\*\w+", "", signature)
    positional, _, keywords = re.sub(r"\*\w+", "*", without_defaults).partition("*")
    return re.findall(r"\w+", positional), re.findall(r"\w+", keywords)


def what_is_gone(name, signature):
    try:
        member = pkgutil.resolve_name(name)
    except AttributeError:
        owner, _, field = name.rpartition(".")
        if ":" not in owner or field not in getattr(
            pkgutil.resolve_name(owner), "__annotations__", ()
        ):
            yield re.split("[:.]", name)[-1]
        return
    if not signature or name in INTERNAL_CONSTRUCTORS:
        return
    positional, keywords = parameters_of(signature)
    if inspect.isclass(member):  # a field may have become a property
        now = {*dir(member), *getattr(member, "__annotations__", ())}
        now |= set() if issubclass(member, dict) else set(inspect.signature(member).parameters)
        yield from (field for field in positional + keywords if field not in now)
        return
    now = inspect.signature(member).parameters
    order = [each for each in now if each != "self"]
    yield from (old for position, old in enumerate(positional) if old not in order[position:][:1])
    if not any(each.kind is each.VAR_KEYWORD for each in now.values()):
        yield from (keyword for keyword in keywords if keyword not in now)


@pytest.mark.slow
@pytest.mark.plumbing
@pytest.mark.parametrize("page", RELEASED["pages"])
def test_examples_run_unchanged(page, request):
    examples = RELEASED["pages"][page]
    if "pytorch" in page:
        pytest.importorskip("torch_geometric")
    if any("cora" in command for command in examples["commands"]):
        request.getfixturevalue("cora")
    if error := released_manual.failure(page):
        pytest.fail(error, pytrace=False)


def test_names_and_parameters_stay_or_have_an_upgrade_step():
    pytest.importorskip("torch_geometric")
    broken = "\n".join(
        f"{name}: {gone}"
        for name, signature in RELEASED["names"].items()
        if has_owner(name)
        for gone in what_is_gone(name, signature)
        if not has_upgrade_step(gone)
    )
    assert not broken, broken


def has_owner(name):
    """The members of a class that is gone need no steps of their own."""
    module, _, path = name.partition(":")
    return "." not in path or hasattr(pkgutil.resolve_name(module), path.partition(".")[0])


@pytest.mark.parametrize(
    ("name", "signature", "gone"),
    [
        ("jax_filler:no_such_function", "()", ["no_such_function"]),
        ("jax_filler:Graph.no_such_method", "()", ["no_such_method"]),
        ("jax_filler:drop_edges", "(rate, graph, *, key, seed)", ["rate", "graph", "seed"]),
        ("jax_filler:Split", "(train, holdout)", ["holdout"]),
    ],
)
def test_a_broken_name_is_noticed(name, signature, gone):
    assert list(what_is_gone(name, signature)) == gone


@pytest.mark.parametrize("command", RELEASED["flags"])
def test_flags_stay_or_have_an_upgrade_step(command):
    gone = set(RELEASED["flags"][command].split()) - released_manual.flags_of(command)
    assert not [flag for flag in gone if not has_upgrade_step(flag)]
