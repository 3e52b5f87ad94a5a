"""Resuming streams of text, with a real handler, engine and transcripts in the test's own process."""

import asyncio
import contextlib
import dataclasses
import itertools
import json
import random
import string
from collections import defaultdict
from types import SimpleNamespace

import httpx
import openai
import pytest
from fastapi import FastAPI

from polystage.actors.worker.transcripts import Transcripts
from polystage.cluster.core.errors import RequestError
from polystage.cluster.http import streams
from polystage.cluster.http.routes.tasks import task_routes
from polystage.cluster.protocols.openai.errors import error_response
from polystage.cluster.tasks.generate.grammar_validator import GrammarValidator
from polystage.cluster.tasks.generate.handler import GenerateHandler
from polystage.engine.request import Output
from polystage.engine.token_engine import compile_grammar
from polystage.models.registry import open_model
from polystage.placement.options import Options
from tests.support.calls import text_with
from tests.support.engines import drain, load_once, make_engine, small_limits
from tests.support.streams import events_of
from tests.support.tiny import TEMPLATE, write_tokenizer

CONTEXT = 512
ASKED = {"messages": [{"role": "user", "content": "Hi"}]}
PLAIN = {"prompt": "Once", "max_tokens": 12, "ignore_eos": True, "return_token_ids": True}
CALLS = (
    '<think>\nHm, 大.\n</think>\n\nSo <b>\n<tool_call>\n{"name": "f", "arguments": {"a": "é"}}\n</tool_call>'
    '<tool_call>{"name": "f", "arguments": {}}</tool_call>'
)


class Stage:
    """A stage client and its replicas. A rank is ahead of the client, and its tokens arrive a few at a time."""

    def __init__(self, folder):
        self.replicas, self.requests = [Transcripts()], []
        self.script = None  # the tokens of every answer, instead of the model's
        self.drift = 0  # added to seeds, as a card's rounding changes a draw
        self.pause = 0  # seconds between outputs
        self._engine = make_engine(load_once(folder, "reference"), max_model_len=CONTEXT, prefix_caching=False)
        self._random, self._ids = random.Random(0), map(str, itertools.count())

    async def transcripts(self, keys):
        return [[found for each in self.replicas if (found := each.get(key))] for key in keys]

    @contextlib.contextmanager
    def submit(self, entry):
        task = None if entry.finish else asyncio.create_task(self._run(entry))
        try:
            yield entry
        finally:
            if task:
                task.cancel()

    async def _run(self, entry):
        sampling = dataclasses.replace(entry.request.sampling, seed=entry.request.sampling.seed + self.drift)
        request = dataclasses.replace(entry.request, id=next(self._ids), sampling=sampling)
        self.requests.append(dataclasses.replace(request, answer=list(request.answer)))
        self.replicas[-1].begin(request)
        outputs = self._outputs(request)
        outputs[0].cached = 0 if request.answer else 3 if request.transcript else 1
        for output in outputs[: self._random.choice([len(outputs), self._random.randint(1, len(outputs))])]:
            self.replicas[-1].add(output)
            output.id = None  # so that it is not added again
        for output in outputs:
            self.replicas[-1].add(output)
            entry.record(output)
            for _ in range(self._random.choice([0, 1, 1, 2])):
                await asyncio.sleep(self.pause)

    def _outputs(self, request):
        if not self.script:
            return drain(self._engine, compile_grammar(request))[request.id]
        outputs = [Output(request.id, [token]) for token in self.script[len(request.answer) : request.max_tokens]]
        outputs[-1].finish = "stop" if outputs[-1].tokens[0] in request.stop_tokens else "length"
        return outputs


class Server:
    def __init__(self, folder, stage, key="weights", context=CONTEXT):
        main = SimpleNamespace(name="language", limits=small_limits(max_model_len=context), engines=1)
        pipeline = SimpleNamespace(
            plan=SimpleNamespace(model="tiny", main=main, options=Options()),
            info=SimpleNamespace(stages={"language": SimpleNamespace(key=key)}),
            main=stage,
            seeds=random.Random(0),
            wait_ready=lambda stages: asyncio.sleep(0),
        )
        self.stage, self.handler = stage, GenerateHandler(pipeline, open_model(str(folder)))
        model = SimpleNamespace(name="tiny", pipeline=pipeline, handler=self.handler)
        app = FastAPI(exception_handlers={RequestError: lambda request, error: error_response(error)})
        app.include_router(task_routes(SimpleNamespace(admit=lambda task, name: model))[0])
        self.http = httpx.AsyncClient(transport=httpx.ASGITransport(app), base_url="http://test")

    async def post(self, body, last_id=None):
        route = "/v1/chat/completions" if "messages" in body else "/v1/completions"
        body = {"stream": True, "stream_options": {"include_usage": True}} | body
        return await self.http.post(route, json=body, headers={} if last_id is None else {"Last-Event-ID": last_id})

    async def events(self, body, last_id=None):
        """Each as its JSON and its id."""
        reply = await self.post(body, last_id)
        assert reply.status_code == 200, reply.text
        *events, done = (each for each in events_of(reply.text.split("\n")) if each[0])
        assert done == ("[DONE]", None)
        return [(json.loads(data), event_id) for data, event_id in events]

    async def refusal(self, body, last_id):
        reply = await self.post(body, last_id)
        return reply.status_code, reply.json()["error"]["code"], reply.json()["error"]["message"]

    def forget(self):
        self.stage.replicas = [Transcripts()]


@pytest.fixture
def server(tiny):
    return Server(tiny("llama"), Stage(tiny("llama")))


def joined(events):
    """All that a client makes of them. Whatever is sent twice shows, since every field is added to."""
    found = defaultdict(list)

    def add(path, value):
        if isinstance(value, dict):
            for key, each in value.items():
                add((*path, key), each)
        elif path[-1] in ("choices", "tool_calls"):
            for each in value:
                add((*path, each["index"]), {key: each[key] for key in each.keys() - {"index"}})
        elif value not in (None, ""):
            found[path] += value if isinstance(value, str | list) else [value]

    for event, _ in events:
        add(("",), {key: event[key] for key in event.keys() - {"id", "created", "model", "object"}})
    # Prefill and decode round differently.
    rounded = json.loads(json.dumps(list(found.values())), parse_float=Close)
    return dict(zip(found, rounded, strict=True)), {(event["id"], event["created"]) for event, _ in events}


class Close(float):
    def __eq__(self, other):
        return abs(self - other) < 1e-3


async def check_every_cut(server, body):
    """With transcripts and then without, and again from somewhere in each resumed stream."""
    whole, chance = await server.events(body), random.Random(1)
    for kept, cut in itertools.product([True, False], range(1, len(whole) + 1)):
        events = whole[:cut]
        for again in (True, False):
            if not kept:
                server.forget()
            rest = await server.events(body, events[-1][1])
            assert joined(events + rest) == joined(whole), (kept, cut, again)
            events += rest[: chance.randint(0, len(rest))]
    return joined(whole)[0]


@pytest.mark.parametrize(
    "body",
    [
        PLAIN,
        PLAIN | {"return_token_ids": False, "seed": -5, "frequency_penalty": 1, "stream_options": None},
        PLAIN | {"echo": True, "logprobs": 1, "max_tokens": 6},
        PLAIN | {"prompt": ["a", "bc"], "n": 2, "max_tokens": 3, "prompt_logprobs": 0, "echo": True},
        PLAIN | {"prompt": ["ab", "cd"], "max_tokens": 0, "echo": True, "logprobs": 0},
        PLAIN | {"prompt": "a" * 256, "n": 2, "max_tokens": 2},
        ASKED | {"n": 2, "max_tokens": 4, "logprobs": True, "return_token_ids": True, "prompt_logprobs": 0},
        ASKED | {"structured_outputs": {"regex": "(ab|大){2,3}c"}, "temperature": 3},
    ],
)
def test_a_stream_cut_at_any_event_gives_exactly_the_rest(server, body, monkeypatch):
    monkeypatch.setattr(GrammarValidator, "_payload", property(lambda self: self._tokenizer_info()))
    asyncio.run(check_every_cut(server, body))


@pytest.mark.parametrize(
    ("body", "script", "expected"),
    [
        ({"prompt": "a", "stop": "END", "max_tokens": 30}, "é EN 大 E END more", {("text",): "é EN 大 E "}),
        ({"prompt": "a", "stop": "xy", "min_tokens": 4}, "axyb xxy c", {("text",): "axyb x"}),
        ({"prompt": "a", "stop": "END", "max_tokens": 5}, "ab END", {("text",): "ab EN"}),
        (
            ASKED | {"tools": [{"type": "function", "function": {"name": "f"}}]},
            CALLS,
            {
                ("delta", "reasoning"): "Hm, 大.",
                ("delta", "tool_calls", 0, "function", "arguments"): '{"a": "é"}',
                ("delta", "tool_calls", 1, "function", "name"): "f",
                ("finish_reason",): "tool_calls",
            },
        ),
    ],
)
def test_held_text_reasoning_and_calls_carry_on(tiny, editable, body, script, expected):
    write_tokenizer(folder := editable(), template=TEMPLATE + "{# <think> </think> <tool_call> #}")
    server = Server(folder, Stage(tiny("llama")))
    text = server.handler.input_processor.text
    server.stage.script = text.encode(script, False) + text.end_tokens
    found = asyncio.run(check_every_cut(server, body))
    assert {path: "".join(found[("", "choices", 0, *path)]) for path in expected} == expected
    ids = ["".join(value) for path, value in found.items() if path[-1] == "id"]
    assert len(set(ids)) == len(ids) == script.count("<tool_call>") and all(len(each) == 29 for each in ids)


@pytest.mark.parametrize(
    ("marks", "script", "expected"),
    [
        (
            "<|call|> <|start|> <|end|> <|channel|> <|message|>",
            "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant to=functions.f<|channel|>c<|message|>{}",
            {("reasoning",): "Hm."},
        ),
        (
            "<|im_end|> <|im_middle|> <|tool_calls_section_begin|> <|tool_call_begin|> <|tool_call_argument_begin|>",
            "So.<|tool_calls_section_begin|><|tool_call_begin|>functions.f:7<|tool_call_argument_begin|>{}",
            {("content",): "So.", ("tool_calls", 0, "id"): "functions.f:0"},
        ),
    ],
    ids=["harmony", "kimi"],
)
def test_calls_in_special_tokens_carry_on(tiny, editable, marks, script, expected):
    """The first of the marks is the model's end token."""
    config = (folder := editable()).joinpath("config.json").read_text()
    text_with(folder, marks.split())
    (folder / "config.json").write_text(config)
    (folder / "chat_template.jinja").write_text(f"{{# {marks} tool_declare #}}{{{{ messages[-1].content }}}}")
    server = Server(folder, Stage(tiny("llama")))
    server.stage.script = server.handler.input_processor.text.encode(script + marks.split()[0], False)
    found = asyncio.run(check_every_cut(server, ASKED | {"tools": [{"type": "function", "function": {"name": "f"}}]}))
    expected |= {("tool_calls", 0, "function", "name"): "f", ("tool_calls", 0, "function", "arguments"): "{}"}
    assert {path: "".join(found[("", "choices", 0, "delta", *path)]) for path in expected} == expected
    assert "".join(found[("", "choices", 0, "finish_reason")]) == "tool_calls"


def tokens(events):
    return [token for event, _ in events for choice in event["choices"] for token in choice["token_ids"]]


def test_where_recomputing_differs_the_real_answer_is_continued_or_is_gone(server):
    async def check():
        whole = await server.events(PLAIN)
        server.stage.drift, last_id = 1, whole[2][1]
        assert joined(whole[:3] + await server.events(PLAIN, last_id)) == joined(whole)
        assert len(server.stage.requests) == 1

        # A replica that the request was moved from has gone its own way, and further.
        (first,), other = server.stage.requests, Transcripts()
        other.begin(dataclasses.replace(first, answer=[7] * 20))
        server.stage.replicas.insert(0, other)
        assert joined(whole[:3] + await server.events(PLAIN, last_id)) == joined(whole)

        server.stage.replicas.pop()
        assert (await server.refusal(PLAIN, last_id))[:2] == (410, "stream_gone")
        assert other.get(first.transcript).tokens == [7] * 20

    asyncio.run(check())


def test_an_unfinished_transcript_is_sent_and_then_generated_from(server):
    async def check():
        whole = await server.events(PLAIN)
        server.forget()
        server.stage.replicas[0].begin(dataclasses.replace(server.stage.requests[0], answer=tokens(whole)[:9]))
        server.stage.drift = 1
        resumed = tokens(whole[:1] + await server.events(PLAIN, whole[0][1]))
        assert server.stage.requests[1].answer == resumed[:9] == tokens(whole)[:9]
        assert len(resumed) == 12 and resumed != tokens(whole)

    asyncio.run(check())


def test_other_weights_or_another_prompt_do_not_continue_it_and_another_context_does(server, tiny, editable):
    async def check():
        body, folder = ASKED | {"max_tokens": 6, "ignore_eos": True}, tiny("llama")
        whole = await server.events(body)
        rest = await Server(folder, server.stage, context=64).events(body, whole[0][1])
        assert joined(whole[:1] + rest) == joined(whole)
        write_tokenizer(edited := editable(), template="Be brief." + TEMPLATE)
        for other in (Server(folder, server.stage, key="other weights"), Server(edited, server.stage)):
            assert (await other.refusal(body, whole[0][1]))[:2] == (410, "stream_gone")

    asyncio.run(check())


def test_an_id_that_is_altered_or_misplaced_is_refused(server):
    async def check():
        whole = await server.events(PLAIN)
        good, alphabet = whole[1][1], string.ascii_letters + string.digits + "-_"
        altered = [good[:at] + alphabet[alphabet.index(each) - 1] + good[at + 1 :] for at, each in enumerate(good)]
        for bad in [*altered, good[:-1], good[:-2], good + "A", good + "=", good * 40, "7", "a b", "é".encode()]:
            status, _, message = await server.refusal(PLAIN, bad)
            assert status == 400 and message.startswith("Last-Event-ID") and len(message) < 160
        assert "different request" in (await server.refusal(PLAIN | {"max_tokens": 13}, good))[2]
        assert "does not ask for one" in (await server.refusal(PLAIN | {"stream": False}, good))[2]
        assert len(server.stage.requests) == 1
        assert joined(whole[:2] + await server.events(dict(reversed(PLAIN.items())), good)) == joined(whole)
        assert len(tokens(await server.events(PLAIN, ""))) == 12

    asyncio.run(check())


def test_ids_are_short_and_differ_though_a_servers_seed_repeats_the_answers(server, tiny):
    async def check():
        body = PLAIN | {"prompt": ["a", "a"]}
        first, again = await server.events(body), await Server(tiny("llama"), server.stage).events(body)
        answers = [[joined(each)[0]["", "choices", at, "token_ids"] for at in (0, 1)] for each in (first, again)]
        assert answers[0] == answers[1] and answers[0][0] != answers[0][1]
        assert first[0][0]["id"] != again[0][0]["id"] and first[0][1][:20] != again[0][1][:20]
        assert len({each.transcript for each in server.stage.requests}) == 4
        assert {len(event_id) for _, event_id in await server.events(PLAIN)} == {68}

    asyncio.run(check())


def test_there_are_no_ids_over_128_choices_or_if_none_are_wanted(server):
    async def check():
        server.stage.script, body = [1, 2], {"prompt": ["a"] * 128, "max_tokens": 1}
        most = await server.events(body)
        assert joined(most[:60] + await server.events(body, most[59][1])) == joined(most)
        assert {event_id for _, event_id in await server.events(body | {"prompt": ["a"] * 129})} == {None}
        plain = (await server.post(body | {"prompt": "a", "stream_options": {"include_event_ids": False}})).text
        assert json.loads(plain.split("\n\n")[0].removeprefix("data: "))["choices"]
        assert not any(each.transcript for each in server.stage.requests[-130:])

    asyncio.run(check())


def test_openais_client_reads_ids_with_keep_alives_between(server, monkeypatch):
    async def check():
        lines = (await server.post(PLAIN)).text.split("\n")
        assert ": keep-alive" in lines[[each.startswith("id: ") for each in lines].index(True) :]
        client = openai.AsyncOpenAI(base_url="http://test/v1", api_key="unused", http_client=server.http)
        chunks = await client.completions.create(model="tiny", prompt="a", max_tokens=12, stream=True)
        assert "".join([chunk.choices[0].text async for chunk in chunks]) == "Hello, world"

    monkeypatch.setattr(streams, "_KEEP_ALIVE_SECONDS", 0.001)
    server.stage.script, server.stage.pause = server.handler.input_processor.text.encode("Hello, world", False), 0.01
    asyncio.run(check())
