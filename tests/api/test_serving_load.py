"""A server under load as a user asks about it: rates, clients, traces, budgets, fit and calibration."""

import csv
import json
from xml.etree import ElementTree

import pytest

import forerun
from forerun._util.progress import silent
from forerun.api.budgets import Budget
from forerun.api.calibration import Calibrator
from forerun.errors import ForerunError

LAYERS, KV_WIDTH = 16, 512
CONFIG = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "hidden_size": 4096,
    "intermediate_size": 14_336,
    "num_hidden_layers": LAYERS,
    "num_attention_heads": 32,
    "num_key_value_heads": 4,
    "vocab_size": 32_000,
    "max_position_embeddings": 65_536,
    "dtype": "bfloat16",
}
SERVER = {"device": "h100", "mode": "generate", "max_requests": 64}
LENGTHS = {"seq": 1000, "new_tokens": 100}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    path = tmp_path_factory.mktemp("server") / "config.json"
    path.write_text(json.dumps(CONFIG))
    return path


@pytest.fixture(scope="module")
def served(model):
    return lambda **changes: forerun.predict(model, **SERVER | LENGTHS | changes)


@pytest.fixture(scope="module")
def capacity(served):
    return served(rate=1).costs["max_rate_per_s"]


def value(answer, cost):
    return answer.costs[cost].value


def test_a_light_load_waits_as_one_request_alone_does(served):
    alone, light = served(batch=1), served(rate=0.01)
    assert value(light, "tpot_ms") == pytest.approx(value(alone, "decode_step_ms"), rel=0.03)
    assert value(light, "ttft_ms") == pytest.approx(value(alone, "prefill_ms") + 10, rel=0.1)
    assert value(light, "latency_ms") == pytest.approx(value(light, "ttft_ms") + 99 * value(light, "tpot_ms"))
    assert light.throughput == pytest.approx({"requests_per_s": 0.01, "tokens_per_s": 1})
    assert light.split["idle"] > 0.99
    assert value(light, "power_w") < value(alone, "power_w") / 1.5


def test_a_trace_that_comes_all_at_once_is_the_fixed_batch(model, served):
    trace = forerun.predict(model, **SERVER, trace=[{"arrival_s": 0, "seq": 1000, "new_tokens": 100}] * 8)
    assert value(trace, "latency_ms") == pytest.approx(value(served(batch=8), "latency_ms"), rel=0.04)
    assert "a trace of 8 requests" in trace.title


def test_waits_and_their_intervals_grow_towards_saturation(served, capacity):
    answers = [served(rate=share * capacity.value) for share in (0.1, 0.5, 0.95)]
    for cost in ("ttft_ms", "tpot_ms", "ttft_p99_ms", "requests_in_flight", "kv_cache_use", "power_w"):
        first, second, third = (value(each, cost) for each in answers)
        assert first < second < third, cost
    light, _, heavy = (each.costs["ttft_ms"] for each in answers)
    assert heavy.high / heavy.low > 5 * light.high / light.low
    for answer in answers:
        assert value(answer, "ttft_p50_ms") <= value(answer, "ttft_p90_ms") <= value(answer, "ttft_p99_ms")
        littles_law = answer.throughput["requests_per_s"] * value(answer, "latency_ms") / 1e3
        assert value(answer, "requests_in_flight") == pytest.approx(littles_law, rel=0.02)


def test_the_highest_rate_is_what_more_clients_than_slots_get(served, capacity):
    assert served(concurrency=256).throughput["requests_per_s"] == pytest.approx(capacity.value, rel=0.04)


def test_an_overloaded_server_says_so_and_keeps_no_latency_budget(served, capacity):
    answer = served(rate=2 * capacity.high)
    assert answer.to_dict()["load"]["overloaded"]
    assert answer.throughput["requests_per_s"] == capacity.value
    assert any(f"overloaded: it holds about {capacity.value:.3g}" in each for each in answer.warnings)
    for budget in ("ttft_p99_ms<1e12", "tpot_ms<1e12", "latency<1000000s"):
        check = Budget.parse(budget).check(answer)
        assert (check.is_met, check.is_sure) == (False, True)
    assert Budget.parse("tokens_per_s>1").check(answer).is_met
    doubtful = Budget.parse("ttft_p99<1000000s").check(served(rate=(capacity.low + capacity.value) / 2))
    assert (doubtful.is_met, doubtful.is_sure) == (True, False)


def test_every_cost_is_a_budget_and_answers_repeat(served):
    answer = served(rate=5)
    for name, cost in answer.costs.items():
        assert Budget.parse(f"{name}<{2 * cost.high}").check(answer).is_met, name
    assert served(rate=5).to_dict() == answer.to_dict()


def test_replicas_share_the_load_and_are_paid_for(served, capacity):
    one = served(rate=10, arrivals="constant", price_per_hour=3.6)
    four = served(rate=40, arrivals="constant", replicas=4, price_per_hour=3.6)
    for cost in ("ttft_ms", "tpot_ms", "power_w", "energy_j"):
        assert value(four, cost) == pytest.approx(value(one, cost)), cost
    assert value(four, "max_rate_per_s") == pytest.approx(4 * capacity.value)
    assert value(one, "energy_j") == pytest.approx(value(one, "power_w") / 10)
    assert four.price["per_million_tokens"].value == pytest.approx(4 * 3.6 / 3600 / 4000 * 1e6)
    assert (four.place, one.place) == ("4 x h100-sxm", "h100-sxm")


def test_a_pipeline_holds_more_traffic_and_is_no_quicker_for_one_request(served):
    one, two = (served(rate=0.1, pipeline_parallel=stages, max_requests=1024) for stages in (1, 2))
    assert 1.6 < value(two, "max_rate_per_s") / value(one, "max_rate_per_s") < 2.1
    assert value(two, "tpot_ms") == pytest.approx(value(one, "tpot_ms"), rel=0.03)


def test_a_shared_prefix_shortens_the_first_token_and_spares_the_cache(served):
    plain, shared = served(concurrency=16, seq=8000), served(concurrency=16, seq=8000, shared_prefix=7680)
    assert value(shared, "ttft_ms") < value(plain, "ttft_ms") / 4
    assert value(shared, "kv_cache_use") < value(plain, "kv_cache_use") / 8
    token_bytes = LAYERS * 2 * KV_WIDTH * 2
    assert plain.memory.split_bytes["kv_cache"] == pytest.approx(16 * 8100 * token_bytes, rel=0.02)


def test_a_small_pool_preempts_under_vllm_and_queues_under_sglang(served):
    tight = {"concurrency": 64, "seq": 100, "new_tokens": 8000, "device": "l4", "memory_share": 0.7}
    assert served(**tight).preemptions_per_request > 0.1
    assert served(**tight, stack="sglang").preemptions_per_request == 0


@pytest.mark.parametrize("lengths", [{"seq": 30_000}, {"seq": [100, 100, 8000], "new_tokens": [10, 300, 50]}])
def test_the_highest_rate_holds_for_long_prompts_and_for_a_mix(served, lengths):
    answer = served(concurrency=256, **lengths)
    assert value(answer, "max_rate_per_s") == pytest.approx(answer.throughput["requests_per_s"], rel=0.04)


@pytest.mark.parametrize("rate", [1e4, 1e6])
def test_a_flooded_server_is_full(served, capacity, rate):
    flooded, full = served(rate=rate), served(rate=1.5 * capacity.value)
    for cost in ("kv_cache_use", "power_w", "tpot_ms"):
        assert value(flooded, cost) == pytest.approx(value(full, cost), rel=0.03), cost


@pytest.mark.parametrize("limit", [{"max_requests": 1}, {"seq": 60_000, "memory_share": 0.085}])
def test_a_pipeline_with_room_for_one_request_runs_one(served, limit):
    two = {"pipeline_parallel": 2} | limit
    alone, crowded = served(concurrency=1, **two), served(concurrency=8, **two)
    assert crowded.engine.pool_requests == 1 or "max_requests" in limit
    # A lone client also waits for the front end.
    assert 1 < value(crowded, "max_rate_per_s") * value(alone, "latency_ms") / 1000 < 1.1
    assert crowded.split["idle"] == pytest.approx(0.5, abs=0.02)


def test_queues_without_a_request_are_idle_and_hold_no_cache(served):
    one, spare = served(concurrency=1), served(concurrency=1, replicas=4)
    assert value(spare, "kv_cache_use") == pytest.approx(value(one, "kv_cache_use") / 4)
    assert 1 - spare.split["idle"] == pytest.approx((1 - one.split["idle"]) / 4)
    staged = served(concurrency=1, pipeline_parallel=2)
    assert value(staged, "kv_cache_use") == pytest.approx(1100 / staged.engine.pool_tokens, rel=0.05)
    assert staged.memory.split_bytes["kv_cache"] == pytest.approx(one.memory.split_bytes["kv_cache"] / 2, rel=0.05)


@pytest.mark.parametrize("limit", [{"max_batch_tokens": 128}, {"seq": 30_000, "memory_share": 0.125}])
def test_no_more_are_said_to_run_at_once_than_do(served, limit):
    answer = served(concurrency=64, **limit)
    decoding = value(answer, "max_rate_per_s") * 99 * value(answer, "tpot_ms") / 1000
    assert decoding * 0.9 < answer.most_in_flight <= min(answer.engine.pool_requests, decoding + 3)


def test_prompts_of_very_many_chunks_are_drawn_less_often_or_refused(served):
    tiny = {"max_requests": 1, "max_batch_tokens": 1, "new_tokens": 2}
    answer = served(rate=1e-4, seq=300, **tiny)
    assert value(answer, "max_rate_per_s") == pytest.approx(1000 / value(answer, "latency_p50_ms"), rel=0.02)
    with pytest.raises(ForerunError, match="read in 60,000 iterations"):
        served(rate=1, seq=60_000, **tiny)


def test_a_few_clients_send_the_whole_mix(served):
    answer = served(concurrency=1, seq=100, new_tokens=[10, 10, 3000])
    assert answer.throughput["tokens_per_s"] == pytest.approx(1000 / value(answer, "tpot_ms"), rel=0.03)
    assert any("send about 12 requests each" in each for each in answer.assumptions)


def test_an_answer_says_what_it_left_out(served):
    assert any("so 64 of the 100 shared tokens count" in each for each in served(rate=1, shared_prefix=100).assumptions)
    warnings = " ".join(served(rate=100, memory_share=0.05).warnings)
    assert "room for the longest request" in warnings
    assert "--replicas" not in warnings
    with pytest.raises(ForerunError, match="Every answer is one token"):
        Budget.parse("tpot_p99_ms<10").check(served(rate=5, new_tokens=1))


def test_the_highest_rate_counts_what_preemptions_waste(served):
    tight = {"seq": 100, "new_tokens": 2000, "memory_share": 0.15, "max_requests": 256}
    answer = served(concurrency=256, **tight)
    assert answer.preemptions_per_request > 1
    assert value(answer, "max_rate_per_s") == pytest.approx(answer.throughput["requests_per_s"], rel=0.06)


def test_a_list_of_lengths_is_a_mix_and_no_batch(served):
    mixed = served(rate=0.01, seq=[100, 100, 100, 20_000])
    assert value(mixed, "ttft_p50_ms") < 40 < 200 < value(mixed, "ttft_p90_ms")
    assert "--max-model-len 20100" in mixed.engine.command
    assert "100 to 20,000 prompt" in mixed.title


def test_one_new_token_has_no_time_per_token(served):
    answer = served(rate=5, new_tokens=1)
    assert "tpot_ms" not in answer.costs
    assert value(answer, "latency_ms") == value(answer, "ttft_ms")
    assert "Per token" not in str(answer)


@pytest.mark.parametrize("load", [{"rate": 5}, {"concurrency": 4}])
def test_the_plot_marks_this_load(served, load, tmp_path):
    served(**load, max_requests=8).plot(tmp_path / "load.svg")
    assert ElementTree.parse(tmp_path / "load.svg").getroot().tag.endswith("svg")
    assert "this load" in (tmp_path / "load.svg").read_text()


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"rate": 0}, "requests a second from"),
        ({"rate": 5, "concurrency": 2}, "--rate and --concurrency both say"),
        ({"rate": 5, "batch": 2}, "--rate and --batch both say"),
        ({"replicas": 2}, "--replicas needs a load"),
        ({"concurrency": 2, "arrivals": "constant"}, "--arrivals spaces the requests of a rate"),
        ({"rate": 5, "shared_prefix": 1001}, "longer than any prompt"),
        ({"rate": 5, "runtime": "eager"}, "is a serving engine's"),
        ({"concurrency": 10**6}, "At most 100,000 clients"),
    ],
)
def test_bad_loads_are_refused(served, settings, message):
    with pytest.raises(ForerunError, match=message):
        served(**settings)


def test_fit_finds_the_highest_rate_that_keeps_the_budgets(model, served):
    budgets = ["ttft_p99_ms<150", "tpot_ms<9"]
    found = forerun.fit(model, **SERVER | LENGTHS, require=budgets)

    def keeps(rate):
        return all(Budget.parse(each).check(served(rate=rate)).is_met for each in budgets)

    assert (found.setting, found.limited_by) == ("rate", "budget")
    assert keeps(found.largest)
    assert not keeps(1.05 * found.largest)
    assert found.largest_safe < found.largest
    assert f"is {found.largest:g} requests a second" in str(found)


def test_fit_finds_the_most_clients_or_says_that_none_will_do(model, served):
    found = forerun.fit(model, **SERVER | LENGTHS, find="concurrency", require="tpot_ms<7")
    assert value(found.prediction, "tpot_ms") < 7 < value(served(concurrency=found.largest + 1), "tpot_ms")
    none = forerun.fit(model, **SERVER | LENGTHS, require="tpot_ms<0.1")
    assert none.largest is None
    assert "No load on h100-sxm keeps the budgets" in str(none)
    with pytest.raises(ForerunError, match="leave out --rate"):
        forerun.fit(model, **SERVER | LENGTHS, rate=3)
    with pytest.raises(ForerunError, match="Only a server has a load"):
        forerun.fit(model, device="h100", require="latency_ms<5")


def test_a_comparison_does_not_rank_an_overloaded_card(model):
    found = forerun.compare(model, device=["l4", "h100"], mode="generate", max_requests=64, rate=15, **LENGTHS)
    assert [(row.device, row.rank) for row in found.rows] == [("h100-sxm", 1), ("l4", None)]
    assert "overloaded" in str(found)
    best = found.rows[0]
    assert best.measures["energy"].value == pytest.approx(value(best.prediction, "power_w") / 1500)


def test_calibration_refuses_an_overloaded_result(model, tmp_path):
    table = tmp_path / "results.csv"
    table.write_text(f"model,rate,ttft_ms,tpot_ms\n{model},5,30,4.5\n{model},10,32,5\n{model},200,9000,11\n")
    settings = {"mode": "generate", "stack": "vllm", "max_requests": 64, **LENGTHS}
    with pytest.raises(ForerunError, match="at 200 requests a second is of an overloaded server"):
        Calibrator("h100", None, None, settings, silent).from_table(table, tmp_path / "mine")


def test_calibration_learns_a_slower_server_and_narrows_its_interval(model, served, tmp_path):
    """The results are made up: they are the prediction's own, 40% slower."""
    table, out = tmp_path / "results.csv", tmp_path / "mine"
    with table.open("w", newline="") as stream:
        rows = csv.writer(stream)
        rows.writerow(["model", "concurrency", "ttft_ms", "tpot_ms"])
        for clients in (1, 2, 4, 8, 32, 48):
            answer = served(concurrency=clients)
            rows.writerow([model, clients, 1.4 * value(answer, "ttft_ms"), 1.4 * value(answer, "tpot_ms")])
    settings = {"mode": "generate", "stack": "vllm", "max_requests": 64, **LENGTHS}
    for _ in range(2):  # a second try replaces the first
        result = Calibrator("h100", None, None, settings, silent).from_table(table, out)
    assert max(abs(row.after_ms / row.measured_ms - 1) for row in result.rows) < 0.05

    before, after = (served(concurrency=16, predictor=each).costs["tpot_ms"] for each in (None, out))
    assert after.value == pytest.approx(1.4 * before.value, rel=0.02)
    assert after.high / after.low < before.high / before.low
    elsewhere = {"concurrency": 16, "device": "h200"}
    assert served(**elsewhere, predictor=out).costs["tpot_ms"] == served(**elsewhere).costs["tpot_ms"]


def test_a_saved_graph_does_not_drop_a_load_silently(model, tmp_path):
    with pytest.raises(ForerunError, match="A graph does not record --rate"):
        forerun.capture(model, out=tmp_path / "net", mode="generate", rate=3)


def test_tensorrt_llm_goes_by_its_full_name_too(served):
    assert served(rate=1, stack="TensorRT-LLM").engine.command.startswith("trtllm-serve")
