"""The answer for generating tokens, and its forms."""

from collections.abc import Iterator
from dataclasses import asdict, dataclass
from typing import Any

from forerun._util.text import in_binary_units, significant
from forerun.data.costs import COST_SPECS, KV_CACHE
from forerun.models.predictors.generation import DECODE_STEP, PREFILL
from forerun.models.priors.engines import EngineBudget
from forerun.models.priors.kernels.roofline import PCIE_GB_S
from forerun.results.prediction import Prediction
from forerun.workloads.core.generation import Generation, pair_lengths
from forerun.workloads.core.runtimes import RUNTIMES

GPUS_IN_A_MACHINE = 8


@dataclass(frozen=True)
class IdealisedRuntime:
    """The latency with no contention, as a linear function of the tokens (Narayanan et al., NeurIPS 2023)."""

    prompt_ms_per_token: float
    output_ms_per_token: float | None  # for each token after a request's first; None if there is none


@dataclass(frozen=True, kw_only=True, repr=False)
class GenerationPrediction(Prediction):
    """What a fixed batch of requests costs, from their prompts to their last tokens."""

    engine: EngineBudget | None = None  # if served, and the weights' size is known

    @property
    def idealised_runtime(self) -> IdealisedRuntime:
        """The time for each prompt token, and for each further new one."""
        prompts, new_tokens = self._lengths()
        repeats = self.settings["batch"] / len(prompts)
        later = repeats * (sum(new_tokens) - len(new_tokens))
        decode_ms = self.costs["latency_ms"].value - self.costs[PREFILL].value
        return IdealisedRuntime(
            self.costs[PREFILL].value / (repeats * sum(prompts)), decode_ms / later if later else None
        )

    @property
    def attention_ranks(self) -> int:
        """The groups of GPUs that each run a batch of their own, and share only the experts."""
        return max(1, int(self.settings.get("expert_parallel") or 1) // int(self.settings["tensor_parallel"] or 1))

    @property
    def global_batch(self) -> int:
        """The requests of all ranks."""
        return super().global_batch * self.attention_ranks

    def to_dict(self) -> dict[str, Any]:
        engine = self.engine and asdict(self.engine)
        return super().to_dict() | {"idealised_runtime": asdict(self.idealised_runtime), "engine": engine}

    @property
    def title(self) -> str:
        settings = self.settings
        prompts, new_tokens = self.spans
        requests = f"{settings['batch']:,} requests" if settings["batch"] > 1 else "1 request"
        each = f" on each of {self.attention_ranks} ranks" if self.attention_ranks > 1 else ""
        return (
            f"{self.workload.name} on {self.place}: {settings['runtime']} generation, {requests} of {prompts} prompt "
            f"and {new_tokens} new tokens{each}, {self.precision_label}"
        )

    @property
    def spans(self) -> tuple[str, str]:
        """The prompts' lengths and the counts of new tokens, each like "512" or "100 to 2,000"."""
        prompts, new_tokens = self._lengths()
        return span_of(prompts), span_of(new_tokens)

    def _lengths(self) -> tuple[tuple[int, ...], tuple[int, ...]]:
        seq, new_tokens = (self.settings[name] for name in ("seq", "new_tokens"))
        return pair_lengths(*(tuple(each) if isinstance(each, list) else each for each in (seq, new_tokens)))

    def _facts(self) -> list[list[str]]:
        ideal = self.idealised_runtime
        formula = f"{significant(ideal.prompt_ms_per_token)} ms a prompt token"
        if ideal.output_ms_per_token:
            formula += f" + {significant(ideal.output_ms_per_token)} ms a further new token"
        rewordings = {"FLOPs": (" a step", " in all"), "Throughput": ("samples/s", "requests/s")}
        if self.device_count > 1:
            rewordings["Energy"] = ("  (", f" for all {self.device_count} GPUs  (")
            rewordings |= {"Power": ("  (", " on each GPU  ("), "Memory": ("  (", f"{self._whose_memory}  (")}
        facts = [[label, text.replace(*rewordings.get(label, ("", "")))] for label, text in super()._facts()]
        last_step = COST_SPECS[DECODE_STEP if DECODE_STEP in self.costs else PREFILL]
        place = [label for label, _ in facts].index(last_step.label)
        return [*facts[: place + 1], ["Idealised", formula], *facts[place + 1 :]]

    @property
    def _whose_memory(self) -> str:
        if (self.settings.get("pipeline_parallel") or 1) > 1:
            return " on the fullest GPU"
        return " on each GPU" if self.device_count > 1 else ""

    def _shown_apart(self) -> set[str]:
        return super()._shown_apart() | {KV_CACHE}

    def _memory_facts(self) -> list[list[str]]:
        each = self._whose_memory
        # The line with no label tells of PyTorch's allocator.
        is_pytorch = RUNTIMES[self.settings["runtime"]].is_pytorch
        facts = [fact for fact in super()._memory_facts() if fact[0] or is_pytorch]
        facts.insert(0, [COST_SPECS[KV_CACHE].label, in_binary_units(self.costs[KV_CACHE].value) + each])
        if (engine := self.engine) is None:
            return facts
        pool = f"{in_binary_units(engine.pool_bytes)}{each} at a memory share of {engine.memory_share:g}"
        room = f"{engine.pool_tokens:,} tokens, or {engine.pool_requests:,} such requests"
        if not engine.pool_bytes:
            pool = f"none at a memory share of {engine.memory_share:g}"
            room = "the weights leave no room"
        need = f"the batch needs a pool of {in_binary_units(engine.batch_bytes)}"
        if self.settings["batch"] > engine.max_requests:
            need += f", and the engine runs {engine.max_requests:,} requests at once"
        return [
            *(fact for fact in facts if fact[0] != "Fit"),
            ["KV pool", f"{pool}: {room}"],
            ["Fit", f"{self.verdict}  ({need})"],
        ]

    def _commands(self) -> list[tuple[str, str]]:
        return [("To start the engine", self.engine.command)] if self.engine else []


def span_of(lengths: tuple[int, ...]) -> str:
    """Return lengths in words, like "512" or "100 to 2,000"."""
    return " to ".join(f"{length:,}" for length in sorted({min(lengths), max(lengths)}))


def list_assumptions(generation: Generation, stack: str) -> Iterator[str]:
    """Yield a sentence for each thing that a generation's prediction takes for granted."""
    if RUNTIMES[generation.runtime].is_pytorch:
        yield f"Hugging Face's generate in eager PyTorch ({stack}), warmed up, with a dynamic cache and greedy choice."
        if len(set(generation.prompt_tokens)) > 1 or len(set(generation.new_tokens)) > 1:
            yield "The batch is padded to the longest prompt, and runs until the longest answer is done."
    else:
        yield (
            f"A serving engine ({stack}) with fused kernels, a paged cache and CUDA graphs, and greedy choice. All "
            "requests start together and share no prefix. Queueing, tokenising and the network are not counted."
        )
    yield from list_layout_assumptions(generation)


def list_layout_assumptions(generation: Generation) -> Iterator[str]:
    """Yield those of them that are about its GPUs."""
    if generation.device_count > 1:
        yield (
            f"The {generation.device_count} GPUs are in one machine, linked at their description's link_gb_s, or at "
            f"PCIe's {PCIE_GB_S} GB/s if it has none. Memory and power are each one's; energy and FLOPs are those of "
            "all."
        )
    if generation.expert_devices > 1:
        yield f"Each of {generation.expert_devices} GPUs holds whole experts, and a step waits for the busiest."
    if generation.attention_ranks > 1:
        yield (
            f"Attention is data-parallel over {generation.attention_ranks} ranks, which each have as many requests and "
            "their own cache. All tokens are gathered for the experts and scattered again. Throughput is that of all."
        )
    if generation.pipeline_stages > 1:
        yield (
            f"A step passes through the pipeline's {generation.pipeline_stages} stages in turn, with no overlap. "
            "Weights, cache and pool are those of the stage with the most of each."
        )
    if generation.device_count > GPUS_IN_A_MACHINE:
        yield f"Few machines hold over {GPUS_IN_A_MACHINE} GPUs. A network between them is slower, and not modelled."
