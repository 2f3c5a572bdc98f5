"""Turns the captured step of a whole model into the one that each GPU of a training job runs."""

from forerun.workloads.core.graph import Graph
from forerun.workloads.core.settings import FUSED_LOSS, Settings
from forerun.workloads.training.float8 import with_float8_products
from forerun.workloads.training.fused_loss import with_fused_loss
from forerun.workloads.training.tensor_parallel import one_share
from forerun.workloads.training.vocabulary import with_padded_vocabulary

Rewrites = tuple[int, bool, bool, bool]
NO_REWRITES = (1, False, False, False)


def rewrites_for(settings: Settings) -> Rewrites:
    """Return all that `local_graph` depends on, so that settings which agree in it can share the result."""
    if settings.mode != "train":
        return NO_REWRITES
    shares = settings.tensor_parallel or 1
    pads = shares > 1 or settings.runs_under.keeps_master_weights
    return shares, pads, settings.loss == FUSED_LOSS, settings.precision == "fp8"


def local_graph(graph: Graph, rewrites: Rewrites) -> Graph:
    """Return one GPU's share of every layer. A pipeline's stages are stretches of it."""
    shares, pads_vocabulary, fuses_loss, is_float8 = rewrites
    if pads_vocabulary:
        graph = with_padded_vocabulary(graph, shares)
    if shares > 1:
        graph = one_share(graph, shares)
    if fuses_loss:
        graph = with_fused_loss(graph)
    if is_float8 and graph.step.precision != "fp8":
        graph = with_float8_products(graph)
    return graph
