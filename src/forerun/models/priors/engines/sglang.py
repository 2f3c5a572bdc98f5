"""The defaults of SGLang's server, read from release 0.5.14."""

import math
from collections.abc import Mapping
from typing import ClassVar, NamedTuple

from forerun.models.priors.engines.engine import Engine, Flags, Pool, if_several, rounded_down
from forerun.models.priors.engines.paging import Paging
from forerun.models.priors.memory.platform import ENGINE_BYTES
from forerun.workloads.quantisation import declaration


class _Tier(NamedTuple):
    below_gib: float
    chunk_tokens: int
    graph_requests: int  # the largest batch that gets a CUDA graph
    graph_requests_on_many: int  # on four GPUs or more


_TIERS = (
    _Tier(20, 2048, 8, 8),
    _Tier(35, 2048, 24, 80),
    _Tier(60, 4096, 32, 160),
    _Tier(160, 8192, 256, 512),
    _Tier(math.inf, 16384, 512, 512),
)
_MOST_PREFILL_TOKENS = 16384  # the default of --max-prefill-tokens, a second limit on a step
# The counts of prompt tokens that get a CUDA graph.
_PREFILL_GRAPH_TOKENS = (
    *range(4, 33, 4),
    *range(48, 257, 16),
    *range(288, 513, 32),
    *range(576, 1025, 64),
    *range(1280, 4097, 256),
    *range(4608, 16385, 512),
)


class Sglang(Engine):
    """SGLang, whose share covers only the weights and the pool. See `_handle_gpu_memory_settings` in its source."""

    name = "SGLang"
    share_flag = "--mem-fraction-static"
    length_flag = "--context-length"
    requests_flag = "--max-running-requests"
    least_capability = (7, 5)
    mixes_prefill = False
    unloadable: ClassVar[Mapping[str, tuple[int, ...]]] = {declaration.ODD_AWQ: (0,), declaration.ODD_GPTQ: (0,)}

    @property
    def default_share(self) -> float:
        return max(0.001, round(1 - self._held_back_mib / (1024 * self._card_gib), 3))

    @property
    def highest_share(self) -> float:
        return rounded_down(1 - 2 * self._running_bytes / self.free_bytes)  # twice, since it is only an estimate

    @property
    def is_share_too_high(self) -> bool:
        return (1 - self.share) * self.free_bytes < self._running_bytes

    @property
    def share_meaning(self) -> str:
        return "of the free memory for the weights and the KV pool"

    @property
    def default_chunk_tokens(self) -> int:
        """The ranks of data-parallel attention share one chunk."""
        return max(1, self._tier.chunk_tokens // self.generation.attention_ranks)

    @property
    def chunk_tokens(self) -> int:
        """It decodes in steps of their own, so many requests do not raise it."""
        return self.settings.max_batch_tokens or self.default_chunk_tokens

    @property
    def max_requests(self) -> int:
        return self.settings.max_requests or self.default_max_requests

    @property
    def default_max_requests(self) -> int:
        pool_tokens = self.pool_bytes // max(1, self.paging.bytes_per_token)
        return min(4096, max(2048, 512 * pool_tokens // self.request_tokens))

    @property
    def pool(self) -> Pool:
        return Pool(self.share * self.free_bytes - self.step.parameter_bytes, self.context_bytes)

    @property
    def paging(self) -> Paging:
        """For a few designs it gives layers with a window a fifth less room, which is not counted here."""
        return Paging.keeping_every_token(self.groups, block_tokens=1, state_bytes=self.states.bytes_per_request)

    @property
    def request_tokens(self) -> int:
        """It cuts an answer short two tokens before its context length, and refuses a prompt within six."""
        return max(super().request_tokens + 2, max(self.generation.prompt_tokens) + 7)

    @property
    def _card_gib(self) -> float:
        """As nvidia-smi lists it."""
        return (self.device.memory_gib or 0) - (self.device.ecc_gib or 0)

    @property
    def _tier(self) -> _Tier:
        return next(tier for tier in _TIERS if self._card_gib < tier.below_gib)

    @property
    def _held_back_mib(self) -> float:
        tier, ranks = self._tier, self.generation.attention_ranks
        graph_requests = tier.graph_requests if self._stage_devices < 4 else tier.graph_requests_on_many
        chunk_tokens = ranks * self.settings.max_batch_tokens if self.settings.max_batch_tokens else tier.chunk_tokens
        held_mib = 512 + 1.5 * chunk_tokens + 2 * graph_requests + 128 * self.generation.device_count
        if ranks > 1:  # its graphs are padded to the requests of all ranks
            held_mib += graph_requests * ranks * (4.5 if graph_requests > 300 else 3)
        return held_mib + self._prefill_graphs_mib

    @property
    def _stage_devices(self) -> int:
        """What it calls the tensor-parallel size, which takes in the ranks of data-parallel attention."""
        return self.generation.devices * self.generation.attention_ranks

    @property
    def _flagged_requests(self) -> int:
        return self.started_requests * self.generation.attention_ranks

    @property
    def _prefill_graphs_mib(self) -> int:
        if self.device.capability is None:  # it captures them on CUDA only
            return 0
        if any(stage.kind in ("latent_attention", "sparse_attention") for stage in self.generation.stages):
            return 1536
        longest = min(self.chunk_tokens, self.request_tokens)
        return 8 * sum(tokens <= longest for tokens in _PREFILL_GRAPH_TOKENS)

    @property
    def _running_bytes(self) -> int:
        """What has to fit beside the share."""
        return self.chunk_activation_bytes + ENGINE_BYTES

    def _program(self, location: str) -> list[str]:
        return ["python", "-m", "sglang.launch_server", "--model-path", location]

    def _flags(self) -> Flags:
        ranks, chunk_tokens = self.generation.attention_ranks, self._flagged_chunk_tokens
        return {
            "--chunked-prefill-size": chunk_tokens and ranks * chunk_tokens,
            "--max-prefill-tokens": chunk_tokens if self.chunk_tokens > _MOST_PREFILL_TOKENS else None,
            "--tp-size": if_several(self._stage_devices),
            "--ep-size": if_several(self.generation.expert_devices),
            "--dp-size": if_several(ranks),
            "--enable-dp-attention": ranks > 1,
            # Without these, the output layer and the dense layers are split over the GPUs of all ranks.
            "--enable-dp-lm-head": ranks > 1,
            "--moe-dense-tp-size": 1 if ranks > 1 and self.generation.devices == 1 else None,
            "--pp-size": if_several(self.generation.pipeline_stages),
            "--dtype": self._asked_dtype,
            "--kv-cache-dtype": self._cache_dtype,
            self.share_flag: self.share,  # always, since its default moves with the release and the model's kind
        }

    @property
    def _cache_dtype(self) -> str | None:
        if self.generation.kv_bits == 8:
            return "fp8_e4m3"
        overrides_checkpoint = self.settings.kv_bits == 16 and self.step.precision in ("bf16", "fp8")
        return "bf16" if overrides_checkpoint else None
