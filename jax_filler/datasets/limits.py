"""The limits on the size of input. Readers check a claimed size before they allocate memory."""

from jax_filler.errors import InputError

MAX_NODES = 100_000_000
MAX_EDGES = 1_000_000_000  # With their reverses, that many still have int32 positions.
MAX_FEATURES = 1_000_000
MAX_FEATURE_VALUES = 2**32  # These take 16 GiB as float32.
MAX_CLASSES = 100_000
MAX_CATEGORIES = 100  # A column's rarer categories are pooled.
MAX_WORDS = 20_000  # A column's rarer words or tags are left out.
MAX_ARRAY_BYTES = 8 * MAX_FEATURE_VALUES
MAX_CSV_BYTES = 2**36  # That is 64 GiB.
MAX_LINE = 2**26  # This counts characters, in the lines that are searched for the header.


def check_limit(where: object, what: str, count: int, limit: int) -> None:
    """Raises if `count` is past `limit`. The message says that `where` has so many of `what`."""
    if count > limit:
        raise InputError(f"{where} has {count:,} {what}, but the limit is {limit:,}.")


def check_feature_shape(where: object, num_nodes: int, num_features: int) -> None:
    """Raises if a dense matrix of features would have too many rows, columns or values."""
    check_limit(where, "nodes", num_nodes, MAX_NODES)
    check_limit(where, "features", num_features, MAX_FEATURES)
    values = num_nodes * num_features
    check_limit(where, "feature values (nodes x features)", values, MAX_FEATURE_VALUES)
