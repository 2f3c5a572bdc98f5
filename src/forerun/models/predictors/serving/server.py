"""A deployment that can be run at any load: its queues, its engine's policy and its kernels' times."""

import math
from dataclasses import dataclass

import numpy as np

from forerun.errors import ForerunError
from forerun.models.core.captured_step import CapturedStep
from forerun.models.predictors.additive import AdditivePredictor
from forerun.models.predictors.serving.kernel_tables import Extent, build_tables
from forerun.models.priors.engines import Engine
from forerun.models.priors.serving import load
from forerun.models.priors.serving.iteration_times import Floats, IterationTimes, KernelTables
from forerun.models.priors.serving.policy import policy_for
from forerun.models.priors.serving.scheduler import Policy, Run, simulate
from forerun.workloads.core.generation import pair_lengths
from forerun.workloads.core.settings import CONSTANT, Settings
from forerun.workloads.generation.serving import ServedGraph
from forerun.workloads.resizing.sizes import Sizes

_LEAST_REQUESTS, _MOST_REQUESTS = 2000, 20_000  # that a rate is simulated with
_TURNOVERS = 8  # and at least so many times those that are in flight
_MOST_CLIENTS = 100_000  # of one queue
_SATURATING_ALIKE, _SATURATING_MIXED = 100, 1500  # requests, beyond those that fill a queue
# Each chunk of a prompt is simulated apart, so prompts of very many chunks are drawn less often.
_CHUNKS_OF_RUN, _FEWEST_REQUESTS = 200_000, 200
_MOST_CHUNKS = 10_000  # of the mean prompt


@dataclass(frozen=True)
class Server:
    """All queues are alike, so one stands for them under a rate or clients."""

    captured: CapturedStep  # of the longest request alone
    mix: load.Mix
    policy: Policy
    tables: KernelTables
    batches: int  # that one replica keeps in flight: one for each stage of a pipeline, if it has room for so many
    is_drifting: bool  # its clients' answers vary a little in length. Where prefill stops all decoding, none drift.

    @classmethod
    def from_question(cls, captured: CapturedStep, kernels: AdditivePredictor) -> "Server":
        """Return the server that a question under load is about."""
        settings, mix = captured.settings, _mix(captured)
        captured = _longest_alone(captured, mix)
        if (engine := captured.engine) is None:
            raise ForerunError(
                f"A server's queue depends on its GPU's memory, and {captured.device.name} states none of its own. "
                "Describe it in a file, with memory_gib."
            )
        prefix_tokens, prompts = settings.shared_prefix or 0, [prompt for prompt, _ in mix]
        if prefix_tokens > max(prompts):
            raise ForerunError(f"--shared-prefix {prefix_tokens} is longer than any prompt. --seq includes the prefix.")
        is_drifting = bool(settings.concurrency) and len(set(mix)) == 1 and engine.mixes_prefill
        longest = max(map(sum, load.out_of_step(*mix[0]))) if is_drifting else engine.request_tokens
        whole = policy_for(engine, prefix_tokens, min(prompts), longest, batches=1)
        batches = min(engine.generation.pipeline_stages, max(1, int(_room_for(whole, mix, answered_share=1))))
        policy = policy_for(engine, prefix_tokens, min(prompts), longest, batches)
        if (chunks := _mean_chunks(policy, mix)) > _MOST_CHUNKS:
            raise ForerunError(
                f"A prompt would be read in {chunks:,.0f} iterations, and at most {_MOST_CHUNKS:,} are simulated. "
                "Raise --max-batch-tokens."
            )
        shortest = min(map(sum, mix))
        held = policy.pool_bytes / (policy.reserved_bytes(shortest) + policy.token_bytes)
        requests = math.ceil(min(policy.max_requests, held + 1) / engine.generation.attention_ranks)
        tokens = max(requests, min(policy.chunk_tokens, requests * longest))
        tables = build_tables(kernels, captured, Extent(tokens, requests, longest))
        return cls(captured, mix, policy, tables, batches, is_drifting)

    @property
    def replicas(self) -> int:
        return self.captured.settings.replicas or 1

    @property
    def queues(self) -> int:
        return self.replicas * self.batches

    @property
    def engine(self) -> Engine:
        assert self.captured.engine is not None
        return self.captured.engine

    @property
    def device_count(self) -> int:
        return self.engine.generation.device_count * self.replicas

    def gpu_share(self, used_queues: int) -> float:
        """Return what the fullest GPU's pool holds, for each byte in one queue's."""
        return -(-used_queues // self.replicas) / self.engine.generation.attention_ranks

    def working_share(self, used_queues: int) -> float:
        """Return the share of the GPUs that work while so many queues do."""
        return used_queues / (self.replicas * self.engine.generation.pipeline_stages)

    @property
    def prefix_bytes(self) -> int:
        """What the shared prefix takes of a GPU's pool."""
        return self.policy.prefix_tokens * self.engine.paging.bytes_per_token

    def times(self, factors: Floats) -> IterationTimes:
        return IterationTimes(self.tables, factors, self.engine.generation.attention_ranks)

    @property
    def most_in_flight(self) -> int:
        """About how many requests one queue runs at once, when it is full."""
        return math.ceil(_room_for(self.policy, self.mix, answered_share=0.5))

    @property
    def most_running(self) -> int:
        """About how many requests all queues run at once. Long prompts can use up the tokens before the pool."""
        policy = self.policy
        running = max(1, int(_room_for(policy, self.mix, answered_share=0.5)))
        if policy.mixes_prefill:  # each that decodes takes a token of every iteration, and one more is half read
            prompt, new = np.mean(self.mix, axis=0)
            by_tokens = policy.batch_tokens * new / (max(1, prompt - policy.prefix_tokens) + new - 1)
            running = min(running, math.ceil(by_tokens) + self.engine.generation.attention_ranks)
        return self.queues * running

    def capacity_per_s(self, times: IterationTimes) -> float:
        """Return the requests a second that all queues answer while each always has one waiting.

        By Little's law, that is those in service over their time in service. Counting answers would depend on where
        in a wave of equally long requests the count began.
        """
        per_s, preemptions_per_request = self._saturated(times, settling=2, counted=1)
        if preemptions_per_request:  # they gather the requests into waves, which take longer to settle
            per_s, _ = self._saturated(times, settling=6, counted=4)
        return per_s

    def _saturated(self, times: IterationTimes, settling: int, counted: int) -> tuple[float, float]:
        """The requests a second and the preemptions of each. The run's lengths are in fillings of the queue."""
        full = self.most_in_flight
        first = settling * full  # those before it still feel the burst of prompts at the start
        last = first + counted * full + self._affordable(_SATURATING_MIXED if len(self.mix) > 1 else _SATURATING_ALIKE)
        count = last + 3 * full // 2
        requests = load.saturating(self.mix, full, count)
        # The front end holds a long prompt longer. They have to reach the engine together, or it sorts them by length.
        sent_s = [-times.front_end_s(prompt) for prompt in requests.prompt_tokens]
        run = simulate(requests._replace(arrival_s=sent_s), self.policy, times)
        preemptions = run.preemptions / count
        start_s, end_s = run.admitted_s[first], run.admitted_s.max()
        if end_s == start_s:  # one iteration took them all
            return float(self.queues * count / (run.finish_s.max() - run.admitted_s.min())), preemptions
        served_s = (run.finish_s.clip(start_s, end_s) - run.admitted_s.clip(start_s, end_s)).sum()
        service_s = (run.finish_s - run.admitted_s)[first:last].mean()
        return float(self.queues * served_s / (end_s - start_s) / service_s), preemptions

    def requests(self, settings: Settings, capacity_per_s: float = math.inf) -> list[load.Requests]:
        """Return the requests of each queue that has to be run."""
        if settings.trace:
            return load.from_trace(settings.trace, self.queues)
        if settings.concurrency:
            clients = -(-settings.concurrency // self.queues)
            if clients > _MOST_CLIENTS:
                raise ForerunError(f"At most {_MOST_CLIENTS:,} clients of one replica are simulated. Add --replicas.")
            count = max(2 * clients, min(_MOST_REQUESTS, load.REQUESTS_PER_CLIENT * clients), len(self.mix))
            count += -count % len(self.mix)  # whole rounds of the mix, or a few requests would not have its mean
            return [load.from_clients(load.out_of_step(*self.mix[0]) if self.is_drifting else self.mix, clients, count)]
        assert settings.rate
        in_flight = self.most_in_flight * min(1.0, settings.rate / capacity_per_s) ** 2
        count = min(_MOST_REQUESTS, _LEAST_REQUESTS * math.ceil(max(1, _TURNOVERS * in_flight) / _LEAST_REQUESTS))
        count = max(self._affordable(count), min(count, math.ceil(_TURNOVERS * in_flight)))
        return [load.at_rate(self.mix, count, settings.rate, settings.arrivals != CONSTANT, self.queues)]

    def _affordable(self, requests: int) -> int:
        return min(requests, max(_FEWEST_REQUESTS, round(_CHUNKS_OF_RUN / _mean_chunks(self.policy, self.mix))))

    def runs(self, requests: list[load.Requests], times: IterationTimes) -> list[Run]:
        return [simulate(each, self.policy, times) for each in requests]


def _room_for(policy: Policy, mix: load.Mix, answered_share: float) -> float:
    """How many mean requests a queue has room for, when each has that share of its answer."""
    prompt, new = np.mean(mix, axis=0)
    own_tokens = max(1, prompt - policy.prefix_tokens) + new * answered_share
    held = policy.pool_bytes / (policy.reserved_bytes(round(prompt + new)) + policy.token_bytes * own_tokens)
    return float(min(policy.max_requests, held))


def _mean_chunks(policy: Policy, mix: load.Mix) -> float:
    return sum(max(1, prompt - policy.prefix_tokens) for prompt, _ in mix) / len(mix) / policy.chunk_tokens


def _mix(captured: CapturedStep) -> load.Mix:
    settings, generation = captured.settings, captured.graph.generation
    if settings.trace:
        return tuple(zip(settings.trace.seq, settings.trace.new_tokens, strict=True))
    assert generation is not None
    lengths = pair_lengths(settings.seq or generation.prompt_tokens, settings.new_tokens or generation.new_tokens)
    return tuple(zip(*lengths, strict=True))


def _longest_alone(captured: CapturedStep, mix: load.Mix) -> CapturedStep:
    """Under load, a model fits if the engine starts and holds its longest request. The others wait for room."""
    generation = captured.graph.generation
    assert generation is not None
    prompt, new = max(mix, key=sum)
    if (captured.graph.step.batch, generation.prompt_tokens, generation.new_tokens) == (1, (prompt,), (new,)):
        return captured
    graph = ServedGraph.from_graph(captured.graph).at(Sizes(1, prompt, new))
    return CapturedStep(graph, captured.device, captured.settings)
