"""What is left of a design once synthesis has removed constants, and whatever nothing reads."""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from forerun.workloads.circuit.design import Block, Design
from forerun.workloads.circuit.network import INPUT, PRODUCTS
from forerun.workloads.circuit.schedule import buffers

_Mask = NDArray[np.bool_]


class Live(NamedTuple):
    inputs: _Mask  # by channel: those that vary
    outputs: _Mask  # those that vary and are read
    positions: int  # of the result's pixels, those that are read


def liveness(design: Design) -> list[Live]:
    blocks = design.blocks
    varies = {INPUT: np.ones(blocks[0].before.channels, np.bool_)}
    inputs = []
    for place, block in enumerate(blocks):
        inputs.append(np.any([varies[source] for source in block.sources], 0))
        varies[place] = inputs[-1] @ _reach(block) if block.kind in PRODUCTS else inputs[-1]

    shapes = {INPUT: blocks[0].before} | {place: block.after for place, block in enumerate(blocks)}
    last = len(blocks) - 1
    channels = {place: np.full(shape.channels, place == last) for place, shape in shapes.items()}
    pixels = {place: np.full(shape.pixels + 1, place == last) for place, shape in shapes.items()}  # and the padding
    for place, block in reversed(list(enumerate(blocks))):
        read = _reach(block) @ channels[place] if block.kind in PRODUCTS else channels[place]
        for source in block.sources:
            # A word of RAM is written whole.
            channels[source] |= read | (design.runtime == "yosys" and buffers(block, design.io))
            pixels[source][block.window.pixels_read(block.before)[pixels[place][:-1]]] = True
    return [Live(each, varies[at] & channels[at], int(pixels[at][:-1].sum())) for at, each in enumerate(inputs)]


def _reach(block: Block) -> _Mask:
    """By input channel and output. A multiplier that is used at all joins everything that takes turns on it."""
    assert block.weights is not None
    joins, folding = block.weights != 0, block.folding
    if block.is_folded and math.prod(folding) == joins.size:  # hls4ml's latency strategy takes any factor
        joins = np.tile(folding.by_step(block.weights).any(0).T, (folding.input_steps, folding.output_steps))
    found: _Mask = joins.reshape(-1, block.before.channels, block.after.channels).any(0)
    return found
