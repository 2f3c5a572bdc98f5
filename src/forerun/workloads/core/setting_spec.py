"""What the declaration of a setting says. The declarations themselves are the fields of `Settings`."""

from dataclasses import field
from enum import IntEnum, auto
from typing import Any, Literal, NamedTuple

from forerun.workloads.core.value_types import ValueType

Mode = Literal["train", "generate"]


class Topic(IntEnum):
    """What a setting is about. `--help` lists the topics in this order, and then the flags that take no value."""

    SIZE = auto()
    STEP = auto()
    SEVERAL_GPUS = auto()
    GENERATION = auto()
    LOAD = auto()
    GPU = auto()
    FPGA = auto()
    MLIR = auto()


class Requirement(NamedTuple):
    """Another setting that has to be given too."""

    name: str
    refusal: str  # the message if it is not; {value} stands for the value of the setting that requires it


class SettingSpec(NamedTuple):
    """Everything about one setting other than its name. `setting` says what each part means."""

    type: ValueType
    help: str
    default: Any
    metavar: str
    topic: Topic
    label: str
    modes: tuple[str, ...]
    in_generation: bool
    needs_engine: bool
    requires: Requirement | None
    seen_by_capture: bool


def setting(
    type: ValueType,
    help: str,
    *,
    default: Any = None,
    metavar: str = "",  # the form of a value in `--help`, if the type's own will not do
    topic: Topic = Topic.STEP,
    label: str = "",  # on the web page, if its name in words will not do
    mode: Mode | tuple[Mode, ...] = (),  # the only ones that take it; none if any does
    in_generation: bool = True,  # False if generating tokens has no use for it
    needs_engine: bool = False,  # so a generation that gives it, and no runtime, is served
    requires: Requirement | None = None,
    seen_by_capture: bool = True,  # False if it cannot change the graph, so that its values share one cached graph
) -> Any:
    """Declare a setting, as a field of `Settings`."""
    spec = SettingSpec(
        type,
        help,
        default,
        metavar or type.metavar,
        topic,
        label,
        (mode,) if isinstance(mode, str) else mode,
        in_generation,
        needs_engine,
        requires,
        seen_by_capture,
    )
    return field(default=default, metadata={"spec": spec})
