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

    def extends(self, stored: tuple[str, ...]) -> bool:
        """New families and features are only ever appended, so an older predictor reads the first of each."""
        families = sum(name in self.families for name in stored[: len(self.families)])
        return stored == (*self.families[:families], *self.features[: len(stored) - families])


KERNELS = Vocabulary(("gpu", "cpu"), features.FAMILIES, network.FEATURES)
LAYERS = Vocabulary(("fpga",), table.FAMILIES, table.FEATURES)


def vocabulary_of(kind: str) -> Vocabulary:
    return LAYERS if kind in LAYERS.kinds else KERNELS
