"""The learned correction. Written once for NumPy, which predicts, and torch, which trains."""

from collections.abc import Mapping, Sequence
from enum import StrEnum
from typing import Any

import numpy as np
from numpy.typing import NDArray

from forerun.devices import Device
from forerun.models.priors.kernels.features import LATER_FEATURES, SHAPE_FEATURES
from forerun.models.priors.kernels.roofline import DEVICE_FEATURES, TERMS
from forerun.workloads.core.runtimes import ENGINES, EXPORT_TOOLS, Runtime

FEATURES = (*SHAPE_FEATURES, *DEVICE_FEATURES, *LATER_FEATURES)
# How far each term may be corrected down and up, as natural logs. Arithmetic and bandwidth have little room, so
# that a slow kernel is blamed on instruction issue, and does not get faster on a device with more tensor cores.
LOG_BOUNDS = {
    "matrix": (0.25, 0.7),
    "memory": (0.4, 1.2),
    "issue": (4.5, 4.5),
    "hidden": (4.0, 4.0),
    "latency": (3.0, 2.5),
}
assert tuple(LOG_BOUNDS) == TERMS
_BOUNDS = np.array(list(LOG_BOUNDS.values()), np.float32).T.copy()


# The host's time to issue a kernel does not depend on its sizes, so besides the op class it sees only these.
HOST_FEATURES = ("cpu", "compiled", "backward", "alone", "graph_replay", "exported", "built_engine")
_HOST_LOG_BOUND = 4.0


class TermKind(StrEnum):
    """What a learned term stands for."""

    DEVICE = "device"
    ARCHITECTURE = "architecture"
    STACK = "stack"
    SETUP = "setup"  # a device under one stack


def weight_shapes(inputs: int, width: int, terms: int, outputs: int, has_host: bool) -> dict[str, tuple[int, ...]]:
    """Return the shape of each of the network's weights. `terms` counts the devices and stacks that have a term.

    `outputs` is without the host's time, whose correction is linear.
    """
    of_host = {"host_input": (inputs, 1), "host_term": (terms, 1)} if has_host else {}
    return of_host | {
        "input": (inputs, width),
        "input_bias": (width,),
        "term_input": (terms, width),
        "hidden": (width, width),
        "hidden_bias": (width,),
        "output": (width, outputs * len(TERMS)),
        "output_bias": (outputs * len(TERMS),),
        "term_output": (terms, outputs * len(TERMS)),
    }


def stack_term(stack: str) -> str:
    """Return the name of a stack's learned term.

    An engine's versions share one: each was measured on other devices, so they could not be told apart. So do the
    minor versions of a runtime for exported graphs, which public rows seldom state.
    """
    if stack.startswith(EXPORT_TOOLS):
        return stack.partition(".")[0]
    return stack.partition("-")[0] if stack.startswith(ENGINES) else stack


def major_stack_term(stack: str) -> str:
    """Return the name of the term that a stack shares with the others of its major version.

    Few devices were measured under any one version, so a term for that would pass their quirks on to every new device.
    """
    return stack_term(stack).partition(".")[0]


def architecture_term(device: Device, runtime: Runtime) -> str:
    """Return the name of the term that a device shares with its siblings, or "" if it has none.

    Libraries choose their kernels by compute capability, and engines have kernels of their own. CPUs that were probed
    are siblings too: their figures are rates that were reached, where a data sheet's are far above those.
    """
    if device.probed and device.platform.runs_on_host:
        return "probed cpu"
    if not device.compute_capability:
        return ""
    return f"capability {device.compute_capability}{' served' if runtime.is_engine else ''}"


def setup_term(device: str, stack: str) -> str:
    """Return the name of the term of a device under one stack, which as a rule stands for one machine and its host."""
    return f"{device} under {stack_term(stack)}"


def term_vector(terms: Sequence[str], *names: str) -> NDArray[np.float32]:
    """Return 1 for each term that is among the names, and 0 for the rest."""
    return np.array([term in names for term in terms], np.float32)


def log_corrections(
    xp: Any, weights: Mapping[str, Any], inputs: Any, terms: Any, row_of: Any = ..., host_terms: Any = None
) -> Any:
    """Return the log factors on the prior, by kernel, output and TERMS.

    `xp` is NumPy or torch. `terms` is 1 for each that applies: one row for all kernels, or several, of which `row_of`
    gives each kernel's. The weights and the inputs may both have an axis of members in front. `host_terms` takes
    the place of `terms` for the host's time.
    """
    relu = _relu_in_place if xp is np else xp.relu
    first = inputs @ weights["input"]
    first += (weights["input_bias"][..., None, :] + terms @ weights["term_input"])[row_of]
    first = relu(first)
    second = first @ weights["hidden"]
    second += weights["hidden_bias"][..., None, :]
    output_bias = (weights["output_bias"][..., None, :] + terms @ weights["term_output"])[row_of]
    raw = (first + relu(second)) @ weights["output"] + output_bias
    raw = raw.reshape(*raw.shape[:-1], raw.shape[-1] // len(TERMS), len(TERMS))
    down, up = _BOUNDS if xp is np else raw.new_tensor(_BOUNDS)
    bounds = xp.where(raw < 0, down, up)
    logs = bounds * xp.tanh(raw / bounds)
    if "host_input" not in weights:  # before format 6, the host's time was one of the network's outputs
        return logs
    host_terms = terms if host_terms is None else host_terms
    host = inputs @ weights["host_input"] + (host_terms @ weights["host_term"])[row_of]
    host = _HOST_LOG_BOUND * xp.tanh(host / _HOST_LOG_BOUND)
    return xp.concatenate([logs, xp.broadcast_to(host[..., None], (*host.shape, len(TERMS)))], -2)


def _relu_in_place(values: NDArray[Any]) -> Any:
    return np.maximum(values, np.zeros(values.shape[-1], values.dtype), out=values)
