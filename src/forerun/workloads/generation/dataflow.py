"""Finds a language model's parts in its captured prefill, by what flows into what. Names play no part."""

from collections.abc import Iterable
from dataclasses import dataclass, field

from forerun.errors import ForerunError
from forerun.workloads.core.generation import EXPERT_STAGES
from forerun.workloads.core.graph import Graph, Op, Tensor
from forerun.workloads.formulas import Call, count_work, resolve_call

_NORMS = ("rsqrt", "native_layer_norm", "_fused_rms_norm")
_CASTS = ("_to_copy", "clone")
_PRODUCTS = ("mm", "addmm", "bmm", "baddbmm")


@dataclass(eq=False)
class Part:
    """One layer of a language model, with the parts that feed it and read it."""

    # "embedding", "linear", "attention", "indexer", "recurrent", "experts", "ungated_experts" or "norm"; or one that
    # only marks where a value is from
    kind: str
    module: str = ""
    sizes: tuple[int, ...] = ()
    sources: frozenset["Part"] = frozenset()  # the parts whose results it reads
    operand: int = -1  # a linear's: the storage that it reads
    weights: tuple[int, ...] = ()  # their storages
    rows: int = 0
    readers: list["Part"] = field(default_factory=list)
    joins_stream: bool = False
    is_rotated: bool = False
    state: Tensor | None = None  # a recurrent layer's, besides the last tokens that its convolution keeps

    def fed_by(self, kind: str) -> list["Part"]:
        return [source for source in self.sources if source.kind == kind]


STREAM = Part("stream")  # the residual stream, which starts at the embedding
_WEIGHTS = frozenset({Part("weights")})


def cannot_serve(module: str, what: str) -> ForerunError:
    """Return the error for a module that no engine's stage stands for. `what` says why."""
    return ForerunError(f"--runtime serving cannot model {module or 'this model'}: {what}. Use --runtime eager.")


def split_into_parts(prefill: Graph, tokens: int) -> list[Part]:
    """Return the parts in the order that they run. `prefill` is that of one prompt of `tokens` tokens."""
    flow = _Flow(prefill, tokens)
    for op in prefill.ops:
        flow.follow(op, resolve_call(prefill, op))
    if flow.unexplained_states:
        raise cannot_serve("", "it keeps a state that is neither keys and values nor that of a recurrent layer")
    return flow.parts


class _Flow:
    def __init__(self, graph: Graph, tokens: int) -> None:
        assert graph.generation
        self.parts: list[Part] = []
        self._graph = graph
        self._tokens = tokens
        self._origins: dict[int, frozenset[Part]] = {}  # by storage
        self._copied_from: dict[int, int] = {}
        self._averaged_elements = 0
        shapes = {tensor.storage: tensor.shape for tensor in reversed(graph.tensors)}  # as they were made
        self._caches: dict[int, Part] = {}
        for layer in graph.generation.caches:
            _, heads, _, key_size = shapes[layer.keys]
            value_size = shapes[layer.values][-1]
            cache = Part("cache", sizes=(heads, key_size, value_size, layer.window))
            self._caches |= {layer.keys: cache, layer.values: cache}
        self.unexplained_states = {
            number: shapes[number]
            for number, storage in enumerate(graph.storages)
            if storage.role == "kv_cache" and storage.bytes and shapes.get(number) and number not in self._caches
        }
        self._choices: dict[int, int] = {}  # of the latest top-k among so many, how many it picks

    def follow(self, op: Op, call: Call) -> None:
        if call.kind.endswith("_like") or call.kind.startswith("new_"):  # they take only a shape
            return
        origins = self._from(call.inputs)
        if call.kind == "embedding" and self._from(call.inputs[:1]) == _WEIGHTS:
            self._add(Part("embedding", op.module, call.inputs[0].shape, weights=(self._first(call.inputs[0]),)))
            origins = frozenset({STREAM})
        elif origins - _WEIGHTS:
            origins = self._after(op, call, origins - _WEIGHTS)
        if call.kind in _CASTS:
            self._copied_from[call.outputs[0].storage] = self._first(call.inputs[0])
        for result in call.outputs:
            cache = self._caches.get(result.storage)
            self._origins[result.storage] = origins | {cache} if cache else origins

    def _after(self, op: Op, call: Call, origins: frozenset[Part]) -> frozenset[Part]:
        if call.kind == "convolution":
            return self._convolution(op, call, origins)
        if fused := self._fusing(call, origins):
            return self._within(fused, call, origins)
        if call.kind == "topk":
            self._choices[call.inputs[0].shape[-1]] = call.outputs[0].shape[-1]
        work = count_work(call)
        if work.op_class == "unknown":
            raise cannot_serve(op.module, f"it runs {call.kind}, whose work is not known")
        if work.op_class == "attention":
            return self._attention(op, call.inputs[0], call.inputs[2].shape[-1], origins)
        if work.matrices:
            return self._product(op, call, origins)
        if call.kind == "mean":
            self._averaged_elements = call.inputs[0].elements
        elif call.kind in _NORMS:
            elements = self._averaged_elements if call.kind == "rsqrt" else call.inputs[0].elements
            self.parts.append(Part("norm", op.module, (max(1, elements // self._tokens),), origins))
        elif call.kind == "mul" and any(each.elements > 1 and not self._from([each]) for each in call.inputs):
            for part in origins - {STREAM}:  # times something that follows from the positions alone
                part.is_rotated = True
        if STREAM not in origins:
            return origins
        for part in origins - {STREAM}:
            part.joins_stream = True
        return frozenset({STREAM})

    def _convolution(self, op: Op, call: Call, origins: frozenset[Part]) -> frozenset[Part]:
        """A convolution whose last inputs are kept opens a recurrent layer."""
        channels, per_group, taps = call.inputs[1].shape[:3]
        kept = (number for number, shape in self.unexplained_states.items() if shape[1:] == (channels, taps))
        number = next(kept, None)
        if number is None or per_group > 1 or any(part.kind != "linear" for part in origins):
            raise cannot_serve(op.module, "it runs a convolution that opens no recurrent layer")
        del self.unexplained_states[number]
        return self._add(Part("recurrent", op.module, (channels, taps), origins))

    def _fusing(self, call: Call, origins: frozenset[Part]) -> Part | None:
        """Return the layer that the operator is inside of, if an engine has kernels of its own for all of that."""
        fused = [part for part in origins if part.kind in ("recurrent", "indexer")]
        if not fused or STREAM in origins or (call.kind in _PRODUCTS and self._from(call.inputs[-1:]) == _WEIGHTS):
            return None
        if len(fused) > 1:
            raise cannot_serve(min(part.module for part in fused), "it mixes the states of several layers")
        return None if any(part.kind in ("cache", "attention") for part in origins) else fused[0]

    def _within(self, part: Part, call: Call, origins: frozenset[Part]) -> frozenset[Part]:
        for source in origins - part.sources - {part}:
            source.readers.append(part)
            part.sources |= {source}
        for result in call.outputs:
            if part.kind == "recurrent" and part.state is None and result.storage in self.unexplained_states:
                del self.unexplained_states[result.storage]
                part.state = result
        # The short prompt may have fewer tokens than are picked, and then the list of them is padded.
        if part.kind == "indexer" and (call.kind == "topk" or (call.kind == "constant_pad_nd" and part.sizes[2])):
            part.sizes = (*part.sizes[:2], call.outputs[0].shape[-1])
        return frozenset({part})

    def _indexer(self, op: Op, query: Tensor, origins: frozenset[Part]) -> frozenset[Part] | None:
        """Scores against one kept key for each token, with no values, open an indexer."""
        head_size = query.shape[-1]
        for number, shape in self.unexplained_states.items():
            if shape == (1, self._tokens, head_size) and self._origins.get(number, _WEIGHTS) <= origins:
                del self.unexplained_states[number]
                heads = query.elements // (self._tokens * head_size)
                return self._add(Part("indexer", op.module, (heads, head_size, 0), origins))
        return None

    def _product(self, op: Op, call: Call, origins: frozenset[Part]) -> frozenset[Part]:
        if call.kind == "_grouped_mm":
            routed, stack = call.inputs[:2]
            return self._experts(op, routed, stack, routed.shape[0] // self._tokens)
        if call.kind not in _PRODUCTS:
            raise cannot_serve(op.module, f"it runs {call.kind}")
        left, right = call.inputs[-2:]
        if self._from([right]) == _WEIGHTS:
            if len(right.shape) > 2 and right.shape[0] > 1:
                # Every token goes through every expert, and the router's zeros drop the rest. An engine skips those.
                if active := self._choices.get(right.shape[0]):
                    return self._experts(op, left, right, active)
                raise cannot_serve(op.module, "it multiplies by a stack of weights, with no choice among them")
            inputs, outputs = right.shape[-2:]
            weights = (self._first(right),)
            rows = left.elements // inputs
            sources = self._from([left]) - _WEIGHTS
            if experts := frozenset(part for part in sources if part.kind in EXPERT_STAGES):
                for router in sources - experts:  # experts in a narrower space, whose results it has weighted
                    router.joins_stream = True
                sources = experts
            return self._add(Part("linear", op.module, (outputs, inputs), sources, self._first(left), weights, rows))
        if scores := [part for part in self._from([left]) if part.kind == "attention"]:  # spelled out: times the values
            scores[0].sizes = (*scores[0].sizes[:2], right.shape[-1])
            masks = {part for part in self._from([left]) if part.kind == "indexer"}
            for source in (self._from([right]) | masks) - _WEIGHTS - scores[0].sources - {STREAM}:
                source.readers.append(scores[0])
                scores[0].sources |= {source}
            return frozenset(scores)
        return self._indexer(op, left, origins) or self._attention(op, left, left.shape[-1], origins)

    def _attention(self, op: Op, query: Tensor, value_size: int, origins: frozenset[Part]) -> frozenset[Part]:
        sizes = (query.elements // (self._tokens * query.shape[-1]), query.shape[-1], value_size)
        part = Part("attention", op.module, sizes, origins)
        if len(part.fed_by("cache")) != 1:
            raise cannot_serve(op.module, "its attention reads no cache of keys and values")
        return self._add(part)

    def _experts(self, op: Op, rows: Tensor, stack: Tensor, active: int) -> frozenset[Part]:
        experts, inputs, outputs = stack.shape
        sources = self._from([rows]) - _WEIGHTS
        opened = [part for part in sources if part.kind in EXPERT_STAGES]
        if not opened:
            sizes = (inputs, outputs // 2, experts, active)
            return self._add(Part("experts", op.module, sizes, sources, weights=(self._first(stack),)))
        width, inner, *counts = opened[0].sizes
        if (outputs, inputs // 2) == (width, inner) and inputs > inner:
            opened[0].kind, opened[0].sizes = "ungated_experts", (width, inputs, *counts)
        elif (outputs, inputs) != (width, inner):
            raise cannot_serve(op.module, "its experts are not feed-forward layers")
        opened[0].weights += (self._first(stack),)
        return frozenset(opened)

    def _add(self, part: Part) -> frozenset[Part]:
        self.parts.append(part)
        for source in part.sources - {STREAM}:
            source.readers.append(part)
        return frozenset({part})

    def _from(self, tensors: Iterable[Tensor]) -> frozenset[Part]:
        each = (_WEIGHTS if t.role == "parameter" else self._origins.get(t.storage, frozenset()) for t in tensors)
        return frozenset[Part]().union(*each)

    def _first(self, tensor: Tensor) -> int:
        """Return a tensor's storage before any casts."""
        return self._copied_from.get(tensor.storage, tensor.storage)
