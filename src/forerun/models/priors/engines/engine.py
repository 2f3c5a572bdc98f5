"""What all serving engines share: a KV pool of a fixed size, which has to hold the batch."""

import math
import shlex
from abc import ABC, abstractmethod
from bisect import bisect_right
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, ClassVar, NamedTuple, Self

from forerun.devices import Device
from forerun.models.priors.engines.checkpoint import Checkpoint
from forerun.models.priors.engines.paging import LayerGroup, Paging, States, layer_groups, recurrent_states
from forerun.models.priors.memory import platform
from forerun.workloads.core.generation import Generation, pair_lengths
from forerun.workloads.core.graph import Graph, Step
from forerun.workloads.core.settings import Settings
from forerun.workloads.core.stacks import stack_version
from forerun.workloads.core.value_types import MAX_COUNT
from forerun.workloads.generation import serving

QUANTISED_PLACEHOLDER = "QUANTISED_MODEL"
DTYPES = {"fp16": "float16", "bf16": "bfloat16", "fp32": "float32", "fp32-strict": "float32", "tf32": "float32"}
# Both are judgements. The first is of the context, graphs, workspaces and activations, none of which was measured.
_OVERHEAD_MARGIN_SHARE = 0.5
_WEIGHTS_MARGIN_SHARE = 0.02

# A flag and its value. With True it stands alone, and with None or False it is left out.
Flags = dict[str, str | float | bool | None]


class Pool(NamedTuple):
    """The memory that an engine sets aside for the KV cache."""

    bytes: float  # negative if the weights leave none
    overhead_bytes: float  # the estimates that were taken off on the way


@dataclass(frozen=True, kw_only=True)
class EngineBudget:
    """How a serving engine divides each GPU, and the command that starts it."""

    stack: str
    memory_share: float  # as that engine means it
    pool_bytes: int
    pool_tokens: int  # with every layer keeping them
    pool_requests: int  # of the lengths that were asked about
    batch_bytes: int  # what the batch takes of the pool
    longest_request_tokens: int  # that the pool and the config allow
    max_requests: int  # that it runs at once
    prefill_chunk_tokens: int
    command: str


@dataclass(frozen=True)
class Engine(ABC):
    """An engine's rules, applied to one model, card and batch. Sizes are each GPU's."""

    generation: Generation
    step: Step
    device: Device
    settings: Settings

    name: ClassVar[str]
    share_flag: ClassVar[str]
    length_flag: ClassVar[str]
    requests_flag: ClassVar[str]
    runs_without_cuda: ClassVar[bool] = True
    quantises_to_fp8: ClassVar[bool] = True  # as it loads a 16-bit checkpoint
    # How it schedules; see `serving.scheduler.Policy`.
    mixes_prefill: ClassVar[bool] = True
    reserves_whole_request: ClassVar[bool] = True  # if not, it preempts when the pool runs out
    # A checkpoint's traits that it does not load, each with the first such release.
    unloadable: ClassVar[Mapping[str, tuple[int, ...]]] = {}

    @property
    @abstractmethod
    def least_capability(self) -> tuple[int, int]:
        """Of the oldest NVIDIA card that it runs on."""

    @property
    @abstractmethod
    def default_share(self) -> float: ...

    @property
    @abstractmethod
    def highest_share(self) -> float:
        """The most with which it starts and still has room to run."""

    @property
    @abstractmethod
    def default_chunk_tokens(self) -> int:
        """The most prompt tokens in one step."""

    @property
    @abstractmethod
    def default_max_requests(self) -> int:
        """How many it runs at once."""

    @property
    @abstractmethod
    def pool(self) -> Pool: ...

    @property
    @abstractmethod
    def paging(self) -> Paging: ...

    @property
    @abstractmethod
    def share_meaning(self) -> str:
        """What the share is of, and what it pays for."""

    @abstractmethod
    def _program(self, location: str) -> list[str]:
        """The command's first words."""

    @abstractmethod
    def _flags(self) -> Flags:
        """Those besides the revision, the quantisation, the length and the count of requests."""

    @property
    def schedules_ahead(self) -> bool:
        """Whether the host prepares the next step while the GPU runs this one."""
        return True

    @property
    def share(self) -> float:
        return self.settings.memory_share or self.default_share

    @property
    def max_requests(self) -> int:
        """A step has at least one token for each request, so a small step lowers the default."""
        return self.settings.max_requests or min(self.default_max_requests, self.settings.max_batch_tokens or MAX_COUNT)

    @property
    def started_requests(self) -> int:
        """The limit that the command sets, which is high enough for the batch."""
        return max(self.max_requests, self.step.batch)

    @property
    def chunk_tokens(self) -> int:
        """A step has at least one token for each request."""
        return max(self.settings.max_batch_tokens or self.default_chunk_tokens, self.started_requests)

    @property
    def release(self) -> tuple[int, ...]:
        return stack_version(str(self.settings.stack))

    @property
    def total_bytes(self) -> int:
        return platform.reported_bytes(self.device)

    @property
    def context_bytes(self) -> int:
        """What is gone before the engine measures the card."""
        nccl_bytes = platform.NCCL_BYTES if self.generation.device_count > 1 else 0
        context_bytes = platform.usual_context_bytes(self.device, str(self.settings.stack))
        return context_bytes + nccl_bytes + platform.host_bytes(self.device)

    @property
    def free_bytes(self) -> int:
        """Before the weights are loaded."""
        return self.total_bytes - self.context_bytes

    @cached_property
    def groups(self) -> list[LayerGroup]:
        return layer_groups(self.generation, self.step)

    @cached_property
    def states(self) -> States:
        return recurrent_states(self.generation, self.step)

    @property
    def layout_fault(self) -> str | None:
        """Why it cannot share the model between the GPUs as it was asked to, if it cannot."""
        return None

    @cached_property
    def chunk_activation_bytes(self) -> int:
        """Of a full chunk, which the engine allows for whatever the batch."""
        one_chunk = replace(self.generation, prompt_tokens=(self.chunk_tokens,), new_tokens=(1,))
        return serving.activation_bytes(one_chunk, replace(self.step, batch=1), self.chunk_tokens)

    @property
    def is_share_too_high(self) -> bool:
        """Whether the engine fails because the share leaves it too little for all else."""
        return False

    @property
    def pool_bytes(self) -> int:
        return max(0, int(self.pool.bytes))

    @property
    def margin_bytes(self) -> int:
        """How much smaller the real pool may be."""
        overhead_bytes = _OVERHEAD_MARGIN_SHARE * self.pool.overhead_bytes
        return int(math.hypot(overhead_bytes, _WEIGHTS_MARGIN_SHARE * self.step.parameter_bytes))

    @property
    def batch_bytes(self) -> int:
        return self._needed_bytes(self.step.batch)

    def holds(self, with_spare: bool = False) -> bool:
        """Whether the engine runs the whole batch at once."""
        return self.step.batch <= self.max_requests and self.has_room(with_spare)

    def has_room(self, with_spare: bool = False) -> bool:
        """Whether the engine starts, and its pool holds every request at its longest."""
        spare_bytes = self.margin_bytes if with_spare else 0
        return not self.is_share_too_high and self.batch_bytes + spare_bytes <= self.pool.bytes

    @property
    def pool_requests(self) -> int:
        """Listed requests repeat as a whole."""
        listed = len(self.generation.new_tokens)
        return listed * bisect_right(range(listed, MAX_COUNT + 1, listed), self.pool.bytes, key=self._needed_bytes)

    def longest_request(self, spare_bytes: int = 0) -> int:
        """The most tokens of a single request that the pool and the config allow."""
        lengths = range(1, (self.max_positions or MAX_COUNT) + 1)
        paging = self.paging
        return bisect_right(lengths, self.pool.bytes - spare_bytes, key=lambda length: paging.needed_bytes({length: 1}))

    @property
    def request_tokens(self) -> int:
        """The length that the engine has to allow for the longest request."""
        return max(map(sum, zip(self.generation.prompt_tokens, self.generation.new_tokens, strict=True)))

    @property
    def max_positions(self) -> int | None:
        """The longest request that it allows for the model's config."""
        return self.generation.max_positions

    @property
    def unloadable_traits(self) -> list[str]:
        """What in the checkpoint stops this release from loading it."""
        known = (trait for trait in self.generation.checkpoint_traits if trait in self.unloadable)
        return [trait for trait in known if self.release >= self.unloadable[trait]]

    @property
    def is_too_long(self) -> bool:
        return self.request_tokens > (self.max_positions or math.inf)

    @property
    def start_up_tokens(self) -> int | None:
        """With no flags it starts only if the pool holds a request this long. None: it has no such check."""
        return None

    def resized(self, batch: int | None = None, seq: int | None = None) -> Self:
        """The same set-up with another batch, or with other prompts."""
        generation = self.generation
        if seq:
            prompts, new_tokens = pair_lengths(seq, generation.new_tokens)
            generation = replace(generation, prompt_tokens=prompts, new_tokens=new_tokens)
        return replace(self, generation=generation, step=replace(self.step, batch=batch or self.step.batch))

    def prefilling(self, graph: Graph) -> Graph:
        """The served graph, with the activations of this engine's chunk of the prompts."""
        size = serving.activation_bytes(self.generation, self.step, self.chunk_tokens)
        storages = (each._replace(bytes=size) if each.role == "activation" else each for each in graph.storages)
        return replace(graph, storages=tuple(storages))

    def tuned(self, change: Mapping[str, Any]) -> Self:
        """The same set-up with other settings of the engine's own."""
        generation = replace(self.generation, kv_bits=change.get("kv_bits", self.generation.kv_bits))
        return replace(self, generation=generation, settings=replace(self.settings, **change))

    def budget(self, checkpoint: Checkpoint) -> EngineBudget:
        return EngineBudget(
            stack=str(self.settings.stack),
            memory_share=self.share,
            pool_bytes=self.pool_bytes,
            pool_tokens=self.pool_bytes // max(1, self.paging.bytes_per_token),
            pool_requests=self.pool_requests,
            batch_bytes=self.batch_bytes,
            longest_request_tokens=self.longest_request(),
            max_requests=self.max_requests,
            prefill_chunk_tokens=self.chunk_tokens,
            command=self.command(checkpoint),
        )

    def command(self, checkpoint: Checkpoint) -> str:
        """One line for a POSIX shell."""
        if self._needs_other_checkpoint(checkpoint):
            checkpoint = Checkpoint(QUANTISED_PLACEHOLDER, is_quantised=True)
        quantises = self._is_asked_for_fp8 and not checkpoint.is_quantised
        has_own_limit = self.settings.max_requests or self.started_requests != self.default_max_requests
        flags: Flags = {
            "--revision": checkpoint.revision or None,
            self.length_flag: self.request_tokens,
            self.requests_flag: self._flagged_requests if has_own_limit else None,
            "--quantization": "fp8" if quantises else None,
            **self._flags(),
        }
        words = self._program(checkpoint.location)
        for flag, value in flags.items():
            if value:
                words += [flag] if value is True else [flag, str(value)]
        return shlex.join(words)

    def command_notes(self, checkpoint: Checkpoint) -> Iterator[str]:
        """What the user still has to supply."""
        if self._needs_other_checkpoint(checkpoint):
            yield (
                f"In the command, put a checkpoint that is already quantised this way in place of "
                f"{QUANTISED_PLACEHOLDER}: {self.name} reads the format from its config."
            )
        elif checkpoint.location == Checkpoint().location:
            yield f"In the command, put the model's repository or folder in place of {checkpoint.location}."

    def _needs_other_checkpoint(self, checkpoint: Checkpoint) -> bool:
        if self._is_asked_for_fp8:
            return checkpoint.is_quantised or not self.quantises_to_fp8
        return bool(self.generation.weight_bits) and not self.generation.quantisation

    @property
    def _is_asked_for_fp8(self) -> bool:
        """Whether the question narrows weights that the checkpoint does not hold in fp8."""
        return self.step.precision == "fp8" and not self.generation.quantisation

    @property
    def _asked_dtype(self) -> str | None:
        """Left to itself, an engine follows the checkpoint."""
        return DTYPES.get(self.step.precision) if "precision" in self.settings.stated else None

    @property
    def _flagged_requests(self) -> int:
        """The limit on requests, as the engine's flag counts them."""
        return self.started_requests

    @property
    def _flagged_chunk_tokens(self) -> int | None:
        is_own = self.settings.max_batch_tokens or self.chunk_tokens > self.default_chunk_tokens
        return self.chunk_tokens if is_own else None

    def _needed_bytes(self, batch: int) -> int:
        lengths = Counter[int]()
        for (prompt, new), count in self.generation.requests(batch).items():
            lengths[prompt + new] += count
        return self.paging.needed_bytes(lengths)


def if_several(count: int) -> int | None:
    """Return a count for a flag whose default is 1."""
    return count if count > 1 else None


def rounded_down(share: float) -> float:
    """Round down to two places, as a person would type a share."""
    return math.floor(100 * share) / 100
