"""Fits the latency predictor to this machine's CPU on first use, so that `--device cpu` needs no further step."""

import json
import math
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import lru_cache
from pathlib import Path

from forerun._util.paths import write_atomically
from forerun._util.progress import UNFORESEEN
from forerun._version import __version__
from forerun.backends.resolving import find_backend
from forerun.collectors.machine import Machine
from forerun.data.ids import short_digest
from forerun.errors import ForerunError
from forerun.models.core.captured_step import CapturedStep
from forerun.models.core.card import Card
from forerun.models.core.intervals import Widening
from forerun.models.predictor_set import PredictorSet
from forerun.models.predictors.additive import AdditivePredictor
from forerun.models.predictors.calibration import Calibration
from forerun.workloads.core.runtimes import EAGER
from forerun.workloads.core.settings import Settings

Capture = Callable[[str, Settings], CapturedStep]  # of a model, on this machine

_NOT_FITTED = (
    "Too few small networks could be timed on this CPU, as when other processes keep it busy, so the latency rests "
    "on its ceilings alone. Ask again when it is idle."
)
_LEAST_STEPS = 5
# With two thirds of its cores busy, one machine's ceilings came out 3 to 14 times too low.
_LOW_CEILINGS = Widening(math.log(8), "this CPU was busy while its ceilings were probed")
_NO_TIMINGS = Widening(math.log(2), "no step could be timed on this CPU")  # a judgement


def fitted(predictors: PredictorSet, machine: Machine, asked: Settings, capture: Capture) -> PredictorSet:
    """Return the predictors with a calibration for the way of running that is asked about.

    One that was trained or calibrated on the user's own timings is left as it is.
    """
    base = predictors.latency
    if not (machine.is_cpu and base.card.has_other_hosts) or base.device_calibration(machine.device):
        return predictors
    if machine.was_busy:
        return _with_latency(predictors, replace(base, doubts=(_LOW_CEILINGS,)))
    settings = _probed_settings(machine, asked)
    path = _path(base.card, machine, settings)
    calibration = _kept(path)
    if calibration is None:
        calibration = _calibrated(base, machine, settings, capture)
        if calibration is None:
            if _NOT_FITTED not in machine.warnings:
                machine.warnings.append(_NOT_FITTED)
            return _with_latency(predictors, replace(base, doubts=(_NO_TIMINGS,)))
        with suppress(OSError):
            write_atomically(path, json.dumps(calibration.to_dict()).encode())
    return _with_latency(predictors, base.with_calibration(calibration))


def _with_latency(predictors: PredictorSet, latency: AdditivePredictor) -> PredictorSet:
    chosen = latency if predictors.chosen is predictors.latency else predictors.chosen
    return replace(predictors, latency=latency, chosen=chosen)


def _path(card: Card, machine: Machine, settings: Settings) -> Path:
    stack = find_backend(settings.runtime).installed_stack()
    predictor = card.name, card.family, card.prior_revision, card.provenance.get("rows_sha256")
    key = [__version__, *predictor, settings.chosen(), stack]
    return machine.probes_path.with_suffix(f".{short_digest(key)}.json")


def _probed_settings(machine: Machine, asked: Settings) -> Settings:
    """The nearest way of running that is quick to time. Compiling is not, nor is a type that the CPU emulates."""
    if asked.runs_under.runs_exported_graph:
        with suppress(ForerunError):
            machine.require_runtime(asked)
            return Settings(runtime=asked.runtime)
    peaks = machine.device.peak_tflops
    is_native = peaks.get(str(asked.precision).removeprefix("amp-"), 0) > peaks["fp32"]
    return Settings(runtime=EAGER.name, precision=asked.precision if is_native else None)


def _kept(path: Path) -> Calibration | None:
    with suppress(OSError, ValueError, LookupError, TypeError, ForerunError):
        status = path.stat()
        return _read(path, status.st_mtime_ns, status.st_size)
    return None


@lru_cache(maxsize=4)
def _read(path: Path, _changed_ns: int, _size_bytes: int) -> Calibration:
    """The last two only key the cache, so that a file is read again once it changes."""
    return Calibration.from_dict(json.loads(path.read_bytes()))


def _calibrated(base: AdditivePredictor, machine: Machine, settings: Settings, capture: Capture) -> Calibration | None:
    from forerun.collectors.probe_steps import time_steps
    from forerun.train.calibration.fit import Timed, calibrate

    rows = time_steps(settings, machine.threads, UNFORESEEN.get())
    if len(rows) < _LEAST_STEPS:
        return None
    timed = [Timed(row.model, capture(row.model, row.settings), row.costs["latency_ms"]) for row in rows]
    with suppress(ForerunError):  # timings that are absurd
        return calibrate(base, timed)[0].calibrations[-1]
    return None
