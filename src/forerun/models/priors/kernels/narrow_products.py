"""Products in int8 and fp4, for which a device's description has no peak."""

import math
import re

from forerun.workloads.core.weight_formats import FP8_DTYPE, NVFP4
from forerun.workloads.formulas import Call

# A graph's own note names the nearest peak that a description has. Its words are part of the graph's hash.
_NOTE = re.compile(
    r"timed at the card's (16-bit|fp8) peak, since its description has none for (int8|fp4), and may be faster"
)


def rate_multiple(call: Call) -> int:
    """Return how many times faster a product's arithmetic is than the peak that its operands' type stands for.

    Tensor cores double their rate as operands halve. Graphs have int8 operands only on cards without fp8, and stand
    fp8 in for fp4, which the size of NVFP4's packed weights gives away.
    """
    if call.kind != "_engine_mm":
        return 1
    rows, weights = call.inputs[:2]
    inputs = rows.shape[-1]
    is_nvfp4 = rows.dtype == FP8_DTYPE and weights.shape[-1] == math.ceil(inputs * NVFP4.bits_per_weight(inputs) / 8)
    return 2 if is_nvfp4 or rows.dtype == "int8" else 1


def as_timed(assumption: str) -> str:
    """Return a graph's assumption, with any note on such products saying how the prior times them."""
    note = _NOTE.search(assumption)
    if note is None or note.groups() == ("fp8", "int8"):  # those two are equally fast
        return assumption
    only = ", if their weights are NVFP4" if note[2] == "fp4" else ""
    return assumption.replace(note[0], f"timed at twice the card's {note[1]} peak{only}")
