"""What a graph has to hold so that any step of a generation follows from it."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from functools import cached_property
from typing import Any, NamedTuple

from forerun.workloads.core.precision import KV_BITS, WEIGHT_BITS
from forerun.workloads.core.runtimes import EAGER, SERVING
from forerun.workloads.core.weight_formats import NARROW_DTYPES, Narrowing, asked_narrowing

DEFAULT_NEW_TOKENS = 128
_MOST_BITS_A_WEIGHT = 2**16  # padding can make it many, in a tiny layer
PHASES = PREFILL, FIRST_DECODE, LAST_DECODE = "prefill", "decode", "last_decode"

# The sizes of each kind of stage. Those of one GPU, for one token.
STAGE_SIZES = {
    "pass": ("read", "written"),
    "linear": ("outputs", "inputs"),
    "plain_linear": ("outputs", "inputs"),  # never quantised
    "attention": ("heads", "kv_heads", "head_size", "window"),
    "latent_attention": ("heads", "latent_size", "head_size", "window"),
    "chunked_attention": ("heads", "kv_heads", "head_size", "window"),  # a query sees only its own chunk
    "sparse_attention": ("heads", "latent_size", "head_size", "selected"),  # latent, over the keys of an indexer
    "indexer": ("heads", "head_size", "selected"),
    "short_convolution": ("channels", "taps"),
    "recurrence": ("heads", "key_size", "value_size", "read", "state_element_bytes"),
    "experts": ("width", "inner", "experts", "active"),  # a token's active ones are among those of all GPUs
    "ungated_experts": ("width", "inner", "experts", "active"),
    "all_reduce": ("width",),
    "dispatch": ("width",),  # every rank's tokens go to the experts
    "combine": ("width",),  # and their results come back
    "hand_over": ("width",),  # to the next GPUs of a pipeline
    "last_tokens": ("width",),  # from here on, only each request's last token goes on
}
# Their kernels depend on the count of requests or on their lengths. The others' depend only on the count of tokens,
# which is that of the requests after "last_tokens".
REQUEST_STAGES = frozenset(
    {
        *("attention", "latent_attention", "chunked_attention", "sparse_attention", "indexer"),
        *("short_convolution", "recurrence"),
    }
)
EXPERT_STAGES = ("experts", "ungated_experts")
WEIGHT_STAGES = ("linear", "plain_linear", *EXPERT_STAGES)
_STAGES_OF_FORMAT_5 = {
    *("pass", "linear", "plain_linear", "attention", "latent_attention", "experts", "all_reduce", "last_tokens")
}
_KEYS_OF_FORMAT_6 = ("expert_devices", "pipeline_stages")


class Stage(NamedTuple):
    """One thing that a serving engine does in every step."""

    kind: str
    module: str
    sizes: tuple[int, ...]

    @property
    def window(self) -> int:
        """The most tokens of a request that it keeps, or 0 if it has no such limit."""
        return self.sizes[-1] if STAGE_SIZES[self.kind][-1] == "window" else 0


class CacheLayer(NamedTuple):
    """The storages of one layer's keys and values after the last captured step."""

    keys: int
    values: int
    window: int  # 0: it keeps every token


@dataclass(frozen=True)
class Generation:
    """The requests of a generation, and its cache or stages.

    The lengths are equally many, and repeat over the batch.
    """

    prompt_tokens: tuple[int, ...]
    new_tokens: tuple[int, ...]
    runtime: str
    kv_cache_bytes: int  # on each GPU, when every request is at its longest
    devices: int = 1  # that share each attention and dense layer
    weight_bits: int | None = None
    caches: tuple[CacheLayer, ...] = ()  # if eager
    stages: tuple[Stage, ...] = ()  # if served
    kv_bits: int | None = None  # None: the cache has the type of the activations
    max_positions: int | None = None  # if served: the longest request that the config allows
    short_positions: int | None = None  # if served: LongRoPE's original length, to which vLLM keeps by default
    yarn_positions: int | None = None  # if served: YaRN's original length times its factor
    checkpoint_traits: tuple[str, ...] = ()  # if served: what in the checkpoint some engines do not load
    quantisation: str | None = None  # the method, if the narrow weights are the checkpoint's own
    narrowings: tuple[tuple[str, Narrowing], ...] = ()  # if such a checkpoint is served: by the module of each stage
    expert_devices: int = 1  # if served: the GPUs that hold whole experts. With 1, `devices` share each expert.
    pipeline_stages: int = 1  # if served

    @property
    def attention_ranks(self) -> int:
        """The groups of GPUs that each have requests of their own, and share only the experts."""
        return max(1, self.expert_devices // self.devices)

    @property
    def device_count(self) -> int:
        """All the GPUs of one engine."""
        return self.devices * self.attention_ranks * self.pipeline_stages

    def narrowing(self, stage: Stage, precision: str) -> Narrowing | None:
        """Return how a stage's weights are quantised, or None if they are not."""
        if stage.kind not in ("linear", *EXPERT_STAGES):
            return None
        return self._narrowings.get(stage.module) or asked_narrowing(precision, self.weight_bits)

    @cached_property
    def _narrowings(self) -> dict[str, Narrowing]:
        return dict(self.narrowings)

    @property
    def decode_steps(self) -> int:
        """The count of steps after the prefill, which gives the first token."""
        return max(self.new_tokens) - 1

    def total_new_tokens(self, batch: int) -> int:
        return sum(self.new_tokens) * batch // len(self.new_tokens)

    def requests(self, batch: int) -> Counter[tuple[int, int]]:
        """How many there are of each prompt length and count of new tokens."""
        listed = Counter(zip(self.prompt_tokens, self.new_tokens, strict=True))
        return Counter({request: count * batch // len(self.new_tokens) for request, count in listed.items()})

    @property
    def settings(self) -> dict[str, Any]:
        """The settings that it was captured with, by name."""
        lengths = {"seq": self.prompt_tokens, "new_tokens": self.new_tokens}
        return {
            **{name: each if len(set(each)) > 1 else each[0] for name, each in lengths.items()},
            "runtime": self.runtime,
            "tensor_parallel": self.devices if self.devices > 1 else None,
            "expert_parallel": self.expert_devices if self.expert_devices > 1 else None,
            "pipeline_parallel": self.pipeline_stages if self.pipeline_stages > 1 else None,
            "weight_bits": self.weight_bits if self.weight_bits in WEIGHT_BITS else None,
            "kv_bits": self.kv_bits,
        }

    @property
    def needs_format_6(self) -> bool:
        """Whether a reader of earlier graph formats would misread it."""
        has_later_stage = any(stage.kind not in _STAGES_OF_FORMAT_5 for stage in self.stages)
        return has_later_stage or self.expert_devices > 1

    def to_dict(self) -> dict[str, Any]:
        """Return the record that `from_dict` reads. One that an earlier format holds keeps its keys."""
        return {name: value for name, value in asdict(self).items() if name not in _KEYS_OF_FORMAT_6 or value != 1}

    @classmethod
    def from_dict(cls, record: Mapping[str, Any]) -> "Generation":
        """Read a stored record. A malformed one raises ValueError, LookupError or TypeError."""
        found = cls(
            tuple(record["prompt_tokens"]),
            tuple(record["new_tokens"]),
            record["runtime"],
            record["kv_cache_bytes"],
            record["devices"],
            record["weight_bits"],
            tuple(map(CacheLayer._make, record["caches"])),
            tuple(Stage(kind, module, tuple(sizes)) for kind, module, sizes in record["stages"]),
            record.get("kv_bits"),
            max_positions=record.get("max_positions"),
            short_positions=record.get("short_positions"),
            yarn_positions=record.get("yarn_positions"),
            checkpoint_traits=tuple(map(str, record.get("checkpoint_traits", ()))),
            quantisation=record.get("quantisation"),
            narrowings=tuple((module, Narrowing(*each)) for module, each in record.get("narrowings", ())),
            expert_devices=record.get("expert_devices", 1),
            pipeline_stages=record.get("pipeline_stages", 1),
        )
        if not found._is_well_formed():
            raise ValueError("malformed generation")
        return found

    def _is_well_formed(self) -> bool:
        counts = (*self.prompt_tokens, *self.new_tokens, self.devices, self.weight_bits or 1)
        counts += (self.max_positions or 1, self.short_positions or 1, self.yarn_positions or 1)
        counts += (self.expert_devices, self.pipeline_stages)
        sizes = (self.kv_cache_bytes, *(size for stage in self.stages for size in stage.sizes))
        return (
            len(self.prompt_tokens) == len(self.new_tokens) > 0
            and self.runtime == (SERVING if self.stages else EAGER).name
            and all(type(count) is int and count > 0 for count in counts)
            and all(type(size) is int and size >= 0 for size in sizes)
            and all(len(stage.sizes) == len(STAGE_SIZES[stage.kind]) for stage in self.stages)
            and all(min(stage.sizes) > 0 for stage in self.stages if stage.kind not in _STAGES_OF_FORMAT_5)
            and (self.expert_devices == 1 or self.expert_devices % self.devices == 0)
            and self.pipeline_stages == 1 + sum(stage.kind == "hand_over" for stage in self.stages)
            and self.kv_bits in (None, *KV_BITS)
            and isinstance(self.quantisation, str | None)
            and all(1 <= each.bits <= _MOST_BITS_A_WEIGHT for each in self._narrowings.values())
            and all(each.operands in (None, *NARROW_DTYPES) for each in self._narrowings.values())
        )


def pair_lengths(
    seq: int | tuple[int, ...], new_tokens: int | tuple[int, ...]
) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """Return equally many prompt lengths and counts of new tokens. A single number holds for every request."""
    prompts, news = (each if isinstance(each, tuple) else (each,) for each in (seq, new_tokens))
    count = max(len(prompts), len(news))
    return prompts * (count // len(prompts)), news * (count // len(news))
