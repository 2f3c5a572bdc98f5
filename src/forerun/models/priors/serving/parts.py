"""The parts of a request's time, each of which has a factor of its own."""

from enum import IntEnum


class Part(IntEnum):
    """A kernel counts towards a DECODE_ part when it has few tokens, and towards a PREFILL_ part when it has many."""

    DECODE_PRODUCT = 0
    PREFILL_PRODUCT = 1
    DECODE_PASS = 2
    PREFILL_PASS = 3
    DECODE_EXPERTS = 4
    PREFILL_EXPERTS = 5
    DECODE_COLLECTIVE = 6
    PREFILL_COLLECTIVE = 7
    DECODE_ATTENTION = 8
    PREFILL_ATTENTION = 9
    HOST_STEP = 10  # the engine's own work in each iteration
    HOST_REQUEST = 11  # and for each request in it
    LAUNCHES = 12  # of kernels one by one, in an iteration that no CUDA graph holds
    FRONT_END = 13  # HTTP and tokenising, before the engine sees a request


TOKEN_PARTS = slice(Part.DECODE_PRODUCT, Part.DECODE_ATTENTION)  # these depend only on the count of tokens
KERNEL_PARTS = tuple(Part)[: Part.HOST_STEP]
DECODE_PARTS, PREFILL_PARTS = KERNEL_PARTS[::2], KERNEL_PARTS[1::2]
HOST_PARTS = tuple(Part)[Part.HOST_STEP :]
