"""A campaign: what to measure, as a TOML file that is checked in full before anything runs."""

import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Annotated, Any, get_args

from forerun._util.paths import content_folder
from forerun._util.records import Bounds, UnknownKeyError, WrongValueError, check_keys, convert, read_toml
from forerun.collectors.interference import scenario
from forerun.collectors.runner_lookup import OWN_DEVICES, is_fpga
from forerun.collectors.timing import Method
from forerun.errors import ForerunError, did_you_mean, join_or
from forerun.workloads.core.settings import JOB_SETTINGS, NAMES, SETTING_SPECS, Settings
from forerun.workloads.frontends import front_end_for
from forerun.workloads.frontends.synthetic import registry

MAX_BYTES = 2**18
MAX_SAMPLES = 1_000_000

_NUMBERS = {
    "seed": Annotated[int, Bounds(0, 2**32)],
    "threads": Annotated[int, Bounds(1, 4096)],
    "budget_s": Annotated[float, Bounds(0.1, 1e7)],
    "timeout_s": Annotated[float, Bounds(0.1, 1e6)],
    "memory_gib": Annotated[float, Bounds(0.1, 1e5)],
    "max_written_mb": Annotated[float, Bounds(0.01, 1e6)],
    "repeat_share": Annotated[float, Bounds(0, 1)],
    "min_time_s": Annotated[float, Bounds(0, 3600)],
    "max_time_s": Annotated[float, Bounds(0, 3600)],
    "energy_s": Annotated[float, Bounds(0, 3600)],
    "tool_cpu_s": Annotated[int, Bounds(1, 10**7)],
    "tool_memory_gib": Annotated[float, Bounds(0.01, 1e5)],
    "samples": Annotated[int, Bounds(1, MAX_SAMPLES)],
    "max_gflops": Annotated[float, Bounds(1e-6, 1e9)],
    "max_tensor_mb": Annotated[float, Bounds(1e-3, 1e7)],
}
_METHOD_KEYS = tuple(item.name for item in fields(Method))
_SETTINGS = tuple(name for name in NAMES if name not in ("stack", "host_cpu", *JOB_SETTINGS))
_SECTION_KEYS = ("model", "samples", "device", "shapes_from", "neighbours", "parameters", "max_gflops", "max_tensor_mb")


@dataclass(frozen=True)
class Range:
    """Whole numbers, drawn evenly on a log scale and rounded to a multiple."""

    low: int
    high: int
    multiple: int = 1


Choices = tuple[Any, ...] | Range


@dataclass(frozen=True)
class Section:
    """One [[jobs]] table. Without `samples` it stands for every combination of its lists."""

    model: tuple[str, ...]
    method: Method
    line: int  # of its `model`
    settings: Mapping[str, Choices] = field(default_factory=dict)
    parameters: Mapping[str, Choices] = field(default_factory=dict)
    shapes_from: tuple[str, ...] = ()
    neighbours: tuple[str, ...] = ()  # the kinds that loads run beside; by default all
    samples: int | None = None
    device: str | None = None  # the only kind, or the only FPGA, that it runs on
    max_gflops: float | None = None
    max_tensor_mb: float | None = None


@dataclass(frozen=True)
class Campaign:
    """A checked campaign file: its sets of jobs, and the limits on running them."""

    path: Path
    name: str
    jobs: tuple[Section, ...]
    device: str = "auto"
    seed: int = 0
    threads: int | None = None
    budget_s: float | None = None
    timeout_s: float | None = None
    memory_gib: float | None = None
    max_written_mb: float | None = None
    repeat_share: float = 0.05

    @property
    def job_timeout_s(self) -> float:
        """A job's limit. Synthesis has a long one, since its tools' processor time is limited already."""
        usual_s = 4 * max(section.method.tool_cpu_s for section in self.jobs) if is_fpga(self.device) else 120
        return self.timeout_s or usual_s


def read_campaign(name_or_file: str) -> Campaign:
    """Read a shipped campaign by its name, or a user's by its path."""
    shipped = {path.stem: path for path in sorted(content_folder("collectors").glob("*.toml"))}
    path = shipped.get(name_or_file, Path(name_or_file))
    try:
        table, text = read_toml(path, MAX_BYTES, is_shipped=name_or_file in shipped)
    except OSError as error:
        hint = did_you_mean(name_or_file, shipped) or f" Give a TOML file, or one of: {', '.join(shipped)}."
        raise ForerunError(f"Cannot read the campaign {path}: {error.strerror}.{hint}") from error
    except ValueError as error:
        raise ForerunError(f"{path} is not valid TOML: {error}. Text goes in straight quotes.") from error
    return _Reader(path, text).campaign(table)


class _Reader:
    def __init__(self, path: Path, text: str) -> None:
        self._path = path
        self._lines = text.split("\n")
        header = re.compile(r"""\s*\[\[\s*["']?jobs["']?\s*\]\]""")
        self._starts = [number for number, line in enumerate(self._lines) if header.match(line)]

    def campaign(self, table: dict[str, Any]) -> Campaign:
        keys = (*(item.name for item in fields(Campaign) if item.name != "path"), *_METHOD_KEYS)
        values = self._scalars({key: value for key, value in table.items() if key != "jobs"}, keys, 0)
        method = {key: values.pop(key) for key in _METHOD_KEYS if key in values}
        with self._at("jobs", 0):
            sections = table.get("jobs")
            if not isinstance(sections, list) or not sections or not all(isinstance(s, dict) for s in sections):
                raise ForerunError('a campaign needs jobs. Add [[jobs]], and under it model = "timm:resnet18".')
        starts = self._starts if len(self._starts) == len(sections) else [0] * len(sections)
        jobs = tuple(self._section(given, method, start) for given, start in zip(sections, starts, strict=True))
        values.setdefault("name", self._path.stem)
        return Campaign(self._path, jobs=jobs, **values)

    def _section(self, table: dict[str, Any], method: dict[str, Any], start: int) -> Section:
        lists = ("model", "shapes_from", "neighbours", "parameters", *_SETTINGS)
        keys = (*_SECTION_KEYS, *_SETTINGS, *_METHOD_KEYS)
        values = self._scalars({key: value for key, value in table.items() if key not in lists}, keys, start)
        method = method | {key: values.pop(key) for key in _METHOD_KEYS if key in values}
        for key in ("model", "shapes_from", "neighbours"):
            with self._at(key, start):
                values[key] = _texts(key, table[key]) if key in table else ()
        with self._at("model", start):
            if not values["model"]:
                raise ForerunError('these jobs have no model. Add one, like model = "timm:resnet18".')
            if values["neighbours"] or any(scenario.is_scenario(model) for model in values["model"]):
                scenario.check_section(values["model"], values["neighbours"], set(table))
                values["device"] = "cpu"
        settings = {}
        for key in (key for key in _SETTINGS if key in table):
            with self._at(key, start):
                settings[key] = _choices(key, table[key], SETTING_SPECS[key].type.cell_type is int, "samples" in table)
                allowing = {"mode": "generate"} if key == "new_tokens" else {"mode": "train", "lora_rank": 1}
                for choice in _ends(settings[key]):
                    Settings.parse({"mode": choice} if key == "mode" else allowing | {key: choice})
        self._check_together(settings, values["model"], start)
        parameters = self._parameters(table, values["model"], start)
        return Section(
            method=Method(**method),
            line=self._find_line("model", start),
            settings=settings,
            parameters=parameters,
            **values,
        )

    def _check_together(self, settings: dict[str, Choices], models: tuple[str, ...], start: int) -> None:
        modes = {mode.strip().lower() for mode in _ends(settings.get("mode", ()))}
        faults = {}
        if "train" not in modes and True in _ends(settings.get("checkpointing", ())):
            faults["checkpointing"] = 'needs mode = "train"'
        if "generate" not in modes:
            faults["new_tokens"] = 'needs mode = "generate"'
        front_ends = [front_end_for(model) for model in models]
        if any(each.is_kernel for each in front_ends):
            faults |= dict.fromkeys(("input", "seq"), "does not apply to a kernel")
            if modes - {"infer"}:
                faults["mode"] = "does not apply to a kernel"
        elif not all(each.takes_seq for each in front_ends):
            faults["seq"] = "only applies to Hugging Face models"
        for key, fault in faults.items():
            if key in settings:
                with self._at(key, start):
                    raise ForerunError(f"{key} {fault}. Change it, or leave it out.")

    def _parameters(self, table: dict[str, Any], models: tuple[str, ...], start: int) -> dict[str, Choices]:
        for key in (key for key in ("parameters", "shapes_from", "max_gflops", "max_tensor_mb") if key in table):
            with self._at("model" if key == "parameters" else key, start):
                allowed = [kind for kind in registry.PARAMETERS if key == "parameters" or _is_sized(kind)]
                if other := next((model for model in models if model not in allowed), None):
                    raise ForerunError(f"{key} does not apply to {other}.{did_you_mean(other, allowed, 0.75)}")
        with self._at("parameters", start):
            if not isinstance(given := table.get("parameters", {}), dict):
                raise ForerunError("parameters must be a table, like parameters = {m = 64, n = 64, k = 64}.")
        parameters = {}
        for key, value in given.items():
            with self._at(key, start):
                parameters[key] = _choices(key, value, True, "samples" in table)
                for model in models:
                    for choice in _ends(parameters[key]):
                        registry.check_parameter(model, key, choice)
        return parameters

    def _scalars(self, table: dict[str, Any], keys: tuple[str, ...], start: int) -> dict[str, Any]:
        for key, value in table.items():
            with self._at(key, start):
                _check_key(key, keys)
                check_value(key, value)
        return table

    @contextmanager
    def _at(self, key: str, start: int) -> Iterator[None]:
        """Put the key's line before any error."""
        try:
            yield
        except ForerunError as error:
            raise ForerunError(f"{self._path}, line {self._find_line(key, start)}: {error}") from None

    def _find_line(self, key: str, start: int) -> int:
        """TOML parsers do not keep it, so it is looked for in the text, from the table's header on."""
        pattern = re.compile(rf"""^[^#]*?(^|[\s{{,.\["']){re.escape(key)}["']?\s*[=.\]]""")
        return 1 + next((n for n in range(start, len(self._lines)) if pattern.match(self._lines[n])), start)


def _is_sized(kind: str) -> bool:
    """Whether its parameters alone give its work and its tensors' sizes."""
    front_end = front_end_for(kind)
    return front_end.is_kernel or front_end.is_program


def _check_key(key: str, known: tuple[str, ...]) -> None:
    try:
        check_keys([key], known)
    except UnknownKeyError:
        if "model" in known and key in _NUMBERS:
            raise ForerunError(f"{key} is for the whole campaign. Move it above the first [[jobs]].") from None
        if key in (*_SETTINGS, *_SECTION_KEYS):
            raise ForerunError(f"{key} is for one set of jobs. Move it under a [[jobs]] line.") from None
        hint = did_you_mean(key, known) or f" The keys here are {', '.join(known)}."
        raise ForerunError(f"there is no key {key!r}.{hint}") from None


def check_value(key: str, value: Any) -> None:
    """Check one of a campaign's plain values, whether from its file or from a flag."""
    if key in _NUMBERS:
        try:
            convert(_NUMBERS[key], value, key)
        except WrongValueError as error:
            _, bounds = get_args(_NUMBERS[key])
            span = f"from {bounds.low:,.10g} to {bounds.high:,.10g}"
            raise ForerunError(f"{key} is {value!r}. Give {error.wanted} {span}.") from None
    elif key in ("profile", "peak_memory", "route"):
        if not isinstance(value, bool):
            raise ForerunError(f"{key} is {value!r}. Write true or false, without quotes.")
    elif key == "cache":
        if value not in ("warm", "cold"):
            raise ForerunError(f"{key} is {value!r}. Choose warm or cold.")
    elif key == "device":
        if value not in OWN_DEVICES and not (isinstance(value, str) and is_fpga(value)):
            raise ForerunError(f"{key} is {value!r}. Choose {join_or(OWN_DEVICES)}, or an FPGA.")
    elif not isinstance(value, str) or not value.strip():
        raise ForerunError(f"{key} is {value!r}. Give text in quotes.")


def _texts(key: str, value: Any) -> tuple[str, ...]:
    texts = value if isinstance(value, list) else [value]
    if not all(isinstance(text, str) for text in texts):
        raise ForerunError(f"{key} is {value!r}. Give a model's name in quotes, or a list of them.")
    return tuple(text.strip() for text in texts)


def _choices(key: str, value: Any, is_number: bool, is_sampled: bool) -> Choices:
    if not isinstance(value, dict):
        if value == []:
            raise ForerunError(f"{key} is an empty list. Give it a value, or leave it out.")
        return tuple(value) if isinstance(value, list) else (value,)
    is_range = {"low", "high"} <= value.keys() <= {"low", "high", "multiple"}
    whole = all(type(number) is int and number > 0 for number in value.values())
    if not (is_number and is_range and whole and value["low"] <= value["high"]):
        raise ForerunError(
            f"{key} is {value!r}. Give a value, a list, or a range like {{low = 8, high = 512, multiple = 8}}."
        )
    multiple = value.get("multiple", 1)
    if value["high"] // multiple * multiple < value["low"]:
        raise ForerunError(f"{key} has no multiple of {value['multiple']} in its range. Widen it.")
    if not is_sampled:
        raise ForerunError(f"{key} is a range, so these jobs need a count to draw. Add samples = 100.")
    return Range(**value)


def _ends(choices: Choices) -> tuple[Any, ...]:
    return (choices.low, choices.high) if isinstance(choices, Range) else choices
