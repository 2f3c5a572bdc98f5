"""One kernel of a serving engine, like `kernel:linear(tokens=64,outputs=4096,inputs=4096)`."""

from typing import Any

from forerun.errors import ForerunError
from forerun.workloads.core.graph import Graph, Step
from forerun.workloads.core.settings import Settings
from forerun.workloads.generation.engine import DTYPES, EngineKernels

KINDS = (
    *("kernel:linear", "kernel:paged_attention", "kernel:experts"),
    *("kernel:all_reduce", "kernel:all_gather", "kernel:reduce_scatter"),
)


def build_graph(kind: str, parameters: dict[str, Any], settings: Settings) -> Graph:
    """Return the graph of one engine kernel, and refuse settings that do not apply to it."""
    precision = settings.precision or "bf16"
    batch = settings.batch or 1
    sizes = dict(parameters)
    if settings.input or settings.seq or settings.mode != "infer" or precision not in DTYPES:
        raise ForerunError(f"{kind} takes only --batch, and a --precision with no autocast. Leave the rest out.")
    if not settings.runs_under.is_engine:
        raise ForerunError(f"{kind} is a serving engine's. Add --runtime serving.")
    kernels = EngineKernels(precision)
    match kind.removeprefix("kernel:"):
        case "linear":
            kernels.linear(batch * sizes.pop("tokens"), **sizes)
        case "paged_attention":
            new = sizes.pop("tokens")
            cached = sizes.pop("cached")
            sizes["kv_heads"] = sizes["kv_heads"] or sizes["heads"]
            if sizes["heads"] % sizes["kv_heads"]:
                raise ForerunError(f"{sizes['kv_heads']} key heads do not divide {sizes['heads']} heads. Change one.")
            kernels.attention([(new, new + cached)] * batch, window=sizes.pop("span"), **sizes)
        case "experts":
            if sizes["active"] > sizes["experts"]:
                raise ForerunError(f"{sizes['active']} of {sizes['experts']} experts cannot be active. Change one.")
            kernels.experts(batch * sizes.pop("tokens"), **sizes)
        case "all_gather":
            kernels.all_gather(batch * sizes["tokens"] * sizes["width"], sizes["devices"])
        case "reduce_scatter":
            kernels.reduce_scatter(batch * sizes["tokens"] * sizes["width"], sizes["devices"])
        case _:
            kernels.all_reduce(batch * sizes["tokens"] * sizes["width"], sizes["devices"])
    return kernels.graph(Step("infer", precision, batch, 0, 0, 0))
