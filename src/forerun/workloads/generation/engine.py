"""The kernels of a serving engine such as vLLM or SGLang, which PyTorch has no operators for.

Measured kernels and served models are both built from these, so what is learned of one holds for the other.
"""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from statistics import NormalDist
from typing import Any, NamedTuple

from forerun.workloads.core.graph import Graph, Op, Step, Tensor
from forerun.workloads.core.precision import FLOAT32_PRECISIONS
from forerun.workloads.core.weight_formats import FP8_DTYPE, WIDE_BITS, Narrowing, asked_narrowing

DTYPES = {"fp16": "float16", "bf16": "bfloat16", "fp8": FP8_DTYPE, **dict.fromkeys(FLOAT32_PRECISIONS, "float32")}
_CACHE_DTYPES = {8: FP8_DTYPE, 16: "float16"}

# A request is its new tokens and its whole length, those included. A mapping counts those that are alike.
Requests = Sequence[tuple[int, int]] | Mapping[tuple[int, int], int]


def experts_touched(tokens: int, experts: int, active: int) -> int:
    """Return how many experts get a token, on average, if each token picks `active` of them evenly."""
    return max(active, round(experts * (1 - (1 - active / experts) ** tokens)))


class Spread(NamedTuple):
    """How whole experts are shared out."""

    devices: int = 1  # that each hold as many
    ranks: int = 1  # that each send as many tokens


def _most_touched(tokens: int, experts: int, active: int, devices: int) -> int:
    """Return how many experts get a token on the busiest device, which the others wait for. Each holds `experts`."""
    if devices == 1:
        return experts_touched(tokens, experts, active)
    chance = 1 - (1 - active / (experts * devices)) ** tokens
    deviations = NormalDist().inv_cdf((devices - 0.375) / (devices + 0.25))  # Blom's estimate of the largest draw
    busiest = experts * chance + deviations * math.sqrt(experts * chance * (1 - chance))
    return max(1, min(experts, tokens * active, round(busiest)))


class EngineKernels:
    """Collects kernels in the order that they run. `module` and `phase` label those that follow."""

    def __init__(self, precision: str) -> None:
        """In fp8, the operands of products are fp8 and all else is bf16."""
        self.precision = precision
        self._results = DTYPES["bf16" if precision == "fp8" else precision]
        self._usual = asked_narrowing(precision, None)
        self.tensors: list[Tensor] = []
        self.ops: list[Op] = []
        self.originals: list[int] = []  # for each kernel, the one that it repeats, or else itself
        self.module = ""
        self.phase = "forward"

    def graph(self, step: Step) -> Graph:
        """Return the kernels so far as the graph of that step."""
        graph = Graph(tuple(self.tensors), tuple(self.ops), step)
        vars(graph)["operator_classes"] = tuple(self.originals)
        return graph

    def repeat(self, positions: range) -> None:
        """Run earlier kernels again, on the same tensors."""
        for position in positions:
            kind, inputs, outputs, attrs, _, _ = self.ops[position]
            self.ops.append(Op(kind, inputs, outputs, attrs, self.module, self.phase))
            self.originals.append(position)

    def unshared(self) -> tuple[list[int], tuple[Op, ...]]:
        """Return the kernels as if none were a repeat, after the place in `tensors` of each tensor that they use."""
        copied: list[int] = []
        ops = []
        for kind, inputs, (output,), attrs, module, phase in self.ops:
            first = min(inputs)  # a kernel's tensors are made together, its result last
            shift = len(copied) - first
            copied += range(first, output + 1)
            ops.append(Op(kind, tuple([index + shift for index in inputs]), (output + shift,), attrs, module, phase))
        return copied, tuple(ops)

    def linear(self, tokens: int, outputs: int, inputs: int, narrowing: Narrowing | None = None) -> None:
        """Add a product. With no `narrowing`, it is in the kernels' own precision."""
        self._product(tokens, (outputs,), inputs, narrowing or self._usual)

    def plain_linear(self, tokens: int, outputs: int, inputs: int) -> None:
        """Add a product that is left out of quantisation, as routers and the output layer are."""
        self._product(tokens, (outputs,), inputs, None)

    def attention(
        self, requests: Requests, heads: int, kv_heads: int, head_size: int, window: int = 0, kv_bits: int | None = None
    ) -> None:
        """Add causal attention over a paged cache. A `window` of 0 keeps every token."""
        cache_dtype = _CACHE_DTYPES[kv_bits] if kv_bits else self._results
        alike = [(new, length, count) for (new, length), count in Counter(requests).items()]
        pairs = sum(count * (_pairs(length, window) - _pairs(length - new, window)) for new, length, count in alike)
        keys = sum(count * (min(length, new - 1 + window) if window else length) for new, length, count in alike)
        query = (sum(count * new for new, _, count in alike), heads, head_size)
        cache = [self._tensor(cache_dtype, keys, kv_heads, head_size, role="buffer") for _ in ("keys", "values")]
        operands = [self._tensor(self._results, *query), *cache]
        result = self._tensor(self._results, *query)
        self._run("_paged_attention", operands, result, requests=sum(each[2] for each in alike), pairs=pairs)

    def experts(
        self,
        tokens: int,
        width: int,
        inner: int,
        experts: int,
        active: int,
        narrowing: Narrowing | None = None,
        *,
        is_gated: bool = True,
        spread: Spread | None = None,
    ) -> None:
        """Add feed-forward experts, from the router's scores to the sum of their results.

        If they are spread, `experts` are one device's and `tokens` are one rank's.
        """
        devices, ranks = spread or Spread()
        tokens *= ranks
        touched = _most_touched(tokens, experts, active, devices)
        routed = -(-tokens * active // devices)
        # vLLM's passes run over a row for each of a token's experts, whichever device holds it. Those in fp4 do not.
        is_fp4 = narrowing is not None and narrowing.operands is not None and narrowing.bits < 8
        sharers = devices if is_fp4 else 1
        widened = 2 * inner if is_gated else inner
        self.elementwise(tokens, experts * devices, 2 * active)
        self._product(routed, (touched, widened), width, narrowing or self._usual)
        self.elementwise(-(-tokens * active // sharers), widened, inner)  # the activation
        self._product(routed, (touched, width), inner, narrowing or self._usual)
        self.elementwise(tokens, -(-active * width // sharers), width)  # the sum over each token's experts

    def all_reduce(self, elements: int, devices: int) -> None:
        """Add a sum of so many elements over the devices."""
        message = self._tensor(self._results, elements)
        self._run("all_reduce", [message], message, devices=devices)

    def all_gather(self, elements: int, devices: int) -> None:
        """Add the joining of each device's share into a message of so many elements."""
        share, whole = (self._tensor(self._results, size) for size in (-(-elements // devices), elements))
        self._run("all_gather", [share], whole, devices=devices)

    def reduce_scatter(self, elements: int, devices: int) -> None:
        """Add a sum of so many elements over the devices, of which each keeps its share."""
        whole, share = (self._tensor(self._results, size) for size in (elements, -(-elements // devices)))
        self._run("reduce_scatter", [whole], share, devices=devices)

    def hand_over(self, elements: int, devices: int) -> None:
        """Add a message to the next stage of a pipeline. Each of its devices gets a share, and they join those."""
        self.all_gather(2 * -(-elements // devices), 2)  # between two devices, that sends one share over a link
        if devices > 1:
            self.all_gather(elements, devices)

    def stateful_pass(self, rows: int, read_width: int, written_width: int, state_bytes: int, flops: int = 0) -> None:
        """Add a fused pass that also reads the requests' recurrent state, and writes it back."""
        read = self._tensor(self._results, rows, read_width)
        state = [self._tensor("uint8", state_bytes, role="buffer") for _ in ("old", "new") if state_bytes]
        self._run("_engine_pass", [read, *state], self._tensor(self._results, rows, written_width), flops=flops)

    def elementwise(self, rows: int, read_width: int, written_width: int) -> None:
        """Add a fused pass over activations: a norm with its residual, a rotary embedding or a gated activation."""
        read, written = (self._tensor(self._results, rows, width) for width in (read_width, written_width))
        self._run("_engine_pass", [read], written)

    def _product(self, tokens: int, outer: tuple[int, ...], inputs: int, narrowing: Narrowing | None) -> None:
        """`outer` is the count of outputs, after that of the experts if the weights are a stack."""
        bits, narrow_operands = narrowing or (WIDE_BITS, None)
        operands = narrow_operands or self._results
        rows = self._tensor(operands, tokens, inputs)
        if int(bits) == (8 if narrow_operands else WIDE_BITS):  # the weights are of the operands' type
            weights = self._tensor(operands, *outer, inputs, role="parameter")
        else:
            weights = self._tensor("uint8", *outer, math.ceil(inputs * bits / 8), role="parameter")
        self._run("_engine_mm", [rows, weights], self._tensor(self._results, tokens, outer[-1]))

    def _tensor(self, dtype: str, *shape: int, role: str = "activation") -> int:
        strides = tuple(math.prod(shape[dim + 1 :]) for dim in range(len(shape)))
        self.tensors.append(Tensor(shape, strides, dtype, len(self.tensors), role))
        return len(self.tensors) - 1

    def _run(self, kind: str, inputs: list[int], output: int, **attrs: Any) -> None:
        self.originals.append(len(self.ops))
        self.ops.append(Op(kind, tuple(inputs), (output,), tuple(attrs.items()), self.module, self.phase))


def _pairs(length: int, window: int) -> int:
    """Count the pairs of a query and a key among the first `length` tokens."""
    seen = min(length, window or length)
    return seen * (seen + 1) // 2 + (length - seen) * seen
