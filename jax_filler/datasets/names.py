"""Compares and orders the names of nodes, classes and columns."""

import re

import numpy as np

_DIGITS = re.compile(r"[0-9]+")
USER_WORDS = ("user", "customer", "member", "visitor", "client", "buyer", "reader", "reviewer")
ITEM_WORDS = (
    *("item", "product", "article", "movie", "film", "video", "book", "song", "track", "artist"),
    *("game", "post", "news", "business", "recipe", "course", "job", "listing"),
)


def loose(name: str) -> str:
    """Returns a header without what varies between exports: letter case, spaces, `_` and `-`."""
    return re.sub(r"[\s_-]", "", name).casefold()


def words_of(name: str) -> list[str]:
    """Splits a header into words. `train_mask0` and `trainMask 0` both give train, mask and 0."""
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name.partition(":")[0] or name)
    return re.findall(r"[^\W\d_]+|\d+", spaced.casefold())


def natural_order(name: str) -> str:
    """Returns a sort key that puts `n2` before `n10`, and differs for different names."""
    return _DIGITS.sub(lambda digits: digits[0].zfill(20), name) + "\0" + name


def as_names(given: object) -> tuple[str, ...]:
    """Returns an option that is one name, several names or None as a tuple of strings."""
    return () if given is None else tuple(map(str, np.atleast_1d(np.asarray(given, object))))
