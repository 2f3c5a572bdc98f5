"""Vets a request's question before a worker sees it. Nothing that passes names a file, or code to run."""

import json
import math
import re
from collections.abc import Iterator, Mapping
from typing import Any

from forerun.api.pricing import PRICE
from forerun.data.tables import Table
from forerun.data.units import names_a_cost
from forerun.devices import catalogue
from forerun.devices.lookup import looks_like_path
from forerun.errors import ForerunError, did_you_mean
from forerun.server.limits import (
    MAX_COMPARED,
    MAX_JSON_CONTAINERS,
    MAX_JSON_DEPTH,
    MAX_KEYS,
    MAX_VALUE_BYTES,
    RefusalError,
)
from forerun.server.service import Service
from forerun.server.uploads import PREFIX, Uploads
from forerun.workloads.core.settings import NAMES, SETTING_SPECS, Settings

Question = dict[str, Any]

OWN_KEYS = {
    "predict": (PRICE,),
    "explain": (PRICE,),
    "compare": (PRICE, "rank_by"),
    "fit": ("find", "require"),
    "sweep": (),
}
SWEPT_KEYS = {"compare": ("batch", "seq", "new_tokens"), "sweep": ("precision", "reuse")}
_USUAL_SWEEP = {"precision": 5, "reuse": 7}
_CELL_TYPES = {PRICE: float} | {name: spec.type.cell_type for name, spec in SETTING_SPECS.items()}
_CELLS = Table((), ())  # reads text as a table's cells are read
_LONGEST_NAME = 8000  # a chain's name spells out its layers
_MODEL_REMEDY = (
    "Give timm:NAME, torchvision:NAME, hf:REPO or a Hugging Face config as an object; or upload the file. "
    "For a model in Python, upload the graph that `forerun capture` saves."
)


def parsed_json(text: bytes | str, what: str = "The body") -> Any:
    """Parse JSON within the limits on its size and depth. `what` names the text in a refusal."""
    too_deep = ForerunError(f"{what} nests over {MAX_JSON_DEPTH} levels deep, the limit.")
    # Counted first, since parsing holds up every other request.
    raw = text.encode(errors="replace") if isinstance(text, str) else text
    if raw.count(b"[") + raw.count(b"{") > MAX_JSON_CONTAINERS:
        raise RefusalError(413, f"{what} has over {MAX_JSON_CONTAINERS:,} lists and objects, the limit.")
    try:
        record = json.loads(text)
    except json.JSONDecodeError as error:
        raise ForerunError(f"{what} is not JSON: {error.msg} (line {error.lineno}, column {error.colno}).") from None
    except ValueError:
        raise ForerunError(f"{what} is not UTF-8 JSON text, or holds a number too long to read.") from None
    except RecursionError:
        raise too_deep from None
    level = [record]
    for _ in range(MAX_JSON_DEPTH):
        level = [item for value in level for item in _items(value) if type(item) in (dict, list)]
    if level:
        raise too_deep
    return record


def _items(value: Any) -> Any:
    if isinstance(value, dict):
        return value.values()
    return value if isinstance(value, list) else ()


def validate_question(kind: str, row: Any, service: Service, uploads: Uploads) -> Question:
    """Check a question, and return the arguments of its function in `forerun.api`. `kind` is a key of OWN_KEYS."""
    if not isinstance(row, dict):
        raise ForerunError('A question is a JSON object, like {"model": "timm:resnet50", "device": "rtx4090"}.')
    given = dict(_filled(row, ("model", "config", "device", "predictor", *NAMES, *OWN_KEYS[kind])))
    question = {name: _cell(name, value) for name, value in given.items() if name not in ("model", "config")}
    if ("model" in given) == ("config" in given):
        raise ForerunError(f"The question needs one model. {_MODEL_REMEDY}")
    question["model"] = _model(given.get("model", given.get("config")), uploads)
    if "predictor" in given:
        question["predictor"] = service.predictor(given["predictor"])
    if kind == "compare":
        devices = _listed(given.get("device", []))
        question["device"] = [_device(each) for device in devices for each in _parted(device)]
        if isinstance(prices := question.get(PRICE), dict):
            question[PRICE] = {_device(name): price for name, price in prices.items()}
    elif "device" in given:
        question["device"] = _device(given["device"])
    else:
        raise ForerunError('The question names no device. Add one, like "device": "rtx4090"; /v1/devices lists them.')
    _check_settings(kind, question)
    return question


def _filled(row: Mapping[str, Any], known: tuple[str, ...]) -> Iterator[tuple[str, Any]]:
    """A table's measurements are passed over. Passing over a misspelt setting would answer another question."""
    if len(row) > MAX_KEYS:
        raise RefusalError(413, f"The question has {len(row):,} keys, and the limit is {MAX_KEYS}.")
    for key, value in row.items():
        name = key[:100].strip().lower().replace("-", "_")
        if name in known:
            if value not in (None, ""):
                yield name, value
        elif name != "group" and not names_a_cost(name):
            hint = did_you_mean(name, known) or f" The keys are {', '.join(known)}."
            raise ForerunError(f"There is no key {key!r:.80}.{hint}")


def _cell(name: str, value: Any) -> Any:
    """A form's fields, like a CSV file's cells, are all text."""
    if name != "trace" and len(repr(value)) > MAX_VALUE_BYTES:  # a trace may fill the body
        raise RefusalError(413, f"{name} has over {MAX_VALUE_BYTES >> 10} KiB, the limit for one setting.")
    if isinstance(value, list) and None in value:
        raise ForerunError(f"The list in {name} holds a null. Remove it.")
    cell_type = _CELL_TYPES.get(name)
    try:
        if cell_type is bool:
            return _CELLS.flag(value) if isinstance(value, str | int) else value
        if cell_type is float and isinstance(value, str):
            return _CELLS.number(value)
    except ForerunError as error:
        raise ForerunError(f"{name}: {error}") from error
    if cell_type is int and isinstance(value, list):
        return [_cell(name, each) for each in value]
    if cell_type is int and isinstance(value, str) and re.fullmatch(r" *[0-9]{1,18} *", value):
        return int(value)
    return value


def _model(given: Any, uploads: Uploads) -> Question:
    if isinstance(given, dict):
        return {"config": json.dumps(given)}  # as text, since the order of its keys is kept
    if not isinstance(given, str) or len(given) > _LONGEST_NAME:
        raise ForerunError(f"Cannot read the model {given!r:.80}. {_MODEL_REMEDY}")
    if (name := given.strip()).startswith(PREFIX):
        return {"file": str(uploads.resolve(name))}
    if not re.match(r"[A-Za-z]{2,}:\S?", name):
        example = f" Did you mean hf:{name}?" if re.fullmatch(r"[\w-]+/[\w.-]+(?<!\.py)", name) else ""
        raise ForerunError(f"{name!r:.200} is no model's name, and a server reads no files.{example} {_MODEL_REMEDY}")
    return {"name": name}


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _parted(device: Any) -> list[Any]:
    return device.split(",") if isinstance(device, str) else [device]


def _device(given: Any) -> Any:
    if isinstance(given, dict):
        return given
    if not isinstance(given, str) or looks_like_path(given.strip()) or not re.fullmatch(r" *\w[ -~]{0,200}", given):
        raise ForerunError(
            f"{given!r:.200} is no device's name, and a server reads no files. Give a name from /v1/devices, or "
            "the keys of a device file as an object."
        )
    return given


def _check_settings(kind: str, question: Question) -> None:
    """Here, so that a slip is refused at once however busy the workers are."""
    swept = {name: _listed(question.get(name, [])) for name in SWEPT_KEYS.get(kind, ())}
    count = math.prod(len(values) or _USUAL_SWEEP.get(name, 1) for name, values in swept.items())
    if kind == "compare":
        count *= len(question["device"]) or sum(device.platform.queues_kernels for device in catalogue())
    if count > MAX_COMPARED:
        raise RefusalError(413, f"That is {count:,} predictions, and the limit is {MAX_COMPARED:,}. Ask for fewer.")
    firsts = {name: values[0] if values else None for name, values in swept.items()}
    Settings.parse({name: value for name, value in question.items() if name in NAMES} | firsts)
