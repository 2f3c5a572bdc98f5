"""The operator graph that every front end yields and everything downstream reads."""

import gzip
import hashlib
import io
import json
import math
import zlib
from collections.abc import Mapping, Sequence
from contextvars import ContextVar
from dataclasses import asdict, dataclass, field, fields, replace
from functools import cached_property
from operator import attrgetter
from pathlib import Path
from typing import Any, NamedTuple

from forerun._util.paths import write_atomically
from forerun.errors import ForerunError
from forerun.workloads.core.front_ends import SAVED_GRAPH_SUFFIX
from forerun.workloads.core.generation import Generation
from forerun.workloads.core.precision import CUDNN_OPERATORS, FP32, FP32_STRICT

FORMAT_VERSION = 6
SUFFIX = SAVED_GRAPH_SUFFIX
MAX_OPS = ContextVar("MAX_OPS", default=1_000_000)  # a server sets fewer
_MAX_UNPACKED_BYTES = 512 * 2**20  # of a million operators
_OPTIONAL_KEYS = (
    *("has_unmodelled_weights", "checkpoint_bits", "kv_bits", "quantisation", "narrowings", "checkpoint_traits"),
    *("max_positions", "short_positions", "yarn_positions", "expert_devices", "pipeline_stages"),
)
BEFORE_THE_STEP = -1
STORAGE_ROLES = ("parameter", "buffer", "input", "activation", "kv_cache", "gradient", "optimizer")

ELEMENT_BYTES = {
    "bool": 1, "uint8": 1, "int8": 1, "int16": 2, "int32": 4, "int64": 8,
    "uint16": 2, "uint32": 4, "uint64": 8,
    "float16": 2, "bfloat16": 2, "float32": 4, "float64": 8,
    "complex32": 4, "complex64": 8, "complex128": 16,
    "float8_e4m3fn": 1, "float8_e4m3fnuz": 1, "float8_e5m2": 1, "float8_e5m2fnuz": 1, "float8_e8m0fnu": 1,
}  # fmt: skip


# Named tuples, not dataclasses: a graph holds up to a million, and these are built five times faster.
class Tensor(NamedTuple):
    """One value in a graph. Views and in-place results share their source's `storage` number."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: str
    storage: int
    role: str = "activation"  # or "input", "parameter", "buffer"

    @property
    def elements(self) -> int:
        return math.prod(self.shape)

    @property
    def element_bytes(self) -> int:
        return ELEMENT_BYTES[self.dtype]

    @property
    def bytes(self) -> int:
        """Distinct bytes: broadcast and overlapping dimensions count once."""
        count = span = 1
        for size, stride in zip(self.shape, self.strides, strict=True):
            if stride or not size:
                count *= size
                span += (size - 1) * stride
        return max(0, min(count, span)) * ELEMENT_BYTES[self.dtype]

    @property
    def is_contiguous(self) -> bool:
        return self.strides_follow(range(len(self.shape)))

    @property
    def is_channels_last(self) -> bool:
        rank = len(self.shape)
        return rank in (4, 5) and self.strides_follow((0, *range(2, rank), 1))

    @property
    def is_dense(self) -> bool:
        """Whether the elements fill one block of memory, in any order."""
        return self.strides_follow(sorted(range(len(self.shape)), key=lambda dim: -self.strides[dim]))

    def strides_follow(self, outer_to_inner: "range | tuple[int, ...] | list[int]") -> bool:
        """Whether the elements are dense, with the dimensions in this order."""
        expected = 1
        for dim in reversed(outer_to_inner):
            if self.shape[dim] != 1 and self.strides[dim] != expected:
                return False
            expected *= self.shape[dim]
        return True


class Op(NamedTuple):
    """One operator. `inputs` and `outputs` index `Graph.tensors`, and so are the edges."""

    kind: str  # ATen's name, without the underscore that marks an in-place variant
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]
    attrs: tuple[tuple[str, Any], ...] = ()
    module: str = ""
    phase: str = "forward"  # or "backward", "optimizer"; in a generation, one of its PHASES


class Storage(NamedTuple):
    """A block of memory, which views and in-place results share. It exists while `ops[born:freed]` run."""

    bytes: int
    role: str
    born: int  # or BEFORE_THE_STEP
    freed: int


@dataclass(frozen=True)
class Step:
    """What one run of a graph stands for."""

    mode: str
    precision: str
    batch: int
    parameters: int
    trainable_parameters: int
    parameter_bytes: int
    tokens: int | None = None  # over the whole batch; in a generation, the new ones
    is_guessed: bool = False  # a real run may do quite other work: the warnings say why
    has_unmodelled_weights: bool = False  # real ones are stored in another form, so memory gets no verdict
    checkpoint_bits: int | None = None  # of most of a checkpoint's narrow weights, unless the precision says so


@dataclass(frozen=True)
class Graph:
    """One step of a model, as operators in the order that they run."""

    tensors: tuple[Tensor, ...]
    ops: tuple[Op, ...]
    step: Step
    assumptions: tuple[str, ...] = ()
    warnings: tuple[str, ...] = ()
    storages: tuple[Storage, ...] = ()  # by `Tensor.storage`; none in a graph of format 1
    generation: Generation | None = None  # if set, the operators are a few of its steps, and stand for the rest
    origin: Mapping[str, Any] | None = field(default=None, hash=False)  # what `forerun capture` was asked
    conditions: tuple[tuple[Any, ...], ...] = ()  # the facts of the card and the engine that its types rest on
    other_sizes: Mapping[str, Any] | None = field(default=None, hash=False)  # a `CapturedModel`, in a saved graph

    @cached_property
    def content_hash(self) -> str:
        """The hash by which rows and tasks name the graph."""
        return hashlib.sha256(self._json).hexdigest()[:32]

    @cached_property
    def operator_classes(self) -> Sequence[int]:
        """For each operator, the first that has its kind and attributes, and tensors that differ only in storage.

        Whoever builds a graph may know these already and set them, even if that keeps some equal operators apart.
        """
        layouts: dict[Any, int] = {}
        without_storage = map(attrgetter("shape", "strides", "dtype", "role"), self.tensors)
        layout_of = [layouts.setdefault(layout, len(layouts)) for layout in without_storage].__getitem__
        firsts: dict[Any, int] = {}
        return [
            firsts.setdefault((kind, attrs, len(inputs), *map(layout_of, inputs + outputs)), position)
            for position, (kind, inputs, outputs, attrs, _, _) in enumerate(self.ops)
        ]

    @cached_property
    def stream_memo(self) -> dict[Any, Any]:
        """A place for results that hold at any size. The graphs that are derived from one capture share it.

        Those have the same operators, edges, types, ranks and lifetimes. They differ in shapes, strides, integer
        attributes and bytes. `replace` gives a graph with a memo of its own.
        """
        return {}

    def relabelled(self, **changes: Any) -> "Graph":
        """Return the graph with other notes or another origin. It keeps what was worked out of its operators."""
        graph = replace(self, **changes)
        vars(graph)["stream_memo"] = self.stream_memo
        if "operator_classes" in vars(self):
            vars(graph)["operator_classes"] = self.operator_classes
        return graph

    @cached_property
    def has_float32_cudnn_kernel(self) -> bool:
        """Whether `fp32` and `fp32-strict` differ for it, on a GPU that has TF32."""
        operands = (self.tensors[op.inputs[0]] for op in self.ops if op.kind in CUDNN_OPERATORS)
        return any(tensor.dtype == "float32" for tensor in operands)

    @property
    def _format_version(self) -> int:
        """The oldest format that holds it, so that a graph keeps its bytes, and so the hash that tasks pin."""
        records = (self.step, self.generation) if self.generation else (self.step,)
        has_optional_key = any(key in _stored(record) for record in records for key in _OPTIONAL_KEYS)
        precision = self.step.precision
        if self.generation and self.generation.needs_format_6:
            return 6
        if self.other_sizes:
            return 5
        if has_optional_key or self.conditions:
            return 4
        if precision == FP32_STRICT or (precision == FP32 and self.has_float32_cudnn_kernel):
            return 4
        return 3 if self.generation else 2

    @cached_property
    def _json(self) -> bytes:
        record: dict[str, Any] = {
            "format_version": self._format_version,
            "step": _stored(self.step),
            "assumptions": self.assumptions,
            "warnings": self.warnings,
            "tensors": self.tensors,
            "ops": self.ops,
            "storages": self.storages,
        }
        if self.generation:
            record["generation"] = _stored(self.generation)
        if self.origin:
            record["origin"] = self.origin
        if self.conditions:
            record["conditions"] = self.conditions
        if self.other_sizes:
            record["other_sizes"] = self.other_sizes
        return json.dumps(record, separators=(",", ":"), allow_nan=False, check_circular=False).encode()

    def to_bytes(self) -> bytes:
        """Return the graph as gzipped JSON, which is the same on every machine."""
        return gzip.compress(self._json, compresslevel=4, mtime=0)

    def save(self, path: Path) -> None:
        write_atomically(path, self.to_bytes())

    @classmethod
    def load(cls, path: Path) -> "Graph":
        try:
            return cls.from_bytes(path.read_bytes(), str(path))
        except OSError as error:
            raise ForerunError(f"Cannot read the graph {path}: {error.strerror}. Check the path.") from error

    @classmethod
    def from_bytes(cls, packed: bytes, origin: str) -> "Graph":
        """Read what `to_bytes` wrote. `origin` names it in errors."""
        most_ops = MAX_OPS.get()
        most_bytes = max(2**20, _MAX_UNPACKED_BYTES * most_ops // 1_000_000)
        try:
            text = gzip.GzipFile(fileobj=io.BytesIO(packed)).read(most_bytes + 1)
            if len(text) > most_bytes:
                raise ForerunError(f"{origin} unpacks to over {most_bytes >> 20} MiB, the limit.")
            record = json.loads(text)
            if record["format_version"] > FORMAT_VERSION:
                raise ForerunError(f"{origin} is in a newer graph format. Upgrade Forerun to open it.")
            if len(record["ops"]) > most_ops:
                raise ForerunError(f"{origin} has {len(record['ops']):,} operators, and the limit is {most_ops:,}.")
            graph = cls._from_record(record)
            return graph._as_strict(text) if record["format_version"] < graph._format_version else graph
        except (OSError, EOFError, zlib.error, ValueError, LookupError, TypeError, RecursionError) as error:
            raise ForerunError(f"{origin} is damaged or is not a graph. Capture the model again.") from error

    def _as_strict(self, stored_json: bytes) -> "Graph":
        """Before format 4, "fp32" meant no TF32 at all. The graph keeps its bytes, since rows name it by their hash."""
        if self.step.precision != FP32:
            return self
        strict = replace(self, step=replace(self.step, precision=FP32_STRICT))
        vars(strict)["_json"] = stored_json
        return strict

    @classmethod
    def _from_record(cls, record: Mapping[str, Any]) -> "Graph":
        tensors = tuple(Tensor(tuple(shape), tuple(strides), *rest) for shape, strides, *rest in record["tensors"])
        ops = tuple(
            Op(kind, tuple(inputs), tuple(outputs), _frozen(attrs), module, phase)
            for kind, inputs, outputs, attrs, module, phase in record["ops"]
        )
        storages = tuple(map(Storage._make, record.get("storages", ())))
        step = Step(**record["step"])
        generation = Generation.from_dict(record["generation"]) if step.mode == "generate" else None
        notes = tuple(record["assumptions"]), tuple(record["warnings"])
        conditions = tuple(map(tuple, record.get("conditions", ())))
        graph = cls(
            tensors,
            ops,
            step,
            *notes,
            storages,
            generation,
            record.get("origin"),
            conditions,
            record.get("other_sizes"),
        )
        graph.require_well_formed()
        return graph

    def require_well_formed(self) -> None:
        """Raise ValueError or TypeError for a graph that no capture could give."""
        if any(len(t.shape) != len(t.strides) or t.dtype not in ELEMENT_BYTES for t in self.tensors):
            raise ValueError("malformed tensor")
        if any(not 0 <= index < len(self.tensors) for op in self.ops for index in op.inputs + op.outputs):
            raise ValueError("an edge leads nowhere")
        if not all(
            type(size) is type(born) is type(freed) is int
            and role in STORAGE_ROLES
            and 0 <= size < 2**63
            and BEFORE_THE_STEP <= born < freed <= len(self.ops)
            for size, role, born, freed in self.storages
        ):
            raise ValueError("malformed storage")


def _stored(record: Step | Generation) -> dict[str, Any]:
    """Return the fields but for optional ones at their defaults, so that a graph keeps its hash as keys are added."""
    unused = {
        each.name
        for each in fields(record)
        if each.name in _OPTIONAL_KEYS and getattr(record, each.name) == each.default
    }
    return {name: value for name, value in asdict(record).items() if name not in unused}


def _frozen(attrs: list[list[Any]]) -> tuple[tuple[str, Any], ...]:
    return tuple([(name, tuple(value) if type(value) is list else value) for name, value in attrs])
