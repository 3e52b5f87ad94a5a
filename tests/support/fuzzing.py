"""Odd requests for a server of the tests' own. None of them names a URL that could be fetched."""

import json
import threading
from collections import Counter

import schemathesis
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from schemathesis import GenerationMode

ODD_NUMBERS = [0, -1, 1, 2, 20, 262, 263, 2**31 - 1, 2**31, 2**63, -(2**63), 10**400, 1e-45, 1e-5, 1e38, 1e308, -0.0]
ODD_NUMBERS += [float("nan"), float("inf"), 0.5, 100, -100, True]
ODD_WORDS = [
    "",
    "\0",
    "\ud800",
    "\udfff\ud800",
    "\u2028",
    "\ufeff",
    "👩‍👩‍👧",
    "<|end|>",
    "{{ 1 }}",
    "{",
    '"',
    "\\",
    "/",
]
ODD_WORDS += ["<tool_call>", "<think>", "</think>", "(a*)*b", "%json {}", "1", "a" * 300, "#", "object", "\x7f"]
NUMBERS, WORDS = st.sampled_from(ODD_NUMBERS), st.lists(st.sampled_from(ODD_WORDS), max_size=2).map("".join)
KEYWORDS = st.sampled_from(["type", "$ref", "properties", "items", "enum", "anyOf", "allOf", "pattern", "minimum"])
ANYTHING = st.recursive(
    NUMBERS | WORDS | st.none(),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(WORDS | KEYWORDS, inner, max_size=3),
    max_leaves=5,
)
SCHEMA = {"type": "object", "properties": {"a": {"type": "integer", "minimum": 1}}, "required": ["a"]}
CALL = {"id": "1", "function": {"name": "f", "arguments": "{}"}}
SAMPLING = {"n": 2, "max_tokens": 4, "min_tokens": 1, "temperature": 1, "top_p": 0.9, "top_k": 5, "min_p": 0.1}
SAMPLING |= {"repetition_penalty": 1.1, "presence_penalty": 1, "frequency_penalty": 1, "seed": 1, "priority": 0}
SAMPLING |= {"logit_bias": {"5": 1}, "stop": ["x"], "stop_token_ids": [3], "cache_salt": "s", "prompt_logprobs": 1}
MESSAGES = [{"role": "user", "content": [{"type": "text", "text": "a"}], "name": "b"}]
MESSAGES += [{"role": "assistant", "reasoning": "c", "tool_calls": [CALL]}, {"role": "tool", "content": "d"}]
CHAT = {"messages": MESSAGES, "max_tokens": 4, "tools": [{"function": {"name": "f", "parameters": SCHEMA}}]}
TEXT_BODIES = [
    ("/v1/completions", {"prompt": ["a", [1, 2]], "echo": True, "logprobs": 2, "stream": False, **SAMPLING}),
    ("/v1/completions", {"prompt": "a", "stream": True, "structured_outputs": {"regex": "a+"}, **SAMPLING}),
    ("/v1/completions", {"prompt": [1], "max_tokens": 4, "guided_choice": ["a", "b"]}),
    ("/v1/completions", {"prompt": [1], "max_tokens": 4, "guided_grammar": 'start: "a"'}),
    ("/v1/chat/completions", CHAT | SAMPLING | {"top_logprobs": 2, "chat_template_kwargs": {"a": 1}}),
    ("/v1/chat/completions", CHAT | {"tool_choice": "required", "stream": True}),
    ("/v1/chat/completions", CHAT | {"response_format": {"type": "json_schema", "json_schema": {"schema": SCHEMA}}}),
    ("/tokenize", {"messages": MESSAGES, "return_token_strs": True}),
    ("/detokenize", {"tokens": [1, 2]}),
]


@st.composite
def spoiled(draw, value):
    """With one value or key, somewhere in it, replaced."""
    if isinstance(value, dict | list) and value and draw(st.integers(0, 9)) < 9:
        copy, place = (
            type(value)(value),
            draw(st.sampled_from(range(len(value)) if isinstance(value, list) else list(value))),
        )
        renamed = isinstance(value, dict) and draw(st.integers(0, 9)) == 9
        copy[draw(WORDS) if renamed else place] = value[place] if renamed else draw(spoiled(value[place]))
        return copy
    alike = WORDS if isinstance(value, str) else NUMBERS if isinstance(value, int | float) else ANYTHING
    return draw(alike if draw(st.integers(0, 3)) < 3 else ANYTHING)


class Fuzzer:
    """Each reply must be a success, or a refusal in OpenAI's shape."""

    def __init__(self, server, count):
        self.statuses = Counter()
        self._server, self._settings = server, settings(max_examples=count, phases=[Phase.generate])

    def spoil(self, bodies):
        """``count`` variations of each of these routes' bodies."""
        for route, body in bodies:

            @self._settings
            @given(st.just(route), spoiled(body) | spoiled(body).flatmap(spoiled))
            def send(route, odd):
                headers = {"Content-Type": "application/json"}
                self._check(self._server.http.post(route, content=json.dumps(odd), headers=headers), odd)

            send()

    def follow_the_document(self, paths):
        """``count`` cases that it allows, and as many that it does not, for each route that matches ``paths``."""
        document = schemathesis.openapi.from_dict(self._server.http.get("/openapi.json").json())
        headers = {"Authorization": self._server.http.headers.get("Authorization", "")}
        for found in document.include(path_regex=paths).get_all_operations():
            operation = found.ok()
            for mode in GenerationMode if operation.body or operation.query else [GenerationMode.POSITIVE]:

                @self._settings
                @given(operation.as_strategy(generation_mode=mode))
                def send(case):
                    if "http" not in str(case.body).lower():
                        self._check(case.call(base_url=self._server.url, headers=headers, timeout=300), case.body)

                send()

    def _check(self, reply, body):
        self.statuses[reply.status_code] += 1
        said = reply.content.decode(errors="replace")
        assert reply.status_code < 500 and '"server_error"' not in said, (said, body)
        if reply.status_code >= 400 and said:
            assert set(json.loads(said)["error"]) == {"message", "type", "param", "code"}, (said, body)
            assert len(said) < 6000, (said, body)


class Bystander(threading.Thread):
    """Asks the same again and again while the block lasts."""

    def __init__(self, ask):
        super().__init__(daemon=True)
        self._ask, self._done, self.answers = ask, threading.Event(), []

    def run(self):
        while not self._done.is_set():
            try:
                self.answers.append(self._ask())
            except Exception as error:
                self.answers.append(error)

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *_):
        self._done.set()
        self.join()
