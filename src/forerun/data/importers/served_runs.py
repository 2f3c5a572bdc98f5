"""What the importers of servers under load share."""

from typing import Any

from forerun.workloads.core.settings import Settings

_ONE_BY_DEFAULT = ("tensor_parallel", "expert_parallel", "pipeline_parallel", "replicas")
PRECISIONS_BY_DTYPE = {"bfloat16": "bf16", "float16": "fp16"}


def served_settings(**given: Any) -> Settings:
    """Return a served generation's settings, checked as a user's are. A count of 1 is left at its default."""
    given |= {name: None for name in _ONE_BY_DEFAULT if given.get(name) == 1}
    return Settings.parse({"mode": "generate", "runtime": "serving", **given})
