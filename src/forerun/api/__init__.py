"""Answers questions. The command line is a thin layer over this."""

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import lru_cache, partial
from typing import TYPE_CHECKING, Any

from forerun._util.progress import Progress, silent
from forerun.api.budgets import parse_budgets
from forerun.api.fit_search import find_fit
from forerun.api.graph_export import USUAL_DEVICE, SavedGraph, save_graph
from forerun.api.load_search import find_load, load_to_find
from forerun.api.pricing import PRICE, checked_price, price_in, with_price
from forerun.api.query import Query, build_query, parse_question, resolve_device
from forerun.api.query import predict as predict
from forerun.errors import ForerunError
from forerun.models.predictor_set import PredictorSet
from forerun.results.fit import Fit
from forerun.results.prediction import Prediction
from forerun.workloads.frontends import resolve_source

if TYPE_CHECKING:
    from forerun.results.comparison import Comparison
    from forerun.results.measured import Measured
    from forerun.results.sweep import Sweep

_Path = str | os.PathLike[str]


def compare(
    model: Any,
    inputs: Any = None,
    *,
    device: _Path | Sequence[_Path] | None = None,
    price_per_hour: float | Mapping[Any, float] | None = None,
    rank_by: str | None = None,
    predictor: _Path | None = None,
    **settings: Any,
) -> "Comparison":
    """Predict `model` on several devices, and rank them. One that cannot run it is a row with the reason.

    Args:
        model, inputs, predictor, **settings: As for `predict`, but a list for `batch`, `seq` or `new_tokens` is a
            sweep. Mixed request lengths are a list inside that list.
        device: GPUs or CPUs, each as for `predict`. Default: every GPU of the catalogue.
        price_per_hour: Of one device: one price for all, or a mapping from devices to theirs.
        rank_by: "latency", "throughput", "energy" or "cost". Default: "cost" if every device has a price of its
            own, else "latency".

    Raises:
        ForerunError: For bad input, or if no device can run the model.
    """
    from forerun.api.comparison import compare_devices

    return compare_devices(model, inputs, device, price_per_hour, rank_by, PredictorSet.load(predictor), settings)


def sweep(
    model: Any,
    inputs: Any = None,
    *,
    device: _Path | None = None,
    precision: Any = None,
    reuse: Any = None,
    predictor: _Path | None = None,
    **settings: Any,
) -> "Sweep":
    """Predict `model` on an FPGA for every pair of a precision and a reuse factor, and find the Pareto front.

    Args:
        model, inputs, device, predictor, **settings: As for `predict`.
        precision: Types such as "fixed<8,3>". Default: five, of 4 to 16 bits.
        reuse: Whole numbers. Default: the powers of two up to 64.

    Raises:
        ForerunError: For bad input, naming the cause and the remedy.
    """
    from forerun.api.fpga_sweep import sweep_designs

    return sweep_designs(*build_query(model, inputs, device, predictor, settings), precision, reuse)


def fit(
    model: Any,
    inputs: Any = None,
    *,
    device: _Path,
    find: str | None = None,
    require: str | Iterable[str] | None = None,
    predictor: _Path | None = None,
    **settings: Any,
) -> Fit:
    """Find the largest batch, or sequence length, that fits `device`. If nothing fits, say what would.

    Args:
        model, inputs, device, predictor, **settings: As for `predict`.
        find: "batch" or "seq". Default: "seq" if only `batch` is set, else "batch". With every size set, the
            remedies are those for that batch. For a server, "rate" or "concurrency".
        require: Budgets like "ttft_p99_ms<1000", which a server has to keep. With them, `find` is "rate" by default.

    Raises:
        ForerunError: For bad input, naming the cause and the remedy.
    """
    budgets = parse_budgets(require)
    if load := load_to_find(settings, find, bool(budgets)):
        return find_load(*build_query(model, inputs, device, predictor, settings | {load: 1}), load, budgets)
    return find_fit(*build_query(model, inputs, device, predictor, settings), find)


def capture(model: Any, inputs: Any = None, *, out: _Path, device: _Path | None = None, **settings: Any) -> SavedGraph:
    """Save one step of `model` as a graph with no weights and no code, which is a MODEL for `predict` and the service.

    Args:
        model, inputs, **settings: As for `predict`. The graph fixes them.
        out: The file. ".graph.json.gz" is added to a name that lacks it.
        device: PyTorch chooses some kernels by it. Default: an A100, whose choices suit every GPU since.

    Raises:
        ForerunError: For bad input, naming the cause and the remedy.
    """
    return save_graph(*build_query(model, inputs, device or USUAL_DEVICE, None, settings), out)


def measure(
    model: Any,
    inputs: Any = None,
    *,
    device: str,
    predictor: _Path | None = None,
    threads: int | None = None,
    cache: str = "warm",
    min_time_s: float = 1.0,
    **settings: Any,
) -> "Measured":
    """Really run the step that `predict` describes, with random weights, and return both results.

    Args:
        model, inputs, predictor, **settings: As for `predict`. A module is copied, and left untouched.
        device: "cpu", "cuda" or "cuda:N"; or an FPGA, for which the model is synthesised with its own weights.
        threads: On a CPU. Default: the physical cores that this process may use.
        cache: "cold" overwrites the last-level cache before each sample.
        min_time_s: The least time to sample for. A noisy step gets up to five times as long.

    Raises:
        ForerunError: For bad input, a missing GPU, or a run that fails or is out of memory.
    """
    from forerun.backends.resolving import find_backend
    from forerun.collectors import jobs
    from forerun.collectors.campaign import check_value
    from forerun.collectors.machine import Machine
    from forerun.collectors.runner_lookup import find_runner
    from forerun.collectors.timing import Method
    from forerun.results.measured import Measured, measured_cost

    machine = find_runner(device, threads)
    source, parsed = parse_question(model, inputs, settings)
    if not isinstance(machine, Machine):
        from forerun.api.fpga_sweep import synthesise_design

        return synthesise_design(source, machine, parsed, PredictorSet.load(predictor))
    parsed.require_measurable()
    if parsed.host_cpu:
        raise ForerunError("A measurement runs on this machine's own processor. Leave out --host-cpu.")
    check_value("cache", cache)
    check_value("min_time_s", min_time_s)
    machine.require_runtime(parsed)
    stack = find_backend(source.runtime or parsed.runtime).installed_stack() or machine.stack
    if parsed.stack not in (None, stack):
        raise ForerunError(f"This machine runs {stack}, not {parsed.stack}. Leave out --stack.")
    query = Query(source, machine, PredictorSet.load(predictor))
    predicted = query.prediction(query.capture(parsed))
    if predicted.fits is False and machine.is_cpu:  # the system would swap, or kill the caller
        raise ForerunError(
            f"{source.name} does not fit this machine's memory. Lower --batch, or use `forerun predict`."
        )
    method = Method(cache, min_time_s, 5 * min_time_s)
    reading = jobs.read_or_explain(source, query.resolve(parsed).settings, method, machine)
    samples = {"latency_ms": reading.samples_ms, "device_ms": reading.device_samples_ms}
    return Measured(
        costs={name: measured_cost(value, samples.get(name, ())) for name, value in reading.costs.items()},
        predicted=predicted,
        samples_ms=tuple(reading.samples_ms),
        details=reading.details,
        warnings=tuple(reading.warnings),
    )


def predict_table(
    path: _Path, defaults: dict[str, Any], predictor: _Path | None = None, progress: Progress = silent
) -> Iterator[Prediction | ForerunError]:
    """Yield one answer, or one error, for each row in order. `defaults` fill the cells that are empty."""
    from forerun.data.questions import Question, read_question_table

    usual_price = checked_price(defaults.get(PRICE))
    table, questions = read_question_table(path, defaults, (PRICE,))
    predictors = PredictorSet.load(predictor)
    source_for = lru_cache(maxsize=4)(resolve_source)  # a sweep builds its model once
    device_for = lru_cache(maxsize=64)(partial(resolve_device, predictors=predictors))
    for done, question in enumerate(questions):
        progress("Predicting", done, len(questions))
        if not isinstance(question, Question):
            yield question
            continue
        try:
            device = device_for(question.device)
            price = price_in(table, table.rows[done]) or usual_price
            query = Query(source_for(question.model), device, predictors)
            answer = with_price(query.prediction(query.capture(question.settings, question.is_strict)), price)
            yield replace(answer, warnings=answer.warnings + question.warnings)
        except ForerunError as error:
            yield ForerunError(f"Row {question.row}: {error}")
