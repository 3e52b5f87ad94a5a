"""From an input to the engine's requests: defaults filled in, and lengths and ids checked."""

import dataclasses
import random
from collections.abc import Collection, Iterator
from typing import Any

from polystage.cluster.core.errors import InvalidRequest
from polystage.cluster.tasks.generate.inputs import MOST_CHOICES, GenerateInput, SamplingOptions
from polystage.cluster.tasks.generate.prompts import Prompt
from polystage.engine.request import Request, SamplingParams, nth_seed
from polystage.models.text import Text

COMPLETION_TOKENS = 16  # the default for a plain prompt; a chat may use the rest of the context
_MOST_LOGPROBS = 1 << 20  # of prompts' tokens and their alternatives, in one reply


class RequestBuilder:
    def __init__(self, text: Text, vocab_size: int, context: int, seeds: random.Random) -> None:
        self._text, self._vocab_size, self._context, self._seeds = text, vocab_size, context, seeds

    def requests(self, given: GenerateInput, prompts: list[Prompt], constrained: bool) -> Iterator[Request]:
        """One for each choice. A ``constrained`` answer ends where its grammar does."""
        options, param = given.sampling, "messages" if given.conversation else "prompt"
        self._check_sizes(given, prompts)
        sampling = self._sampling(options)
        stops = options.stop_token_ids + ([] if options.ignore_eos and not constrained else self._text.end_tokens)
        seeds = self._choice_seeds(given, len(prompts))
        for place, prompt in enumerate(prompts):
            self.check_tokens(prompt.tokens, param)
            most = self._max_tokens(given, len(prompt.tokens), param)
            if options.min_tokens > most:
                raise InvalidRequest(
                    f"min_tokens is more than the {most} that the answer may have. Lower it.", "min_tokens"
                )
            for index in range(place * options.n, (place + 1) * options.n):
                yield Request(
                    id=f"{given.id}-{index}",
                    prompt=prompt.tokens,
                    max_tokens=most,
                    sampling=dataclasses.replace(sampling, seed=seeds[index]),
                    stop_tokens=stops,
                    positions=prompt.positions,
                    top_logprobs=given.top_logprobs,
                    prompt_top_logprobs=given.prompt_top_logprobs,
                    priority=given.priority,
                    salt=given.cache_salt,
                    group=given.id,
                )

    def check_tokens(self, tokens: Collection[int], param: str) -> None:
        if tokens and not 0 <= min(tokens) <= max(tokens) < self._vocab_size:
            raise InvalidRequest(f"{param} has a token id outside the vocabulary, 0 to {self._vocab_size - 1}.", param)

    def _check_sizes(self, given: GenerateInput, prompts: list[Prompt]) -> None:
        options = given.sampling
        self.check_tokens(options.stop_token_ids, "stop_token_ids")
        self.check_tokens(options.logit_bias, "logit_bias")
        if len(prompts) * options.n > MOST_CHOICES:
            raise InvalidRequest(
                f"n times the prompts is over the limit of {MOST_CHOICES:,} choices. Ask for fewer.", "n"
            )
        if given.prompt_top_logprobs is not None:
            count = sum(len(each.tokens) for each in prompts) * options.n * (1 + given.prompt_top_logprobs)
            if count > _MOST_LOGPROBS:
                message = f"The prompts' logprobs would be over the limit of {_MOST_LOGPROBS:,}. Ask for fewer at once."
                raise InvalidRequest(message, given.prompt_logprobs_param)

    def _max_tokens(self, given: GenerateInput, prompt: int, param: str) -> int:
        asked = given.max_tokens
        default = self._context if given.conversation else max(COMPLETION_TOKENS, given.sampling.min_tokens)
        if prompt == 0:
            raise InvalidRequest(f"{param} is empty. Send at least one token.", param)
        room = self._context - prompt
        if room < (asked or 1):
            answer = f"{asked} more were asked for" if asked else "the answer needs at least 1"
            remedy = f"Ask for at most {room}, or shorten the prompt." if room > 0 else "Shorten the prompt."
            message = f"This model's maximum context length is {self._context} tokens, but the prompt has {prompt}"
            raise InvalidRequest(f"{message} and {answer}. {remedy}", param, code="context_length_exceeded")
        return min(default, room) if asked is None else max(asked, 1)  # with none asked for, one is made and dropped

    def _sampling(self, options: SamplingOptions) -> SamplingParams:
        def setting(name: str, neutral: float) -> Any:
            given = getattr(options, name)
            return self._text.defaults.get(name, neutral) if given is None else given

        return SamplingParams(
            temperature=setting("temperature", 1.0),
            top_k=max(0, setting("top_k", 0)),
            top_p=setting("top_p", 1.0),
            min_p=setting("min_p", 0.0),
            repetition_penalty=setting("repetition_penalty", 1.0),
            presence_penalty=options.presence_penalty,
            frequency_penalty=options.frequency_penalty,
            bias=options.logit_bias,
            min_tokens=options.min_tokens,
        )

    def _choice_seeds(self, given: GenerateInput, prompts: int) -> list[int]:
        """With a seed of its own, each prompt is answered as if it had been sent alone."""
        options = given.sampling
        if options.seed is not None:
            return [nth_seed(options.seed, number) for number in range(options.n)] * prompts
        base = self._seeds.getrandbits(63) if given.default_seed is None else given.default_seed
        return [nth_seed(base, index) for index in range(prompts * options.n)]
