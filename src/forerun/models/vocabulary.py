"""What a predictor's inputs are called. One predictor serves kernels, an FPGA's layers or a program's dispatches."""

from typing import NamedTuple

from forerun.models import features, network
from forerun.models.fpga import table as layers
from forerun.models.programs import table as dispatches
from forerun.workloads.settings import FPGA_RUNTIMES, IREE


class Vocabulary(NamedTuple):
    kinds: tuple[str, ...]  # of devices
    families: tuple[str, ...]
    features: tuple[str, ...]
    counted: tuple[str, ...] = ()  # the costs of which its own prior gives each unit an amount
    subject: str = "A PyTorch step"

    @property
    def names(self) -> tuple[str, ...]:
        return (*self.families, *self.features)

    def extends(self, stored: tuple[str, ...]) -> bool:
        """New families and features are only ever appended, so an older predictor reads the first of each."""
        families = sum(name in self.families for name in stored[: len(self.families)])
        return stored == (*self.families[:families], *self.features[: len(stored) - families])


KERNELS = Vocabulary(("gpu", "cpu"), features.FAMILIES, network.FEATURES)
LAYERS = Vocabulary(("fpga",), layers.FAMILIES, layers.FEATURES, layers.COSTS, "An FPGA design")
DISPATCHES = Vocabulary(("cpu",), dispatches.FAMILIES, dispatches.FEATURES, dispatches.COSTS, "An MLIR program")
_BY_RUNTIME = {**dict.fromkeys(FPGA_RUNTIMES, LAYERS), IREE: DISPATCHES}


def vocabulary_of(runtime: str) -> Vocabulary:
    return _BY_RUNTIME.get(runtime, KERNELS)
