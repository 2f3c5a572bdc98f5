"""The types of settings' values: how each is checked, and how the command line, a table and JSON hold it.

`forerun --help` imports this module, so it imports nothing slow.
"""

import numbers
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from decimal import Decimal
from typing import Any

from forerun.errors import ForerunError, join_or
from forerun.workloads.core.fixed_point import Fixed
from forerun.workloads.core.input_spec import InputSpec, parse_input_specs
from forerun.workloads.core.llvm_targets import checked_target
from forerun.workloads.core.request_trace import RequestTrace
from forerun.workloads.core.runtimes import ENGINES, RUNTIMES
from forerun.workloads.core.trace_rows import LENGTH_COLUMNS, trace_from_value

MAX_COUNT = 2**24
MAX_LISTED_REQUESTS = 4096
_LOWEST_CLOCK_MHZ = 100  # as in a device file
_LONGEST_NAME = 200
_MAX_LARGE_COUNT = 10**15  # a thousand trillion tokens, which JSON's numbers still hold exactly
_MULTIPLES = {"": 1, "k": 10**3, "m": 10**6, "b": 10**9, "g": 10**9, "t": 10**12}


class ValueType(ABC):
    """The values that a setting takes."""

    cell_type: type = str  # what a table's cell, or a form's field, is read as
    flag_type: Any = str  # what the command line hands to `parse`
    metavar = "NAME"  # the form of a value, in `--help`
    takes_list = False  # of values, as well as one

    @abstractmethod
    def parse(self, flag: str, value: Any) -> Any:
        """Return what a user gave for the setting with this flag as `Settings` holds it, or raise a `ForerunError`."""

    def json_schema(self) -> dict[str, Any]:
        """Describe one value, for the service's OpenAPI description."""
        return {"type": "string"}


class Flag(ValueType):
    """True or False. On the command line, it takes no value."""

    cell_type = bool
    flag_type = bool

    def parse(self, flag: str, value: Any) -> bool:
        if not isinstance(value, bool):
            name = flag.removeprefix("--").replace("-", "_")  # as in Python, since the flag itself takes no value
            raise ForerunError(f"{name} is {value!r}. Give True or False.")
        return value

    def json_schema(self) -> dict[str, Any]:
        return {"type": "boolean"}


class Count(ValueType):
    """A whole number from 1 up, or one of those in `among`."""

    cell_type = int
    flag_type: Any = int
    metavar = "N"

    def __init__(self, among: tuple[int, ...] = ()) -> None:
        self._among = among

    def parse(self, flag: str, value: Any) -> Any:
        is_whole = isinstance(value, numbers.Integral) or (isinstance(value, float) and value.is_integer())
        if isinstance(value, bool) or not is_whole or not 1 <= int(value) <= MAX_COUNT:
            raise ForerunError(f"{flag} is {value!r:.60}. Give a whole number from 1 to {MAX_COUNT:,}.")
        if self._among and int(value) not in self._among:
            choices = join_or(map(str, self._among))
            raise ForerunError(f"{flag} {value} is not supported. Choose {choices}, or leave it out.")
        return int(value)

    def json_schema(self) -> dict[str, Any]:
        return {"type": "integer", "minimum": 1, "maximum": MAX_COUNT}


class ClockRate(Count):
    """A GPU's clock, in MHz."""

    def parse(self, flag: str, value: Any) -> int:
        clock_mhz: int = super().parse(flag, value)
        if clock_mhz < _LOWEST_CLOCK_MHZ:
            raise ForerunError(
                f"{flag} is {value}, and no GPU runs under {_LOWEST_CLOCK_MHZ}. Give it in MHz, like 1410."
            )
        return clock_mhz


class Lengths(Count):
    """A count of tokens or, in a generation, one for each request."""

    flag_type = str
    metavar = "N[,N]"
    takes_list = True

    def parse(self, flag: str, value: Any) -> Any:
        if isinstance(value, str):
            text = value.strip()
            refuse_thousands(flag, text)
            parts = re.split(r"\s*[,;]\s*|\s+", text.strip("[]() "))
            value = [int(part) if re.fullmatch("-?[0-9]{1,18}", part) else part for part in parts]
        if hasattr(value, "tolist"):
            value = value.tolist()
        if not isinstance(value, list | tuple):
            value = [value]
        if not 1 <= len(value) <= MAX_LISTED_REQUESTS:
            raise ForerunError(f"{flag} lists {len(value):,} lengths. Give from 1 to {MAX_LISTED_REQUESTS:,}.")
        parse_count = super().parse
        counts = tuple(parse_count(flag, each) for each in value)
        return counts if len(counts) > 1 else counts[0]


def refuse_thousands(flag: str, text: str) -> None:
    """Refuse a list of lengths that could as well be one number, like 8,192 or 1,500."""
    if re.fullmatch(r"[0-9]{1,3}(,[0-9]{3}){1,2}", text):
        number = int(text.replace(",", ""))
        is_round = not number % 1024 or (number < 100_000 and not number % 100)
        if ",0" in text or is_round:
            raise ForerunError(f"{flag} {text} may be one number or a list. Write {number}, or put ; between lengths.")


class LargeCount(ValueType):
    """A whole number, which may be written as 1.5B, 1e9 or 1,000,000."""

    metavar = "N"

    def parse(self, flag: str, value: Any) -> int:
        text = "" if isinstance(value, bool) else _folded(value)[:_LONGEST_NAME]
        if re.fullmatch(r"[0-9]{1,3}([,_][0-9]{3})+", text):
            text = re.sub("[,_]", "", text)
        match = re.fullmatch(r"((?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:e\+?[0-9]{1,2})?) ?([kmbgt]?)", text)
        count = Decimal(match[1]) * _MULTIPLES[match[2]] if match else Decimal(0)
        if not 1 <= count <= _MAX_LARGE_COUNT or count % 1:
            raise ForerunError(
                f"{flag} is {value!r:.60}. Give a whole number from 1 to 1000T, like 50000, 1.5B or 1e9."
            )
        return int(count)

    def json_schema(self) -> dict[str, Any]:
        return {"type": ["integer", "string"]}


class _BoundedNumber(ValueType):
    """A number from `least` to `most`. A refusal ends with `remedy`."""

    cell_type = float
    flag_type = float
    least: float
    most: float
    remedy: str

    def parse(self, flag: str, value: Any) -> float:
        is_number = isinstance(value, numbers.Real) and not isinstance(value, bool)
        if not is_number or not self.least <= float(value) <= self.most:
            raise ForerunError(f"{flag} is {value!r:.60}. {self.remedy}")
        return float(value)

    def json_schema(self) -> dict[str, Any]:
        return {"type": "number", "minimum": self.least, "maximum": self.most}


class Bandwidth(_BoundedNumber):
    """A link's rate, in GB/s."""

    metavar = "X"
    least, most = 0.001, 100_000
    remedy = f"Give GB/s from {least} to {most:,}: 400 Gbit/s is 50."


class Rate(_BoundedNumber):
    """Requests a second."""

    metavar = "R"
    least, most = 1e-6, 1_000_000
    remedy = f"Give requests a second from {least:f} to {most:,}, like 2.5."


class Trace(ValueType):
    """Requests with their arrival times. It takes no path, so that no table's cell or HTTP request can open a file."""

    metavar = "FILE"

    def parse(self, flag: str, value: Any) -> RequestTrace:
        try:
            return value if isinstance(value, RequestTrace) else trace_from_value(value)
        except ForerunError as error:
            raise ForerunError(f"Cannot read {flag}: {error}") from error

    def json_schema(self) -> dict[str, Any]:
        cells = {"arrival_s": {"type": "number"}} | dict.fromkeys(LENGTH_COLUMNS, Count().json_schema())
        row = {"type": "object", "properties": cells, "required": list(cells)}
        lists = {name: {"type": "array", "items": cell} for name, cell in cells.items()}
        return {"anyOf": [{"type": "array", "items": row, "minItems": 1}, row | {"properties": lists}]}


class Share(ValueType):
    """A number above 0, and at most 1."""

    cell_type = float
    flag_type = float
    metavar = "X"

    def parse(self, flag: str, value: Any) -> float:
        if isinstance(value, bool) or not isinstance(value, numbers.Real) or not 0 < float(value) <= 1:
            raise ForerunError(f"{flag} is {value!r:.60}. Give a share above 0 and at most 1, like 0.9.")
        return float(value)

    def json_schema(self) -> dict[str, Any]:
        return {"type": "number", "exclusiveMinimum": 0, "maximum": 1}


class Choice(ValueType):
    """One of a few names, in any case, and with or without `prefix`. `synonyms` are other names for them."""

    def __init__(self, *choices: str, prefix: str = "", synonyms: Mapping[str, str] | None = None) -> None:
        self._choices = choices
        self._synonyms = synonyms or {}
        self._prefix = prefix

    @property
    def choices(self) -> tuple[str, ...]:
        """The names, in the order that a message lists them."""
        return self._choices

    def parse(self, flag: str, value: Any) -> str:
        choice = _folded(value).removeprefix(self._prefix)
        choice = self._synonyms.get(choice, choice)
        if choice not in self.choices:
            raise ForerunError(f"{flag} {value} is not supported. {self._remedy(choice)}")
        return choice

    def json_schema(self) -> dict[str, Any]:
        return {"enum": list(self.choices)}

    def _remedy(self, refused: str) -> str:
        return f"Choose {join_or(self.choices)}."


class RuntimeName(Choice):
    """The name of any runtime that is in the registry when the value is read."""

    @property
    def choices(self) -> tuple[str, ...]:
        return tuple(RUNTIMES)

    def parse(self, flag: str, value: Any) -> str:
        choice = _folded(value)
        if choice in ENGINES:
            raise ForerunError(f"{choice} is a stack. Use --runtime serving, and --stack {choice}.")
        return super().parse(flag, value)


class Precision(Choice):
    """One of the named precisions, or a fixed-point type."""

    def parse(self, flag: str, value: Any) -> str:
        choice = _folded(value)
        if "<" in choice:
            return str(Fixed.parse(choice))
        return super().parse(flag, value)

    def json_schema(self) -> dict[str, Any]:
        return {"type": "string"}

    def _remedy(self, refused: str) -> str:
        remedy = f"Choose {join_or(self.choices)}, or on an FPGA a type like fixed<8,3>."
        if narrow := re.fullmatch("(?:int|w)([48])(?:a16)?", refused):
            remedy += f" To generate with narrow weights, use --weight-bits {narrow[1]}."
        return remedy


class Inputs(ValueType):
    """One sample's shape for each of a model's inputs."""

    flag_type = list[str]
    takes_list = True

    def parse(self, flag: str, value: Any) -> tuple[InputSpec, ...]:
        return parse_input_specs(value)


class Names(ValueType):
    """A set of names, held in order with commas between them. An empty one is None."""

    def parse(self, flag: str, value: Any) -> str | None:
        if not isinstance(value, list | tuple | set):
            value = re.split(r"[\s,;]+", str(value))
        names = {str(each) for each in value} - {""}
        return ",".join(sorted(names)) or None


class Text(ValueType):
    """Text that a function checks, and returns in its one spelling."""

    def __init__(self, check: Callable[[Any], str]) -> None:
        self._check = check

    def parse(self, flag: str, value: Any) -> str:
        return self._check(value)


class ProcessorName(ValueType):
    """LLVM's name for a processor, or "host"."""

    def parse(self, flag: str, value: Any) -> str:
        return checked_target(_folded(value).replace("_", "-"))


class SpeedOrName(ValueType):
    """A processor's name or its speed. Both are held as text, so that a column of them has one type."""

    def parse(self, flag: str, value: Any) -> str:
        is_number = isinstance(value, numbers.Real) and not isinstance(value, bool)
        text = " ".join(str(value).split()) if is_number or isinstance(value, str) else ""
        if not 0 < len(text) <= _LONGEST_NAME:
            raise ForerunError(f"{flag} is {value!r:.60}. Give a processor's name, or a speed like 1.5.")
        try:
            return f"{float(text):g}"  # so that 2, 2.0 and "2" are one question
        except ValueError:
            return text

    def json_schema(self) -> dict[str, Any]:
        return {"type": ["string", "number"]}


def _folded(value: Any) -> str:
    return str(value).strip().lower()
