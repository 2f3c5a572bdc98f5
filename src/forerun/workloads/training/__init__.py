"""Turns the captured step of a whole model into the one that each GPU of a training job runs."""

from typing import NamedTuple

from forerun.workloads.core.graph import Graph
from forerun.workloads.core.settings import FUSED_LOSS, Settings
from forerun.workloads.training.float8 import with_float8_products
from forerun.workloads.training.fused_loss import with_fused_loss
from forerun.workloads.training.tensor_parallel import one_share
from forerun.workloads.training.vocabulary import with_padded_vocabulary


class Rewrites(NamedTuple):
    """All that `local_graph` depends on, so that settings which agree in it can share the result."""

    shares: int = 1  # of each layer
    fuses_loss: bool = False
    is_float8: bool = False

    @classmethod
    def from_settings(cls, settings: Settings) -> "Rewrites":
        if settings.mode != "train":
            return cls()
        return cls(settings.tensor_parallel or 1, settings.loss == FUSED_LOSS, settings.precision == "fp8")


def local_graph(graph: Graph, rewrites: Rewrites) -> Graph:
    """Return one GPU's share of every layer. A pipeline's stages are stretches of it."""
    if rewrites.shares > 1:
        graph = one_share(with_padded_vocabulary(graph, rewrites.shares), rewrites.shares)
    if rewrites.fuses_loss:
        graph = with_fused_loss(graph)
    if rewrites.is_float8 and graph.step.precision != "fp8":  # a saved graph may be in fp8 already
        graph = with_float8_products(graph)
    return graph
