"""Read numbers written with either decimal mark, without guessing what 1.024 means."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from decimal import Decimal

from forerun.data.tables.cells import show
from forerun.errors import ForerunError

_MAX_LENGTH = 400  # room for any float written out in full
# Full-width forms, hard spaces and the true minus. NFKC would also turn a superscript power into a digit.
_ASCII = {code + 0xFEE0: code for code in range(0x21, 0x7F)} | str.maketrans("\u00a0\u202f\u2212", "  -")


def _pattern(mark: str, thousands: str) -> re.Pattern[str]:
    grouped = rf"[1-9]\d{{0,2}}(?P<gap>[{thousands} '\u2019])\d{{3}}(?:(?P=gap)\d{{3}})*"
    return re.compile(rf"[+-]?(?:(?:{grouped}|\d+)(?:[{mark}]\d*)?|[{mark}]\d+)(?:[eE][+-]?\d{{1,4}})?")


_PATTERNS = {".": _pattern(".", ","), ",": _pattern(",", ".")}
is_plain = re.compile(r"[0-9]{1,30}(?:\.[0-9]{0,30})?(?:[eE][+-]?[0-9]{1,2})?").fullmatch  # as programs write numbers


def _readings(text: str) -> dict[str, Decimal]:
    """Return what `text` means under each decimal mark that can explain it."""
    if len(text) > _MAX_LENGTH:
        return {}
    readings = {}
    for mark, pattern in _PATTERNS.items():
        if match := pattern.fullmatch(text):
            digits = text.replace(match["gap"], "") if match["gap"] else text
            readings[mark] = Decimal(digits.replace(mark, "."))
    if "e" in text.lower() and len(readings) == 2:  # nobody groups thousands before an exponent
        readings.pop("." if "," in text else "," if "." in text else "", None)
    return readings


def _plain(text: str) -> str:
    return text.strip().translate(_ASCII)


@dataclass(frozen=True)
class NumberStyle:
    """A file's decimal mark."""

    mark: str | None = "."  # None where the file uses both
    proven: bool = False  # shown by a cell such as 0,5, and not merely usual for the format

    @classmethod
    def detect(cls, values: Iterable[object], usual_mark: str) -> "NumberStyle":
        marks: set[str] = set()
        for value in values:
            if isinstance(value, str) and ("." in value or "," in value) and not ("." in marks and is_plain(value)):
                readings = _readings(_plain(value))
                if len(readings) == 1:
                    marks.update(readings)
        if len(marks) == 2:
            return cls(None)
        return cls(marks.pop(), proven=True) if marks else cls(usual_mark)

    def read(self, value: object, *, whole: bool) -> Decimal | None:
        """Return the finite number that `value` holds, or None."""
        if isinstance(value, int | float | Decimal) and not isinstance(value, bool):
            number = Decimal(value)
            return number if number.is_finite() else None
        if not isinstance(value, str):
            return None
        text = _plain(value)
        readings = _readings(text)
        if len(set(readings.values())) < 2:
            return next(iter(readings.values()), None)
        # Habit alone is enough to read 3.142 as a fraction, but not to read 1.000 as a count of one.
        if self.mark and (self.proven or (self.mark in text and not whole)):
            return readings[self.mark]
        fraction, thousands = sorted(readings.values(), key=abs)
        raise ForerunError(
            f"{show(value)} is ambiguous in this file. Write {thousands} if the mark separates thousands, "
            f"or {fraction}0 if it is a decimal mark."
        )
