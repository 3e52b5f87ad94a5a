"""Four models behind one endpoint with a key: their batches, metrics, log, status and console."""

import io
import json
import re
import shutil

import av
import openai
import psutil
import pytest
from playwright.sync_api import expect, sync_playwright

from tests.support.batches import completion, line, rows, tokens_of
from tests.support.charts import DEPLOY
from tests.support.engines import prompt
from tests.support.faults import held_at_gate, order, with_faults
from tests.support.fuzzing import Fuzzer
from tests.support.processes import Served, polystage, until
from tests.support.tiny import expected_text, greedy, reference
from tests.support.tiny_video import PROMPT
from tests.support.tiny_vision import picture

pytestmark = pytest.mark.drill
KEY = "key-of-the-test"
TEXT = "<b>llama</b>"  # markup, which must show as it is
DEPLOYMENT = """
version: 1
models:
  - {{model: {llama}, served_model_name: "<b>llama</b>", dtype: float32, max_num_seqs: 2, max_queued_requests: 1}}
  - {{model: {idefics}, served_model_name: idefics, dtype: float32, stages: {{vision: {{device: cpu}}}}}}
  - {{model: {spark}, served_model_name: spark, device: cpu}}
  - {{model: {helios}, served_model_name: helios, device: cpu}}
"""
CLIP = {"model": "spark", "input": "Hello.", "response_format": "wav", "seed": 3, "max_new_tokens": 20}
FILM = {"model": "helios", "prompt": PROMPT, "size": "64x64", "num_frames": 40, "seed": 7}


@pytest.fixture(scope="module")
def faults(tmp_path_factory):
    return tmp_path_factory.mktemp("faults")


@pytest.fixture(scope="module")
def served(tiny, faults):
    path = faults / "deployment.yaml"
    path.write_text(DEPLOYMENT.format(**{name: tiny(name) for name in ("llama", "idefics", "spark", "helios")}))
    flags = ["--simulate", "1xascend-910b", "--no-warm-spares", "--threads-per-rank", 1, "--hang-timeout", 300]
    flags += ["--state-dir", faults / "state", "--log-file", faults / "log"]
    with Served(path, *flags, env=with_faults(faults) | {"POLYSTAGE_API_KEY": KEY}) as server:
        yield server.ready(KEY)


@pytest.fixture
def page(served):
    if not shutil.which("chromium"):
        pytest.skip("needs chromium")
    quiet = ["--disable-quic", "--disable-background-networking", "--disable-component-update", "--disable-sync"]
    quiet.append("--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1")
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=quiet).new_page()
        asked, complaints = [], []
        page.on("request", lambda request: asked.append(request.url))
        page.on("pageerror", lambda error: complaints.append(str(error)))
        page.on("console", lambda said: complaints.extend([said.text] * ("Security Policy" in said.text)))
        expect.set_options(timeout=120_000)
        assert page.goto(served.url).status == 401
        yield page
        assert complaints == [] and all(each.startswith((served.url, "blob:", "data:")) for each in asked)


def unlock(page, key=KEY):
    page.get_by_label("API key").fill(key)
    page.get_by_role("button", name="Open").click()


def submit(served, lines, endpoint="/v1/completions"):
    file = served.client.files.create(file=("in.jsonl", "\n".join(lines).encode("utf-16")), purpose="batch")
    batch = served.client.batches.create(input_file_id=file.id, endpoint=endpoint, completion_window="24h")
    assert served.client.files.delete(file.id).deleted
    return batch


def results(served, batch):
    until(lambda: served.client.batches.retrieve(batch.id).status in ("completed", "failed", "cancelled"), "the batch")
    batch = served.client.batches.retrieve(batch.id)
    files = batch.output_file_id, batch.error_file_id
    return batch, *(rows(served.client.files.content(each).text) if each else {} for each in files)


def test_each_model_answers_under_its_name_and_two_share_the_card(served, tiny):
    assert [each.id for each in served.client.models.list()] == [TEXT, "idefics", "spark", "helios"]
    assert served.complete(prompt(20), 8, model=TEXT) == greedy(reference(tiny("llama")), prompt(20), 8)
    (one,), (other,) = served.ranks(model=TEXT), served.ranks(model="idefics")
    assert one["device"] == other["device"] == "ascend:0" and one["shares_with"] == ["language of idefics"]
    assert one["headroom"] == one["capacity"] - one["claim"] - other["claim"] >= 0
    assert served.http.post("/v1/audio/speech", json=CLIP | {"model": None}).status_code == 200
    for model, status, words in (None, 400, "Give one of"), ("spark", 400, "gives speech"), ("x", 404, "helios"):
        reply = served.http.post("/v1/completions", json={"prompt": "a", "model": model})
        assert reply.status_code == status and words in reply.json()["error"]["message"]


def test_the_metrics_count_what_the_replies_say(served):
    names = ["prompt_tokens_total", "generation_tokens_total", "prefix_cache_hits_total", "request_success_total"]
    names += ["time_to_first_token_seconds_count", "inter_token_latency_seconds_count", "request_generation_tokens_sum"]
    before = [served.metric(f"vllm:{name}", model_name=TEXT) for name in names]
    body = {"model": TEXT, "prompt": prompt(150, seed=5), "max_tokens": 7, "ignore_eos": True}
    usages = [served.http.post("/v1/completions", json=body).json()["usage"] for _ in range(2)]
    cached = sum(each["prompt_tokens_details"]["cached_tokens"] for each in usages)
    grown = [served.metric(f"vllm:{name}", model_name=TEXT) - old for name, old in zip(names, before, strict=True)]
    assert grown == [300, 14, cached, 2, 2, 12, 14] and cached > 0
    (rank,) = served.ranks(model=TEXT)
    assert rank["weights"] <= served.metric("polystage_rank_memory_used_bytes", model_name=TEXT) <= rank["claim"]


def test_the_dashboard_asks_only_for_metrics_and_labels_that_exist(served):
    served.complete(prompt(5), 3, model=TEXT)
    labels = {each.name: set(each.labels) for each in served.metrics()}
    targets = [
        each for panel in json.loads((DEPLOY / "grafana.json").read_text())["panels"] for each in panel["targets"]
    ]
    assert len(targets) > 15
    for target in targets:
        words = set(re.findall(r"[A-Za-z_][\w:]*", re.sub(r'"[^"]*"|\[[^]]*]', "", target["expr"])))
        words -= {"sum", "by", "rate", "increase", "histogram_quantile"}
        names = words & labels.keys()
        assert names, target
        for name in names:
            assert (words - names) | set(re.findall(r"{{(\w+)}}", target["legendFormat"])) <= labels[name], target


def test_a_batch_has_each_lines_answer_or_error(served, tiny):
    lines = [completion(f"r{n}", prompt(5 + n), 6, model=TEXT, stream=True) for n in range(9)]
    lines += ["{broken", completion("bad", [1], -1, model=TEXT), line("elsewhere", "/v1/videos"), lines[0]]
    batch, good, bad = results(served, submit(served, lines))
    model = reference(tiny("llama"))
    assert {name: tokens_of(row) for name, row in good.items()} == {
        f"r{n}": greedy(model, prompt(5 + n), 6) for n in range(9)
    }
    assert {name: (row["error"]["line"], row["error"]["code"]) for name, row in bad.items()} == {
        None: (10, "invalid_json"),
        "bad": (11, "invalid_request_error"),
        "elsewhere": (12, "invalid_url"),
        "r0": (13, "duplicate_custom_id"),
    }
    assert batch.status == "completed" and batch.request_counts.to_dict() == {"total": 13, "completed": 9, "failed": 4}
    listed = served.client.files.list(purpose="batch_output", limit=1)
    assert [each.id for each in listed] == [batch.error_file_id, batch.output_file_id]
    assert served.client.files.retrieve(batch.output_file_id).bytes == len(
        served.client.files.content(batch.output_file_id).content
    )
    with pytest.raises(openai.ConflictError):
        served.client.batches.cancel(batch.id)


def test_a_batchs_sound_and_video_are_what_live_requests_get(served):
    for route, live, body in ("/v1/audio/speech", "", CLIP), ("/v1/videos", "/sync", FILM):
        _, good, _ = results(served, submit(served, [line("a", route, **body)], route))
        stored = served.client.files.content(good["a"]["response"]["body"]["file_id"]).content
        assert stored == served.http.post(route + live, json=body).content
    assert (
        av.open(io.BytesIO(stored)).streams.video[0].frames == 40 and served.http.get("/v1/videos").json()["data"] == []
    )


def test_a_live_request_takes_a_batchs_place_and_a_cancelled_batch_keeps_its_results(served, faults):
    lines = [completion(f"r{n}", prompt(10, seed=n), 200, model=TEXT) for n in range(400)]
    preempted, gate = served.metric("vllm:num_preemptions_total", model_name=TEXT), order(faults, gate=30)
    batch = submit(served, lines)
    held_at_gate(faults, gate)
    with served.http.stream(
        "POST", "/v1/completions", json={"model": TEXT, "prompt": [1], "max_tokens": 2, "stream": True}
    ) as live:
        until(lambda: served.stage(model=TEXT)["replicas"][0]["in_flight"] == 5, "it to join the batch's four")
        order(faults)
        assert b"[DONE]" in live.read()
    assert served.metric("vllm:num_preemptions_total", model_name=TEXT) > preempted
    until(lambda: served.client.batches.retrieve(batch.id).request_counts.completed, "a first result")
    assert served.client.batches.cancel(batch.id).status in ("cancelling", "cancelled")
    batch, good, _ = results(served, batch)
    assert batch.status == "cancelled" and 0 < len(good) == batch.request_counts.completed < 400
    until(lambda: served.stage(model=TEXT)["replicas"][0]["in_flight"] == 0, "its work to be freed")


def test_no_request_about_files_or_batches_gets_a_500(served):
    fuzzer = Fuzzer(served, 10)
    fuzzer.follow_the_document(r"^/v1/(files|batches)")
    file = served.client.files.create(file=b"\xff\n[]\n\x00", purpose="batch")
    fuzzer.spoil([("/v1/batches", {"input_file_id": file.id, "endpoint": "/v1/completions", "metadata": {"a": "b"}})])
    assert fuzzer.statuses[200] and fuzzer.statuses[400]


def test_the_console_asks_for_the_key_and_shows_cards_stages_and_memory(page):
    unlock(page, "wrong")
    expect(page.get_by_text("That key is wrong.")).to_be_visible()
    assert "helios" not in page.content()
    unlock(page)
    card = page.locator(".card", has_text="ascend:0")
    expect(card.locator(".rank span:first-child")).to_have_text([f"{TEXT}: language", "idefics: language"])
    expect(card.locator(".state")).to_have_text(["ready", "ready"])
    expect(card).to_contain_text(re.compile(r"MiB used, 9\.\d GiB planned, of 61\.0 GiB"))
    assert page.locator("main b").count() == 0 and page.locator(".card", has_text="cpu").locator(".rank").count() == 8


def test_the_playground_chats_sees_speaks_and_films(page, served, tiny, tmp_path):
    unlock(page)
    page.get_by_role("link", name="Playground").click()

    def ask(model, text, files=(), **fields):
        page.locator("#model").select_option(model)
        for name, value in fields.items():
            page.locator(f"#{name}").fill(str(value))
        if files:
            page.locator("#pictures").set_input_files(files)
        page.locator("#prompt").fill(text)
        page.locator("#prompt").press("Enter")
        expect(page.locator("#send")).to_be_enabled()
        return page.locator(".turn.assistant")

    markup = "<img src=x onerror=alert(1)>"
    assert ask(TEXT, markup, tokens=12, temperature=0).text_content() == expected_text(tiny("llama"), markup, 12)
    assert page.locator(".turn.user").text_content() == markup
    said = json.dumps({"choices": [{"delta": {"content": markup, "reasoning": markup}}]})
    page.route("**/chat/completions", lambda route: route.fulfill(body=f"data: {said}\n\ndata: [DONE]\n\n"), times=1)
    assert ask(TEXT, "a").last.text_content() == 2 * markup and page.locator("#transcript img").count() == 0

    def cut(route):
        *whole, partial = route.fetch().text().split("\n\n")[:2]
        route.fulfill(body="\n\n".join([*whole, partial[:30]]))

    page.locator("#clear").click()
    page.route("**/chat/completions", cut, times=1)
    assert ask(TEXT, markup, tokens=12, temperature=0).text_content() == expected_text(tiny("llama"), markup, 12)

    picture(40, 40).save(tmp_path / "picture.png")
    seen = served.stage("vision", "idefics")["finished"]
    assert ask("idefics", "What is it?", [tmp_path / "picture.png"]).locator(".error").count() == 0
    assert served.stage("vision", "idefics")["finished"] > seen

    loaded = """async (media) => {
        while (media.readyState < 2 && !media.error) await new Promise(requestAnimationFrame);
        return [media.duration, media.videoWidth];
    }"""
    assert ask("spark", "Hi.").locator("audio").evaluate(loaded)[0] > 0
    seconds, width = ask("helios", PROMPT, size="96x64", frames=12).locator("video").evaluate(loaded)
    assert (seconds, width) == (pytest.approx(12 / 24, abs=0.05), 96)
    expect(ask("helios", PROMPT, size="3x3").locator(".error")).to_contain_text("size")


def test_one_models_backlog_and_failure_are_its_own_and_its_requests_id_is_on_each_line(served, faults, tiny, page):
    def stream(name):
        body = {
            "model": TEXT,
            "prompt": prompt(10),
            "max_tokens": 40,
            "temperature": 0,
            "ignore_eos": True,
            "stream": True,
        }
        request = served.http.build_request("POST", "/v1/completions", json=body, headers={"X-Request-Id": name})
        return served.http.send(request, stream=True)

    def other():
        return served.complete(prompt(5), 3, model="idefics")

    before, gate = other(), order(faults, gate=30)
    streams = [stream(f"trace-{number}") for number in range(3)]
    rank = held_at_gate(faults, gate)
    assert stream("one-too-many").status_code == 429 and other() == before
    order(faults)
    rank.kill()
    assert all(b'"finish_reason":"length"' in each.read() for each in streams)
    assert streams[0].headers.get_list("x-request-id") == ["trace-0"]
    until(lambda: "request=trace-0 event=answered" in (faults / "log").read_text(), "the last line")
    log = (faults / "log").read_text()
    events = re.findall(r"request=trace-0 event=(\w+)", log)
    assert events == ["dispatched", "interrupted", "dispatched", "left", "answered"]
    assert all(re.match(r"time=\S+ request=\S+ event=", each) for each in log.splitlines()) and KEY not in log
    assert (
        served.metric("polystage_stage_resumed_requests_total") == 3
        and served.metric("polystage_stage_restarts_total") == 1
    )

    order(faults, load_error="RuntimeError: <i>no more</i>")
    psutil.Process(served.ranks(model=TEXT)[0]["pid"]).kill()
    until(lambda: "no more" in served.health().get("detail", ""), "it to fail as it loads")
    assert served.health()["model"] == TEXT and served.health()["status"] == "degraded" and other() == before
    assert [served.http.get("/health", params={"model": each}).status_code for each in (TEXT, "idefics")] == [503, 200]
    status = polystage("status", served.url, env={"POLYSTAGE_API_KEY": KEY})
    assert status.returncode == 1 and "idefics is ready, on simulated" in status.stdout and "no more" in status.stdout
    assert "wants its API key" in polystage("status", served.url).stderr
    unlock(page)
    expect(page.locator("#events")).to_contain_text("Its process died.")
    expect(page.locator("#models .error")).to_contain_text("<i>no more</i>")
