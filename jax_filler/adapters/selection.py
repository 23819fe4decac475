"""Choosing a model's aggregating submodules, by path or by class."""

from collections.abc import Sequence
from contextvars import ContextVar
from typing import Any

from jax_filler.adapters.marks import call_marked
from jax_filler.errors import InputError

Sites = str | type | Sequence[str | type]

_RUNNING: ContextVar[tuple[str, ...]] = ContextVar("running_sites", default=())


class Selection:
    """The user's `sites`, and what became of each while the model was searched."""

    def __init__(self, sites: Sites) -> None:
        wanted = [sites] if isinstance(sites, str | type) else sites
        if not isinstance(wanted, Sequence) or not all(isinstance(s, str | type) for s in wanted):
            raise InputError(
                "sites must list the aggregating submodules by path or by class, as in "
                "['conv1', 'block/conv'] or [MyConv]."
            )
        self._matches: dict[str | type, dict[str, None]] = {site: {} for site in wanted}
        self._seen: dict[str, None] = {}

    def includes(self, path: str, module: Any) -> bool:
        """Whether the submodule at `path`, whose parts are joined by slashes, is a site."""
        if not path:
            return False
        self._seen[path] = None
        chosen = [site for site in self._matches if _matches(site, path, module)]
        for site in chosen:
            self._matches[site][path] = None
        return bool(chosen)

    def call(self, path: str, module: Any, method: Any, args: Any, kwargs: Any) -> Any:
        """Makes an intercepted call of a submodule, marked if that is a site."""
        # A subclass's `super().__call__` comes by a second time, under the same path.
        running = _RUNNING.get()
        if path in running or not self.includes(path, module):
            return method(*args, **kwargs)
        token = _RUNNING.set((*running, path))
        try:
            return call_marked(path, method, *args, **kwargs)
        finally:
            _RUNNING.reset(token)

    def check_fired(self, fired: Sequence[str]) -> None:
        for site, paths in self._matches.items():
            if not paths:
                raise InputError(
                    f"Site {getattr(site, '__name__', site)!r} never fires: the model calls no "
                    f"such submodule. It has: {', '.join(self._seen) or 'none'}."
                )
            for path in paths:
                if path not in fired:
                    raise InputError(f"Site {path!r} never fires: nothing runs its `__call__`.")


def _matches(site: str | type, path: str, module: Any) -> bool:
    if isinstance(site, type):
        return isinstance(module, site)
    return site.replace(".", "/") == path.replace(".", "/")
