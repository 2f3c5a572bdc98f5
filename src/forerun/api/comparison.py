"""One model on many devices, with as few captures as they have operator streams."""

import itertools
import os
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

from forerun.api.pricing import checked_price, with_price
from forerun.api.query import Query, parse_question, resolve_device
from forerun.data.traces import with_trace_read
from forerun.devices import catalogue
from forerun.errors import ForerunError, join_or
from forerun.models.core.captured_step import CapturedStep
from forerun.models.predictor_set import PredictorSet
from forerun.results.comparison import Comparison, SharedPrice
from forerun.results.ranking import MEASURES, SWEPT, Entry, ranked
from forerun.workloads.core.settings import Settings
from forerun.workloads.frontends import Source

_MOST_QUESTIONS = 256


def compare_devices(
    model: Any,
    inputs: Any,
    devices: Any,
    prices: Any,
    rank_by: str | None,
    predictors: PredictorSet,
    settings: dict[str, Any],
) -> Comparison:
    """Answer one question, or a sweep of them, on each device, and rank the answers."""
    settings = with_trace_read(settings)
    points = _points(settings)
    source, _ = parse_question(model, inputs, settings | points[0])
    own_optimizer = {"optimizer": None} if source.has_own_optimizer else {}
    questions = dict.fromkeys(Settings.parse(settings | point | own_optimizer) for point in points)
    compared = _compared_devices(devices, source, predictors)
    price_of, shared_price = _prices(prices, compared, source, predictors)
    measure = _measure(rank_by, list(price_of.values()), shared_price)

    entries = list[Entry]()
    for question in questions:
        asked = {key: question.to_answer().get(key) for key in SWEPT}
        first_by_graph: dict[int, CapturedStep] = {}  # whose kernels the other devices reuse
        answered = []
        for name, device in compared.items():
            query = Query(source, device, predictors)
            try:
                captured = query.capture(question, foresees=source.identity is not None)
                first = first_by_graph.setdefault(id(captured.graph), captured)
                captured = first.moved(captured.device, captured.settings)
                answer = with_price(query.prediction(captured), price_of[name])
                answered.append(Entry(name, asked, replace(answer, _chart_data=None)))
            except ForerunError as error:
                answered.append(Entry(name, asked, error=str(error)))
        entries += ranked(answered, measure)
    if not any(entry.prediction for entry in entries):
        raise ForerunError(entries[0].error)
    return Comparison(tuple(entries), measure, shared_price)


def _listed(given: Any) -> list[Any]:
    given = given.tolist() if hasattr(given, "tolist") else given
    is_many = isinstance(given, Iterable) and not isinstance(given, str | bytes | os.PathLike)
    return list(itertools.islice(given, _MOST_QUESTIONS + 1)) if is_many else [given]


def _points(settings: Mapping[str, Any]) -> list[dict[str, Any]]:
    values = {name: _listed(settings[name]) or [None] for name in SWEPT if name in settings}
    points = list(itertools.islice(itertools.product(*values.values()), _MOST_QUESTIONS + 1))
    if len(points) > _MOST_QUESTIONS:
        raise ForerunError(f"The sweep has over {_MOST_QUESTIONS} points. Give fewer batches or lengths.")
    return [dict(zip(values, point, strict=True)) for point in points]


def _compared_devices(devices: Any, source: Source, predictors: PredictorSet) -> dict[str, Any]:
    """By the name of each one's rows. Two that share a name go by what was given."""
    if source.runtime:
        raise ForerunError("MLIR programs are not compared by device. Use `forerun predict --table`, with targets.")
    if devices is None or not (given := _listed(devices)):
        return {device.name: device for device in catalogue() if device.platform.queues_kernels}
    compared, seen = {}, []
    for each in given:
        device_or_machine = resolve_device(each, predictors)
        device = Query(source, device_or_machine, predictors).device
        if device.platform.is_synthesised:
            raise ForerunError(
                f"{device.name} is an FPGA, whose costs are of another kind. Use `forerun sweep` for it."
            )
        if device not in seen:
            compared[str(each) if device.name in compared else device.name] = device_or_machine
            seen.append(device)
    return compared


def _prices(
    prices: Any, compared: Mapping[str, Any], source: Source, predictors: PredictorSet
) -> tuple[dict[str, float | None], SharedPrice | None]:
    """In a mapping, the key None holds the price of the devices that it does not name."""
    named: dict[Any, Any] = dict(prices) if isinstance(prices, Mapping) else {None: prices}
    usual = checked_price(named.pop(None, None))
    devices = {Query(source, device, predictors).device: name for name, device in compared.items()}
    own: dict[str, float | None] = {}
    for key, given in named.items():
        device = None if key in compared else Query(source, resolve_device(key, predictors), predictors).device
        if device and device not in devices:
            raise ForerunError(
                f"{device.name} has a price, but is not compared. Add --device {key}, or drop its price."
            )
        name, price = devices[device] if device else key, checked_price(given)
        if own.setdefault(name, price) != price:
            raise ForerunError(f"{name} has two prices. Give one.")
    others = tuple(name for name in compared if name not in own)
    shared = SharedPrice(usual, others) if usual and len(others) > 1 else None
    return dict.fromkeys(others, usual) | own, shared


def _measure(rank_by: str | None, prices: list[float | None], shared_price: SharedPrice | None) -> str:
    """One price for unlike devices says nothing of which is cheaper, so it does not make cost the default."""
    usual = "cost" if all(prices) and not shared_price else "latency"
    measure = usual if rank_by is None else str(rank_by).strip().lower()
    if measure not in MEASURES:
        raise ForerunError(f"--rank-by {rank_by} is not supported. Choose {join_or(MEASURES)}.")
    if measure == "cost" and not any(prices):
        raise ForerunError("--rank-by cost needs prices. Add one for each device, like --price-per-hour h100=2.5.")
    return measure
