"""One choice of an accepted request, as it arrives: tokens in, text out, until something stops it."""

import asyncio
import contextlib
from collections.abc import AsyncGenerator
from dataclasses import dataclass, field, replace

from polystage.actors.protocol.messages import Transcript
from polystage.cluster.client.journal import TokenEntry, finish_of
from polystage.cluster.client.stage_client import StageClient
from polystage.cluster.core.errors import Unavailable
from polystage.cluster.tasks.generate.detokenizer import Detokenizer
from polystage.cluster.tasks.generate.encoder_cache import EncoderCache, MultimodalItem
from polystage.cluster.tasks.generate.output_parser import OutputParser, ParsedOutput
from polystage.cluster.tasks.position import Position, stream_gone
from polystage.engine.request import Logprob, Request

_MOST_LOSSES = 4


@dataclass
class Delta(ParsedOutput):
    index: int = 0  # of its choice
    tokens: list[int] = field(default_factory=list)
    logprobs: list[Logprob] = field(default_factory=list)
    prompt_logprobs: list[Logprob] = field(default_factory=list)  # on the first delta
    finish: str | None = None  # on the last delta: "stop", "length" or "tool_calls"
    stop_reason: str | int | None = None  # the user's stop string or token, if one ended it

    @property
    def has_output(self) -> bool:
        return bool(self.text or self.reasoning or self.calls or self.logprobs or self.finish)

    def extend(self, later: "Delta") -> None:
        self.add(later)
        self.tokens += later.tokens
        self.logprobs += later.logprobs
        self.prompt_logprobs += later.prompt_logprobs
        self.finish, self.stop_reason = later.finish, later.stop_reason


@dataclass
class OutputProcessor:
    """One choice."""

    index: int
    stage_client: StageClient
    request: Request
    detokenizer: Detokenizer
    parser: OutputParser
    end_tokens: list[int]  # the model's own
    items: list[MultimodalItem]
    encoder_cache: EncoderCache | None
    echo: str = ""  # what its text is to begin with
    wanted: bool = True  # false if it runs only for its prompt's logprobs
    completion_tokens: int = 0
    cached_tokens: int = 0
    finished: bool = False  # before its stream was resumed

    async def deltas(self) -> AsyncGenerator[Delta, None]:
        """Work starts with the first read, and stops when the generator is closed."""
        if self.finished:
            return
        for _ in range(_MOST_LOSSES):
            async with contextlib.AsyncExitStack() as stack:
                if self.encoder_cache and self.items and not finish_of(self.request):
                    embeddings = self.encoder_cache.of(self.request.group, self.items)
                    self.request.embeddings = await stack.enter_async_context(embeddings)
                entry = stack.enter_context(self.stage_client.submit(TokenEntry(self.request)))
                before = self.completion_tokens
                while True:
                    tokens = await entry.after(done := self.completion_tokens)
                    if entry.finish in ("error", "lost") and not tokens:
                        break
                    delta = self._delta(tokens, entry.finish if entry.finish in ("stop", "length") else None)
                    delta.logprobs = entry.scores[done - before :][: len(delta.tokens)]
                    delta.prompt_logprobs = entry.prompt_scores if tokens and not done else []
                    self.completion_tokens += len(delta.tokens)
                    self.cached_tokens = entry.cached or self.cached_tokens
                    entry.finish_override = delta.finish and delta.finish.replace("tool_calls", "stop")
                    yield delta
                    if delta.finish:
                        return
                if entry.error or not self.encoder_cache:
                    break
                self.encoder_cache.forget()
        raise entry.error or Unavailable("The request's data does not reach the model. Check the nodes.")

    async def resume(self, seen: Position, kept: list[Transcript]) -> None:
        """Make ``deltas`` give what follows ``seen``. Raises ``Gone`` if no answer that begins so can be had."""
        request, matching = self.request, (each for each in kept if seen.is_in(each.tokens))
        transcript = max(matching, key=lambda each: len(each.tokens), default=Transcript([]))
        tokens = transcript.tokens
        if seen.length and not seen.finished:
            tokens = tokens or await self._recompute(seen.length)
            if not seen.is_in(tokens):
                raise stream_gone("its answer is no longer kept, and computing it again gave a different one")
            await asyncio.to_thread(self._delta, tokens[: seen.length], None)  # for the parsers' state
        self.completion_tokens, self.finished = seen.length, seen.finished
        self.cached_tokens = seen.cached or transcript.cached
        # A transcript has no logprobs, so tokens that are to be sent with any are generated again.
        scored = request.top_logprobs is not None or (request.prompt_top_logprobs is not None and not seen.length)
        request.answer = tokens[: seen.length if scored else None]

    async def _recompute(self, count: int) -> list[int]:
        """Its first tokens, from its seed. They leave its parsers and any transcript as they are."""
        most = min(count, self.request.max_tokens)
        request = replace(self.request, max_tokens=most, answer=[], transcript="")
        request.top_logprobs = request.prompt_top_logprobs = None
        no_text = Detokenizer(lambda tokens: "", ())
        again = replace(self, request=request, detokenizer=no_text, parser=OutputParser(None), wanted=True)
        return [token async for delta in again.deltas() for token in delta.tokens]

    def _delta(self, tokens: list[int], finish: str | None) -> Delta:
        if not self.wanted:
            return Delta(index=self.index, finish=finish and "length")
        delta, parser = Delta(index=self.index, finish=finish), self.parser
        early = self.request.sampling.min_tokens - self.completion_tokens
        for token in tokens:
            delta.tokens.append(token)
            if token in self.request.stop_tokens:
                delta.stop_reason = None if token in self.end_tokens else token
                break
            delta.add(parser.add(self.detokenizer.add(token), last=False, may_stop=len(delta.tokens) > early))
            if parser.finished:
                delta.finish = "stop"
                break
        if delta.finish:
            delta.add(parser.add(self.detokenizer.flush(), last=True))
        if parser.stop_string:
            delta.finish, delta.stop_reason = "stop", parser.stop_string
        if delta.finish == "stop" and parser.calls:
            delta.finish = "tool_calls"
        return delta
