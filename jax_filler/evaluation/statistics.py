"""Statistics over seeds."""

import numpy as np
from numpy.typing import ArrayLike


def paired_p_value(first: ArrayLike, second: ArrayLike) -> float:
    """The two-sided paired t-test. NaN for a single pair, and 1 if no pair differs."""
    # `scipy.stats.ttest_rel` gives the same, but takes a second to import.
    from scipy.special import stdtr

    differences = np.asarray(first, float) - np.asarray(second, float)
    if len(differences) < 2:
        return float("nan")
    error = differences.std(ddof=1) / np.sqrt(len(differences))
    if error == 0:
        return float(differences[0] == 0)
    return float(2 * stdtr(len(differences) - 1, -abs(differences.mean()) / error))


def spread(values: ArrayLike) -> float:
    """The sample standard deviation; NaN for a single value."""
    values = np.asarray(values, float)
    return float(values.std(ddof=1)) if len(values) > 1 else float("nan")
