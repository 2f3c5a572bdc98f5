"""What a block's cost depends on, of its weights: a few counts, so that a graph need not hold the weights."""

from typing import Any, NamedTuple

import numpy as np

from forerun.workloads.circuit.design import Block, Integers, bits_for
from forerun.workloads.circuit.liveness import Live
from forerun.workloads.circuit.network import PRODUCTS
from forerun.workloads.circuit.schedule import LONGEST_IN_LUTS

_ONES = np.array([number.bit_count() for number in range(256)], np.uint8)
_HASH = np.random.RandomState(0).randint(1, 2**62, LONGEST_IN_LUTS, np.int64) | 1


class Census(NamedTuple):
    """Of one position, and only of what synthesis keeps."""

    inputs: int = 0  # that some weight reads
    outputs: int = 0
    positions: int = 0
    sum_bits: int = 0  # over all outputs
    result_bits: int = 0  # the same, without copies of the sign
    biases: int = 0  # that are not zero
    # As constants.
    weights: int = 0  # that are not zero
    digits: int = 0  # signed powers of two that they add up from
    weight_bits: int = 0  # of their magnitudes
    products: tuple[int, ...] = ()  # distinct pairs of an input and a weight, by its digits: one, two, three, more
    # Folded.
    lanes: int = 0
    units: int = 0
    terms: int = 0  # of all units' sums
    multipliers: tuple[int, ...] = ()  # distinct ones, by the width of their weights
    table_bits: int = 0  # of a word of weights
    table_columns: int = 0  # distinct bits of it that vary
    bias_bits: int = 0
    bias_columns: int = 0


def census_of(block: Block, live: Live, is_folded: bool) -> Census:
    low, high = (np.broadcast_to(end, live.outputs.shape)[live.outputs] for end in block.sum_limits)
    sum_bits = bits_for(low, high)
    result_bits = np.clip(sum_bits - block.dropped_bits, 1, block.result.width + min(0, block.dropped_bits))
    if is_folded and len(sum_bits):
        result_bits[:] = result_bits.max()
    counts: dict[str, Any] = {"inputs": live.inputs.sum(), "outputs": live.outputs.sum(), "positions": live.positions}
    counts |= {"sum_bits": sum_bits.sum(), "result_bits": result_bits.sum()}
    counts["biases"] = np.count_nonzero(block.bias[live.outputs])
    if block.weights is not None and block.kind in PRODUCTS:
        is_live = np.tile(live.inputs, block.window.taps)[:, None] & live.outputs
        counts |= _as_constants(block.weights * is_live) | (_folded(block, live) if is_folded else {})
    elif block.weights is not None:
        counts |= _as_constants((block.weights * live.outputs)[:, None])
    counts = {name: tuple(n.tolist()) if np.ndim(n) else int(n) for name, n in counts.items()}
    return Census(**counts)


def digits_of(magnitudes: Integers) -> Integers:
    """In canonical signed-digit form."""
    marks = np.ascontiguousarray((magnitudes + (magnitudes >> 1)) ^ (magnitudes >> 1))
    found: Integers = _ONES[marks[..., None].view(np.uint8)].sum(-1, np.int64)
    return found


def _as_constants(weights: Integers) -> dict[str, Any]:
    rows, columns = np.nonzero(weights)
    magnitudes = np.abs(weights[rows, columns])
    digits = digits_of(magnitudes)
    distinct = np.unique(rows * _HASH[0] + weights[rows, columns], return_index=True)[1]
    return {
        "inputs": weights.any(1).sum(),
        "weights": len(magnitudes),
        "digits": digits.sum(),
        "weight_bits": bits_for(0, magnitudes).sum(),
        "products": np.bincount(digits[distinct].clip(max=4), minlength=5)[1:],
    }


def _folded(block: Block, live: Live) -> dict[str, Any]:
    assert block.weights is not None
    folding = block.folding
    by_step, biases = folding.by_step(block.weights), block.bias.reshape(folding.output_steps, folding.units)
    units = live.outputs.reshape(folding.output_steps, folding.units).any(0)
    is_stored = by_step.any(0)
    is_used = is_stored & np.reshape(units, (-1, 1))
    sequences, lanes = by_step[:, is_used], np.nonzero(is_used)[1]
    keys = np.resize(_HASH, len(sequences)) @ sequences + lanes * (_HASH[-1] >> 7)
    distinct = sequences[:, np.unique(keys, return_index=True)[1]]
    any_bits = np.bitwise_or.reduce(distinct, 0)
    least, most = (end // (any_bits & -any_bits) for end in (distinct.min(0), distinct.max(0)))  # less low zeros
    is_a_shift = (least == most) & (np.abs(most) == 1)
    # A product of two unsigned numbers needs neither one's sign.
    widths = bits_for(least.clip(max=-1), most) - 2 * (least >= 0) * (not block.operands[0].signed)
    return {
        "lanes": is_used.any(0).sum(),
        "units": units.sum(),
        "terms": is_used.sum(),
        "multipliers": np.bincount(widths[~is_a_shift]),
        "table_bits": _width(by_step) * is_stored.sum(),
        "table_columns": _columns(sequences),
        "bias_bits": _width(biases) * folding.units,
        "bias_columns": _columns(biases[:, units]),
    }


def _width(numbers: Integers) -> int:
    return int(bits_for(numbers.min(initial=-1), numbers.max(initial=0)))


def _columns(rows: Integers) -> int:
    if len(rows) > LONGEST_IN_LUTS:
        return 0
    places = np.uint64(1) << np.arange(len(rows), dtype=np.uint64)
    patterns = [places @ (rows >> bit & 1).astype(np.uint64) for bit in range(_width(rows))]
    return len(np.setdiff1d(patterns, np.array([0, places.sum()], np.uint64)))
