"""Matches an adapter's `sites` argument against a model's submodules, by path or by class.

The adapters of Linen, NNX, Equinox and Haiku all share this, so `sites` means the same in each.
"""

from collections.abc import Callable, Mapping, Sequence
from contextvars import ContextVar

from jax_filler.adapters.marks import Result, call_marked
from jax_filler.errors import InputError

Sites = str | type | Sequence[str | type]

_RUNNING: ContextVar[tuple[str, ...]] = ContextVar("running_sites", default=())


class Selection:
    """The sites that the user asked for, and the submodules that each has matched so far.

    It also records every path that it is asked about, so that an error can list the valid ones.
    """

    def __init__(self, sites: Sites) -> None:
        wanted = [sites] if isinstance(sites, str | type) else sites
        if not isinstance(wanted, Sequence) or not all(isinstance(s, str | type) for s in wanted):
            raise InputError(
                "sites must list the aggregating submodules by path or by class, as in "
                "['conv1', 'block/conv'] or [MyConv]."
            )
        self._matches: dict[str | type, dict[str, None]] = {site: {} for site in wanted}
        self._seen: dict[str, None] = {}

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

    def check_fired(self, fired: Sequence[str]) -> None:
        """Raises if a requested site matched no submodule, or one that is not among the `fired`.

        `fired` holds the names of the sites that ran when the model was traced.
        """
        for site, paths in self._matches.items():
            if not paths:
                raise InputError(
                    f"Site {getattr(site, '__name__', site)!r} never fires: the model calls no "
                    f"such submodule. It has: {', '.join(self._seen) or 'none'}."
                )
            for path in paths:
                if path not in fired:
                    raise InputError(f"Site {path!r} never fires: nothing runs its `__call__`.")


def _matches(site: str | type, path: str, module: object) -> bool:
    if isinstance(site, type):
        return isinstance(module, site)
    return site.replace(".", "/") == path.replace(".", "/")
