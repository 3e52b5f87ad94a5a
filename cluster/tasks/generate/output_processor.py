"""One choice of an accepted request, as it arrives: tokens in, text out, until something stops it."""

import contextlib
from collections.abc import AsyncGenerator
from dataclasses import dataclass, field

from polystage.cluster.client.journal import TokenEntry
from polystage.cluster.client.stage_client import StageClient
from polystage.cluster.core.errors import Unavailable
from polystage.cluster.tasks.generate.detokenizer import Detokenizer
from polystage.cluster.tasks.generate.encoder_cache import EncoderCache, MultimodalItem
from polystage.cluster.tasks.generate.output_parser import OutputParser, ParsedOutput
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

    async def deltas(self) -> AsyncGenerator[Delta, None]:
        """Work starts with the first read, and stops when the generator is closed."""
        for _ in range(_MOST_LOSSES):
            async with contextlib.AsyncExitStack() as stack:
                if self.encoder_cache and self.items:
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
                    entry.verdict = delta.finish and delta.finish.replace("tool_calls", "stop")
                    yield delta
                    if delta.finish:
                        return
                if entry.error or not self.encoder_cache:
                    break
                self.encoder_cache.forget()
        raise entry.error or Unavailable("The request's data does not reach the model. Check the nodes.")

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
