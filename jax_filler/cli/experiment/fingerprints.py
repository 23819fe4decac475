"""Computes a fingerprint of a user's own code, so that stored scores are known to belong to it.

The fingerprint covers the code as this process runs it, and not the text of a file, which a
notebook does not have. It follows a function into its defaults, its closure, and the globals and
modules that it names, so an edit to a helper or a constant changes it too. Comments and line
numbers do not count. Of an installed library's functions only the names count, and the values that
they have captured, such as an optimiser's learning rate.
"""

import contextlib
import dis
import hashlib
import importlib.util
import pkgutil
import sys
from collections.abc import Collection, Iterator
from pathlib import Path
from types import CodeType, FunctionType, ModuleType

_INSTALLED = {"site-packages", "dist-packages"}
_PICKLE_PROTOCOL = 4


def fingerprint(*values: object) -> str:
    """Returns eight hexadecimal digits that change with these functions, classes or other values.

    The packages that define the `values` count as the user's own, even if they are installed.
    """
    modules = (getattr(getattr(value, "func", value), "__module__", None) for value in values)
    reader = _Reader({module.partition(".")[0] for module in modules if module})
    reader.read(values)
    return reader.digest.hexdigest()[:8]


class _Reader:
    """Feeds a value, and all that it refers to, into a hash."""

    def __init__(self, own_packages: Collection[str]) -> None:
        self.digest = hashlib.sha256()
        self._own_packages = own_packages
        self._seen: dict[int, object] = {}  # It holds the values, so that no id is used again.

    def read(self, value: object) -> None:
        if isinstance(value, bytes):
            self.digest.update(value)
        elif value is None or type(value) in (str, int, float, complex, bool):
            self.digest.update(f"{value!r},".encode())
        elif type(value) is tuple:
            self.read(f"{len(value)} values")
            for part in value:
                self.read(part)
        elif id(value) in self._seen:
            self.read(getattr(value, "__qualname__", "seen before"))
        else:
            self._seen[id(value)] = value
            self.read((type(value).__name__, *self._contents(value)))

    def _contents(self, value: object) -> Iterator[object]:
        """Yields whatever decides how `value` behaves."""
        if isinstance(value, CodeType):
            yield value.co_code, value.co_consts, value.co_names, value.co_exceptiontable
        elif isinstance(value, FunctionType):
            yield from self._of_function(value)
        elif isinstance(value, type):
            yield value.__qualname__
            if self._is_users(value.__module__):
                yield value.__bases__
                for name, member in vars(value).items():
                    if callable(member) or not name.startswith(("__", "_abc")):
                        yield name, member
        elif isinstance(value, ModuleType):
            yield value.__name__
        elif isinstance(value, set | frozenset):  # Their order differs from process to process.
            yield from sorted(map(self._digest_apart, value))
        elif isinstance(value, property):
            yield value.fget
        elif callable(wrapped := getattr(value, "__wrapped__", None)):  # such as `jax.jit`'s result
            yield wrapped
        else:
            yield from _as_pickled(value)

    def _digest_apart(self, value: object) -> bytes:
        """Returns a hash of `value` alone, and leaves this reader as it is."""
        reader = _Reader(self._own_packages)
        reader._seen = dict(self._seen)
        reader.read(value)
        return reader.digest.digest()

    def _of_function(self, function: FunctionType) -> Iterator[object]:
        is_users = self._is_users(function.__globals__.get("__name__", ""))
        captured = []
        for cell in function.__closure__ or ():
            with contextlib.suppress(ValueError):  # The variable has no value yet.
                captured.append(cell.cell_contents)
        yield tuple(captured)
        if not is_users:
            yield function.__qualname__, getattr(function, "__wrapped__", None)
            return
        yield function.__code__, function.__defaults__, function.__kwdefaults__
        steps = list(_instructions(function.__code__))
        read = {step.argval for step in steps if step.opname in ("LOAD_GLOBAL", "LOAD_NAME")}
        values = [function.__globals__.get(name) for name in sorted(read)]
        yield tuple(values)
        values += self._imported(steps, function.__globals__.get("__package__"))
        names = sorted({step.argval for step in steps if step.opcode in dis.hasname})
        yield from self._attributes(values + captured, names, set())

    def _imported(self, steps: list[dis.Instruction], package: str | None) -> Iterator[ModuleType]:
        """Yields the user's modules that a function imports in its body."""
        for position, step in enumerate(steps):
            if step.opname == "IMPORT_NAME":
                dots = "." * steps[position - 2].argval
                with contextlib.suppress(ImportError):
                    name = importlib.util.resolve_name(dots + step.argval, package)
                    if self._is_users(name):
                        yield pkgutil.resolve_name(name)

    def _attributes(
        self, values: list[object], names: list[str], visited: set[str]
    ) -> Iterator[object]:
        """Yields the attributes with these `names` of the user's modules among `values`."""
        for module in (value for value in values if isinstance(value, ModuleType)):
            if module.__name__ not in visited and self._is_users(module.__name__):
                found = [vars(module).get(name) for name in names]
                yield tuple(found)
                yield from self._attributes(found, names, visited | {module.__name__})

    def _is_users(self, module: str) -> bool:
        package = module.partition(".")[0]
        if package == "jax_filler" or package in sys.stdlib_module_names:
            return False
        if package in self._own_packages or package in ("", "__main__"):
            return True
        if package in sys.modules:
            spec = getattr(sys.modules[package], "__spec__", None)
        else:
            spec = importlib.util.find_spec(package)
        places = [spec.origin, *(spec.submodule_search_locations or ())] if spec else []
        return not any(_INSTALLED & set(Path(place).parts) for place in places if place)


def _instructions(code: CodeType) -> Iterator[dis.Instruction]:
    """Yields the instructions of `code`, and those of the functions that it defines."""
    yield from (step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG")
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _instructions(constant)


def _as_pickled(value: object) -> Iterator[object]:
    """Yields what pickle would store of `value`, or nothing for a lock, a file and the like."""
    try:
        recipe = value.__reduce_ex__(_PICKLE_PROTOCOL)
    except Exception:  # An object may refuse with any error.
        return
    for part in recipe if isinstance(recipe, tuple) else [recipe]:
        is_entries = isinstance(part, Iterator) and not isinstance(value, Iterator)
        yield tuple(part) if is_entries else part
