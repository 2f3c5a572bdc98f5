"""The OpenAPI description of bodies and answers. Requests are checked by the code that checks a table's rows."""

from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field

from forerun.models.core.interface import Basis
from forerun.models.priors.memory.verdict import Verdict
from forerun.server.limits import MAX_BATCH_ROWS
from forerun.server.uploads import MODEL_SUFFIXES
from forerun.server.validation import OWN_KEYS, SWEPT_KEYS
from forerun.workloads.core.front_ends import advertised_names
from forerun.workloads.core.setting_spec import SettingSpec
from forerun.workloads.core.settings import specs_in_help_order

Schema = dict[str, Any]

_TEXT = {"type": "string"}
_OBJECT = {"type": "object"}
_PRICE = {"type": "number", "exclusiveMinimum": 0}
_DEVICE = {"anyOf": [_TEXT, _OBJECT], "description": "A name from /v1/devices, or a device file's keys as an object."}
_NAMED_MODELS = ", ".join(front_end.help_words for front_end in advertised_names())
_MODEL_HELP = f"{_NAMED_MODELS}, a built-in workload, an upload's reference or a Hugging Face config."
_OWN = {
    "price_per_hour": _PRICE | {"description": "Of one device. Gives the cost of a million samples or tokens."},
    "rank_by": {"enum": ["latency", "throughput", "energy", "cost"]},
    "find": {"enum": ["batch", "seq", "rate", "concurrency"]},
    "require": {"type": "array", "items": _TEXT, "description": "A server's budgets, like ttft_p99_ms<1000."},
}
_VISION = {"model": "timm:resnet50", "device": "rtx4090", "precision": "amp-fp16"}
_EXAMPLES: dict[str, Schema] = {
    **dict.fromkeys(("predict", "explain"), _VISION | {"batch": 64}),
    "compare": _VISION | {"device": ["rtx4090", "a100", "l4"], "batch": [1, 64]},
    "fit": _VISION | {"mode": "train"},
    "sweep": {"model": "chain:mlp(widths=16x32x5)", "device": "xc7z020", "precision": ["fixed<8,3>"], "reuse": [1, 4]},
}


# A docstring on any of these classes is published, as its schema's description.
class _Open(BaseModel):
    model_config = ConfigDict(extra="allow")


class Error(BaseModel):
    error: str = Field(description="The cause, and the remedy.")


class Cost(BaseModel):
    """In the unit that its name carries, with its 90% interval."""

    value: float
    low: float
    high: float
    basis: Basis


class Workload(_Open):
    name: str
    parameters: int
    flops: int = Field(description="Of one step. A multiply-add is two.")


class Engine(_Open):
    """How a serving engine divides each GPU."""

    memory_share: float
    pool_bytes: int = Field(description="Of its KV pool.")
    pool_tokens: int
    pool_requests: int = Field(description="Of the lengths that were asked about.")
    command: str = Field(description="A shell's command line that starts the engine for this set-up.")


class Prediction(_Open):
    """What `forerun predict --json` prints."""

    workload: Workload
    device: str
    settings: dict[str, Any] = Field(description="With the defaults filled in.")
    costs: dict[str, Cost] = Field(description="By names like latency_ms, memory_bytes, energy_j and lut.")
    throughput: dict[str, float]
    fits: bool | None
    verdict: Verdict | None
    engine: Engine | None = Field(None, description="For a served generation.")
    assumptions: list[str]
    warnings: list[str]


class Explained(BaseModel):
    prediction: Prediction
    title: str
    layers: list[dict[str, Any]] = Field(description="The costliest, with the copies of a repeated one summed.")
    memory: dict[str, Any] | None = Field(description="Bands of bytes over the step's operators.")
    roofline: dict[str, Any] | None = Field(description="The device's roofs, and a dot for each distinct kernel.")


class Comparison(BaseModel):
    """What `forerun compare --json` prints."""

    rank_by: str
    shared_price: dict[str, Any] | None = Field(description="`per_hour` and `devices`, if several have one price.")
    rows: list[dict[str, Any]] = Field(description="Each a prediction with a rank, or a device with an error.")
    warnings: list[str]


class Fit(_Open):
    """What `forerun fit --json` prints."""

    setting: Literal["batch", "seq", "rate", "concurrency"]
    largest: int | float | None
    largest_safe: int | float | None
    prediction: Prediction


class Upload(BaseModel):
    model: str = Field(description="Give this as a question's model.")


class Health(BaseModel):
    status: Literal["ok"]
    version: str
    workers: int
    busy: int
    waiting: int


REFUSALS: dict[int | str, Schema] = {
    "4XX": {"model": Error, "description": "Bad input, a missing token, or a limit of size, time or memory."},
    503: {"model": Error, "description": "The queue is full, or the worker died. Try again."},
}


def _setting(spec: SettingSpec, is_swept: bool) -> Schema:
    schema = spec.type.json_schema()
    if is_swept or spec.type.takes_list:
        schema = {"anyOf": [schema, {"type": "array", "items": schema}]}
    return schema | {"description": spec.help}


def _question(kind: str) -> Schema:
    keys = {
        "model": {"anyOf": [_TEXT, _OBJECT], "description": _MODEL_HELP},
        "device": _DEVICE,
        **{name: _setting(spec, name in SWEPT_KEYS.get(kind, ())) for name, spec in specs_in_help_order().items()},
        **{name: _OWN[name] for name in OWN_KEYS[kind]},
        "predictor": _TEXT | {"description": "A name from /v1/predictors."},
    }
    required = ["model", "device"]
    if kind == "compare":
        required = ["model"]
        keys["device"] = {"anyOf": [_TEXT, {"type": "array", "items": _DEVICE}], "description": "Default: every GPU."}
        keys["price_per_hour"] = {"anyOf": [_PRICE, _OBJECT | {"additionalProperties": _PRICE}]}
    return _OBJECT | {"properties": keys, "required": required}


def _form(what: str, fields: Schema) -> Schema:
    file = _TEXT | {"format": "binary", "description": what}
    return {"multipart/form-data": {"schema": _OBJECT | {"properties": {"file": file, **fields}, "required": ["file"]}}}


def _body(content: Schema) -> Schema:
    return {"requestBody": {"required": True, "content": content}}


def question_body(kind: str) -> Schema:
    """Describe the body of one kind of question, as JSON and as a form. `kind` is a key of OWN_KEYS."""
    question = _question(kind)
    fields = {
        name: _TEXT | {"default": "", "description": key.get("description", "")}
        for name, key in question["properties"].items()
        if name != "model"
    }
    return _body({"application/json": {"schema": question, "example": _EXAMPLES[kind]}} | _form(_MODEL_FILE, fields))


_MODEL_FILE = f"The model: {', '.join(MODEL_SUFFIXES)}."
_ROWS = {"type": "array", "items": _question("predict"), "maxItems": MAX_BATCH_ROWS}
BATCH_BODY = _body({"application/json": {"schema": _ROWS, "example": [_VISION, _VISION | {"device": "l4"}]}})
UPLOAD_BODY = _body(_form(_MODEL_FILE, {}))
ENTRY_BODY = _body(_form("The task's template.csv, filled in.", {}))
