"""The defaults of `vllm serve`, read from releases 0.10 to 0.36."""

import math
from collections.abc import Mapping
from typing import ClassVar

from forerun.models.priors.engines.engine import DTYPES, Engine, Flags, Pool, if_several, rounded_down
from forerun.models.priors.engines.paging import LayerGroup, Paging
from forerun.models.priors.memory.platform import ENGINE_BYTES
from forerun.workloads.quantisation import declaration

_GIB = 2**30
_FIRST_WITH_ASYNC_SCHEDULING = (0, 14)
_FIRST_WITH_SORTLESS_SAMPLER = (0, 17)
_FIRST_WITH_16_BIT_CACHE_TYPES = (0, 19)
_FIRST_TO_COUNT_GRAPHS = (0, 20)  # within the share, which rose from 0.9 to 0.92 to pay for them
_FIRST_WITHOUT_VOLTA = (0, 21)
_FIRST_WITH_TWO_STEPS_IN_FLIGHT = (0, 26)
_FIRST_WITH_LARGEST_CHUNK = (0, 28)
_FIRST_TO_IGNORE_YARNS_FACTOR = (0, 30)  # see `_get_and_verify_max_len` in config/model.py
_FIRST_TO_TAKE_THE_CARD = (0, 34)  # it sizes the pool after warming up, and its blocks grew to 64 tokens
_MARGIN_SHARE_OF_PEAK = 0.75
# Counted from the sampler's tensors: the logits in two types, and its copies. Sorting also takes 64-bit indices.
_BYTES_PER_LOGIT, _BYTES_PER_SORTED_LOGIT = 14, 38
_PADS_TO_THE_LARGEST_BELOW = 1.5  # times the fewest layers that share a window


class Vllm(Engine):
    """vLLM, whose share covers the weights, the activations and the pool. See `config/cache.py` and `gpu_worker.py`."""

    name = "vLLM"
    share_flag = "--gpu-memory-utilization"
    length_flag = "--max-model-len"
    requests_flag = "--max-num-seqs"
    reserves_whole_request = False
    # See model_executor/layers/quantization.
    unloadable: ClassVar[Mapping[str, tuple[int, ...]]] = {
        declaration.WIDE_AWQ: (0,),
        declaration.ODD_AWQ: (0,),
        declaration.ODD_GPTQ: (0,),
        declaration.OTHER_CACHE_SCHEME: (0,),
        declaration.NARROW_GPTQ: (0, 22),
        declaration.ASYMMETRIC_GPTQ: (0, 22),
        declaration.BITSANDBYTES: (0, 28),
        declaration.REORDERED_GPTQ: (0, 30),
    }

    @property
    def least_capability(self) -> tuple[int, int]:
        return (7, 5) if self.release >= _FIRST_WITHOUT_VOLTA else (7, 0)

    @property
    def schedules_ahead(self) -> bool:
        return self.release >= _FIRST_WITH_ASYNC_SCHEDULING

    @property
    def default_share(self) -> float:
        if self.release >= _FIRST_TO_TAKE_THE_CARD:
            return 1.0
        return 0.92 if self.release >= _FIRST_TO_COUNT_GRAPHS else 0.9

    @property
    def highest_share(self) -> float:
        if self.release >= _FIRST_TO_TAKE_THE_CARD:
            return 1.0
        return rounded_down((self.free_bytes - self._uncounted_bytes) / self.total_bytes)

    @property
    def is_share_too_high(self) -> bool:
        if self.release >= _FIRST_TO_TAKE_THE_CARD:
            return False
        return self.share * self.total_bytes + self._uncounted_bytes > self.free_bytes

    @property
    def share_meaning(self) -> str:
        margin = ", less a safety margin," if self.share == 1 else ""
        return f"of the card{margin} for the weights, the activations and the KV pool"

    @property
    def default_chunk_tokens(self) -> int:
        if self.total_bytes >= 160 * _GIB and self.release >= _FIRST_WITH_LARGEST_CHUNK:
            return 16384
        return 8192 if self._is_large_card else 2048

    @property
    def default_max_requests(self) -> int:
        return 1024 if self._is_large_card else 256

    @property
    def pool(self) -> Pool:
        peak_bytes = max(self.chunk_activation_bytes, self._sampler_bytes)
        overhead_bytes = peak_bytes + ENGINE_BYTES - self._uncounted_bytes
        budget_bytes = self.share * self.total_bytes
        if self.release >= _FIRST_TO_TAKE_THE_CARD:
            least_margin_bytes = _GIB if self.device.capability else 2 * _GIB
            margin_bytes = max(least_margin_bytes, _MARGIN_SHARE_OF_PEAK * peak_bytes)
            budget_bytes = min(budget_bytes, self.free_bytes - margin_bytes)
        return Pool(budget_bytes - self.step.parameter_bytes - overhead_bytes, overhead_bytes)

    @property
    def paging(self) -> Paging:
        block_tokens = 64 if self.release >= _FIRST_TO_TAKE_THE_CARD else 16
        steps_in_flight = 2 if self.release >= _FIRST_WITH_TWO_STEPS_IN_FLIGHT else 1
        in_flight_tokens = steps_in_flight * self.chunk_tokens
        if not self.states.layers:
            return Paging(_padded(self.groups), block_tokens, in_flight_tokens)
        # All layers share one size of page, so blocks grow until one layer's holds a recurrent layer's state.
        token_bytes = max(group.bytes_per_token // group.layers for group in self.groups)
        state_bytes = self.states.bytes_per_request / self.states.layers
        block_tokens *= math.ceil(state_bytes / (block_tokens * token_bytes))
        pages = LayerGroup(0, self.states.layers, self.states.layers * block_tokens * token_bytes)
        *groups, states = _padded([*self.groups, pages])
        return Paging(tuple(groups), block_tokens, in_flight_tokens, states.bytes_per_token)

    @property
    def max_positions(self) -> int | None:
        if self.release < _FIRST_TO_IGNORE_YARNS_FACTOR and self.generation.yarn_positions:
            return self.generation.yarn_positions
        return self.generation.max_positions

    @property
    def start_up_tokens(self) -> int | None:
        return self.generation.short_positions or self.max_positions

    @property
    def _is_large_card(self) -> bool:
        """vLLM leaves out the A100 and the GB10, which their compute capabilities tell apart."""
        return self.total_bytes >= 70 * _GIB and self.device.capability not in ((8, 0), (12, 1))

    @property
    def _uncounted_bytes(self) -> int:
        """What the engine takes outside its share."""
        return 0 if self.release >= _FIRST_TO_COUNT_GRAPHS else ENGINE_BYTES

    @property
    def _sampler_bytes(self) -> int:
        """It rehearses sampling for as many requests as it may run."""
        last_product = next(stage for stage in reversed(self.generation.stages) if "linear" in stage.kind)
        vocabulary = last_product.sizes[0] * self.generation.devices
        is_sorted = self.release < _FIRST_WITH_SORTLESS_SAMPLER
        bytes_per_logit = _BYTES_PER_SORTED_LOGIT if is_sorted else _BYTES_PER_LOGIT
        return self.started_requests * vocabulary * bytes_per_logit

    def _program(self, location: str) -> list[str]:
        return ["vllm", "serve", location]

    def _flags(self) -> Flags:
        return {
            # It refuses to run more requests than a step has tokens.
            "--max-num-batched-tokens": self._flagged_chunk_tokens,
            "--tensor-parallel-size": if_several(self.generation.devices),
            "--data-parallel-size": if_several(self.generation.attention_ranks),
            "--enable-expert-parallel": self.generation.expert_devices > 1,
            "--pipeline-parallel-size": if_several(self.generation.pipeline_stages),
            "--dtype": self._asked_dtype,
            "--kv-cache-dtype": self._cache_dtype,
            self.share_flag: self.settings.memory_share,
        }

    @property
    def _cache_dtype(self) -> str | None:
        if self.generation.kv_bits == 8:
            return "fp8"
        if self.settings.kv_bits == 16 and self.release >= _FIRST_WITH_16_BIT_CACHE_TYPES:
            is_fp16 = self.step.precision == "fp16" or "bf16" not in self.device.peak_tflops
            return DTYPES["fp16" if is_fp16 else "bf16"]  # overrides the checkpoint's
        return None


def _padded(groups: list[LayerGroup]) -> tuple[LayerGroup, ...]:
    """vLLM splits layers of unlike windows into sets of one size, and fills each window's last set with blanks."""
    counts = [group.layers for group in groups]
    fewest, most = min(counts, default=1), max(counts, default=1)
    set_size = most if most < _PADS_TO_THE_LARGEST_BELOW * fewest else fewest
    padded = []
    for window, layers, bytes_per_token in groups:
        padded_layers = math.ceil(layers / set_size) * set_size
        padded.append(LayerGroup(window, padded_layers, bytes_per_token * padded_layers // layers))
    return tuple(padded)
