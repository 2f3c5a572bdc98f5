"""The questions that only an FPGA has: a sweep, and a real synthesis."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import product
from typing import TYPE_CHECKING, Any

from forerun._asking import Asker
from forerun.design_prediction import DesignPrediction
from forerun.errors import ForerunError
from forerun.measured import Measured, measured_cost
from forerun.models.fpga.estimate import room_of
from forerun.models.panel import Panel
from forerun.swept import Sweep, pareto_front
from forerun.workloads.frontends import Source
from forerun.workloads.settings import Settings

if TYPE_CHECKING:
    from forerun.collectors.fpga.toolchain import Toolchain

MAX_DESIGNS = 400
_USUAL_PRECISIONS = ("fixed<4,2>", "fixed<6,2>", "fixed<8,3>", "fixed<12,4>", "fixed<16,6>")
_USUAL_REUSE = (1, 2, 4, 8, 16, 32, 64)


def sweep_designs(asker: Asker, settings: Settings, precisions: Any, reuse: Any) -> Sweep:
    if asker.device.kind != "fpga":
        raise ForerunError(f"A sweep is for FPGAs, and {asker.device.name} is none. Use `forerun predict --table`.")
    axes = _listed("precision", precisions or _USUAL_PRECISIONS), _listed("reuse", reuse or _USUAL_REUSE)
    if (count := len(axes[0]) * len(axes[1])) > MAX_DESIGNS:
        raise ForerunError(f"That makes {count:,} designs, and the limit is {MAX_DESIGNS}. Give fewer values.")
    designs, warnings, errors = list[DesignPrediction](), list[str](), list[ForerunError]()
    for precision, factor in product(axes[0], sorted(axes[1])):
        asker.device.require_precision(precision)
        try:
            answer = asker.prediction(asker.case(replace(settings, precision=precision, reuse=factor)))
        except ForerunError as error:
            errors.append(error)
            warnings.append(f"{precision} is left out at some reuse factors. {error}")
            continue
        assert isinstance(answer, DesignPrediction)
        designs.append(answer)
        warnings += [said for said in answer.warnings if not said.startswith(("This does not fit", "--precision"))]
    if not designs:
        raise errors[0]
    return Sweep(tuple(designs), pareto_front(designs), tuple(dict.fromkeys(warnings)))


def _listed(name: str, given: Any) -> list[Any]:
    values = given if isinstance(given, Sequence) and not isinstance(given, str) else [given]
    return list(dict.fromkeys(getattr(Settings.parse({name: value}), name) for value in values))


def synthesised(source: Source, toolchain: "Toolchain", settings: Settings, panel: Panel) -> Measured:
    from forerun.collectors import jobs
    from forerun.collectors.timing import Method

    asker = Asker(source, toolchain.device, panel)
    settings = asker.suited(settings)
    own = jobs.with_stack(settings, toolchain.record)
    if settings.stack not in (None, own.stack):
        raise ForerunError(f"This machine does not have {settings.stack}. Leave out --stack.")
    if settings.runtime == "vivado" and not panel.fpga_runtime:  # the only prediction is of the stage before
        own = replace(own, runtime="hls4ml")
    predicted = asker.prediction(asker.case(own))
    if own.runtime != settings.runtime:
        predicted = replace(
            predicted, costs={}, settings={**predicted.settings, "runtime": settings.runtime}, warnings=()
        )
    reading = jobs.read_or_explain(source, settings, Method(), toolchain)
    room = room_of(toolchain.device, settings.runtime)
    return Measured(
        costs={name: measured_cost(value) for name, value in reading.costs.items()},
        predicted=predicted,
        samples_ms=(),
        details={"method": reading.method, "stack": own.stack, **reading.details},
        warnings=tuple(reading.warnings),
        fits=all((reading.costs.get(name) or 0) <= most for name, most in room.items()),
    )
