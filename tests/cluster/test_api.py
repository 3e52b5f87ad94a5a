"""SmolLM2 behind an embedded Ray, through the official client and plain HTTP."""

import json
import shlex
import socket
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace
from typing import Literal

import httpx
import openai
import psutil
import pydantic
import pytest
from transformers import AutoTokenizer

from tests.support.logits import expected_logits
from tests.support.processes import Served, alive, polystage, until
from tests.support.real import QUESTIONS, TOKENS, expected_answers
from tests.support.streams import Stream, events_of
from tests.support.tiny import SMOL

CONTEXT = 8000
IDS = {"return_token_ids": True}


@pytest.fixture(scope="module")
def served():
    with Served(SMOL, "--max-model-len", CONTEXT, "--max-num-seqs", 4) as server:
        yield server.ready()
        # Ctrl-C leaves no process behind.
        assert server.interrupt() == 0
        assert len(server.members()) > 5 and alive(server.members()) == []


@pytest.fixture(scope="module")
def tokenizer():
    return AutoTokenizer.from_pretrained(SMOL)


def chat(served, content="Write a story about a dragon.", extra=None, **fields):
    fields = {"temperature": 0, "max_tokens": 12, "messages": [{"role": "user", "content": content}]} | fields
    return served.client.chat.completions.create(model=SMOL, extra_body=IDS | (extra or {}), **fields)


def tokens(served, extra=None, **fields):
    return chat(served, extra=extra, **fields).choices[0].token_ids


def test_the_terminal_shows_progress_a_first_answer_and_a_curl_line_that_works(served):
    lines = [line for line in served.output.splitlines() if line]
    assert {"planning ...", "starting Ray Serve ..."} <= set(lines) and "Paris" in served.output
    assert not [line for line in lines if any(word in line for word in ("INFO", "WARNING", "Warning", "pid="))]
    words = shlex.split(lines[-1])
    reply = httpx.post(words[1], json=json.loads(words[-1]) | {"max_tokens": 2}, trust_env=False)
    assert reply.json()["usage"]["completion_tokens"] == 2


def test_it_talks_and_listens_on_loopback_only(served):
    connections = [each for process in alive(served.members()) for each in process.net_connections()]
    peers = {each.raddr.ip.removeprefix("::ffff:") for each in connections if each.raddr and each.raddr.port != 443}
    assert peers == {"127.0.0.1"}
    listening = served.listening()
    assert {host for host, _ in listening} == {"127.0.0.1"} and ("127.0.0.1", httpx.URL(served.url).port) in listening


def test_rays_processes_have_a_token_and_no_reason_to_look_outside(served):
    (gcs,) = (process.environ() for process in alive(served.members()) if process.name() == "gcs_server")
    assert gcs["RAY_AUTH_MODE"] == "token" and len(gcs["RAY_AUTH_TOKEN"]) == 64
    assert gcs["RAY_USAGE_STATS_ENABLED"] == "0"
    with open(f"{gcs['HOME']}/ray_bootstrap_config.yaml") as file:  # noqa: PTH123
        assert "local" in file.read()


def test_probes_models_and_cluster(served):
    assert served.http.get("/health").status_code == served.http.get("/live").status_code == 200
    assert [(each.id, each.max_model_len) for each in served.client.models.list()] == [(SMOL, CONTEXT)]
    assert served.client.models.retrieve(SMOL).id == SMOL
    plan = served.plan()
    (stage,) = plan["stages"]
    (rank,) = stage["ranks"]
    assert (plan["model"], plan["fits"], plan["problems"]) == (SMOL, True, [])
    assert (stage["kind"], stage["dtype"], stage["weight_format"]) == ("token", "float32", "bfloat16")
    assert (rank["state"], rank["restarts"]) == ("ready", 0)
    assert rank["weights"] == pytest.approx(2 * 134_515_008, rel=0.001)
    assert rank["cache"] == 4 * CONTEXT * 30 * 2 * 3 * 64 * 4
    assert psutil.Process(rank["pid"]) in served.members()


def test_chats_at_once_give_the_tokens_of_transformers(served, tokenizer):
    prompts, expected = expected_answers(SMOL)
    with ThreadPoolExecutor(6) as pool:
        replies = list(pool.map(lambda q: chat(served, q, {"ignore_eos": True}, max_tokens=TOKENS), QUESTIONS * 2))
    for reply, prompt, answer in zip(replies, prompts * 2, expected * 2, strict=True):
        (choice,) = reply.choices
        assert (reply.prompt_token_ids, choice.token_ids, choice.finish_reason) == (prompt, answer, "length")
        assert choice.message.content == tokenizer.decode(answer, skip_special_tokens=True)
        assert (reply.usage.prompt_tokens, reply.usage.total_tokens) == (len(prompt), len(prompt) + TOKENS)


def test_a_chat_stops_at_the_models_end_token(served):
    (choice,) = chat(served, QUESTIONS[0], max_tokens=None).choices
    assert (choice.message.role, choice.message.content) == ("assistant", "The capital of France is Paris.")
    assert (choice.finish_reason, choice.token_ids[-1]) == ("stop", 2)


def test_a_stream_adds_up_to_the_whole_reply_and_ends_with_usage(served):
    whole = chat(served, max_tokens=30)
    *chunks, last = chat(served, max_tokens=30, stream=True, stream_options={"include_usage": True})
    choices = [chunk.choices[0] for chunk in chunks]
    assert len(choices) > 1 and choices[0].delta.role == "assistant"
    assert "".join(each.delta.content for each in choices) == whole.choices[0].message.content
    assert [token for each in choices for token in each.token_ids] == whole.choices[0].token_ids
    assert [each.finish_reason for each in choices] == [None] * (len(choices) - 1) + ["length"]
    assert (last.choices, last.usage.total_tokens) == ([], whole.usage.total_tokens)
    assert last.usage.prompt_tokens_details.cached_tokens == 32


def test_completions_from_text_or_ids_streamed_or_not(served, tokenizer):
    def complete(prompt, **fields):
        return served.client.completions.create(model=SMOL, prompt=prompt, temperature=0, extra_body=IDS, **fields)

    prompt = "🙂你好🙂你好🙂你好🙂你好"
    (choice,) = complete(prompt).choices
    assert len(choice.token_ids) == 16 and choice.text == tokenizer.decode(choice.token_ids) and "🙂" in choice.text
    assert complete(tokenizer.encode(prompt)).choices[0].text == choice.text
    *pieces, last = (chunk.choices[0].text for chunk in complete(prompt, stream=True))
    assert "".join(pieces) + last == choice.text and "\ufffd" not in "".join(pieces)


@pytest.mark.parametrize("stream", [False, True])
def test_a_stop_string_that_spans_tokens_is_never_shown(served, stream):
    reply = chat(served, QUESTIONS[0], stop=["never", "f Fran"], stream=stream)
    choices = [chunk.choices[0] for chunk in reply] if stream else reply.choices
    assert "".join((each.delta if stream else each.message).content for each in choices) == "The capital o"
    assert (choices[-1].finish_reason, choices[-1].stop_reason) == ("stop", "f Fran")


def test_stop_token_ids(served):
    plain = tokens(served)
    (choice,) = chat(served, extra={"stop_token_ids": [plain[3]]}).choices
    assert (choice.token_ids, choice.finish_reason, choice.stop_reason) == (plain[:4], "stop", plain[3])


def test_sampling_fields(served):
    greedy, hot = tokens(served), {"temperature": 1.8, "seed": 5}
    assert tokens(served, **hot) == tokens(served, **hot) not in (greedy, tokens(served, temperature=1.8, seed=6))
    assert tokens(served, temperature=1.8) != tokens(served, temperature=1.8)
    for narrow in ({"top_k": 1}, {"top_p": 1e-6}, {"min_p": 1}):
        assert tokens(served, narrow, **hot) == greedy


@pytest.mark.parametrize("penalty", [{"repetition_penalty": 2}, {"presence_penalty": 2}, {"frequency_penalty": 2}])
def test_penalties_break_a_loop(served, penalty):
    def distinct(**fields):
        body = {"prompt": "The cat sat on the mat.", "temperature": 0, "max_tokens": 40, "ignore_eos": True}
        return len(set(served.http.post("/v1/completions", json=body | IDS | fields).json()["choices"][0]["token_ids"]))

    assert distinct(**penalty) > distinct()


def test_message_shapes_that_mean_the_same(served):
    plain = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "a\nb"}]
    parts = [{"type": "text", "text": "a"}, {"type": "text", "text": "b"}]
    other = [{"role": "developer", "content": "Be brief."}, {"role": "user", "content": parts, "name": None}]
    harmless = {"n": 1, "logprobs": False, "user": "someone", "stop": None, "max_completion_tokens": 2}
    reply = chat(served, messages=other, **harmless)
    assert reply.prompt_token_ids == chat(served, messages=plain, max_tokens=1).prompt_token_ids
    assert reply.usage.completion_tokens == 2


def test_logprobs_of_a_chat_are_transformers_and_their_bytes_spell_the_answer(served, tokenizer):
    reply = chat(served, "Repeat: 你好🙂", {"prompt_logprobs": 1}, logprobs=True, top_logprobs=3)
    (choice,), prompt = reply.choices, reply.prompt_token_ids
    expected = expected_logits(SMOL, [prompt + choice.token_ids]).log_softmax(-1)
    scored = choice.logprobs.content
    assert bytes(byte for each in scored for byte in each.bytes).decode(errors="replace") == tokenizer.decode(
        choice.token_ids
    )
    for each, row in zip(scored, expected[len(prompt) - 1 : -1], strict=True):
        assert [top.logprob for top in each.top_logprobs] == pytest.approx(row.topk(3).values.tolist(), abs=1e-3)
        assert (each.token, each.logprob) == (each.top_logprobs[0].token, each.top_logprobs[0].logprob)
    assert reply.prompt_logprobs[0] is None
    for given, token, row in zip(reply.prompt_logprobs[1:], prompt[1:], expected, strict=False):
        assert given[str(token)]["logprob"] == pytest.approx(float(row[token]), abs=1e-3)
        assert given[str(int(row.argmax()))]["rank"] == 1


@pytest.mark.parametrize("count", [0, 2])
def test_echo_scores_a_batch_of_prompts_as_evaluation_harnesses_ask(served, tokenizer, count):
    texts = ["The capital of France is Paris", "Café au lait"]
    asked = {"model": SMOL, "max_tokens": count, "echo": True, "logprobs": 1, "temperature": 0}
    reply = served.client.completions.create(prompt=list(map(tokenizer.encode, texts)), **asked)
    for text, choice in zip(texts, reply.choices, strict=True):
        scored = choice.logprobs
        assert choice.text.startswith(text) and len(scored.tokens) == len(tokenizer.encode(text)) + count
        assert [
            choice.text[at:][: len(name)] for at, name in zip(scored.text_offset, scored.tokens, strict=True)
        ] == scored.tokens
        assert scored.token_logprobs[0] is scored.top_logprobs[0] is None
    tops = reply.choices[0].logprobs.top_logprobs[5]
    assert max(tops, key=tops.get) == " Paris"
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (
        sum(len(tokenizer.encode(t)) for t in texts),
        2 * count,
    )
    streamed = [c.choices[0] for c in served.client.completions.create(prompt=texts, stream=True, **asked)]
    assert [p for c in streamed if c.index for p in c.logprobs.token_logprobs] == reply.choices[
        1
    ].logprobs.token_logprobs


def test_several_choices_differ_repeat_and_stream(served):
    hot = {"temperature": 1.5, "seed": 3, "max_tokens": 5}
    whole, streamed = chat(served, n=6, **hot), [[] for _ in range(6)]
    for chunk in chat(served, n=6, stream=True, **hot):
        streamed[chunk.choices[0].index] += chunk.choices[0].token_ids
    assert [each.token_ids for each in whole.choices] == streamed and len(set(map(tuple, streamed))) > 3
    assert streamed[0] == tokens(served, **hot)
    assert (whole.usage.prompt_tokens, whole.usage.completion_tokens) == (
        len(whole.prompt_token_ids),
        sum(map(len, streamed)),
    )


def test_bias_least_length_and_salt(served):
    assert tokens(served, logit_bias={"2": 100}) == [2]
    assert tokens(served, {"min_tokens": 4}, logit_bias={"2": 100})[4:] == [2]
    hits = [chat(served, extra={"cache_salt": salt}, max_tokens=1).usage.prompt_tokens_details for salt in "aab"]
    assert [each.cached_tokens for each in hits] == [0, 32, 0]


def test_tokenize_and_detokenize(served, tokenizer):
    made = served.http.post("/tokenize", json={"prompt": "Héllo 你好", "return_token_strs": True}).json()
    assert (made["tokens"], made["token_strs"]) == (tokenizer.encode("Héllo 你好"), tokenizer.tokenize("Héllo 你好"))
    assert served.http.post("/detokenize", json={"tokens": made["tokens"]}).json() == {"prompt": "Héllo 你好"}
    made = served.http.post("/tokenize", json={"messages": [{"role": "user", "content": QUESTIONS[0]}]}).json()
    assert (made["tokens"], made["max_model_len"]) == (expected_answers(SMOL)[0][0], CONTEXT)


class Capital(pydantic.BaseModel):
    city: Literal["Rome", "Paris", "Berlin"]
    millions: int = pydantic.Field(ge=1, le=20)


def test_the_clients_own_parsing_of_a_format_and_of_a_streamed_call(served):
    asked = {"model": SMOL, "messages": [{"role": "user", "content": QUESTIONS[0]}], "temperature": 0}
    assert (
        served.client.chat.completions.parse(response_format=Capital, **asked).choices[0].message.parsed.city == "Paris"
    )
    asked |= {
        "tools": [openai.pydantic_function_tool(Capital)],
        "tool_choice": "required",
        "parallel_tool_calls": False,
    }
    with served.client.chat.completions.stream(**asked) as stream:
        (choice,) = stream.get_final_completion().choices
    ((call,), (whole,)) = choice.message.tool_calls, served.client.chat.completions.create(**asked).choices
    assert isinstance(call.function.parsed_arguments, Capital) and not choice.message.content
    assert choice.finish_reason == whole.finish_reason == "tool_calls" and whole.message.content is None
    assert whole.message.tool_calls[0].function.arguments == call.function.arguments
    history = [*asked["messages"], whole.message, {"role": "tool", "tool_call_id": call.id, "content": "Noted."}]
    assert chat(served, messages=history, tools=asked["tools"], max_tokens=1).choices[0].token_ids


def test_a_stream_that_keeps_breaking_is_resumed_to_the_same_answer(served):
    class Breaking(httpx.HTTPTransport):
        def handle_request(self, request):
            reply = super().handle_request(request)
            return httpx.Response(reply.status_code, content=first_event(reply))

    def first_event(reply):
        data = b""
        for part in reply.stream:
            if b"\n\n" in (data := data + part):
                break
        reply.close()
        return data[: data.index(b"\n\n") + 10]

    fields = {"prompt": "Once", "max_tokens": 8, "seed": 1}
    with httpx.Client(base_url=served.url, transport=Breaking(), timeout=300) as http:
        resumed = Stream(SimpleNamespace(http=http), resume=True, **fields)
        assert resumed.result() == Stream(served, **fields).result() and resumed.resumptions >= 3


def test_the_documented_curl_lines_resume_a_stream(served, tmp_path):
    section = (Path(__file__).parents[2] / "docs/api.md").read_text().partition("## Resuming a stream")[2]
    script = section.split("```")[1].removeprefix("sh").replace("http://127.0.0.1:8000", f"--noproxy '*' {served.url}")
    output = subprocess.run(["bash", "-c", script], cwd=tmp_path, capture_output=True, text=True, check=True).stdout
    chunks = [json.loads(data) for data, event_id in events_of(output.split("\n")) if event_id]
    assert len({each["id"] for each in chunks}) == 1 and output.endswith("[DONE]\n\n")
    assert [bool(each["choices"][0]["finish_reason"]) for each in chunks] == [False] * (len(chunks) - 1) + [True]


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_hangs_up_frees_its_work(served, stream):
    # Left to run, this would outlast the wait below several times over.
    body = json.dumps({"prompt": "Once", "max_tokens": CONTEXT - 1, "ignore_eos": True, "stream": stream})
    head = f"POST /v1/completions HTTP/1.1\r\nHost: x\r\nContent-Type: application/json\r\nContent-Length: {len(body)}"
    with socket.create_connection(("127.0.0.1", served.http.base_url.port)) as connection:
        connection.sendall(f"{head}\r\n\r\n{body}".encode())
        until(lambda: served.load()["running"] == 1, "the request to run")
    until(lambda: served.load()["running"] == served.load()["blocks_used"] == 0, "its work to be freed", timeout=20)


@pytest.mark.parametrize(
    ("fields", "param", "words"),
    [
        ({"messages": [{"role": "user", "content": " a" * 9000}]}, "messages", "8000 tokens, but the prompt has 9030"),
        ({"max_tokens": 7990}, "messages", "31 and 7990 more were asked for. Ask for at most 7969"),
        ({"max_tokens": 0}, "max_tokens", "greater than or equal to 1"),
        ({"temperature": -1}, "temperature", "greater than or equal to 0"),
        ({"temperature": float("nan")}, "temperature", "finite"),
        ({"top_p": 1.5}, "top_p", "less than or equal to 1"),
        ({"seed": 2**70}, "seed", "less than"),
        ({"stop": 3}, "stop", "list"),
        ({"stop_token_ids": [49152]}, "stop_token_ids", "0 to 49151"),
        ({"messages": []}, "messages", "at least 1"),
        ({"messages": [{"role": "robot", "content": "x"}]}, "messages[0].role", "'user'"),
        ({"enable_thinking": True}, "enable_thinking", "does not reason"),
        (
            {"messages": [{"role": "user", "content": [{"type": "image_url", "image_url": "data:"}]}]},
            "messages[0].content[0]",
            "does not take image parts",
        ),
        ({"best_of": 2}, "best_of", "not supported"),
        ({"bad_words": ["a"]}, "bad_words", "not supported"),
        ({"n": 129}, "n", "128"),
        ({"logit_bias": {"49152": 1}}, "logit_bias", "0 to 49151"),
        ({"min_tokens": 9, "max_tokens": 8}, "min_tokens", "more than the 8"),
        ({"tool_choice": "required"}, "tool_choice", "not in tools"),
        ({"tool_choice": "any"}, "tool_choice", "must be auto"),
        ({"guided_regex": "("}, "structured_outputs", "cannot be enforced"),
        ({"response_format": {"type": "json_schema"}}, "response_format", "needs"),
        ({"messages": [{"role": "user", "content": "word " * 10**6}]}, "messages", "has over 8000 tokens"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_field_gets_a_400_that_names_it_before_any_stream(served, fields, param, words):
    body = {"model": SMOL, "messages": [{"role": "user", "content": "hi"}], "stream": True} | fields
    reply = served.http.post(
        "/v1/chat/completions", content=json.dumps(body), headers={"Content-Type": "application/json"}
    )
    error = reply.json()["error"]
    assert (reply.status_code, error["type"], error["param"]) == (400, "invalid_request_error", param)
    assert words in error["message"]


@pytest.mark.parametrize("prompt", ["", [], [-1], [49152], [1.5], {"a": 1}], ids=str)
def test_a_bad_prompt(served, prompt):
    reply = served.http.post("/v1/completions", json={"prompt": prompt})
    assert (reply.status_code, reply.json()["error"]["param"]) == (400, "prompt")


def test_other_mistakes_have_openais_shape(served):
    with pytest.raises(openai.NotFoundError, match=f"gpt-4 does not exist. This server has {SMOL}"):
        served.client.completions.create(model="gpt-4", prompt="hi")
    for content in (b"{", b"[]", b"", b"\xff"):
        reply = served.http.post("/v1/completions", content=content, headers={"Content-Type": "application/json"})
        assert reply.status_code == 400 and "body" in reply.json()["error"]["message"]
    assert "Not Found" in served.http.get("/v1/nothing").json()["error"]["message"]


def test_bench_measures_it(served):
    result = polystage("bench", served.url, "--concurrency", 2, "--requests", 2, "--output-tokens", 5)
    assert "2 succeeded and 0 failed" in result.stdout and "5 tokens a request" in result.stdout, result.stderr
