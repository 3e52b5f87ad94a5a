"""Turning an input into what the engine runs, with every check that can refuse it."""

import contextlib
import dataclasses
import functools
import zlib
from array import array
from collections.abc import Callable
from typing import Any, TypeVar

from polystage.cluster.client.pipeline import Pipeline
from polystage.cluster.core.errors import InvalidRequest
from polystage.cluster.core.fair_queue import FairPool
from polystage.cluster.core.schema import Body
from polystage.cluster.media.fetch import Fetcher
from polystage.cluster.tasks.generate.choices import Generation
from polystage.cluster.tasks.generate.detokenizer import Detokenizer, StopMatcher
from polystage.cluster.tasks.generate.encoder_cache import EncoderCache
from polystage.cluster.tasks.generate.grammar_validator import GrammarValidator
from polystage.cluster.tasks.generate.grammars import GrammarSpec, build_grammar
from polystage.cluster.tasks.generate.inputs import GenerateInput
from polystage.cluster.tasks.generate.media_reader import HELD, MediaReader, pixel_bytes
from polystage.cluster.tasks.generate.messages import TextPart
from polystage.cluster.tasks.generate.output_parser import OutputParser
from polystage.cluster.tasks.generate.output_processor import OutputProcessor
from polystage.cluster.tasks.generate.prompts import Prompt, PromptBuilder
from polystage.cluster.tasks.generate.sampling_params import RequestBuilder
from polystage.engine.request import TokenizerInfo
from polystage.models.config import Config
from polystage.models.model import Model
from polystage.models.stage import DecoderStage
from polystage.models.text import Text
from polystage.models.vision import STAGE as VISION
from polystage.models.vision import ProcessedMedia

_Made = TypeVar("_Made")
_LONG = 1 << 16  # characters
_MOST_TOKENIZED = 1 << 20
_MOST_IN_ALL = 1 << 21
_THREADS = {"short": 4, "long": 2}
_PIXEL_BYTES = 512  # so many are hashed in the time that a character is tokenised
_VALUE = 16  # characters that a value of JSON counts for, besides its text


class InputProcessor:
    """Making one takes seconds, so do that on a thread."""

    def __init__(self, pipeline: Pipeline, model: Model) -> None:
        plan, stage = pipeline.plan, pipeline.plan.main
        self._pipeline = pipeline
        self._model_key = pipeline.info.stages[stage.name].key.encode()
        self._context = stage.limits.max_model_len
        self._vocab_size = model.language.vocab_size
        self.text = Text(model.source, plan.options.chat_template)
        self._request_builder = RequestBuilder(self.text, self._vocab_size, self._context, pipeline.seeds)
        self._at_once = stage.limits.max_num_seqs * stage.engines
        self._grammar_validator = GrammarValidator(functools.partial(_tokenizer_info, self.text, self._vocab_size))
        vision = model.vision and model.vision.with_settings(Config(plan.options.picture_settings()))
        self._prompts = PromptBuilder(plan.model, self.text, vision, self._context)
        # Long texts take memory and time, so few go at once, and nothing quicker queues behind them.
        self._pools = {kind: FairPool(count) for kind, count in _THREADS.items()}
        self._encoder_cache, self._media = None, None
        if vision:
            assert isinstance(model.language, DecoderStage)
            width = (1 + model.language.spec.deepstack) * model.language.spec.hidden_size
            tokens = min(stage.cache_tokens * stage.engines, HELD // (4 * width))
            self._encoder_cache = encoder_cache = EncoderCache(pipeline.stages[VISION].run, tokens, 2 * self._at_once)
            self._media = MediaReader(vision, self._context, Fetcher(plan.options), lambda: encoder_cache.pixel_bytes)

    async def prepare(self, given: GenerateInput) -> Generation:
        generation, grammar = await self._with_media(given, functools.partial(self._generation, given))
        accepted = grammar and await self._grammar_validator.accept(
            grammar, min(len(generation.choices), self._at_once)
        )
        for each in generation.choices:
            each.request.grammar = accepted
        return generation

    async def tokenize(self, given: GenerateInput) -> list[int]:
        """Its prompt's tokens, even if they are more than the context."""
        most = max(self._context, _MOST_TOKENIZED)
        return await self._with_media(given, lambda processed: self.prompts_of(given, processed, most)[0].tokens)

    def detokenize(self, tokens: list[int]) -> str:
        self._request_builder.check_tokens(tokens, "tokens")
        return self.text.decode(tokens)

    async def _with_media(self, given: GenerateInput, work: Callable[[dict[str, ProcessedMedia]], _Made]) -> _Made:
        """Read its pictures and videos, and then ``work`` on a thread."""
        async with contextlib.AsyncExitStack() as stack:
            processed: dict[str, ProcessedMedia] = {}
            if conversation := given.conversation:
                self._prompts.check_kinds(conversation.media)
                processed = await stack.enter_async_context(self._media.read(conversation)) if self._media else {}
            size = _size(given) + pixel_bytes(processed.values()) // _PIXEL_BYTES
            return await self._pools["long" if size >= _LONG else "short"].run(size, functools.partial(work, processed))

    def _generation(
        self, given: GenerateInput, processed: dict[str, ProcessedMedia]
    ) -> tuple[Generation, GrammarSpec | None]:
        text, options, prompts = self.text, given.sampling, self.prompts_of(given, processed, self._context)
        markup = prompts[0].markup
        grammar = build_grammar(given, markup, text.added)
        markup = markup and dataclasses.replace(markup, constrained=bool(grammar))
        skipped = text.special_tokens if options.skip_special_tokens else frozenset()
        skipped -= {text.added.get(word) for word in markup.words} if markup else set()
        choices: list[OutputProcessor] = []
        for index, request in enumerate(self._request_builder.requests(given, prompts, constrained=bool(grammar))):
            prompt = prompts[index // options.n]
            choice = OutputProcessor(
                index,
                self._pipeline.main,
                request,
                Detokenizer(text.decode, skipped, () if given.conversation else prompt.tokens),
                OutputParser(
                    markup, StopMatcher([stop for stop in options.stop if stop], options.include_stop_str_in_output)
                ),
                text.end_tokens,
                prompt.items,
                self._encoder_cache,
                echo=choices[-1].echo if index % options.n else self._echo(given, index // options.n),
                wanted=given.max_tokens != 0,
            )
            choices.append(choice)
        return Generation(given.id, choices, options.n, self._at_once, text.spell, self._origin(prompts)), grammar

    def _origin(self, prompts: list[Prompt]) -> int:
        """The same body makes another prompt if the chat template has changed, or a picture behind a URL has."""
        origin = zlib.crc32(self._model_key)
        for prompt in prompts:
            origin = zlib.crc32(array("i", prompt.tokens), origin)
            origin = zlib.crc32(b"".join(each.digest for each in prompt.items), origin)
        return origin

    def prompts_of(self, given: GenerateInput, processed: dict[str, ProcessedMedia], most: int) -> list[Prompt]:
        if given.conversation:
            return [self._prompts.build(given.conversation, processed, most)]
        prompts, count = [], 0
        for each in given.prompts:
            prompts.append(self._prompts.plain(each, given.add_special_tokens, most))
            if (count := count + len(prompts[-1].tokens)) > max(most, _MOST_IN_ALL):
                raise InvalidRequest(
                    f"The prompts are over the limit of {_MOST_IN_ALL:,} tokens in all. Send fewer.", "prompt"
                )
        return prompts

    def _echo(self, given: GenerateInput, number: int) -> str:
        """A prompt, or a chat's last message if the answer continues that."""
        if not given.echo:
            return ""
        if not given.conversation:
            prompt = given.prompts[number]
            return prompt if isinstance(prompt, str) else self.text.decode(prompt)
        last = given.conversation.messages[-1]
        return "\n".join(part.text for part in last.content if isinstance(part, TextPart) and last.role == "assistant")


def _tokenizer_info(text: Text, vocab_size: int) -> TokenizerInfo:
    if not text.end_tokens or not hasattr(text.tokenizer, "backend_tokenizer"):
        raise InvalidRequest("Formats need a model with tokenizer.json and an end token. Leave the format out.")
    return TokenizerInfo(text.description(), vocab_size, tuple(text.end_tokens))


def _size(given: GenerateInput) -> int:
    """About how many characters must be rendered, tokenised or made into a grammar."""
    size = sum(map(len, given.prompts)) + 100 * len(given.prompts) * given.sampling.n
    rest: list[Any] = [given.output_format and given.output_format.structure]
    if chat := given.conversation:
        size += sum(len(part.text) for each in chat.messages for part in each.content if isinstance(part, TextPart))
        size += sum(100 + len(each.reasoning) for each in chat.messages)
        rest += [chat.tools, chat.documents, chat.chat_template_kwargs]
        rest += [value for each in chat.messages for value in (each.tool_calls, each.model_extra) if value]
    return size + _json_size(rest)


def _json_size(values: list[Any]) -> int:
    """This runs on the event loop, so it stops once they are known to be long."""
    size = 0
    while values and size < _LONG:
        value = values.pop()
        value = vars(value) if isinstance(value, Body) else value
        if isinstance(value, dict | list):
            size += _VALUE * len(value)
            if size < _LONG:
                values += [*value, *value.values()] if isinstance(value, dict) else value
        elif isinstance(value, str):
            size += len(value)
    return size
