"""What a predictor's inputs are called. One predictor serves either kernels or an FPGA's layers."""

from typing import NamedTuple

from forerun.models import features, network
from forerun.models.fpga import table


class Vocabulary(NamedTuple):
    kinds: tuple[str, ...]  # of devices
    families: tuple[str, ...]
    features: tuple[str, ...]

    @property
    def names(self) -> tuple[str, ...]:
        return (*self.families, *self.features)


KERNELS = Vocabulary(("gpu", "cpu"), features.FAMILIES, network.FEATURES)
LAYERS = Vocabulary(("fpga",), table.FAMILIES, table.FEATURES)


def vocabulary_of(kind: str) -> Vocabulary:
    return LAYERS if kind in LAYERS.kinds else KERNELS
