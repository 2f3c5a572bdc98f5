"""From the errors on rows that were left out to an interval for new ones."""

from collections.abc import Sequence

import numpy as np
from scipy.special import stdtrit

from forerun.models.core.card import COVERAGE, Errors

ENDS = ((1 - COVERAGE) / 2, (1 + COVERAGE) / 2)
_ROWS_FOR_QUANTILES = 19  # a new row falls above the largest of n with a chance of 1 in n + 1
WIDEST_LOG = 9


def summarise_errors(measured_over_predicted: Sequence[float]) -> Errors:
    """Return the MAPE of some ratios, and the factors of an interval that covers new ones."""
    ratios = np.array(measured_over_predicted)
    ends = np.log(np.quantile(ratios, ENDS, method="weibull"))
    if len(ratios) < _ROWS_FOR_QUANTILES:
        reach = stdtrit(len(ratios), ENDS[1]) * np.sqrt(np.mean(np.log(ratios) ** 2))  # Student's t
        ends = np.array([min(ends[0], -reach), max(ends[1], reach)])
    low, high = np.exp(ends.clip(-WIDEST_LOG, WIDEST_LOG)).tolist()
    mape_percent = 100 * np.abs(1 / ratios - 1).mean()
    return Errors(len(ratios), round(float(mape_percent), 2), round(min(1.0, low), 4), round(max(1.0, high), 4))
