"""The simulation of an engine's iterations, on tables whose times can be added up by hand."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from forerun.models.predictors.serving.figures import Window, mean_waits_by_part_ms
from forerun.models.priors.serving import load
from forerun.models.priors.serving.iteration_times import IterationTimes, KernelTables
from forerun.models.priors.serving.parts import Part
from forerun.models.priors.serving.scheduler import Policy, simulate
from forerun.workloads.core.request_trace import RequestTrace

MS = 1e-3
STEP_S, TOKEN_S, KEY_S = (
    10 * MS,
    0.1 * MS,
    0.001 * MS,
)  # an iteration, each token in it, and each one that is attended to
MOST = 4096


def linear_times(ranks=1, key_s=KEY_S, host=0.0):
    ends = np.array([0.0, MOST])
    token_s = np.zeros((8, 2))
    token_s[Part.DECODE_PRODUCT], token_s[Part.PREFILL_PRODUCT] = STEP_S, TOKEN_S * ends
    tables = KernelTables(
        tokens=ends,
        token_s=token_s,
        shared_s=np.zeros((8, 2)),
        requests=ends,
        output_s=np.zeros(2),
        lengths=ends,
        decode_attention_s=key_s * np.outer(ends, ends),
        chunks=np.array([1.0, MOST]),
        cached=ends,
        first_chunk_s=np.zeros((2, 2)),
        further_chunk_s=np.zeros((2, 2)),
        launches=1000,
    )
    return IterationTimes(tables, np.where(np.arange(len(Part)) < Part.HOST_STEP, 1.0, host), ranks)


TIMES, NO_ATTENTION = linear_times(), linear_times(key_s=0)


def policy(**changes):
    usual = {
        "max_requests": 64,
        "batch_tokens": 1000,
        "pool_bytes": 1e9,
        "reserved_bytes": lambda _: 0,
        "token_bytes": 1,
    }
    chosen = usual | changes
    return Policy(**{"chunk_tokens": chosen["batch_tokens"]} | chosen)


def requests(*rows):
    return load.Requests(*map(list, zip(*rows, strict=True)))


def in_ms(times_s):
    return pytest.approx([each * MS for each in times_s], abs=1e-8)


def test_a_lone_request_takes_its_prefill_and_then_steps_that_grow():
    run = simulate(requests((0.0, 100, 4)), policy(), TIMES)
    assert run.first_token_s == in_ms([20])
    assert run.finish_s == in_ms([20 + 3 * 10.1 + 0.101 + 0.102 + 0.103])


def test_a_long_prompt_is_read_in_chunks_beside_a_decoding_request():
    run = simulate(requests((0.0, 10, 4), (0.005, 250, 1)), policy(batch_tokens=101), NO_ATTENTION)
    # 100, 100 and 50 tokens of the prompt, each with one of the first request's
    assert run.first_token_s == in_ms([11, 11 + 20.1 + 20.1 + 15.1])
    assert run.finish_s[0] == run.finish_s[1]


def test_an_engine_that_does_not_mix_stops_decoding_for_a_prompt():
    run = simulate(requests((0.0, 10, 4), (0.005, 250, 1)), policy(batch_tokens=100, mixes_prefill=False), NO_ATTENTION)
    assert run.finish_s == in_ms([11 + 55 + 3 * 10.1, 11 + 55])


def test_scheduling_ahead_makes_a_request_miss_one_more_iteration():
    two = requests((0.0, 10, 50), (0.035, 10, 1))
    plain, ahead = (simulate(two, policy(schedules_ahead=each), NO_ATTENTION) for each in (False, True))
    assert plain.admitted_s == in_ms([0, 11 + 3 * 10.1])
    assert ahead.admitted_s == in_ms([0, 11 + 4 * 10.1])


def test_a_shared_prefix_is_neither_read_nor_held_again():
    run = simulate(requests((0.0, 100, 1)), policy(prefix_tokens=80), NO_ATTENTION)
    assert run.first_token_s == in_ms([12])
    assert run.stretches["cache_bytes"].max() == 21


def test_a_full_pool_preempts_the_newest_request_which_reads_again_the_tokens_that_it_lost():
    run = simulate(requests((0.0, 10, 30), (0.0, 10, 30)), policy(pool_bytes=60), NO_ATTENTION)
    assert run.preemptions == 1
    assert run.first_token_s == in_ms([12, 12])
    alone_from_ms = 12 + 19 * 10.2  # both are 30 tokens long by then
    # The first takes ten of the second's tokens. The second reads those, and its newest one.
    assert run.finish_s == in_ms([alone_from_ms + 10 * 10.1, alone_from_ms + 10 * 10.1 + 11.1 + 9 * 10.1])


def test_an_engine_that_reserves_lets_the_second_wait_and_never_preempts():
    reserving = policy(pool_bytes=60, reserved_bytes=lambda length: length, token_bytes=0)
    run = simulate(requests((0.0, 10, 30), (0.0, 10, 30)), reserving, NO_ATTENTION)
    assert (run.preemptions, run.admitted_s[1]) == (0, run.finish_s[0])


def test_ranks_in_step_wait_for_the_one_with_a_prompt():
    run = simulate(requests((0.0, 400, 1)), policy(), linear_times(ranks=4, key_s=0))
    assert run.first_token_s == in_ms([50])
    run = simulate(requests(*[(0.0, 100, 2)] * 4), policy(), linear_times(ranks=4, key_s=0))
    assert run.finish_s == in_ms([20 + 10.1] * 4)


def test_one_slot_under_poisson_arrivals_waits_as_queueing_theory_says():
    service_s, used = 20 * MS, 0.6
    sent = load.at_rate(((100, 1),), 20_000, used / service_s, is_poisson=True)
    run = simulate(sent, policy(max_requests=1), NO_ATTENTION)
    pollaczek_khinchine_s = used * service_s / (2 * (1 - used))
    assert (run.admitted_s - run.arrival_s).mean() == pytest.approx(pollaczek_khinchine_s, rel=0.06)


def test_queues_take_turns_at_a_rate_and_at_a_trace():
    sent = load.at_rate(((5, 5),), 1000, 40.0, is_poisson=False, queues=4)
    assert np.diff(sent.arrival_s) == pytest.approx(0.1)
    first, second = load.from_trace(RequestTrace((0.0, 1.0, 2.0), (7, 8, 9), (1, 2, 3)), 2)
    assert (first, second) == (([0.0, 2.0], [7, 9], [1, 3]), ([1.0], [8], [2]))


@pytest.mark.parametrize("count", [10, 101, 640])
def test_drifting_answers_keep_their_mean_length(count):
    new_tokens = load.from_clients(load.out_of_step(50, 1000), 1, count).new_tokens
    assert np.mean(new_tokens) == pytest.approx(1000, abs=2)
    assert 900 <= min(new_tokens) < 920


ROWS = st.lists(st.tuples(st.floats(0, 0.05), st.integers(1, 300), st.integers(1, 60)), min_size=1, max_size=40)
POLICIES = st.fixed_dictionaries(
    {
        "max_requests": st.integers(1, 12),
        "batch_tokens": st.integers(12, 400),
        "pool_bytes": st.integers(365, 1500),
        "prefix_tokens": st.sampled_from([0, 32]),
        "mixes_prefill": st.booleans(),
        "schedules_ahead": st.booleans(),
    }
)


@settings(max_examples=150, derandomize=True, deadline=None)
@given(ROWS, POLICIES, st.booleans(), st.none() | st.integers(1, 8))
def test_every_request_finishes_once_within_the_limits_and_littles_law_holds(rows, chosen, reserves, clients):
    gaps_s, prompts, new_tokens = map(list, zip(*rows, strict=True))
    sent = load.Requests(
        [0.0] * min(clients, len(rows)) if clients else np.cumsum(gaps_s).tolist(), prompts, new_tokens
    )
    limits = policy(**chosen, **({"reserved_bytes": lambda length: length, "token_bytes": 0} if reserves else {}))
    times = linear_times(host=1.0)
    run = simulate(sent, limits, times)
    stretches = run.stretches

    assert len(run.arrival_s) == len(rows)
    assert (run.arrival_s < run.admitted_s).all()
    assert (run.admitted_s < run.first_token_s).all()
    assert (run.first_token_s <= run.finish_s).all()
    # Each token comes of one decode step or of the end of one prefill. A preempted prefill may end none.
    decoded = (stretches["steps"] * stretches["decodes"]).sum()
    assert 0 <= sum(new_tokens) - len(rows) - decoded <= run.preemptions
    assert stretches["cache_bytes"].max() <= limits.pool_bytes
    assert stretches["requests"].max() <= limits.max_requests
    assert stretches["tokens"].max() <= limits.batch_tokens
    assert (stretches["start_s"][1:] >= stretches["end_s"][:-1]).all()
    if limits.mixes_prefill and not run.preemptions:
        # Little's law: the engine's own count of running requests, over time, is their time in service.
        running_s = stretches["requests"] @ (stretches["end_s"] - stretches["start_s"])
        assert running_s == pytest.approx((run.finish_s - run.admitted_s).sum())

    window = Window.of(run, is_steady=False)
    waits_ms = window.waits_ms()
    for name, parts_ms in mean_waits_by_part_ms(window, times).items():
        assert parts_ms.sum() == pytest.approx(waits_ms[name].mean())
    assert np.array_equal(simulate(sent, limits, times).finish_s, run.finish_s)
