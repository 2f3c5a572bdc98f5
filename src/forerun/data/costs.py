"""The one declaration of each cost.

A dataset's columns, the columns of a user's table, budgets, printed labels and the web page's labels follow from it.
"""

from dataclasses import KW_ONLY, dataclass
from typing import Literal

RELATIVE_PERFORMANCE = "relative_performance"  # a job's speed over its speed alone; a cost of rows with features
KV_CACHE = "kv_cache_bytes"
MFU = "mfu"  # the model's own FLOPs, with no recomputation, over what the GPUs' peaks allow
HOURS, JOB_ENERGY, JOB_PRICE = "hours", "energy_kwh", "price"  # of a whole training job
HOST_MEMORY = "host_memory_bytes"  # what offloading takes of one node's
TTFT, TPOT = "ttft_ms", "tpot_ms"  # under load: means over requests, as the latency then is
WAITS = (TTFT, TPOT, "latency_ms")
PERCENTILES = (50, 90, 99)
CAPACITY = "max_rate_per_s"  # the most requests a second that a server answers
IN_FLIGHT, CACHE_USE = "requests_in_flight", "kv_cache_use"  # means over time; the second is a share of the pool

SMALLEST_FLOOR = 1e-9
_FLOORS = {"amount": SMALLEST_FLOOR, "share": 1e-3, "count": 1.0}


@dataclass(frozen=True)
class CostSpec:
    """What one cost is, and what it is called where it is shown."""

    name: str  # ends with the unit in lower case, if there is one
    label: str  # of its line in an answer
    unit: str = ""
    kind: Literal["amount", "count", "share"] = "amount"  # a count is a whole number, and a share is from 0 to 1
    _: KW_ONLY
    is_stored: bool = True  # so a dataset has a column for it, and a predictor can learn it
    is_on_page: bool = True
    # Each of these is needed only where the usual one will not do.
    own_floor: float | None = None
    own_heading: str = ""
    own_page_label: str = ""

    def __post_init__(self) -> None:
        if self.unit and not self.name.endswith(f"_{self.unit.lower()}"):
            raise ValueError(f"The name of the cost {self.name} has to end with its unit, _{self.unit.lower()}.")

    @property
    def floor(self) -> float:
        """What is added before a ratio is taken, since a count or a share can be zero."""
        return self.own_floor or _FLOORS[self.kind]

    @property
    def heading(self) -> str:
        """Its name in a table of measurements or of FPGA designs."""
        return self.own_heading or self.label

    @property
    def page_label(self) -> str:
        """Its name on the web page."""
        return self.own_page_label or self.label


def percentile_name(wait: str, percent: int) -> str:
    """Return the name of a wait's percentile: "ttft_p99_ms" for "ttft_ms"."""
    return f"{wait.removesuffix('_ms')}_p{percent}_ms"


def _percentiles(wait: str, label: str) -> list[CostSpec]:
    return [
        CostSpec(
            percentile_name(wait, percent), f"{label}, p{percent}", "ms", is_stored=False, is_on_page=percent == 99
        )
        for percent in PERCENTILES
    ]


# In the order of the web page. Stored tasks and predictors rely on the order of those that are here, so keep it.
_DECLARED = (
    CostSpec("latency_ms", "Latency", "ms"),
    CostSpec("device_ms", "Device", "ms", own_heading="Device time", is_on_page=False),
    CostSpec("prefill_ms", "Prefill", "ms", own_page_label="First token"),
    CostSpec("decode_step_ms", "Decode step", "ms", own_page_label="Each further token"),
    CostSpec(TTFT, "First token", "ms"),
    CostSpec(TPOT, "Per token", "ms"),
    *_percentiles(TTFT, "First token"),
    *_percentiles(TPOT, "Per token"),
    *_percentiles("latency_ms", "Latency"),
    CostSpec(CAPACITY, "Highest rate", is_stored=False),
    CostSpec(IN_FLIGHT, "In flight", is_stored=False, own_page_label="Requests in flight"),
    CostSpec(CACHE_USE, "Cache use", kind="share", is_stored=False),
    CostSpec("allocated_bytes", "Allocated", "bytes", "count", is_on_page=False),
    CostSpec("reserved_bytes", "Reserved", "bytes", "count", is_on_page=False),
    CostSpec("memory_bytes", "Memory", "bytes", "count", own_heading="Process memory"),
    CostSpec(KV_CACHE, "KV cache", "bytes", "count", is_stored=False, is_on_page=False),
    CostSpec("energy_j", "Energy", "J"),
    CostSpec("power_w", "Power", "W"),
    CostSpec(MFU, "MFU", kind="share", is_stored=False),
    CostSpec(HOURS, "Hours", is_stored=False, own_page_label="The job, in hours"),
    CostSpec(JOB_ENERGY, "Job's energy", "kWh", is_stored=False),
    CostSpec(JOB_PRICE, "Job's price", is_stored=False),
    CostSpec(HOST_MEMORY, "Host memory", "bytes", "count", is_stored=False),
    CostSpec("sm_activity", "Sm activity", kind="share", is_on_page=False),
    CostSpec("sm_occupancy", "Sm occupancy", kind="share", is_on_page=False),
    CostSpec(RELATIVE_PERFORMANCE, "Relative performance", kind="share", is_stored=False, is_on_page=False),
    CostSpec("lut", "LUT", kind="count"),
    CostSpec("ff", "FF", kind="count"),
    CostSpec("dsp", "DSP", kind="count"),
    CostSpec("bram", "BRAM", own_floor=1.0),  # no count, since Vivado reports half blocks
    CostSpec("cycles", "Cycles", kind="count"),
    CostSpec(
        "interval_cycles", "Interval cycles", kind="count", own_heading="Interval", own_page_label="Interval, in cycles"
    ),
    CostSpec("fmax_mhz", "Fmax", "MHz"),
    CostSpec("instructions", "Instructions", kind="count"),
    CostSpec("spills", "Spills", kind="count"),
)

COST_SPECS = {spec.name: spec for spec in _DECLARED}
REAL_COSTS = tuple(spec.name for spec in _DECLARED if spec.is_stored and spec.kind != "count")
WHOLE_COSTS = tuple(spec.name for spec in _DECLARED if spec.is_stored and spec.kind == "count")
COSTS = REAL_COSTS + WHOLE_COSTS  # those that are stored, in the order of a dataset's columns
SHARES = tuple(spec.name for spec in _DECLARED if spec.kind == "share")
