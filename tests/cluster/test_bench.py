import json
import socket
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
import typer
from typer.testing import CliRunner

from polystage.cluster.cli.bench import bench, render
from polystage.cluster.cli.loadgen import Endpoint, Percentiles, RequestResult, Workload, connect, measure, summarize
from polystage.platforms.errors import PolystageError

TEMPLATE_TOKENS = 11
NATURAL_LENGTH = 5  # where an answer ends unless ignore_eos is honoured


def words_of(body):
    return " ".join(message["content"] for message in body["messages"]).split()


def event(**chunk):
    return b"data: " + json.dumps(chunk).encode() + b"\r\n\r\n"


def text_event(text):
    return event(choices=[{"delta": {"content": text}, "finish_reason": None}])


class MockServer(ThreadingHTTPServer):
    """An OpenAI server whose habits a test sets through its attributes."""

    request_queue_size = 256

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.models = ["first", "second"]
        self.api_key = None
        self.rejected = set()  # request fields, or "system" for that role
        self.ignored = set()
        self.tokens_per_word = 1
        self.tokens_per_chunk = 1
        self.sends_done = True
        self.faults = {}  # index among accepted requests -> an HTTP status, or the bytes that end its stream
        self.barrier = None
        self.bodies = []
        self.active = self.peak = 0
        self.lock = threading.Lock()


class Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        """Keep the test output quiet."""

    def reply(self, status, payload):
        self.send_response(status)
        self.end_headers()
        self.wfile.write(payload)

    def refuse(self, status, message):
        self.reply(status, json.dumps({"error": {"message": message}}).encode())

    def authorized(self):
        return self.server.api_key is None or self.headers["Authorization"] == f"Bearer {self.server.api_key}"

    def do_GET(self):
        if self.path != "/v1/models":
            return self.refuse(404, "no such path")
        if not self.authorized():
            return self.refuse(401, "wrong key")
        return self.reply(200, json.dumps({"data": [{"id": name} for name in self.server.models]}).encode())

    def do_POST(self):
        server = self.server
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        if not self.authorized():
            return self.refuse(401, "wrong key")
        if self.path != "/v1/chat/completions" or body["model"] not in server.models:
            return self.refuse(404, "no such model")
        if server.rejected & {*body, body["messages"][0]["role"]}:
            return self.refuse(422, "unexpected field")
        with server.lock:
            fault = server.faults.get(len(server.bodies))
            server.bodies.append(body)
            server.active += 1
            server.peak = max(server.peak, server.active)
        if server.barrier:
            server.barrier.wait(timeout=60)
        with server.lock:
            server.active -= 1
        if isinstance(fault, int):
            return self.refuse(fault, "too\nbusy")
        return self.reply(200, self.stream(body) if fault is None else text_event("a") + fault)

    def stream(self, body):
        server = self.server
        honoured = body.keys() - server.ignored
        length = body["max_tokens"] if "ignore_eos" in honoured else min(body["max_tokens"], NATURAL_LENGTH)
        events = [b": keep-alive\n\n", event(choices=[{"delta": {"role": "assistant", "content": ""}}])]
        # Long enough that lines straddle the client's reads.
        events += [text_event("é" * 20_000) for _ in range(0, length, server.tokens_per_chunk)]
        events.append(event(choices=[{"delta": {}, "finish_reason": "length"}]))
        if "stream_options" in honoured:
            usage = {
                "prompt_tokens": TEMPLATE_TOKENS + server.tokens_per_word * len(words_of(body)),
                "completion_tokens": length,
                "prompt_tokens_details": {"cached_tokens": 3},
            }
            events.append(event(choices=[], usage=usage))
        return b"".join(events) + (b"data: [DONE]\n\n" if server.sends_done else b"")


@pytest.fixture
def server():
    with MockServer() as mock:
        thread = threading.Thread(target=mock.serve_forever, args=(0.01,))
        thread.start()
        yield mock
        mock.shutdown()
        thread.join()


def invoke(*args, key=None):
    app = typer.Typer()
    app.command()(bench)
    return CliRunner().invoke(app, [str(arg) for arg in args], env={"OPENAI_API_KEY": key})


def figures(*args, key=None):
    result = invoke(*args, "--json", key=key)
    assert result.exit_code == 0, result.exception
    return json.loads(result.stdout)


def refusal(*args):
    error = invoke(*args).exception
    assert isinstance(error, PolystageError)
    return str(error)


@pytest.mark.parametrize("suffix", ["", "/", "/v1", "/v1/"])
def test_defaults_ask_the_first_model_for_a_greedy_stream(server, suffix):
    report = figures(server.url + suffix)
    assert (report["model"], report["succeeded"], report["failed"], report["notes"]) == ("first", 4, 0, [])
    assert (report["prompt_tokens"], report["cached_tokens"], report["output_tokens"]) == (4 * 128, 4 * 3, 4 * 64)
    assert report["output_tokens_per_second"] == pytest.approx(4 * 64 / report["seconds"])
    assert {name: value for name, value in server.bodies[-1].items() if name != "messages"} == {
        "model": "first",
        "max_tokens": 64,
        "temperature": 0,
        "stream": True,
        "stream_options": {"include_usage": True},
        "ignore_eos": True,
    }


@pytest.mark.parametrize(("tokens_per_word", "asked"), [(1, 40), (2, 301), (3, 2048)])
def test_prompts_are_sized_by_the_servers_own_count(server, tokens_per_word, asked):
    server.tokens_per_word = tokens_per_word
    report = figures(server.url, "--prompt-tokens", asked, "--requests", 1)
    assert abs(report["prompt_tokens"] - asked) <= tokens_per_word / 2


def test_prompts_diverge_at_once_and_repeat_only_with_the_seed(server):
    def prompts(seed):
        figures(server.url, "--seed", seed, "--requests", 20, "--output-tokens", 1)
        return [words_of(body) for body in server.bodies[-20:]]

    first, second = prompts(1), prompts(2)
    assert len({tuple(words[:3]) for words in first + second}) == 40
    assert server.bodies[-1]["messages"][0]["role"] == "system"
    assert prompts(1) == first


def test_each_run_takes_a_new_seed(server):
    assert len({figures(server.url, "--requests", 1)["workload"]["seed"] for _ in range(3)}) == 3


@pytest.mark.parametrize("concurrency", [3, 110])  # aiohttp's default pool stops at 100
def test_exactly_the_asked_number_of_requests_is_in_flight(server, concurrency):
    endpoint = connect(server.url, 32)
    server.barrier = threading.Barrier(concurrency)
    report = measure(endpoint, Workload(concurrency, 2 * concurrency, 32, 1, seed=0))
    assert (report.succeeded, server.peak) == (2 * concurrency, concurrency)


def test_tokens_are_counted_from_usage_not_chunks(server):
    server.tokens_per_chunk = 4
    report = figures(server.url, "--requests", 2)
    assert (report["output_tokens"], report["tokens_per_chunk"]) == (128, 4)


@pytest.mark.parametrize("habit", ["rejected", "ignored"])
def test_without_ignore_eos_only_real_tokens_count(server, habit):
    setattr(server, habit, {"ignore_eos"})
    report = figures(server.url)
    assert (report["prompt_tokens"], report["output_tokens"]) == (4 * 128, 4 * NATURAL_LENGTH)
    assert report["notes"] == ["4 of 4 answers ended before 64 tokens."]


@pytest.mark.parametrize("habit", ["rejected", "ignored"])
def test_without_usage_chunks_are_counted_and_the_report_says_so(server, habit):
    setattr(server, habit, {"stream_options"})
    server.tokens_per_chunk = 2
    server.sends_done = False
    report = figures(server.url)
    assert (report["prompt_tokens"], report["output_tokens"]) == (None, 4 * 32)
    assert "no usage" in report["notes"][0]


def test_without_a_system_role_the_words_go_in_the_user_message(server):
    server.rejected = {"system"}
    report = figures(server.url)
    assert [message["role"] for message in server.bodies[-1]["messages"]] == ["user"]
    assert (report["prompt_tokens"], report["output_tokens"]) == (4 * 128, 4 * 64)
    assert "rejects system messages" in report["notes"][0]


def test_extra_fields_reach_the_server(server):
    measure(connect(server.url, 32, extra_body={"top_k": 1}), Workload(1, 1, 32, 2, seed=0))
    assert [body["top_k"] for body in server.bodies] == [1, 1, 1]


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        (429, "HTTP 429: too busy"),
        (b"", "the stream ended before the answer did"),
        (event(error={"message": "rank lost"}), "error in the stream: rank lost"),
        (event(error="rank lost"), "error in the stream: rank lost"),
        (b"data: <html>\n\n", "the stream holds something that is not a chat chunk"),
        (b"data: [1]\n\n", "the stream holds something that is not a chat chunk"),
    ],
)
def test_failures_are_counted_with_their_first_cause(server, fault, cause):
    server.faults = {3: fault, 5: 503}  # the first two requests calibrate
    result = invoke(server.url, "--json")
    report = json.loads(result.stdout)
    assert (report["succeeded"], report["failed"], report["output_tokens"]) == (2, 2, 2 * 64)
    assert isinstance(result.exception, PolystageError)
    assert str(result.exception) == f"2 of 4 requests failed. First: {cause}"


def test_a_run_in_which_everything_fails_still_prints(server):
    server.faults = {2: 503}
    result = invoke(server.url, "--requests", 1)
    assert "0 succeeded and 1 failed" in result.stdout
    assert result.exit_code == 1


def test_the_key_comes_from_the_option_or_the_environment(server):
    server.api_key = "secret"
    assert figures(server.url, "--api-key", "secret", "--model", "second")["model"] == "second"
    assert figures(server.url, key="secret")["succeeded"] == 4
    assert refusal(server.url) == f"{server.url}/v1/models failed: HTTP 401: wrong key"


def test_a_missing_model_is_named_as_the_cause(server):
    assert refusal(server.url, "--model", "third").endswith("failed: HTTP 404: no such model")
    server.models = []
    assert refusal(server.url).endswith("lists no model. Name one with --model.")


@pytest.mark.parametrize("options", [[], ["--model", "first"]])
def test_an_unreachable_server_gives_one_line(options):
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{reserved.getsockname()[1]}"
        assert refusal(address, *options) == f"Cannot reach http://{address}/v1: connection refused"
        assert refusal(f"ftp://{address}", *options).endswith("not an HTTP address")
    assert refusal("http://127.0.0.1:port", *options).endswith("not an HTTP address")


def test_times_match_a_worked_example():
    answers = [
        RequestResult([0.1, 0.2, 0.3, 0.4], duration=0.4, prompt_tokens=10, output_tokens=4),  # 100 ms a token
        RequestResult(
            [0.5, 0.6, 1.3], duration=1.3, prompt_tokens=10, output_tokens=12
        ),  # 8 more in 800 ms, with a stall
        RequestResult([0.9], duration=0.9, prompt_tokens=10, output_tokens=8),  # one chunk says nothing about pace
        RequestResult([0.01, 9.0], duration=9.0, error="lost"),
    ]
    report = summarize(Endpoint("unused", "m"), Workload(2, 4, 10, 4, seed=7), answers, seconds=2.0)
    assert report.first_token_ms == Percentiles(500, 900, 900)
    assert render(report).splitlines() == [
        "m, 2 at once, seed 7",
        "",
        "Requests    3 succeeded and 1 failed in 2.00 s",
        "Prompt      10 tokens a request",
        "Output      8 tokens a request, 3.00 a chunk",
        "Throughput  12.0 output tokens/s, 1.50 requests/s",
        "",
        "Milliseconds                       p50       p90       p99",
        "First token                      500.0     900.0     900.0",
        "Inter-token (request mean)       100.0     100.0     100.0",
        "Between chunks                   100.0     700.0     700.0",
        "Whole request                    900.0    1300.0    1300.0",
    ]


def test_percentiles_are_observed_values():
    answers = [RequestResult([float(second)], duration=second) for second in range(200, 0, -1)]
    report = summarize(Endpoint("unused", "m"), Workload(1, 200, 1, 1, seed=0), answers, seconds=1.0)
    assert report.first_token_ms == Percentiles(100_000, 180_000, 198_000)


@pytest.mark.parametrize(("module", "allowed"), [("bench", []), ("loadgen", ["aiohttp"])])
def test_nothing_heavy_is_imported(module, allowed):
    heavy = ["aiohttp", "ray", "torch", "transformers"]
    code = f"import sys, polystage.cluster.cli.{module}; print(*(name for name in {heavy} if name in sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).split() == allowed
