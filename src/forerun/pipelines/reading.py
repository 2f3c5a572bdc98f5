"""From a pipeline's tables to its parts, checked and in order."""

import graphlib
import re
from collections.abc import Mapping
from typing import Any

from forerun._util.paths import content_folder
from forerun.errors import ForerunError, did_you_mean, join_or
from forerun.pipelines.document import ALTERNATIVE, Section
from forerun.pipelines.filter_reading import read_filter
from forerun.pipelines.parts import Kind, Part, Pipeline
from forerun.pipelines.quantities import (
    BANDWIDTH,
    ENERGY,
    POWER,
    RATE,
    SIZE,
    TIME,
    count,
    names,
    number,
    polynomial,
    positive,
    quantity,
    share,
    shown,
    text,
)
from forerun.workloads.core.setting_spec import Topic
from forerun.workloads.core.settings import SETTING_SPECS, Settings

MAX_PARTS = 1000  # of each kind
_COMMON = ("count", "energy", "power", "tolerance", "latency")
# A stage's load is what reaches it, and `rate` is a sensor's key.
_SETTINGS = tuple(name for name, spec in SETTING_SPECS.items() if spec.topic is not Topic.LOAD)
_OF_A_MODEL = ("device", "predictor", "clock", *_SETTINGS)
_OF_DEVICES = ("utilisation", "busy_power", "idle_power")
_OF_MESSAGES = ("from", "join", "adds", "compression", "output_size", "filter")
_KEYS: dict[Kind, tuple[str, ...]] = {
    "sensor": ("rate", "size", *_COMMON),
    "link": ("from", "bandwidth", "utilisation", *_COMMON),
    "stage": (*_OF_MESSAGES, *_COMMON, "time", *_OF_DEVICES, "model", *_OF_A_MODEL),
}
_JOINS = ("pieces", "streams")


def read_pipeline(section: Section) -> Pipeline:
    """Check a pipeline's tables, and return its parts with each after its inputs."""
    section.allow_only(("name", "relevant", "output", "technology_factor", *_KEYS, ALTERNATIVE))
    parts: dict[str, Part] = {}
    for kind in _KEYS:
        for name, each in section.children(kind, MAX_PARTS).items():
            if name in parts:
                raise each.fault(f"A {parts[name].kind} has this name too. Rename one.")
            parts[name] = _part(name, kind, each)
    if not any(part.kind == "sensor" for part in parts.values()):
        raise section.fault('There is no sensor. Add [sensor.NAME], and under it rate = "1 kHz" and size = "2 MB".')
    ordered = _in_order(parts)
    has_filter = any(part.filter for part in ordered)
    if has_filter and "relevant" not in section:
        raise section.fault(
            'Filters need the share of the samples that are relevant. Add it at the top, like relevant = "1 in 5000".'
        )
    return Pipeline(
        name=section.alternatives[-1] if section.alternatives else section.get("name", text) or section.file.stem,
        section=section,
        parts=ordered,
        output=_output(section, parts),
        relevant_share=section.get("relevant", share, False) or 1,
        technology_factor=section.get("technology_factor", positive) or 1,
    )


def _part(name: str, kind: Kind, section: Section) -> Part:
    if "to" in section:
        raise section.fault(f"Edges are written where they end. Give the next part from = {shown(name)}.", "to")
    section.allow_only(_KEYS[kind])
    if "model" in section:
        section.refuse(["time"], "does not go with a model, whose time is predicted")
    else:
        section.refuse(_OF_A_MODEL, "only applies to a stage that names a model")
    if not any(key in section for key in ("model", "time", "bandwidth")):
        section.refuse(_OF_DEVICES, f"needs {'a bandwidth' if kind == 'link' else 'a time or a model'} beside it")
    if "output_size" in section:
        section.refuse(["compression"], "does not go with output_size")
    is_sensor = kind == "sensor"
    inputs = () if is_sensor else section.need("from", '"camera"', names)
    if (kind == "link" and len(inputs) != 1) or (kind == "stage" and not inputs):
        raise section.fault("A link comes from one part, and a stage from one or more.", "from")
    if (join := section.table.get("join", _JOINS[0])) not in _JOINS:
        raise section.fault(f"{shown(join)} is no way to join inputs. Choose {join_or(_JOINS)}.", "join")
    size = section.need("size", '"2 MB"', quantity, SIZE) if is_sensor else section.get("adds", quantity, SIZE)
    return Part(
        name=name,
        kind=kind,
        section=section,
        inputs=inputs,
        count=section.get("count", count),
        latency_s=section.get("latency", quantity, TIME),
        rate_hz=section.need("rate", '"1 kHz"', quantity, RATE, False) if is_sensor else None,
        joins_streams=join == "streams",
        added_bytes=size or 0,
        compression=section.get("compression", number, 1) or 1,
        output_bytes=section.get("output_size", quantity, SIZE),
        filter=read_filter(section.child("filter")) if "filter" in section else None,
        bandwidth_bytes_per_s=section.get("bandwidth", quantity, BANDWIDTH, False),
        time_s=section.get("time", polynomial, TIME),
        question=_question(section) if "model" in section else None,
        clock_hz=section.get("clock", quantity, RATE, False),
        utilisation=section.get("utilisation", share, False) or 1,
        energy_j=section.get("energy", polynomial, ENERGY),
        power_w=section.get("power", quantity, POWER),
        busy_power_w=section.get("busy_power", quantity, POWER),
        idle_power_w=section.get("idle_power", quantity, POWER),
        tolerance=section.get("tolerance", share) or 0,
    )


def _question(section: Section) -> dict[str, Any]:
    """What is a path is taken from the file's folder."""
    model = section.need("model", '"timm:resnet50"', text).strip()
    device = section.need("device", '"l4"', text)
    predictor = section.get("predictor", text)
    if "devices" in section and "sharding" not in section:
        raise section.fault("devices is a setting of sharded training. To fix their number, write count.", "devices")
    settings = {name: section.table[name] for name in _SETTINGS if name in section}
    with section.at():
        Settings.parse(settings)
    if predictor and not (predictor.isidentifier() and (content_folder("models") / predictor).is_dir()):
        predictor = str(section.beside_file(predictor).absolute())
    return {
        "model": model if re.match("[A-Za-z]{2,}:", model) else str(section.beside_file(model)),
        "device": section.beside_file(device) if re.search(r"(?i)[/\\]|\.toml$", device) else device,
        "predictor": predictor,
        **settings,
    }


def _in_order(parts: Mapping[str, Part]) -> tuple[Part, ...]:
    for part in parts.values():
        for name in part.inputs:
            if name not in parts:
                hint = did_you_mean(name, parts.keys() - {part.name}) or " Name a sensor, a link or a stage."
                raise part.section.fault(f"This edge dangles: there is no part {shown(name)}.{hint}", "from")
    try:
        order = graphlib.TopologicalSorter({name: part.inputs for name, part in parts.items()}).static_order()
        return tuple(parts[name] for name in order)
    except graphlib.CycleError as error:
        cycle = error.args[1]
        path = " -> ".join(cycle if len(cycle) <= 12 else [*cycle[:10], "...", cycle[-1]])
        raise parts[cycle[0]].section.fault(f"There is a cycle: {path}. Remove one of its edges.", "from") from None


def _output(section: Section, parts: Mapping[str, Part]) -> str:
    """The part whose samples are the pipeline's yield."""
    feeding = {name for part in parts.values() for name in part.inputs}
    ends = [part for part in parts.values() if part.name not in feeding]
    for end in ends:
        if end.kind != "stage":
            remedy = f"Give a stage from = {shown(end.name)}."
            raise end.section.fault(f"This {end.kind} dangles: it feeds nothing. {remedy}")
    if (output := section.get("output", text)) is None and len(ends) > 1:
        raise section.fault(
            f"The pipeline may end at {join_or(shown(end.name) for end in ends[:8])}. Connect them, or say at the top "
            f"whose samples count, like output = {shown(ends[-1].name)}."
        )
    with section.at("output"):
        if output is not None and output not in parts:
            raise ForerunError(f"There is no part {shown(output)}.{did_you_mean(output, parts) or ' Name a stage.'}")
    return output or ends[0].name
