"""Gathers the rows for a calibration: from a table, or by choosing steps and timing them on this machine."""

import os
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple, cast

from forerun._util.outputs import require_free
from forerun._util.paths import content_folder
from forerun._util.progress import Progress
from forerun.api.query import Query, check_kind, device_and_stack, resolve_device
from forerun.backends.resolving import check_settings
from forerun.data.costs import WAITS
from forerun.data.importers.table import read_measurements
from forerun.data.measurement import Measurement
from forerun.data.migration import is_marked_strict
from forerun.data.transfer import write_table
from forerun.devices import Device, UnknownDeviceError
from forerun.errors import ForerunError, join_or
from forerun.models.core.captured_step import CapturedStep
from forerun.models.core.card import Card
from forerun.models.core.interface import UnderLoad
from forerun.models.predictor_set import PredictorSet
from forerun.models.storage import flag_for, folder_named, predictor_to_replace, save_predictor
from forerun.train.calibration import other_costs
from forerun.train.calibration.fit import Checked, Timed, calibrate, worth_measuring
from forerun.train.data.rows import costs_taught, timed_steps
from forerun.workloads.core.runtimes import SERVING
from forerun.workloads.core.settings import Settings
from forerun.workloads.frontends import model_version, resolve_source

MEASUREMENTS = "measurements.csv"
_BATCHES = {"gpu": (1, 16, 128), "cpu": (1, 8)}
_LONGEST_STEP_MS = 2000
_SUSPECT_FACTOR = 2.5
_OTHER_COSTS = ("memory_bytes", "energy_j")


class CalibrationResult(NamedTuple):
    """How well a calibration predicts its own rows, each left out in turn."""

    device: str
    had_prediction: bool  # not if it has no data sheet, and was not trained on
    rows: list[Checked]
    other_costs: Mapping[str, other_costs.CostErrors]


class Calibrator:
    """Adapts the latency predictor to one device. `notes` gathers the rows left out, and how things were read."""

    def __init__(
        self, device: str, kind: str | None, predictor: str | None, settings: Mapping[str, Any], progress: Progress
    ) -> None:
        check_kind(kind)
        self.notes: list[str] = []
        self._name, self._settings, self._progress = device.strip(), dict(settings), progress
        self._predictors, self._resolve_source = PredictorSet.load(predictor), cache(resolve_source)
        self._is_serving = self._predictors.chosen.card.family == SERVING.name
        if self._predictors.chosen is not self._predictors.latency and not self._is_serving:
            raise ForerunError(f"Only a latency predictor can be calibrated, and {predictor} is none. Leave it out.")
        self._base_folder = folder_named(predictor)
        self._stand_in_note = ""
        try:
            self._device_or_machine = resolve_device(device, self._predictors)
        except UnknownDeviceError as error:
            self._device_or_machine = Device.stand_in(self._name, kind or "cpu")
            self._stand_in_note = (
                f"{self._name} is not in the catalogue, so it is taken as a {(kind or 'cpu').upper()} with no "
                f"data sheet (see --kind).{error.suggestion}"
            )
            self.notes.append(self._stand_in_note)
        self._device, self._stack = device_and_stack(self._device_or_machine, self._predictors)
        if self._device.platform.is_synthesised:
            raise ForerunError("Only latency on a GPU or CPU is calibrated. For an FPGA, use `forerun train`.")
        if kind not in (None, self._device.kind):
            raise ForerunError(f"{self._device.name} is a {self._device.kind.upper()}. Leave out --kind.")

    def from_table(self, path: str | os.PathLike[str], out: Path) -> CalibrationResult:
        predictor_to_replace(out)
        found = read_measurements(path, self._settings | {"device": self._name}, self._locate, check_settings)
        self.notes += found.notes
        own = {number: row for number, row in found.rows.items() if row.device == self._device.name}
        if others := sorted({row.device for row in found.rows.values()} - {self._device.name}):
            if not own:
                raise ForerunError(f"{path} has no row of {self._device.name}. Give --device {join_or(others[:5])}.")
            self.notes.append(f"The {len(found.rows) - len(own):,} rows of other devices are left out.")
        if self._is_serving or any(row.settings.is_under_load for row in own.values()):
            return self._from_servers(own, out)
        self._require_free(out)
        rows = []
        for done, (number, row) in enumerate(own.items()):
            self._progress("Capturing models", done, len(own))
            try:
                if not row.is_usable or "latency_ms" not in costs_taught(row):
                    raise ForerunError("it has no latency, or is marked as failed.")
                if flags := row.settings.beyond_plain_step():
                    raise ForerunError(f"only a plain step on one device can calibrate it, and it has {flags[0]}.")
                if row.model_version and row.model_version != model_version(self._resolve_source(row.model)):
                    raise ForerunError("the model's files have changed since it was measured.")
                steps = timed_steps(row, self._capture(row.model, row.settings, is_marked_strict(row)))
                rows += [_timed(row.model, captured, step.costs) for step, captured in steps]
            except ForerunError as error:
                self.notes.append(f"Row {number} ({row.model}) is left out: {error}")
        return self._fitted(rows, out)

    def _from_servers(self, rows: Mapping[int, Measurement], out: Path) -> CalibrationResult:
        from forerun.train.trainers.serving.calibration import calibrate_servers

        if not (self._is_serving or self._base_folder is None):
            raise ForerunError(
                "Results under load calibrate a serving predictor, and that is none. Leave out --predictor."
            )
        served = []
        for number, row in rows.items():
            try:
                if not (row.is_usable and row.settings.is_under_load and row.costs.keys() & set(WAITS)):
                    raise ForerunError("it is no result of a server under load, as other rows are.")
                captured = self._capture(row.model, row.settings)
                estimate = self._predictors.serving.estimate(captured)
                if self._predictors.memory.estimate(cast(UnderLoad, estimate.load).alone).verdict == "does not fit":
                    raise ForerunError("the model would not fit with these settings. Is --tensor-parallel missing?")
                served.append((row, captured))
            except ForerunError as error:
                self.notes.append(f"Row {number} ({row.model}) is left out: {error}")
        predictor, waits = calibrate_servers(self._predictors.serving, served, self._progress)
        self._require_free(out, predictor.card)
        save_predictor(predictor, out)
        checked = [Checked(f"{each.row.model}, {each.load_name}: {each.cost}", 0, *each[2:]) for each in waits]
        return CalibrationResult(self._device.name, True, checked, {})

    def on_the_spot(self, count: int, out: Path, min_time_s: float) -> CalibrationResult:
        from forerun.collectors import jobs
        from forerun.collectors.campaign import check_value
        from forerun.collectors.timing import Method

        if isinstance(self._device_or_machine, Device):
            raise ForerunError(
                f"Only this machine's cpu or cuda can be timed here. For {self._device.name}, give --table FILE; "
                "--suggest FILE writes one to fill in."
            )
        if Settings.parse(self._settings).stack not in (None, self._device_or_machine.stack):
            raise ForerunError(f"This machine runs {self._device_or_machine.stack}. Leave out --stack.")
        check_value("min_time_s", min_time_s)
        self._require_free(out)
        require_free(out / MEASUREMENTS)
        method = Method("warm", min_time_s, 5 * min_time_s, profile=False)
        if self._device_or_machine.is_cpu:  # whose memory is not predicted, and whose energy few may read
            method = replace(method, energy_s=0, peak_memory=False)
        rows, chosen = [], self._chosen(count)
        for done, (model, captured) in enumerate(chosen):
            self._progress("Timing models", done, len(chosen))
            try:
                reading = jobs.read_or_explain(
                    self._resolve_source(model), captured.settings, method, self._device_or_machine
                )
            except ForerunError as error:
                self.notes.append(f"{model} is left out: {error}")
                continue
            self.notes += [f"{model}: {warning}" for warning in reading.warnings]
            costs = {name: value for name in _OTHER_COSTS if (value := reading.costs.get(name))}
            rows.append(Timed(model, captured, float(reading.costs["latency_ms"] or 0), costs))
        write_table(out / MEASUREMENTS, [self._cells(*row[:3]) | dict(row.other_costs) for row in rows])
        return self._fitted(rows, out)

    def suggest(self, count: int, path: Path) -> int:
        """Write a table whose latencies are left to fill in, and return its length."""
        require_free(path, "file for --suggest")
        if path.suffix.lower() != ".csv":
            raise ForerunError(f"--suggest writes CSV. End the name of {path} with .csv.")
        chosen = self._chosen(count)
        write_table(path, [self._cells(model, captured, None) for model, captured in chosen])
        return len(chosen)

    def _require_free(self, out: Path, new: Card | None = None) -> None:
        """Only the predictor that is being adapted, or an earlier try at this calibration, may be overwritten."""
        there = predictor_to_replace(out)
        if there is None or (self._base_folder and self._base_folder.resolve() == out.resolve()):
            return
        if new and there.fitted.get("calibrated") and {*there.terms} <= {*new.terms}:
            return
        calibrated = {each["device"]["name"] for each in there.fitted.get("calibrations", ())}
        made_again = {self._device.name, *(each.device.name for each in self._predictors.latency.calibrations)}
        is_same_base = _training(there) == _training(self._predictors.latency.card)
        if new or not (is_same_base and self._device.name in calibrated and calibrated <= made_again):
            raise ForerunError(
                f"{out} holds another predictor. Choose another --out, or add to it with --predictor {flag_for(out)}."
            )

    def _fitted(self, rows: list[Timed], out: Path) -> CalibrationResult:
        predictor, checked = calibrate(self._predictors.latency, rows)
        predictor, others = other_costs.with_other_costs(predictor, self._predictors, rows, self.notes)
        save_predictor(predictor, out)
        self.notes += [
            f"{row.model} at batch {row.batch} took {row.measured_ms / row.after_ms:.3g} times what the other rows "
            "suggest. Check its timing."
            for row in checked
            if not 1 / _SUSPECT_FACTOR < row.measured_ms / row.after_ms < _SUSPECT_FACTOR
        ]
        had_prediction = self._device.has_data_sheet or predictor.card.has_seen(self._device)
        return CalibrationResult(self._device.name, had_prediction, checked, others)

    def _locate(self, name: str | Device) -> tuple[Device, str]:
        """Other devices' rows are only counted, so an unknown one is no fault."""
        if isinstance(name, Device):
            return self._recorded(name)
        if name.casefold() in (self._name.casefold(), self._device.name.casefold()):
            return self._device, self._stack
        try:
            return device_and_stack(resolve_device(name, self._predictors), self._predictors)
        except UnknownDeviceError:
            return device_and_stack(Device.stand_in(name, "cpu"), self._predictors)

    def _recorded(self, device: Device) -> tuple[Device, str]:
        """A stored row's device, as its dataset describes it. That is better than a stand-in of its name."""
        if self._stand_in_note in self.notes and device.name.casefold() == self._device.name.casefold():
            self.notes.remove(self._stand_in_note)
            self._device_or_machine = device
            self._device, self._stack = device_and_stack(device, self._predictors)
        return device_and_stack(device, self._predictors)

    def _capture(self, model: str, settings: Settings, is_strict: bool = False) -> CapturedStep:
        query = Query(self._resolve_source(model), self._device_or_machine, self._predictors)
        captured = query.capture(settings, is_strict)
        if not captured.graph.generation and captured.is_empty:
            raise ForerunError("it runs no operator.")
        return captured

    def _chosen(self, count: int) -> list[tuple[str, CapturedStep]]:
        if not (pool := list(self._pool())):
            raise ForerunError("No model of the pool runs and fits with these settings. Change them, or give --table.")
        captured_steps = [captured for _, captured in pool]
        return [pool[index] for index in worth_measuring(self._predictors.latency, captured_steps, count)]

    def _pool(self) -> Iterator[tuple[str, CapturedStep]]:
        """The steps that surely fit, and do not take long."""
        settings = Settings.parse(self._settings)
        if settings.is_under_load or self._is_serving:
            raise ForerunError("A server calibrates only from --table, with its load and ttft_ms and tpot_ms columns.")
        if settings.mode == "generate":
            raise ForerunError("Generations calibrate only from --table, with prefill_ms and decode_step_ms columns.")
        lines = (content_folder("train") / "calibration-pool.txt").read_text().splitlines()
        models = [line for line in lines if line and not line.startswith("#")]
        for done, model in enumerate(models):
            self._progress("Choosing what to measure", done, len(models))
            for batch in [settings.batch] if settings.batch else _BATCHES[self._device.kind]:
                try:
                    captured = self._capture(model, replace(settings, batch=batch))
                except ForerunError as error:
                    self.notes.append(f"{model} at batch {batch} is passed over: {error}")
                    continue
                is_quick = self._predictors.latency.estimate(captured).costs["latency_ms"].value < _LONGEST_STEP_MS
                if not (is_quick or settings.batch):
                    continue
                if self._predictors.memory.estimate(captured).verdict in ("fits", None):
                    yield model, captured

    def _cells(self, model: str, captured: CapturedStep, latency_ms: float | None) -> dict[str, Any]:
        settings = captured.settings.chosen()
        if captured.settings.input:
            settings["input"] = " ".join(map(str, captured.settings.input))
        if latency_ms is None and not self._settings.get("stack"):
            del settings["stack"]  # a default, which the user's device may not run
        return {"model": model, "device": self._name, **settings, "latency_ms": latency_ms}


def _timed(model: str, captured: CapturedStep, costs: Mapping[str, float]) -> Timed:
    others = dict(costs)
    return Timed(model, captured, others.pop("latency_ms"), others)


def _training(card: Card) -> tuple[Any, ...]:
    """What tells the predictor under a calibration from others."""
    return card.name, card.family, card.provenance.get("rows_sha256")
