"""Finds the layers that an adapter's `sites` argument names, and marks their calls.

A submodule is named by its path or its class, and each framework has a way to intercept its calls.
A plain function has none, and jraph's layers are closures without any name. Their calls are
therefore observed through Python's tracing hook while JAX traces the model.

A *site* is a layer that aggregates over neighbours, and so can take a correction. To *mark* a call
is to pass its arguments and its result through named identity operations, by which `tracing.py`
finds it in the jaxpr. A site *fires* if it runs when the model is traced.
"""

import contextlib
import inspect
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextvars import ContextVar
from types import CodeType, FrameType
from typing import Any

import jraph

from jax_filler.adapters.marks import Result, blame, call_marked, mark_inputs, mark_output
from jax_filler.errors import InputError

# A submodule's path or class, a function, or one of jraph's layers such as `jraph.GAT`.
Layer = str | type | Callable[..., object]
Sites = Layer | Sequence[Layer]

# Each of these returns a new closure, but all closures of one kind run the same code.
_GRAPH_NETWORK = jraph.GraphNetwork(None, None).__code__
_JRAPH_LAYERS: dict[object, CodeType] = {
    jraph.GraphConvolution: jraph.GraphConvolution(None).__code__,
    jraph.GAT: jraph.GAT(None, None).__code__,
    jraph.GraphNetwork: _GRAPH_NETWORK,
    jraph.InteractionNetwork: _GRAPH_NETWORK,
    jraph.GraphNetGAT: _GRAPH_NETWORK,
}

_RUNNING: ContextVar[tuple[str, ...]] = ContextVar("running_sites", default=())


class Selection:
    """The sites that the user asked for, and the submodules that each has matched so far.

    It also records every path that it is asked about, so that an error can list the valid ones.
    """

    def __init__(self, sites: Sites) -> None:
        self._matches: dict[str | type, dict[str, None]] = {}
        self._functions: dict[CodeType, str] = {}
        self._seen: dict[str, None] = {}
        for site in sites if isinstance(sites, list | tuple) else [sites]:
            if isinstance(site, str | type):
                self._matches[site] = {}
            elif inspect.isfunction(function := _unwrapped(site)):
                code = _JRAPH_LAYERS.get(function, function.__code__)
                self._functions.setdefault(code, function.__name__)
            else:
                raise InputError(
                    "sites must list the aggregating layers: submodules by path or by class, "
                    "functions, or jraph's layers, as in ['block/conv', MyConv, jraph.GAT]."
                )

    def includes(self, path: str, module: object) -> bool:
        """Whether the submodule at `path` is a site. The parts of a path are joined by slashes.

        The model itself, whose path is empty, is never a site.
        """
        if not path:
            return False
        self._seen[path] = None
        chosen = [site for site in self._matches if _matches(site, path, module)]
        for site in chosen:
            self._matches[site][path] = None
        return bool(chosen)

    def call(
        self,
        path: str,
        module: object,
        method: Callable[..., Result],
        args: Sequence[object],
        kwargs: Mapping[str, object],
    ) -> Result:
        """Carries out an intercepted call of a submodule, and marks it if that is a site."""
        # A subclass's `super().__call__` is intercepted again under the same path. Mark it once.
        running = _RUNNING.get()
        if path in running or not self.includes(path, module):
            return method(*args, **kwargs)
        token = _RUNNING.set((*running, path))
        try:
            return call_marked(path, method, *args, **kwargs)
        finally:
            _RUNNING.reset(token)

    @contextlib.contextmanager
    def observing_functions(self) -> Iterator[None]:
        """Marks the calls of the chosen functions, in this thread and inside this context.

        An observer cannot replace a call's arguments or its result, so nothing reads these marks.
        `tracing.py` connects them afterwards.
        """
        if not self._functions:
            yield
            return
        previous = sys.gettrace()
        sys.settrace(self._observe)
        try:
            yield
        finally:
            sys.settrace(previous)

    def _observe(self, frame: FrameType, event: str, value: Any) -> Any:
        """The function for `sys.settrace`. It returns itself for the calls that it follows."""
        name = self._functions.get(frame.f_code)
        if name is None or _is_readout(frame):
            return None
        if event == "call":
            frame.f_trace_lines = False
            given = inspect.getargvalues(frame)
            names = filter(None, (*given.args, given.varargs, given.keywords))
            mark_inputs([given.locals[argument] for argument in names], name)
        elif event == "exception":
            blame(value[1], name)
        elif event == "return" and value is not None:  # after an exception, the value is None
            mark_output(value, name)
        return self._observe

    def check_fired(self, fired: Sequence[str]) -> None:
        """Raises if a requested site matched no submodule, or one that is not among the `fired`.

        `fired` holds the names of the sites that ran when the model was traced.
        """
        for name in self._functions.values():
            if name not in fired:
                raise InputError(f"Site {name!r} never fires: the model calls no such layer.")
        for site, paths in self._matches.items():
            if not paths:
                raise InputError(
                    f"Site {getattr(site, '__name__', site)!r} never fires: the model calls no "
                    f"such submodule. It has: {', '.join(self._seen) or 'none'}."
                )
            for path in paths:
                if path not in fired:
                    raise InputError(f"Site {path!r} never fires: nothing runs its `__call__`.")


def _unwrapped(site: object) -> object:
    """Returns the function under any decorators, such as `jax.jit`."""
    return inspect.unwrap(site) if callable(site) else site


def _is_readout(frame: FrameType) -> bool:
    """Whether this call is of a `jraph.GraphNetwork` that passes no message to any node."""
    if frame.f_code is not _GRAPH_NETWORK:
        return False
    update = frame.f_locals["update_node_fn"]
    return update is None or getattr(update, "__qualname__", "").startswith("DeepSets.")


def _matches(site: str | type, path: str, module: object) -> bool:
    if isinstance(site, type):
        return isinstance(module, site)
    return site.replace(".", "/") == path.replace(".", "/")
