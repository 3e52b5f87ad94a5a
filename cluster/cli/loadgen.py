"""Streamed chat load for any OpenAI endpoint: `connect` learns what a server accepts, and `measure` loads it."""

import asyncio
import itertools
import json
import math
import random
import time
from collections.abc import AsyncIterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import aiohttp

from polystage.platforms.errors import PolystageError

# Everyday words, so that each is one token in most vocabularies and prompts of equal word count are equally long.
_VOCABULARY = """
    air animal answer apple arm ball band bank bar bed bird black blue body book bottom box boy bridge button car card
    cat child city clock cloud coin cold color corner country cup dark day dog door dream earth egg eye face family
    farm father field film fire fish flag floor food forest friend game gate gold green ground hair hand hat head
    heart home house ice key king land letter light machine map market money moon morning mother mouse music name
    night number page paper path picture pipe plant port rain red ring river road rock room salt scene school screen
    sea shape sheet ship shop sky snow song sound space spring star stone story street summer sun table teacher town
    train travel tree voice wall water week wheel white wind window wood world year
"""
WORDS = _VOCABULARY.split()
TASK = "Write a long story with those words."
FEWEST_WORDS = 4  # enough to make prompts distinct
PROBE_SEED = "probe"  # fixed, so that servers with one tokenizer calibrate alike; not a number, so no run repeats it
SILENCE_LIMIT = 600.0  # seconds without a byte before a request fails


@dataclass(frozen=True)
class Endpoint:
    """A server, the optional request features it accepts, and how it counts a prompt."""

    url: str  # ends in /v1
    model: str
    api_key: str | None = field(default=None, repr=False)
    extra_body: Mapping[str, Any] = field(default_factory=dict)
    usage: bool = True
    system_role: bool = True
    ignore_eos: bool = True
    fixed_tokens: float = 0.0  # the chat template and the task
    tokens_per_word: float = 1.0


@dataclass(frozen=True)
class Workload:
    """Equal seeds give equal prompts, so a server that may cache them needs a new seed for each run."""

    concurrency: int
    requests: int
    prompt_tokens: int
    output_tokens: int
    seed: int


@dataclass
class RequestResult:
    """One request as the client saw it. Times are seconds since it was sent."""

    arrivals: list[float] = field(default_factory=list)  # one for each chunk that held text
    duration: float = 0.0
    prompt_tokens: int | None = None
    output_tokens: int | None = None
    cached_tokens: int = 0
    status: int | None = None
    error: str | None = None

    @property
    def tokens(self) -> int:
        """The server's count, or the number of chunks when it gave none."""
        return len(self.arrivals) if self.output_tokens is None else self.output_tokens


@dataclass(frozen=True)
class Percentiles:
    p50: float
    p90: float
    p99: float


@dataclass(frozen=True)
class LoadReport:
    """Figures cover the requests that succeeded; `seconds` covers them all.

    A chunk may hold several tokens, and the client cannot see when each was made. So `inter_token_ms` takes one
    sample a request, its mean time per token after the first chunk, and `inter_chunk_ms` takes every pause between
    chunks as it was, stalls included.
    """

    model: str
    workload: Workload
    succeeded: int
    failed: int
    first_error: str | None
    seconds: float
    prompt_tokens: int | None
    cached_tokens: int
    output_tokens: int
    output_tokens_per_second: float
    requests_per_second: float
    tokens_per_chunk: float | None
    first_token_ms: Percentiles | None
    inter_token_ms: Percentiles | None
    inter_chunk_ms: Percentiles | None
    request_ms: Percentiles | None
    notes: list[str]


def connect(
    url: str,
    prompt_tokens: int,
    model: str | None = None,
    api_key: str | None = None,
    extra_body: Mapping[str, Any] | None = None,
) -> Endpoint:
    """Find the model, the accepted request features and the size of a word, with a few tiny answers."""
    url = (url if "://" in url else f"http://{url}").rstrip("/").removesuffix("/v1") + "/v1"
    if not url.startswith(("http://", "https://")):
        raise PolystageError(f"Cannot reach {url}: not an HTTP address")

    async def probe() -> Endpoint:
        async with _session(api_key) as session:
            endpoint = Endpoint(url, model or await _first_model(session, url), api_key, extra_body or {})
            endpoint, shortest = await _negotiate(session, endpoint)
            return await _calibrate(session, endpoint, shortest, prompt_tokens)

    return asyncio.run(probe())


def measure(endpoint: Endpoint, workload: Workload) -> LoadReport:
    """Keep `concurrency` requests in flight until all have ended."""
    rng = random.Random(workload.seed)
    words = max(FEWEST_WORDS, round((workload.prompt_tokens - endpoint.fixed_tokens) / endpoint.tokens_per_word))
    bodies = iter([_body(endpoint, rng, words, workload.output_tokens) for _ in range(workload.requests)])
    answers: list[RequestResult] = []

    async def user(session: aiohttp.ClientSession) -> None:
        for body in bodies:
            answers.append(await _ask(session, endpoint.url, body))

    async def load() -> float:
        async with _session(endpoint.api_key) as session:
            start = time.perf_counter()
            await asyncio.gather(*(user(session) for _ in range(min(workload.concurrency, workload.requests))))
            return time.perf_counter() - start

    seconds = asyncio.run(load())
    return summarize(endpoint, workload, answers, seconds)


def summarize(endpoint: Endpoint, workload: Workload, answers: Sequence[RequestResult], seconds: float) -> LoadReport:
    errors = [answer.error for answer in answers if answer.error]
    good = [answer for answer in answers if not answer.error]
    prompts = [answer.prompt_tokens for answer in good if answer.prompt_tokens is not None]
    tokens = sum(answer.tokens for answer in good)
    chunks = sum(len(answer.arrivals) for answer in good)
    # The first chunk is taken to hold its share of the tokens; the rest were made between it and the end.
    paces = [
        (answer.duration - answer.arrivals[0]) / (answer.tokens - answer.tokens / len(answer.arrivals))
        for answer in good
        if len(answer.arrivals) > 1 and answer.tokens
    ]
    return LoadReport(
        model=endpoint.model,
        workload=workload,
        succeeded=len(good),
        failed=len(errors),
        first_error=errors[0] if errors else None,
        seconds=seconds,
        prompt_tokens=sum(prompts) if prompts else None,
        cached_tokens=sum(answer.cached_tokens for answer in good),
        output_tokens=tokens,
        output_tokens_per_second=tokens / seconds,
        requests_per_second=len(good) / seconds,
        tokens_per_chunk=tokens / chunks if chunks else None,
        first_token_ms=_milliseconds([answer.arrivals[0] for answer in good if answer.arrivals]),
        inter_token_ms=_milliseconds(paces),
        inter_chunk_ms=_milliseconds([b - a for answer in good for a, b in itertools.pairwise(answer.arrivals)]),
        request_ms=_milliseconds([answer.duration for answer in good]),
        notes=_notes(endpoint, workload, good),
    )


def _notes(endpoint: Endpoint, workload: Workload, good: Sequence[RequestResult]) -> list[str]:
    notes = []
    if any(answer.output_tokens is None for answer in good):
        notes.append("The server reports no usage, so a chunk counts as one token and a prompt word as one too.")
    elif short := sum(answer.tokens < workload.output_tokens for answer in good):
        notes.append(f"{short} of {len(good)} answers ended before {workload.output_tokens} tokens.")
    if not endpoint.system_role:
        notes.append("The server rejects system messages, so prompts share whatever its chat template puts first.")
    return notes


def _milliseconds(seconds: Sequence[float]) -> Percentiles | None:
    """Nearest-rank percentiles, so that each figure is one that was observed."""
    if not seconds:
        return None
    ordered = sorted(seconds)
    return Percentiles(*(1000 * ordered[math.ceil(len(ordered) * rank / 100) - 1] for rank in (50, 90, 99)))


def _session(api_key: str | None) -> aiohttp.ClientSession:
    # A connection for each request: reusing one that the server is closing would be counted as the server's failure.
    return aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=0, force_close=True),
        timeout=aiohttp.ClientTimeout(total=None, sock_connect=30, sock_read=SILENCE_LIMIT),
        headers={"Authorization": f"Bearer {api_key}"} if api_key else None,
    )


async def _first_model(session: aiohttp.ClientSession, url: str) -> str:
    try:
        async with session.get(f"{url}/models") as response:
            text = await response.text(errors="replace")
    except (aiohttp.ClientError, asyncio.TimeoutError) as error:
        raise PolystageError(f"Cannot reach {url}: {_cause(error)}") from None
    if response.status != 200:
        raise PolystageError(f"{url}/models failed: HTTP {response.status}: {_message(text)}")
    try:
        return str(json.loads(text)["data"][0]["id"])
    except (ValueError, LookupError, TypeError):
        raise PolystageError(f"{url}/models lists no model. Name one with --model.") from None


async def _negotiate(session: aiohttp.ClientSession, endpoint: Endpoint) -> tuple[Endpoint, RequestResult]:
    """Drop optional features, the least valuable first, until the server accepts the shortest prompt."""
    for usage, system_role, ignore_eos in itertools.product((True, False), repeat=3):
        endpoint = replace(endpoint, usage=usage, system_role=system_role, ignore_eos=ignore_eos)
        answer = await _ask(session, endpoint.url, _body(endpoint, random.Random(PROBE_SEED), FEWEST_WORDS, 2))
        if not answer.error:
            return endpoint, answer
        if answer.status is None:
            raise PolystageError(f"Cannot reach {endpoint.url}: {answer.error}")
        if answer.status not in (400, 422, 500):  # some servers answer 500 when a chat template refuses a role
            break
    raise PolystageError(f"{endpoint.url}/chat/completions failed: {answer.error}")


async def _calibrate(
    session: aiohttp.ClientSession, endpoint: Endpoint, shortest: RequestResult, target: int
) -> Endpoint:
    """Fit tokens = fixed + words x slope through the shortest prompt and one of about half the target."""
    if shortest.prompt_tokens is None:
        return endpoint
    added = max(16, (target - shortest.prompt_tokens) // 2)
    longer = await _ask(session, endpoint.url, _body(endpoint, random.Random(PROBE_SEED), FEWEST_WORDS + added, 2))
    if longer.error:
        raise PolystageError(f"A prompt of {FEWEST_WORDS + added} words failed: {longer.error}")
    growth = (longer.prompt_tokens or 0) - shortest.prompt_tokens
    slope = growth / added if growth > 0 else 1.0
    return replace(endpoint, fixed_tokens=shortest.prompt_tokens - FEWEST_WORDS * slope, tokens_per_word=slope)


def _body(endpoint: Endpoint, rng: random.Random, words: int, output_tokens: int) -> dict[str, Any]:
    # As the system message the random words displace the template's default one, which every prompt would share.
    text = " ".join(rng.choices(WORDS, k=words))
    if endpoint.system_role:
        messages = [{"role": "system", "content": text}, {"role": "user", "content": TASK}]
    else:
        messages = [{"role": "user", "content": f"{text} {TASK}"}]
    body = {"model": endpoint.model, "messages": messages, "max_tokens": output_tokens, "temperature": 0}
    if endpoint.usage:
        body["stream_options"] = {"include_usage": True}
    if endpoint.ignore_eos:
        body["ignore_eos"] = True
    return {**body, "stream": True, **endpoint.extra_body}


async def _ask(session: aiohttp.ClientSession, url: str, body: Mapping[str, Any]) -> RequestResult:
    answer = RequestResult()
    start = time.perf_counter()
    try:
        async with session.post(f"{url}/chat/completions", json=body) as response:
            answer.status = response.status
            if response.status == 200:
                await _read_stream(response, answer, start)
            else:
                answer.error = f"HTTP {response.status}: {_message(await response.text(errors='replace'))}"
    except (aiohttp.ClientError, asyncio.TimeoutError) as error:
        answer.error = _cause(error)
    except (ValueError, TypeError, AttributeError):
        answer.error = "the stream holds something that is not a chat chunk"
    answer.duration = time.perf_counter() - start
    return answer


async def _read_stream(response: aiohttp.ClientResponse, answer: RequestResult, start: float) -> None:
    finished = False
    async for now, data in _events(response):
        if data == b"[DONE]":
            return
        chunk = json.loads(data)
        if chunk.get("error"):
            answer.error = f"error in the stream: {_message(data.decode())}"
            return
        for choice in chunk.get("choices") or ():
            delta = choice.get("delta") or {}
            if delta.get("content") or delta.get("reasoning_content") or delta.get("reasoning"):
                answer.arrivals.append(now - start)
            finished = finished or bool(choice.get("finish_reason"))
        if usage := chunk.get("usage"):
            answer.prompt_tokens = usage.get("prompt_tokens")
            answer.output_tokens = usage.get("completion_tokens")
            answer.cached_tokens = (usage.get("prompt_tokens_details") or {}).get("cached_tokens") or 0
    if not finished:
        answer.error = "the stream ended before the answer did"


async def _events(response: aiohttp.ClientResponse) -> AsyncIterator[tuple[float, bytes]]:
    """Each server-sent `data:` line, with the time its last byte was read."""
    partial = b""
    async for received in response.content.iter_any():
        now = time.perf_counter()
        *lines, partial = (partial + received).split(b"\n")
        for line in lines:
            if line.startswith(b"data:") and (data := line[5:].strip()):
                yield now, data


def _message(text: str) -> str:
    """One line from an error body, in OpenAI's shape or any other."""
    try:
        error = json.loads(text)["error"]
        text = str(error["message"] if isinstance(error, dict) else error)
    except (ValueError, LookupError, TypeError):
        pass
    return " ".join(text.split())[:200]


def _cause(error: Exception) -> str:
    if isinstance(error, aiohttp.InvalidURL):
        return "not an HTTP address"
    if isinstance(error, aiohttp.ClientConnectorError) and isinstance(error.os_error, ConnectionRefusedError):
        return "connection refused"
    if isinstance(error, aiohttp.ClientPayloadError):
        return "the connection broke during the answer"
    if isinstance(error, asyncio.TimeoutError):
        return "timed out"
    return _message(str(error)) or type(error).__name__
