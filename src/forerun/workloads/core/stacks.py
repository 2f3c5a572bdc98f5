"""The names of software stacks: a tool and its version, like "torch-2.9.1"."""

import re
from functools import lru_cache
from typing import Any

from forerun.errors import ForerunError
from forerun.workloads.core.runtimes import EAGER, ENGINES, EXPORT_TOOLS, RUNTIMES

# What a name with no version means: the newest release whose defaults Forerun follows.
NEWEST_STACKS = {"torch": "torch-2.14.1", "vllm": "vllm-0.36.0", "sglang": "sglang-0.5.14", "trtllm": "trtllm-1.3.0"}
NEWEST_STACKS |= {"tensorrt": "tensorrt-10", "onnxruntime": "onnxruntime-1.32"}
CURRENT_TORCH = NEWEST_STACKS["torch"]


@lru_cache(maxsize=256)
def stack_version(stack: str) -> tuple[int, ...]:
    """Return the version in a stack's name: (2, 9, 1) for "torch-2.9.1"."""
    return tuple(map(int, re.findall("[0-9]+", stack.rpartition("-")[2])))


def goes_with(stack: str, runtime: str) -> bool:
    """Say whether a stack is a release of one of the runtime's tools."""
    return stack.partition("-")[0] in RUNTIMES.get(runtime, EAGER).tools


def parse_stack(value: Any) -> str:
    """Return the one spelling of a stack that a user named. A bare version is one of torch."""
    text = re.sub(r"^(tensorrt|trt)[-_ ]?llm", "trtllm", str(value).strip().lower())
    if match := re.fullmatch(
        rf"({'|'.join(EXPORT_TOOLS)})[-_ ]*(\d{{1,2}}(?:\.\d{{1,3}})?)(?:\.\d{{1,3}}){{0,2}}", text
    ):
        return f"{match[1]}-{match[2]}"  # a patch changes no kernel
    tools = {tool for runtime in RUNTIMES.values() for tool in runtime.tools} - set(EAGER.tools)
    any_tool = "|".join(map(re.escape, sorted(tools)))
    if match := re.fullmatch(rf"({any_tool})[-_ ]*(\d{{1,4}}(?:\.\d{{1,3}}){{1,2}})", text):
        return f"{match[1]}-{match[2]}"
    if text in NEWEST_STACKS:
        return NEWEST_STACKS[text]
    if text.startswith(ENGINES):
        raise ForerunError(f"Cannot read the stack {value!r}. Give an engine, like vllm, or a release, like vllm-0.10.")
    if tool := next(filter(text.startswith, EXPORT_TOOLS), None):
        raise ForerunError(f"Cannot read the stack {value!r}. Give a release, like {NEWEST_STACKS[tool]}.")
    pattern = r"(?:(?:py)?torch[-_ =]*)?(\d\.\d{1,2})(?:\.(\d{1,2}))?(?:\+\w+)?"
    if not (match := re.fullmatch(pattern, text)):
        raise ForerunError(f"Cannot read the stack {value!r}. Give a torch version, like torch-2.4.")
    minor, patch = match.groups()
    return f"torch-{minor}" + (f".{patch}" if patch not in (None, "0") else "")
