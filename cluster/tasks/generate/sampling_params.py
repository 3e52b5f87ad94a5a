"""From a body's fields to the engine's requests: defaults filled in, and lengths and ids checked."""

import dataclasses
import random
from collections.abc import Collection, Iterator
from typing import Any

from polystage.cluster.core.errors import InvalidRequest
from polystage.cluster.protocols.openai.generate_schema import MOST_CHOICES, ChatRequest, Generation, TextRequest
from polystage.cluster.tasks.generate.prompts import Prompt
from polystage.engine.request import Request, SamplingParams, nth_seed
from polystage.models.text import Text

COMPLETION_TOKENS = 16  # OpenAI's default for completions; a chat may use the rest of the context
_MOST_SCORES = 1 << 20  # of prompts' tokens and their alternatives, in one reply


class Settings:
    def __init__(self, text: Text, vocab_size: int, context: int, seeds: random.Random) -> None:
        self._text, self._vocab_size, self._context, self._seeds = text, vocab_size, context, seeds

    def requests(self, name: str, body: TextRequest, prompts: list[Prompt], constrained: bool) -> Iterator[Request]:
        """One for each choice. A ``constrained`` answer ends where its grammar does."""
        param = "messages" if isinstance(body, ChatRequest) else "prompt"
        self._check_sizes(body, prompts)
        sampling = self._sampling(body)
        stops = body.stop_token_ids + ([] if body.ignore_eos and not constrained else self._text.end_tokens)
        for place, prompt in enumerate(prompts):
            self.check_tokens(prompt.tokens, param)
            most = self._max_tokens(body, len(prompt.tokens), param)
            if body.min_tokens > most:
                raise InvalidRequest(
                    f"min_tokens is more than the {most} that the answer may have. Lower it.", "min_tokens"
                )
            for number in range(body.n):
                yield Request(
                    id=f"{name}-{place * body.n + number}",
                    prompt=prompt.tokens,
                    max_tokens=most,
                    sampling=dataclasses.replace(sampling, seed=self._seed(body, number)),
                    stop_tokens=stops,
                    positions=prompt.positions,
                    top_logprobs=body.alternatives,
                    prompt_top_logprobs=body.prompt_alternatives,
                    priority=body.priority,
                    salt=body.cache_salt,
                    group=name,
                )

    def check_tokens(self, tokens: Collection[int], param: str) -> None:
        if tokens and not 0 <= min(tokens) <= max(tokens) < self._vocab_size:
            raise InvalidRequest(f"{param} has a token id outside the vocabulary, 0 to {self._vocab_size - 1}.", param)

    def _check_sizes(self, body: TextRequest, prompts: list[Prompt]) -> None:
        self.check_tokens(body.stop_token_ids, "stop_token_ids")
        self.check_tokens(body.logit_bias, "logit_bias")
        if body.best_of not in (None, body.n):
            raise InvalidRequest("best_of is not supported, and would change the result. Leave it out.", "best_of")
        if len(prompts) * body.n > MOST_CHOICES:
            raise InvalidRequest(
                f"n times the prompts is over the limit of {MOST_CHOICES:,} choices. Ask for fewer.", "n"
            )
        if body.structured_outputs and body.response_format and body.response_format.type != "text":
            raise InvalidRequest("response_format and structured_outputs are both given. Send one.", "response_format")
        if body.prompt_alternatives is not None:
            count = sum(len(each.tokens) for each in prompts) * body.n * (1 + body.prompt_alternatives)
            if count > _MOST_SCORES:
                message = f"The prompts' logprobs would be over the limit of {_MOST_SCORES:,}. Ask for fewer at once."
                raise InvalidRequest(message, "logprobs" if body.prompt_logprobs is None else "prompt_logprobs")

    def _max_tokens(self, body: TextRequest, prompt: int, param: str) -> int:
        if isinstance(body, ChatRequest):
            asked, default = body.max_completion_tokens or body.max_tokens, self._context
        else:  # with none asked for, one is made and dropped
            asked, default = body.max_tokens, 1 if body.max_tokens == 0 else max(COMPLETION_TOKENS, body.min_tokens)
        if prompt == 0:
            raise InvalidRequest(f"{param} is empty. Send at least one token.", param)
        room = self._context - prompt
        if room < (asked or 1):
            answer = f"{asked} more were asked for" if asked else "the answer needs at least 1"
            remedy = f"Ask for at most {room}, or shorten the prompt." if room > 0 else "Shorten the prompt."
            message = f"This model's maximum context length is {self._context} tokens, but the prompt has {prompt}"
            raise InvalidRequest(f"{message} and {answer}. {remedy}", param, code="context_length_exceeded")
        return asked or min(default, room)

    def _sampling(self, body: Generation) -> SamplingParams:
        def setting(name: str, neutral: float) -> Any:
            given = getattr(body, name)
            return self._text.defaults.get(name, neutral) if given is None else given

        return SamplingParams(
            temperature=setting("temperature", 1.0),
            top_k=max(0, setting("top_k", 0)),
            top_p=setting("top_p", 1.0),
            min_p=setting("min_p", 0.0),
            repetition_penalty=setting("repetition_penalty", 1.0),
            presence_penalty=body.presence_penalty,
            frequency_penalty=body.frequency_penalty,
            bias=body.logit_bias,
            min_tokens=body.min_tokens,
        )

    def _seed(self, body: Generation, number: int) -> int:
        return self._seeds.getrandbits(63) if body.seed is None else nth_seed(body.seed, number)
