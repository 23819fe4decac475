"""Statistics over seeds."""

import warnings

import numpy as np
from numpy.typing import ArrayLike


def paired_p_value(first: ArrayLike, second: ArrayLike) -> float:
    """The two-sided paired t-test. NaN for a single pair, and 1 if no pair differs."""
    from scipy.stats import ttest_rel  # slow to import

    if np.size(first) > 1 and np.array_equal(first, second):
        return 1.0
    with warnings.catch_warnings(action="ignore", category=RuntimeWarning):  # of equal differences
        return float(ttest_rel(first, second).pvalue)


def spread(values: ArrayLike) -> float:
    """The sample standard deviation; NaN for a single value."""
    return float(np.std(np.asarray(values), ddof=1)) if np.size(values) > 1 else float("nan")
