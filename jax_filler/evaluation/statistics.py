"""Statistics over seeds."""

import numpy as np
from numpy.typing import ArrayLike


def paired_p_value(first: ArrayLike, second: ArrayLike) -> float:
    """The two-sided paired t-test. NaN for a single pair, and 1 if no pair differs."""
    from scipy.special import stdtr  # `scipy.stats.ttest_rel` takes four times as long to import

    differences = np.subtract(first, second, dtype=float)
    if (error := spread(differences) / np.sqrt(differences.size)) == 0:
        return float(not differences.any())
    return float(2 * stdtr(differences.size - 1, -abs(differences.mean()) / error))


def spread(values: ArrayLike) -> float:
    """The sample standard deviation; NaN for a single value."""
    return float(np.std(np.asarray(values), ddof=1)) if np.size(values) > 1 else float("nan")
