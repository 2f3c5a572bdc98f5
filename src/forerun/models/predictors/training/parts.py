"""The parts of a job's time. A scenario has a factor for each, in this order."""

from enum import IntEnum, auto


class Part(IntEnum):
    """Something whose times are all scaled alike."""

    PRODUCT = 0
    UNALIGNED_PRODUCT = auto()  # a size is no multiple of 8, as GPT-2's vocabulary is, which tensor cores take badly
    FLOAT8_PRODUCT = auto()
    BATCHED_PRODUCT = auto()  # as in attention that is not fused
    ATTENTION = auto()
    ATTENTION_BACKWARD = auto()
    OTHER = auto()  # kernels that are neither products nor attention
    OPTIMIZER = auto()
    HOST = auto()  # issuing kernels
    STALL = auto()  # the part of that which the GPU waits for, however busy it is
    HOST_OPTIMIZER = auto()
    LINK = auto()  # within a node, between replicas or stages
    LAYER_LINK = auto()  # within a node, between a layer's shares
    NETWORK = auto()
    HOST_LINK = auto()  # PCIe, for offloading
    OVERLAP = auto()  # what transfers take from the kernels beside them


ATTENTION_PARTS = (Part.ATTENTION, Part.ATTENTION_BACKWARD)
KERNEL_PARTS = tuple(part for part in Part if part < Part.HOST)
TRANSFER_PARTS = tuple(part for part in Part if part >= Part.LINK)
