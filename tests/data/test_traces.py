"""A trace, from a file or as a value. The requests here are made up."""

import json
import time
from datetime import datetime

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from language_models import CONFIGS

from forerun.api.query import build_query
from forerun.data.questions import read_question_table
from forerun.data.traces import read_trace, with_trace_read
from forerun.errors import ForerunError
from forerun.server.service import Service
from forerun.server.validation import validate_question
from forerun.workloads.core.request_trace import RequestTrace
from forerun.workloads.core.settings import Settings

TRACE = RequestTrace((0, 0.25, 1.5), (100, 40, 90), (10, 20, 30))
ROWS = [{"arrival_s": a, "seq": s, "new_tokens": n} for a, s, n in zip(*TRACE.to_columns().values(), strict=True)]
CSV = "arrival_s,seq,new_tokens\n0,100,10\n0.25,40,20\n1.5,90,30\n"
BENCH = {"model_id": "acme/tiny", "num_prompts": 4, "request_rate": 2.0, "burstiness": 1.0, "max_concurrency": None}
BENCH |= {"input_lens": [100, 77, 40, 90], "output_lens": [10, 0, 20, 30], "errors": ["", "Timeout", "", ""]}


def saved(tmp_path, text, name="trace.csv"):
    (tmp_path / name).write_text(text)
    return tmp_path / name


def parsed(trace):
    return Settings.parse({"mode": "generate", "trace": trace})


@pytest.mark.parametrize(
    "text",
    [
        CSV,
        "Monday's traffic\n\nNew tokens;Seq;Arrival (ms);user\n30;90;1500,0;a\n10;100;0;b\n20;40;250;c\n",
        "timestamp_s\tseq\tnew_tokens\n1777142838.35\t40\t20\n1777142838.1\t100\t10\n1777142839.6\t90\t30\n",
        "arrival,seq,new_tokens\n2026-01-31 23:59:59,100,10\n2026-02-01T00:59:59.25+01:00,40,20\n"
        "2026-02-01 00:00:00.5,90,30\n",
        "\n".join(map(json.dumps, ROWS)),
        json.dumps(TRACE.to_columns()),
    ],
)
def test_a_trace_is_read_however_its_table_is_written(tmp_path, text):
    assert read_trace(saved(tmp_path, text)) == TRACE


def test_parquet_and_a_data_frame_may_hold_dates(tmp_path):
    times = [datetime(2026, 1, 1, 0, 0, *each) for each in ((0, 0), (0, 250_000), (1, 500_000))]
    table = pa.table({"Arrival": times, "seq": TRACE.seq, "new_tokens": TRACE.new_tokens})
    pq.write_table(table, tmp_path / "trace.parquet")
    assert read_trace(tmp_path / "trace.parquet") == parsed(table).trace == TRACE
    assert parsed(pytest.importorskip("pandas").DataFrame(table.to_pydict())).trace == TRACE


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (CSV.replace("40", "many"), "row 3, column seq: 'many' is not a whole number"),
        (CSV.replace(",20", ",0"), "row 3, column new_tokens: 0 is no count of tokens"),
        (CSV.replace("1.5", ""), "row 4, column arrival_s: it is empty"),
        (CSV.replace("arrival_s", "arrival"), "column arrival: the heading has no unit"),
        (CSV.replace("arrival_s", "when"), "there is no 'arrival_s' column"),
        (CSV.replace("seq", "prompt"), "there is no 'seq' column"),
        (CSV.replace("1.5", "1777142838"), "rows 2 and 4 are over a year apart"),
        (json.dumps(BENCH | {"max_concurrency": 8}), "Use --concurrency 8"),
        (json.dumps(BENCH | {"output_lens": [1]}), "output_lens is not a list with a value for each request"),
        (json.dumps(BENCH | {"output_lens": [0] * 4}), "none of its requests was answered"),
        (json.dumps({"num_prompts": 4}), "again with --save-detailed"),
        (f"{json.dumps(BENCH)}\n{json.dumps(BENCH)}", "it holds 2 runs"),
    ],
)
def test_a_faulty_trace_is_refused_with_the_place_of_the_fault(tmp_path, text, message):
    with pytest.raises(ForerunError, match=f"trace.csv: .*{message}"):
        read_trace(saved(tmp_path, text))


def test_over_a_million_requests_are_refused_before_they_are_read(tmp_path):
    file = saved(tmp_path, "arrival_s,seq,new_tokens\n" + "1,2,3\n" * 1_000_001)
    start_s = time.process_time()
    for trace in (file, ROWS[:1] * 1_000_001):
        with pytest.raises(ForerunError, match="more than 1,000,000 requests"):
            with_trace_read({"trace": trace})
    assert time.process_time() - start_s < 3


def test_vllms_result_is_replayed_without_its_failed_requests(tmp_path):
    def read(**changes):
        return read_trace(saved(tmp_path, json.dumps(BENCH | changes), "result.json"))

    timed = read(start_times=[500.5, 500.6, 500.75, 502.0])
    assert timed == TRACE and "1 of the trace's 4 requests failed" in timed.notes[0]
    assert read(request_rate="inf").arrival_s == (0, 0, 0)
    assert read(burstiness=float("inf")).arrival_s == (0, 1, 1.5)
    drawn = read(input_lens=[9] * 2000, output_lens=[9] * 2000, errors=[""] * 2000)
    assert drawn.arrival_s[-1] == pytest.approx(1000, rel=0.1) and "drawn at its request_rate" in drawn.notes[0]


def test_settings_with_a_trace_survive_json_and_a_cell():
    settings = parsed(ROWS)
    assert settings.trace == parsed([(1.5, 90, 30), (0, 100, 10), (0.25, 40, 20)]).trace == TRACE
    assert Settings.parse(json.loads(json.dumps(settings.to_answer()))) == settings
    assert parsed(settings.to_cells()["trace"]) == settings


def test_an_answer_only_sums_up_a_long_trace():
    summary = parsed(ROWS * 1000).to_answer()["trace"]
    assert summary == pytest.approx({"requests": 3000, "duration_s": 1.5, "mean_seq": 230 / 3, "mean_new_tokens": 20})
    with pytest.raises(ForerunError, match="only an answer's summary"):
        parsed(summary)


def test_a_load_is_captured_as_one_request_and_leaves_its_sizes_open(tmp_path):
    config = saved(tmp_path, json.dumps(CONFIGS["llama"]), "config.json")
    query, settings = build_query(config, None, "h100", None, {"mode": "generate", "trace": saved(tmp_path, CSV)})
    captured = query.capture(settings)
    generation = captured.graph.generation
    assert (captured.graph.step.batch, generation.prompt_tokens, generation.new_tokens) == (1, (90,), (30,))
    assert not any("set it with" in note for note in captured.graph.assumptions)
    assert Settings.parse(captured.settings.to_dict()).trace == TRACE
    at_rate = query.capture(Settings.parse({"mode": "generate", "rate": 2, "seq": 50, "replicas": 2})).settings
    assert (at_rate.batch, at_rate.seq, at_rate.new_tokens, at_rate.replicas) == (None, 50, 128, 2)


def test_neither_a_request_nor_a_cell_can_name_a_file(tmp_path):
    file = str(saved(tmp_path, CSV))
    question = {"model": "hf:acme/tiny", "device": "h100", "mode": "generate"}
    assert len(validate_question("predict", question | {"trace": ROWS * 1000}, Service(), None)["trace"]) == 3000
    with pytest.raises(ForerunError, match="Only the command line and Python take a file's name"):
        validate_question("predict", question | {"trace": file}, Service(), None)
    lines = "\n".join(json.dumps(question | cells) for cells in ({"trace": file}, {"trace": ROWS[:1]}, {}))
    named, inline, by_flag = read_question_table(saved(tmp_path, lines, "questions.jsonl"), {"trace": file})[1]
    assert "Only the command line and Python" in str(named)
    assert (len(inline.settings.trace), by_flag.settings.trace) == (1, TRACE)
