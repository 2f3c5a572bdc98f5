"""A device's hourly price, checked and joined to an answer."""

import numbers
from dataclasses import replace
from typing import TYPE_CHECKING, Any, cast

from forerun.data.costs import HOURS, JOB_PRICE
from forerun.errors import ForerunError
from forerun.results.prediction import Prediction

if TYPE_CHECKING:
    from forerun.data.tables import Row, Table

PRICE = "price_per_hour"
_LEAST, _MOST = 1e-9, 1e12


def checked_price(price: Any) -> float | None:
    """Check an hourly price. None stands for no price."""
    if price is None:
        return None
    if isinstance(price, bool) or not isinstance(price, numbers.Real) or not _LEAST <= cast(float, price) <= _MOST:
        raise ForerunError(f"--price-per-hour is {price!r:.60}. Give a number above 0, with no currency, like 2.5.")
    return float(price)


def price_in(table: "Table", row: "Row") -> float | None:
    """Return a table row's own hourly price, or None if it has none."""
    try:
        return checked_price(table.number(row.cells[PRICE])) if PRICE in row.cells else None
    except ForerunError as error:
        raise ForerunError(f"column {PRICE}: {error}") from error


def with_price(prediction: Prediction, price_per_hour: float | None) -> Prediction:
    """Return the prediction with the price of its throughput, and of its whole job if it has one."""
    if price_per_hour is None:
        return prediction
    if not prediction.throughput:
        raise ForerunError(
            f"--price-per-hour needs a throughput, and there is none on {prediction.device}. Leave it out."
        )
    costs = dict(prediction.costs)
    if HOURS in costs:
        costs[JOB_PRICE] = costs[HOURS].scaled(price_per_hour * prediction.device_count)
    return replace(prediction, price_per_hour=price_per_hour, costs=costs)
