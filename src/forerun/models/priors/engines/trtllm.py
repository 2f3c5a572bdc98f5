"""The defaults of `trtllm-serve` with its PyTorch backend."""

from collections.abc import Iterator

from forerun.models.priors.engines.checkpoint import Checkpoint
from forerun.models.priors.engines.engine import Engine, Flags, Pool, if_several
from forerun.models.priors.engines.paging import Paging
from forerun.models.priors.memory.platform import ENGINE_BYTES


class TensorRtLlm(Engine):
    """TensorRT-LLM, whose pool is its share of what a trial run leaves free. See `pyexecutor/_util.py`."""

    name = "TensorRT-LLM"
    share_flag = "--kv_cache_free_gpu_memory_fraction"
    length_flag = "--max_seq_len"
    requests_flag = "--max_batch_size"
    least_capability = (8, 0)
    runs_without_cuda = False
    quantises_to_fp8 = False

    default_share = 0.9
    highest_share = 0.95  # a judgement
    share_meaning = "of the memory that the weights and the activations leave for the KV pool"
    default_chunk_tokens = 8192
    default_max_requests = 2048

    @property
    def pool(self) -> Pool:
        overhead_bytes = self.context_bytes + ENGINE_BYTES + self.chunk_activation_bytes
        return Pool(self.share * (self.total_bytes - self.step.parameter_bytes - overhead_bytes), overhead_bytes)

    @property
    def paging(self) -> Paging:
        """Unless its options file lists each layer's window."""
        return Paging.keeping_every_token(self.groups, block_tokens=32, state_bytes=self.states.bytes_per_request)

    @property
    def layout_fault(self) -> str | None:
        shards = self.generation.devices
        if shards == 1 or self.generation.attention_ranks == 1:
            return None
        return (
            f"TensorRT-LLM's data-parallel attention gives each GPU requests of its own, so the command does not share "
            f"attention between {shards} GPUs. Leave out --tensor-parallel, make it {self.generation.expert_devices}, "
            "or choose another --stack."
        )

    def command_notes(self, checkpoint: Checkpoint) -> Iterator[str]:
        yield from super().command_notes(checkpoint)
        if self._asked_dtype:
            yield (
                "trtllm-serve has no flag for the precision. If the checkpoint has another, "
                f"put `dtype: {self._asked_dtype}` in a YAML file and give it as --config."
            )

    @property
    def _has_long_prompt(self) -> bool:
        return max(self.generation.prompt_tokens) > self.chunk_tokens

    def _program(self, location: str) -> list[str]:
        return ["trtllm-serve", location]

    def _flags(self) -> Flags:
        return {
            "--max_num_tokens": self._flagged_chunk_tokens,
            "--enable_chunked_prefill": self.settings.is_under_load or self._has_long_prompt,
            "--tp_size": if_several(self.generation.devices * self.generation.attention_ranks),
            "--ep_size": if_several(self.generation.expert_devices),
            "--enable_attention_dp": self.generation.attention_ranks > 1,
            "--pp_size": if_several(self.generation.pipeline_stages),
            "--kv_cache_dtype": "fp8" if self.generation.kv_bits == 8 else None,
            self.share_flag: self.settings.memory_share,
        }
