"""A guarded server of a borrowed architecture, under requests that are too large, too odd or interrupted.

FUZZ_CASES sets how many cases each route gets.
"""

import contextlib
import json
import os
import re
import resource
import select
import signal
import socket

import httpx
import pytest

from tests.support.faults import held_at_gate, order, with_faults
from tests.support.fuzzing import TEXT_BODIES, Bystander, Fuzzer
from tests.support.processes import Served, alive, polystage, until
from tests.support.streams import Stream
from tests.support.tiny import TEMPLATE, greedy, reference

pytestmark = pytest.mark.drill
KEY, ORIGIN = "key-that-must-not-be-seen", "https://chat.example"
JSON = {"Content-Type": "application/json"}
HELLO = {"messages": [{"role": "user", "content": "Hello"}]}


@pytest.fixture(scope="module")
def faults(tmp_path_factory):
    return tmp_path_factory.mktemp("faults")


@pytest.fixture(scope="module")
def company_proxy():
    """The environment of a machine behind a proxy, which none of our own traffic may go to."""
    with socket.create_server(("127.0.0.1", 0)) as proxy:
        url = f"http://127.0.0.1:{proxy.getsockname()[1]}"
        names = ["http_proxy", "https_proxy", "HTTP_PROXY", "HTTPS_PROXY"]
        yield dict.fromkeys(names, url) | {"no_proxy": "", "NO_PROXY": ""}
        assert select.select([proxy], [], [], 0)[0] == []


@pytest.fixture(scope="module")
def served(tiny, faults, company_proxy):
    (template := faults / "thinking.jinja").write_text(TEMPLATE + "{{ '<think>' if enable_thinking }}")
    flags = ["--allowed-origins", ORIGIN, "--chat-template", template, "--disable-log-stats", "--max_num_seqs", 8]
    flags += ["--state-dir", faults / "state", "--log-file", faults / "log", "--drain-timeout", 1]
    with Served(tiny("olmo3"), *flags, env=with_faults(faults) | company_proxy | {"POLYSTAGE_API_KEY": KEY}) as server:
        yield server.ready(KEY)
        assert KEY not in server.output and "Traceback" not in server.output


def test_a_borrowed_model_gives_the_tokens_of_transformers(tiny, served):
    assert served.complete([5, 6, 7], 30) == greedy(reference(tiny("olmo3")), [5, 6, 7], 30)
    assert "ignored: --disable-log-stats" in served.output and "Bearer $POLYSTAGE_API_KEY" in served.output


def test_status_and_the_curl_line_pass_the_proxy_by(served, company_proxy):
    result = polystage("status", served.url, "--api-key", KEY, env=company_proxy)
    assert (result.returncode, result.stderr) == (0, "") and "--noproxy '*'" in served.output


def test_the_key_guards_every_route_but_the_probes(served):
    paths = served.http.get("/openapi.json").json()["paths"]
    routes = [(method, re.sub("{.*}", "x", path)) for path, methods in paths.items() for method in methods]
    with httpx.Client(base_url=served.url, trust_env=False, headers={"Authorization": f"Bearer {KEY}x"}) as stranger:
        replies = {route: stranger.request(*route) for route in [*routes, ("get", "/openapi.json"), ("get", "/none")]}
    assert {path for (_, path), reply in replies.items() if reply.status_code != 401} == {"/health", "/live"}
    assert len(replies) > 15 and replies["get", "/v1/models"].json()["error"]["code"] == "invalid_api_key"


def test_only_the_named_origin_may_call_from_a_page(served):
    def allowed(origin):
        asking = {"Origin": origin, "Access-Control-Request-Method": "POST"}
        reply = httpx.options(f"{served.url}/v1/completions", headers=asking, trust_env=False)
        return reply.headers.get("access-control-allow-origin")

    assert (allowed(ORIGIN), allowed("https://other.example")) == (ORIGIN, None)


def test_reasoning_is_kept_apart_and_may_be_left_out(served):
    body = HELLO | {"reasoning_effort": "low", "max_tokens": 5, "logit_bias": {"64": 100}, "stop": ["aa"]}
    message = served.http.post("/v1/chat/completions", json=body).json()["choices"][0]["message"]
    assert message == {"role": "assistant", "content": None, "reasoning": "aaaaa", "reasoning_content": "aaaaa"}
    reply = served.http.post("/v1/chat/completions", json=body | {"include_reasoning": False, "stream": True})
    assert '"length"' in reply.text and "reasoning" not in reply.text


def test_limits_bring_a_refusal_that_names_them(served):
    def chat(**fields):
        return json.dumps(HELLO | fields)

    doubling = {f"a{n}": {"allOf": [{"anyOf": [{"$ref": f"#/$defs/a{n + 1}"}] * 2}] * 2} for n in range(40)}
    endless = {"$defs": doubling | {"a40": {"type": "string"}}, "$ref": "#/$defs/a0"}
    cases = [
        (413, "128 MiB", b" " * (129 << 20)),
        (400, "64 deep", b"[" * 100_000),
        (413, "2,097,152 values", b"[" + b"0," * (1 << 22)),
        (400, "UTF-8", chat().encode("utf-16")),
        (400, "10000 items", chat(messages=HELLO["messages"] * 10_001)),
        (400, "32,768 parts", chat(messages=[{"role": "user", "content": [""] * 10**6}])),
        (400, "16,384 tokens", chat(logit_bias=dict.fromkeys(range(20_000), "x"))),
        (400, "64 items", chat(stop=["a"] * 65)),
        (400, "16,777,216 characters", chat(messages=[{"role": "user", "content": "a" * (1 << 25)}])),
        (400, "1 MiB", chat(guided_json={"description": "a" * (1 << 20)})),
        (400, "cannot be enforced", chat(guided_json=endless)),
        (
            400,
            "limit of 3 s",
            chat(
                guided_grammar="root ::= r0\n"
                + "".join(f"r{n} ::= r{n + 1}\n" for n in range(30_000))
                + 'r30000 ::= "a"'
            ),
        ),
    ]
    for status, words, content in cases:
        reply = served.http.post("/v1/chat/completions", content=content, headers=JSON)
        assert (reply.status_code, words in reply.text) == (status, True), reply.text
    assert Stream(served, prompt="Hello", guided_choice=["still here"]).result()[1] == "still here"


def sent(served, head, body=b""):
    """A connection that has sent this, and reads nothing until it is asked to."""
    connection = socket.create_connection(("127.0.0.1", httpx.URL(served.url).port), timeout=120)
    connection.sendall(f"{head}\r\nHost: here\r\nAuthorization: Bearer {KEY}\r\n\r\n".encode() + body)
    return connection


def test_half_sent_bodies_hold_no_place_and_are_hung_up_on(served):
    resource.setrlimit(resource.RLIMIT_NOFILE, resource.getrlimit(resource.RLIMIT_NOFILE)[1:] * 2)
    head = "POST /v1/completions HTTP/1.1\r\nContent-Type: application/json\r\nContent-Length: 100000000"
    with contextlib.ExitStack() as stack:
        stalled = [stack.enter_context(sent(served, head, b'{"prompt": "')) for _ in range(1100)]
        assert len(served.complete([5, 6, 7], 3)) == 3
        replies = [each.makefile("rb").read() for each in stalled]
    assert {each.split()[1] for each in replies} == {b"408"} and b"did not arrive in time" in replies[0]


def test_slow_downloads_stay_on_the_disk(served):
    def memory():
        return sum(each.memory_info().rss for each in alive(served.members()))

    content = os.urandom(64 << 20)
    path = f"/v1/files/{served.client.files.create(file=('in.jsonl', content), purpose='batch').id}/content"
    before = memory()
    with contextlib.ExitStack() as stack:
        slow = [stack.enter_context(sent(served, f"GET {path} HTTP/1.1\r\nConnection: close")) for _ in range(8)]
        # By the time that two later ones have ended, these would all have been read.
        assert served.http.get(path).content == content == served.http.get(path).content
        assert memory() - before < 8 * len(content) / 2
        assert slow[0].makefile("rb").read().partition(b"\r\n\r\n")[2] == content


def test_no_request_gives_a_500_restarts_a_rank_or_changes_a_neighbour(served):
    def ask():
        return Stream(served, prompt="Hello", max_tokens=100, temperature=1, seed=1).result()

    def ranks():
        return [(each["pid"], each["state"], each["restarts"]) for each in served.ranks()]

    expected, fuzzer, before = ask(), Fuzzer(served, int(os.environ.get("FUZZ_CASES", 25))), ranks()
    with Bystander(ask) as bystander:
        fuzzer.spoil(TEXT_BODIES)
        fuzzer.follow_the_document(".")
    print(f"{fuzzer.statuses.total()} requests beside {len(bystander.answers)} streams: {dict(fuzzer.statuses)}")
    assert min(fuzzer.statuses[200], fuzzer.statuses[400]) > 40 and ranks() == before
    assert len(bystander.answers) > 1 and all(each == expected for each in bystander.answers)


def test_a_format_and_its_scores_survive_a_killed_rank(served, faults):
    pattern = "[a-f]{30}-[0-9]{30}"
    body = {"prompt": "Hello", "max_tokens": 80, "seed": 2, "guided_regex": pattern, "logprobs": 1, "echo": True}
    expected, gate = served.http.post("/v1/completions", json=body).json()["choices"], order(faults, gate=25)
    with Bystander(lambda: served.http.post("/v1/completions", json=body).json()["choices"]) as interrupted:
        held_at_gate(faults, gate).kill()
    ((got,), (wanted,)) = interrupted.answers[0], expected
    assert got["text"] == wanted["text"] and re.fullmatch(f"Hello{pattern}", got["text"]) and served.settle() == [1]
    assert got["logprobs"]["token_logprobs"][1:] == pytest.approx(wanted["logprobs"]["token_logprobs"][1:], abs=1e-4)


def test_a_drain_that_runs_out_of_time_ends_each_request_in_an_error(served, faults):
    gate = order(faults, gate=25)
    stream = Stream(served, prompt="Hello", max_tokens=80)
    held_at_gate(faults, gate)
    until(lambda: stream.tokens, "its first tokens")
    served.process.send_signal(signal.SIGTERM)
    stream.join(120)
    assert (stream.status, stream.error["code"], stream.finish) == (200, "server_shutdown", None)
    assert served.process.wait(120) == 0 and "event=cut status=503 code=server_shutdown" in (faults / "log").read_text()
