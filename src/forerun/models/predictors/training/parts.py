"""The parts of a job's time. A scenario has a factor for each, in this order."""

from enum import IntEnum


class Part(IntEnum):
    """Something whose times are all scaled alike."""

    PRODUCT = 0
    FLOAT8_PRODUCT = 1
    ATTENTION = 2
    ATTENTION_BACKWARD = 3
    OTHER = 4  # kernels that are neither products nor attention
    OPTIMIZER = 5
    HOST = 6  # issuing kernels
    HOST_OPTIMIZER = 7
    LINK = 8  # within a node, between replicas or stages
    LAYER_LINK = 9  # within a node, between a layer's shares
    NETWORK = 10
    HOST_LINK = 11  # PCIe, for offloading
    OVERLAP = 12  # what transfers take from the kernels beside them


KERNEL_PARTS = tuple(part for part in Part if part < Part.HOST)
TRANSFER_PARTS = tuple(part for part in Part if part >= Part.LINK)
