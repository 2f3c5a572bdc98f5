"""One cost of many candidate models, quickly enough for an architecture search."""

import os
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from forerun._asking import Asker, located, place_of, question_of
from forerun.data.measurement import COSTS
from forerun.errors import ForerunError, did_you_mean
from forerun.models.case import Case
from forerun.models.costs import LATENCY
from forerun.models.generation import flops_of
from forerun.models.panel import Panel
from forerun.models.predictor import Cost
from forerun.workloads.settings import Settings


@dataclass(frozen=True)
class Captured:
    """One step of a model as kernels, from `Scorer.capture`. Nothing of it has been costed yet."""

    name: str
    parameters: int
    flops: int
    _case: Case = field(repr=False)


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
        Settings.parse(settings)
        self._panel, self._cost, self._settings = Panel.load(predictor), cost, settings
        self._place = place_of(device, self._panel)
        self._device = located(self._place, self._panel)[0]

    def capture(self, model: Any, inputs: Any = None, **settings: Any) -> Captured:
        """This is the slow part, so keep the result to score it again. `settings` override the scorer's."""
        source, parsed = question_of(model, inputs, self._settings | settings)
        case = Asker(source, self._place, self._panel).case(parsed)
        if not case.graph.generation:
            case.require_kernels()
        return Captured(source.name, case.graph.step.parameters, flops_of(case), case)

    def score(self, models: Iterable[Any]) -> list[Cost]:
        """For each model, in order. Each is `Captured`, or else a MODEL that needs no `inputs`."""
        if isinstance(models, str | Captured) or hasattr(models, "forward") or not isinstance(models, Iterable):
            raise ForerunError("score takes a list of models. Put the one model in a list.")
        cases = [self._case_of(model) for model in models]
        is_timed = self._cost == LATENCY and not any(case.units or case.graph.generation for case in cases)
        return self._panel.latency.latencies(cases) if is_timed else list(map(self._other_cost, cases))

    def _case_of(self, model: Any) -> Case:
        case = (model if isinstance(model, Captured) else self.capture(model))._case
        if case.device is not self._device and case.device != self._device and not case.settings.target:
            raise ForerunError(
                f"{model.name} was captured for {case.device.name}, and libraries choose kernels by device. "
                "Capture it with this scorer."
            )
        return case

    def _other_cost(self, case: Case) -> Cost:
        costs = {name: cost for estimate in self._panel.estimates(case) for name, cost in estimate.costs.items()}
        if self._cost not in costs:
            raise ForerunError(
                f"No predictor gives {self._cost} for this step on {case.device.name}, only {', '.join(costs)}. "
                "Train one that does."
            )
        return costs[self._cost]
