"""What Yosys makes of each block that `collectors.fpga` generates, piece by piece.

Flip-flops, hard blocks and cycles are counted. The factors on LUTs were fitted to 250 training designs.
"""

import math
from collections import Counter
from collections.abc import Sequence

from forerun.models.fpga.blocks import FABRICS, Fabric, dsp_blocks, parts, ram_blocks, ram_luts
from forerun.workloads.circuit import schedule
from forerun.workloads.circuit.network import INPUT, POOLS, PRODUCTS
from forerun.workloads.circuit.summary import Summary

Amounts = Counter[str]  # by cost, and by the pieces of LUTs that start with "lut_"


def amounts_of(blocks: Sequence[Summary], architecture: str) -> list[Amounts]:
    io, slots = blocks[0].io, schedule.slots_of(blocks, blocks[0].io)
    found, waits_once = [], schedule.waits_in_one_register(slots, blocks)
    for block in blocks:
        found.append(amounts := _block(block, architecture))
        if block.kind == "add" and not schedule.buffers(block, io):
            early, late = sorted(block.sources, key=lambda source: slots[source].last)
            wait = slots[late].last - slots[early].last
            bits = blocks[early].census.result_bits if early != INPUT else block.census.outputs * block.operand.width
            # A folded layer that reads the same values holds them already.
            is_held = any(other.sources == (early,) and other.is_folded for other in blocks)
            amounts["ff"] += bits * _copies(block) * (min(not is_held, wait) if waits_once else wait)

    place = len(blocks) - 1
    while place != INPUT:  # along the longest path
        source = max(blocks[place].sources, key=lambda source: slots[source].last)
        found[place]["cycles"] = slots[place].last - (slots[source].last if source != INPUT else 0)
        place = source
    intervals = schedule.interval_of(slots, blocks)
    slowest = found[max(0, max(intervals, key=intervals.__getitem__))]
    slowest["interval_cycles"] = max(intervals.values())
    _count(slowest, slowest["interval_cycles"])
    if architecture == "ecp5":
        delays_ns = list(map(_delay_ns, blocks))
        found[delays_ns.index(max(delays_ns))]["fmax_mhz"] = 1e3 / max(delays_ns)  # type: ignore[assignment]
    for amounts in found:
        amounts["lut"] = sum(luts for piece, luts in amounts.items() if piece.startswith("lut_"))
    return found


def _copies(block: Summary) -> int:
    return block.census.positions if block.io == "parallel" else 1


def _add(amounts: Amounts, **more: float) -> None:
    amounts.update(more)


def _count(amounts: Amounts, *counts: int) -> None:
    bits = sum((count - 1).bit_length() for count in counts)
    _add(amounts, ff=bits, lut_control=bits + sum(count > 2 for count in counts))


def _block(block: Summary, architecture: str) -> Amounts:
    amounts, census, taps = Amounts(), block.census, block.window.taps
    if schedule.buffers(block, block.io):
        _frame(amounts, block, FABRICS[architecture])
    if block.io == "stream" and taps > 1:
        _count(amounts, taps)
        _add(amounts, ff=not block.is_folded)
        if block.kind in POOLS:
            bits = census.outputs * (block.operand.width + (taps - 1).bit_length() * (block.kind == "avg_pool"))
            _add(amounts, ff=bits, lut_pool=bits * (0.95 if block.kind == "max_pool" else 0.5))
    if block.kind in PRODUCTS and (block.is_folded or (block.io == "stream" and taps > 1)):
        held = block.fan_in if taps > 1 else census.lanes * block.folding.input_steps
        _add(amounts, ff=held * block.operand.width)
    if block.is_folded:
        _folded(amounts, block, architecture)
    else:
        _unrolled(amounts, block)
    return amounts


def adders_of(block: Summary) -> tuple[float, float]:
    """How many alkaid leaves for one position, and their mean width. Fitted to its results on random matrices."""
    census = block.census
    plain, bits = max(0, census.digits - census.outputs), block.operand.width
    if not plain:
        return 0, bits
    digits, span = census.digits / census.weights, census.weight_bits / census.weights
    kept = 1.0
    if block.kind in PRODUCTS:
        across, down = census.digits / census.inputs, census.digits / census.outputs
        density = across / (census.outputs * (span + 1))
        kept /= 1 + 0.032 * math.log1p(2.5 * across) * math.log1p(50 * down) ** 0.94 * density**0.18
    return plain * kept, max(1.0, bits + 2 + 0.39 * span + 0.47 * digits - 3.5 * kept)


def real_share(block: Summary) -> float:
    """Of the taps, those outside the padding. A stream multiplies its zeros too."""
    is_cut = block.io == "parallel" and any(block.window.padding)
    return float((block.window.pixels_read(block.before) >= 0).mean()) if is_cut else 1.0


def _unrolled(amounts: Amounts, block: Summary) -> None:
    census, copies, bits = block.census, _copies(block), block.operand.width
    count, width = adders_of(block)
    wrapped = max(0, census.sum_bits - census.outputs * (block.dropped_bits + block.result.width)) * (
        not block.has_relu
    )
    adders = count * (0.93 * width + 1.2) * real_share(block)
    _add(amounts, ff=1 + copies * census.result_bits, lut_result=copies * 0.7 * census.result_bits)
    _add(amounts, lut_adders=copies * max(adders / 2, adders - 2 * wrapped))  # bits that wrap away are never made
    if block.kind == "add":
        _add(amounts, lut_adders=copies * 0.3 * census.sum_bits)
    elif block.kind in POOLS and block.io == "parallel":
        joins = copies * census.outputs * (block.window.taps * real_share(block) - 1)
        _add(amounts, lut_pool=1.45 * joins * (bits + (block.kind == "avg_pool")))


def _folded(amounts: Amounts, block: Summary, architecture: str) -> None:
    census, folding, fabric = block.census, block.folding, FABRICS[architecture]
    several = folding.output_steps > 1
    _count(amounts, folding.input_steps, folding.output_steps, block.reuse if several else 1)
    _add(amounts, ff=5 + 2 * several, lut_control=4)
    lane_bits, choices = census.lanes * block.operand.width, 3 if fabric.lut_inputs == 6 else 1.3
    _add(amounts, lut_select=1.3 * lane_bits * max(folding.input_steps > 1, (folding.input_steps - 1) / choices))
    tables = (
        (block.reuse, census.table_bits, census.table_columns),
        (folding.output_steps, census.bias_bits, census.bias_columns),
    )
    for words, bits, columns in tables:
        if words > schedule.LONGEST_IN_LUTS:
            _add(amounts, bram=ram_blocks(words, bits))
        else:
            _add(amounts, ff=columns, lut_tables=columns * parts(words, 2**fabric.lut_inputs) * (words > 2))

    sum_bits = census.sum_bits / max(1, census.outputs) + 1
    needed = sum_bits if block.has_relu else min(sum_bits, block.dropped_bits + block.result.width)
    signed_bits, hard = block.operand.width + (not block.operand.signed), 0
    widest = block.operand.width + len(census.multipliers) - 1
    for bits, count in enumerate(census.multipliers):
        if (
            bits > block.operand.signed
            and min(signed_bits + bits, widest, round(sum_bits)) >= fabric.least_product_bits
        ):
            _add(amounts, dsp=count * dsp_blocks(fabric, signed_bits, bits))
            hard += count
        else:
            _add(amounts, lut_products=count * 1.3 * signed_bits * bits)
    # Only on 7-series does Yosys use a DSP block's own adder and registers.
    outside = 1 - hard / max(1, census.terms) if architecture == "7-series" else 1
    saved = census.units * needed * (0.9 if census.terms > 1.5 * census.units else 0.3)  # a sum's first term
    _add(amounts, lut_adders=outside * max(0, census.terms * (0.5 * needed + 0.95 * widest) - saved))
    _add(amounts, ff=(lane_bits + census.units * needed) * outside)
    _add(amounts, ff=census.result_bits)


def _frame(amounts: Amounts, block: Summary, fabric: Fabric) -> None:
    pixels, bits = block.before.pixels, block.before.channels * block.operand.width
    for _ in block.sources:
        _count(amounts, pixels)
        if pixels > schedule.LONGEST_IN_LUTS:
            _add(amounts, bram=ram_blocks(pixels, bits, is_written=True))
        else:
            _add(amounts, ff=bits, lut_frames=ram_luts(fabric, pixels, bits))
    ends = ((side - 1) * stride + 1 for side, stride in zip(block.after, block.window.stride, strict=False))
    _count(amounts, pixels, *block.window.size, *ends, max(1, block.reuse - 1))
    is_padded = any(block.window.padding)
    _add(amounts, ff=2 + block.is_folded + is_padded, lut_control=(pixels - 1).bit_length() + 6 + 10 * is_padded)


def _delay_ns(block: Summary) -> float:
    """From one register to the next, on ECP5."""
    census = block.census
    if block.is_folded:
        return 9 + 1.5 * math.log2(1 + census.terms / max(1, census.units))
    terms = census.digits / max(1, census.outputs) if block.kind in PRODUCTS else block.window.taps
    return 3 + 2.2 * math.log2(1 + terms) + 0.1 * block.operand.width
