"""Statistics of scores over seeds, for the tables that compare methods."""

import numpy as np
from numpy.typing import ArrayLike


def paired_p_value(first: ArrayLike, second: ArrayLike) -> float:
    """Returns the p-value of a two-sided paired t-test: NaN for one pair, 1 if no pair differs."""
    from scipy.special import stdtr  # `scipy.stats.ttest_rel` takes four times as long to import

    differences = np.subtract(first, second, dtype=float)
    if (error := spread(differences) / np.sqrt(differences.size)) == 0:
        return float(not differences.any())
    return float(2 * stdtr(differences.size - 1, -abs(differences.mean()) / error))


def spread(values: ArrayLike) -> float:
    """Returns the sample standard deviation, or NaN for a single value."""
    return float(np.std(np.asarray(values), ddof=1)) if np.size(values) > 1 else float("nan")
