"""The web page, in a real browser."""

import shlex
from pathlib import Path
from urllib.parse import parse_qs, urlencode, urlsplit

import pytest
from playwright.sync_api import expect
from torch import nn, zeros

import forerun
from forerun._util.text import significant

MLP = "chain:mlp(widths=16x64x5)"
HOSTILE = "<img src=x onerror=document['title']=1>"
expect.set_options(timeout=60_000)


@pytest.fixture
def page(browser):
    """Fails the test if the page asks anything of another host, or a script fails."""
    page, faults = browser.new_page(), []
    page.set_default_timeout(120_000)
    page.on("request", lambda sent: sent.url.startswith(("http://127.0.0.1:", "data:")) or faults.append(sent.url))
    page.on("console", lambda message: "the server responded with" in message.text or faults.append(message.text))
    page.on("pageerror", faults.append)
    yield page
    page.close()
    assert not faults


def link(server, **question):
    return f"{server.url}/?{urlencode(question, doseq=True)}"


def figure(page, name):
    return page.locator(f"[data-figure={name}] dd")


def test_a_link_shows_the_command_lines_answer(page, server, forerun_cli):
    page.goto(link(server, model=MLP, device=["l4", "h100-sxm", "t4"], batch=4096, mode="train", precision="bf16"))
    expect(page.locator("#answer h2")).to_contain_text("on l4: training step, batch 4096, bf16")
    headings = ["Devices compared", "Memory over the step", "Roofline", "Costliest layers", "Assumptions", "Share it"]
    expect(page.locator("#answer h3")).to_have_text(headings)
    expect(page.locator(".verdict")).to_contain_text("Fits. It needs")
    expect(page.get_by_role("img")).to_have_count(2)
    expect(page.get_by_label("Batch", exact=True)).to_have_value("4096")
    expect(page.get_by_role("row", name="t4")).to_contain_text("bf16")  # why it has no answer

    page.get_by_role("button", name="h100-sxm", exact=True).click()
    expect(page.locator("#answer h2")).to_contain_text("on h100-sxm")
    cost = forerun_cli(*shlex.split(page.inner_text("pre"))[1:], "--json").json["costs"]["latency_ms"]
    value, low, high = (significant(cost[end]) for end in ("value", "low", "high"))
    expect(figure(page, "latency_ms")).to_have_text(f"{value} ms{low} to {high}{cost['basis']}")
    page.reload()
    expect(page.locator("#answer h2")).to_contain_text("on h100-sxm")
    page.go_back()
    expect(page.locator("#answer h2")).to_contain_text("on l4")


def test_a_training_job_shows_its_totals_and_its_split(page, server, forerun_cli):
    job = {"mode": "train", "batch": 4096, "devices": 16, "sharding": "fsdp", "accumulate": 4, "samples": "1B"}
    page.goto(link(server, model="chain:mlp(widths=4096x4096x4096x10)", device="h100-sxm", price_per_hour=2.5, **job))
    expect(page.locator("#answer h2")).to_contain_text("on 16 x h100-sxm")
    answer = forerun_cli(*shlex.split(page.inner_text("pre"))[1:], "--json").json
    for name in ("hours", "price", "energy_kwh"):
        expect(figure(page, name)).to_contain_text(significant(answer["costs"][name]["value"]))
    exposed = page.get_by_role("row", name="exposed communication")
    expect(exposed).to_contain_text(f"{significant(answer['job']['split_ms']['communication'])} ms")


def test_a_server_under_load_shows_its_waits_or_that_it_is_overloaded(page, server, forerun_cli):
    question = {"model": "chain:gpt(depth=4,width=2048,heads=16,inner=8192)", "device": "l4", "mode": "generate"}
    page.goto(link(server, **question, precision="bf16", rate=2))
    expect(page.locator("#answer h2")).to_contain_text("serving 2 requests a second")
    costs = forerun_cli(*shlex.split(page.inner_text("pre:not(#engine-command)"))[1:], "--json").json["costs"]
    for name in ("ttft_p99_ms", "tpot_ms", "max_rate_per_s", "requests_in_flight"):
        expect(figure(page, name)).to_contain_text(significant(costs[name]["value"]))
    expect(figure(page, "tokens_per_s")).to_contain_text("256 tokens/s")
    page.goto(link(server, **question, precision="bf16", rate=100_000))
    expect(page.locator(".verdict")).to_contain_text("Overloaded. It holds about")


def test_it_works_by_keyboard_alone(page, server):
    def tab_to(selector):
        for _ in range(30):
            page.keyboard.press("Tab")
            if page.locator(f"{selector}:focus").count():
                return
        pytest.fail(f"{selector} cannot be reached")

    page.goto(server.url)
    expect(page.locator("#welcome")).to_be_visible()
    for selector, text in [("#model", MLP), ("#file", ""), ("#picker summary", " "), ("#filter", "l40s")]:
        tab_to(selector)
        page.keyboard.type(text)
    tab_to("[value=l40s]")
    page.keyboard.press("Space")
    tab_to("[name=batch]")
    page.keyboard.type("32\n")
    expect(page.locator("#answer")).to_be_focused()
    assert parse_qs(urlsplit(page.url).query) == {"model": [MLP], "device": ["rtx4090", "l40s"], "batch": ["32"]}
    tab_to("button[title*=l40s]")
    page.keyboard.press("Enter")
    expect(page.locator("#answer h2")).to_contain_text("on l40s: inference, batch 32")


def test_an_fpga_shows_its_chip_use(page, server):
    page.goto(link(server, model=MLP, device=["XC7Z020", "U250"], precision="fixed<8,3>", reuse=4))
    lut = forerun.predict(MLP, device="xc7z020", precision="fixed<8,3>", reuse=4).costs["lut"]
    expect(page.get_by_role("row", name="LUT of 53,200")).to_contain_text(f"{lut.value:,}{lut.low:,} to {lut.high:,}")
    expect(page.locator("#answer h3").first).to_have_text("Chip use")
    expect(page.get_by_label("Reuse")).to_have_value("4")
    expect(page.get_by_label("Batch", exact=True)).to_be_hidden()


@pytest.mark.parametrize("device", [["l4", "a100-sxm-80gb"], ["xc7z020", "xcu250"]])
def test_nothing_overflows_a_phone(page, server, device):
    page.set_viewport_size({"width": 360, "height": 740})
    page.goto(link(server, model=MLP, device=device))
    expect(page.locator(".verdict")).to_be_in_viewport()
    page.click("#more summary")
    assert page.evaluate("document.documentElement.scrollWidth") == 360
    assert page.evaluate("[...document.querySelectorAll('.wide')].every(part => part.scrollWidth <= part.clientWidth)")


def test_an_upload_can_be_shared_and_its_names_stay_text(page, server, tmp_path):
    module = nn.Sequential()
    module.add_module(HOSTILE, nn.Linear(8, 8))
    file = Path(forerun.capture(module, zeros(2, 8), out=tmp_path / "my net"))
    page.goto(server.url)
    expect(page.locator("#welcome")).to_be_visible()
    page.set_input_files("#file", file)
    expect(page.locator("#answer h2")).to_contain_text("my_net.graph.json.gz on rtx4090")
    page.reload()
    expect(page.get_by_role("rowheader", name=HOSTILE)).to_be_visible()
    assert page.locator("img").count() == 0


def test_an_error_takes_the_place_of_the_old_answer(page, server):
    page.goto(link(server, model=MLP, device="l4"))
    expect(page.locator(".verdict")).to_be_visible()
    page.fill("[name=batch]", "lots")
    page.keyboard.press("Enter")
    expect(page.get_by_role("alert")).to_contain_text("--batch is 'lots'")
    expect(page.locator("#answer")).to_be_empty()
    page.goto(link(server, model=MLP, device="l4", bacth=2))
    expect(page.get_by_role("alert")).to_contain_text("Did you mean batch?")


def test_the_token_is_asked_for_once_and_opens_the_leaderboard(page, guarded_server):
    page.goto(guarded_server.url)
    for token in ("wrong", "s3cret"):
        page.get_by_label("This server needs its token").fill(token)
        page.keyboard.press("Enter")
        expect(page.locator("#token-wrong" if token == "wrong" else "#welcome")).to_be_visible()
    assert "s3cret" not in page.url
    page.get_by_role("link", name="Leaderboard").click()
    page.get_by_role("navigation").get_by_role("link", name="fpga-exemplar").click()
    expect(page.locator("#ranking")).to_contain_text("yosys")
    page.wait_for_load_state()
    assert page.evaluate("[...document.images].map(image => image.naturalWidth > 0)")[0]
    page.get_by_role("link", name="Predict a model").click()
    expect(page.locator("#welcome")).to_be_visible()


def test_the_api_docs_need_no_network(page, server):
    page.goto(f"{server.url}/docs")
    expect(page.get_by_text("Rank devices for a model")).to_be_visible()


def test_the_form_sets_the_engine_up_and_the_answer_shows_its_command(page, server):
    gpt = "chain:gpt(depth=1,width=64,heads=2,inner=64)"
    page.goto(link(server, model=gpt, device="l4", mode="generate", runtime="serving", seq=100, new_tokens=2))
    expect(page.locator("#engine-command")).to_have_text("vllm serve MODEL --max-model-len 102")
    expect(page.locator(".verdict")).to_contain_text("Fits. The batch needs a KV pool of")
    page.get_by_label("KV cache, bits").select_option("8")
    page.get_by_label("Memory share").fill("0.5")
    page.get_by_role("button", name="Predict").click()
    expect(page.locator("#engine-command")).to_contain_text("--kv-cache-dtype fp8 --gpu-memory-utilization 0.5")
