"""One cost of many candidate models, quickly enough for an architecture search."""

import os
from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import groupby
from typing import Any

from forerun.api.query import Query, device_and_stack, fitted_predictors, parse_question, resolve_device
from forerun.backends.resolving import find_backend
from forerun.data.costs import COSTS
from forerun.data.traces import with_trace_read
from forerun.devices import Device
from forerun.errors import ForerunError, did_you_mean
from forerun.models.core.captured_step import CapturedStep
from forerun.models.core.costs import LATENCY
from forerun.models.core.interface import Cost
from forerun.models.predictor_set import PredictorSet
from forerun.models.predictors.generation import total_flops
from forerun.workloads.core.settings import Settings


@dataclass(frozen=True)
class Captured:
    """One step of a model as kernels, from `Scorer.capture`. Nothing of it has been costed yet."""

    name: str
    parameters: int
    flops: int
    _captured: CapturedStep = field(repr=False)


class Scorer:
    """Gives the same figures as `predict`, without the rest of its answer.

    Args:
        device, predictor, **settings: As for `predict`.
        cost: Which one to give. Only latency has a fast path.

    Raises:
        ForerunError: For bad input, naming the cause and the remedy.
    """

    def __init__(
        self,
        *,
        device: str | os.PathLike[str],
        predictor: str | os.PathLike[str] | None = None,
        cost: str = LATENCY,
        **settings: Any,
    ) -> None:
        if cost not in COSTS:
            raise ForerunError(f"There is no cost {cost!r}.{did_you_mean(cost, COSTS) or ' Try latency_ms.'}")
        settings = with_trace_read(settings)
        Settings.parse(settings)
        self._predictors, self._cost, self._settings = PredictorSet.load(predictor), cost, settings
        self._device_or_machine = resolve_device(device, self._predictors)
        self._device = device_and_stack(self._device_or_machine, self._predictors)[0]

    def capture(self, model: Any, inputs: Any = None, **settings: Any) -> Captured:
        """This is the slow part, so keep the result to score it again. `settings` override the scorer's."""
        source, parsed = parse_question(model, inputs, self._settings | settings)
        captured = Query(source, self._device_or_machine, self._predictors).capture(parsed)
        if not captured.graph.generation:
            captured.require_kernels()
        return Captured(source.name, captured.graph.step.parameters, total_flops(captured), captured)

    def score(self, models: Iterable[Any]) -> list[Cost]:
        """For each model, in order. Each is `Captured`, or else a MODEL that needs no `inputs`."""
        if isinstance(models, str | Captured) or hasattr(models, "forward") or not isinstance(models, Iterable):
            raise ForerunError("score takes a list of models. Put the one model in a list.")
        captured_steps = [self._captured_step(model) for model in models]
        if isinstance(self._device_or_machine, Device):
            return self._costs(captured_steps)
        runs = groupby(captured_steps, lambda captured: (captured.settings.runtime, captured.settings.precision))
        return [cost for _, alike in runs for cost in self._costs(list(alike))]

    def _costs(self, captured_steps: list[CapturedStep]) -> list[Cost]:
        if not captured_steps:
            return []
        predictors = fitted_predictors(self._predictors, self._device_or_machine, captured_steps[0].settings)
        is_timed = self._cost == LATENCY and not any(
            captured.prior_table or captured.graph.generation or _is_job(captured, predictors)
            for captured in captured_steps
        )
        if is_timed:
            return predictors.latency.latencies(captured_steps)
        return [self._other_cost(captured, predictors) for captured in captured_steps]

    def _captured_step(self, model: Any) -> CapturedStep:
        captured = (model if isinstance(model, Captured) else self.capture(model))._captured
        if captured.device is not self._device and captured.device != self._device and not captured.settings.target:
            raise ForerunError(
                f"{model.name} was captured for {captured.device.name}, and libraries choose kernels by device. "
                "Capture it with this scorer."
            )
        return captured

    def _other_cost(self, captured: CapturedStep, predictors: PredictorSet) -> Cost:
        costs = find_backend(captured.settings.runtime).estimate(captured, predictors).costs
        if self._cost not in costs:
            raise ForerunError(
                f"No predictor gives {self._cost} for this step on {captured.device.name}, only {', '.join(costs)}. "
                "Train one that does."
            )
        return costs[self._cost]


def _is_job(captured: CapturedStep, predictors: PredictorSet) -> bool:
    return captured.settings.mode == "train" and predictors.training.changes(captured)
