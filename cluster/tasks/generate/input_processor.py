"""Turning a request's body into what the engine runs, with every check that can refuse it."""

import contextlib
import functools
import io
import uuid
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from polystage.cluster.client.pipeline import Pipeline
from polystage.cluster.core.errors import InvalidRequest, RequestError
from polystage.cluster.core.fair_queue import FairPool
from polystage.cluster.media.fetch import Fetcher, data_url
from polystage.cluster.protocols.openai.body import Body
from polystage.cluster.protocols.openai.generate_schema import (
    ChatRequest,
    CompletionRequest,
    Conversation,
    TextRequest,
    TokenizeRequest,
)
from polystage.cluster.protocols.openai.messages import TextPart
from polystage.cluster.tasks.generate.choices import Answers
from polystage.cluster.tasks.generate.detokenizer import Detokenizer, StopMatcher
from polystage.cluster.tasks.generate.encoder_cache import EncoderCache
from polystage.cluster.tasks.generate.grammar_validator import GrammarValidator
from polystage.cluster.tasks.generate.grammars import Draft, draft
from polystage.cluster.tasks.generate.media_reader import HELD, MediaReader, pixel_bytes
from polystage.cluster.tasks.generate.output_parser import OutputParser
from polystage.cluster.tasks.generate.output_processor import OutputProcessor
from polystage.cluster.tasks.generate.prompts import Prompt, Prompts
from polystage.cluster.tasks.generate.sampling_params import COMPLETION_TOKENS, Settings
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
        self._context = stage.limits.max_model_len
        self._vocab_size = model.language.vocab_size
        self.text = Text(model.source, plan.options.chat_template)
        self._settings = Settings(self.text, self._vocab_size, self._context, pipeline.seeds)
        self._at_once = stage.limits.max_num_seqs * stage.data_parallel
        self._court = GrammarValidator(self._lexicon)
        vision = model.vision and model.vision.with_settings(Config(plan.options.picture_settings()))
        self._prompts = Prompts(plan.model, self.text, vision, self._context)
        # Long texts take memory and time, so few go at once, and nothing quicker queues behind them.
        self._pools = {kind: FairPool(count) for kind, count in _THREADS.items()}
        self._encodings, self._media = None, None
        if vision:
            assert isinstance(model.language, DecoderStage)
            tokens = min(stage.cache_tokens * stage.data_parallel, HELD // (4 * model.language.spec.hidden_size))
            self._encodings = encodings = EncoderCache(pipeline.stages[VISION].run, tokens, 2 * self._at_once)
            self._media = MediaReader(vision, self._context, Fetcher(plan.options), lambda: encodings.pixel_bytes)

    def stages(self, body: TextRequest) -> list[str]:
        """Those that it goes through."""
        sees = self._encodings and isinstance(body, ChatRequest) and body.media
        return [VISION] * bool(sees) + [self._pipeline.plan.main.name]

    def ask(self, prompt: str, pictures: Sequence[dict[str, str]] = (), **fields: Any) -> TextRequest:
        """A prompt, after any pictures, as this model takes it: a chat if it has a template."""
        if not self.text.chats and not pictures:
            return CompletionRequest.model_validate({"prompt": prompt, **fields})
        parts = [*({"type": "image_url", "image_url": each} for each in pictures), {"type": "text", "text": prompt}]
        return ChatRequest.model_validate({"messages": [{"role": "user", "content": parts}], **fields})

    async def prove(self, question: str) -> str:
        """A short greedy answer, within whatever context was planned. A model that sees is also shown a picture."""
        if self._encodings and self.text.chats:
            try:
                await (await self.prepare(self.ask(question, [_small_picture()], max_tokens=1))).whole()
            except RequestError as error:
                if error.code != "context_length_exceeded":
                    raise
                raise InvalidRequest(
                    f"A context of {self._context} has no room for a picture. Raise --max-model-len."
                ) from None
        tokens = self._prompts_of(self.ask(question), {})[0].tokens[-(self._context // 2) :]
        count = min(COMPLETION_TOKENS, self._context - len(tokens))
        answers = await self.prepare(CompletionRequest(prompt=tokens, max_tokens=count, temperature=0))
        return (await answers.whole())[0].text

    async def prepare(self, body: TextRequest) -> Answers:
        body.refuse_unimplemented()
        answers, grammar = await self._with_media(body, functools.partial(self._answers, body))
        accepted = grammar and await self._court.accept(grammar, min(len(answers.choices), self._at_once))
        for each in answers.choices:
            each.request.grammar = accepted
        return answers

    async def tokenize(self, body: TokenizeRequest) -> list[int]:
        body.refuse_unimplemented()
        if (body.prompt is None) != bool(body.messages):
            raise InvalidRequest("The body needs either prompt or messages.", "prompt")

        def tokens(shown: dict[str, ProcessedMedia]) -> list[int]:
            most = max(self._context, _MOST_TOKENIZED)
            if body.prompt is None:
                return self._prompts.build(body, shown, most).tokens
            special = body.add_special_tokens or "add_special_tokens" not in body.model_fields_set
            return self._prompts.plain(body.prompt, special, most).tokens

        return await self._with_media(body, tokens)

    def detokenize(self, tokens: list[int]) -> str:
        self._settings.check_tokens(tokens, "tokens")
        return self.text.decode(tokens)

    async def _with_media(self, body: Body, work: Callable[[dict[str, ProcessedMedia]], _Made]) -> _Made:
        """Read its pictures and videos, and then ``work`` on a thread."""
        async with contextlib.AsyncExitStack() as stack:
            shown: dict[str, ProcessedMedia] = {}
            if isinstance(body, Conversation):
                self._prompts.check_kinds(body.media)
                shown = await stack.enter_async_context(self._media.read(body)) if self._media else {}
            size = _size(body) + pixel_bytes(shown.values()) // _PIXEL_BYTES
            return await self._pools["long" if size >= _LONG else "short"].run(size, functools.partial(work, shown))

    def _answers(self, body: TextRequest, shown: dict[str, ProcessedMedia]) -> tuple[Answers, Draft | None]:
        text, chat, prompts = self.text, isinstance(body, ChatRequest), self._prompts_of(body, shown)
        name, markup = f"{'chatcmpl' if chat else 'cmpl'}-{uuid.uuid4().hex}", prompts[0].markup
        grammar = draft(body, markup, text.added)
        skipped = text.special_tokens if body.skip_special_tokens else frozenset()
        skipped -= {text.added.get(word) for word in markup.words} if markup else set()
        choices: list[OutputProcessor] = []
        for index, request in enumerate(self._settings.requests(name, body, prompts, constrained=bool(grammar))):
            prompt = prompts[index // body.n]
            answer = OutputProcessor(
                index,
                self._pipeline.main,
                request,
                Detokenizer(text.decode, skipped, () if chat else prompt.tokens),
                OutputParser(
                    markup, StopMatcher([stop for stop in body.stop if stop], body.include_stop_str_in_output)
                ),
                text.end_tokens,
                prompt.runs,
                self._encodings,
                echo=choices[-1].echo if index % body.n else self._echo(body, index // body.n),
                wanted=body.max_tokens != 0,
            )
            choices.append(answer)
        return Answers(name, choices, body.n, self._at_once, text.spell), grammar

    def _prompts_of(self, body: TextRequest, shown: dict[str, ProcessedMedia]) -> list[Prompt]:
        if isinstance(body, ChatRequest):
            return [self._prompts.build(body, shown, self._context)]
        prompts, count = [], 0
        for each in body.prompts:
            prompts.append(self._prompts.plain(each, body.add_special_tokens, self._context))
            if (count := count + len(prompts[-1].tokens)) > max(self._context, _MOST_IN_ALL):
                raise InvalidRequest(
                    f"The prompts are over the limit of {_MOST_IN_ALL:,} tokens in all. Send fewer.", "prompt"
                )
        return prompts

    def _echo(self, body: TextRequest, number: int) -> str:
        """A prompt, or a chat's last message if the answer continues that."""
        if not body.echo:
            return ""
        if isinstance(body, CompletionRequest):
            given = body.prompts[number]
            return given if isinstance(given, str) else self.text.decode(given)
        parts = body.messages[-1].content if body.messages[-1].role == "assistant" else []
        return "\n".join(part.text for part in parts if isinstance(part, TextPart))

    def _lexicon(self) -> TokenizerInfo:
        if not self.text.end_tokens or not hasattr(self.text.tokenizer, "backend_tokenizer"):
            raise InvalidRequest("Formats need a model with tokenizer.json and an end token. Leave the format out.")
        return TokenizerInfo(self.text.description(), self._vocab_size, tuple(self.text.end_tokens))


def _size(body: Body) -> int:
    """About how many characters must be rendered, tokenised or made into a grammar."""
    size = 0
    rest: list[Any] = [body.response_format, body.structured_outputs] if isinstance(body, TextRequest) else []
    if isinstance(body, CompletionRequest):
        size += sum(map(len, body.prompts)) + 100 * len(body.prompts) * body.n
    if isinstance(body, Conversation):
        size += sum(len(part.text) for each in body.messages for part in each.content if isinstance(part, TextPart))
        size += sum(100 + len(each.reasoning) for each in body.messages)
        rest += [body.tools, body.documents, body.chat_template_kwargs]
        rest += [value for each in body.messages for value in (each.tool_calls, each.model_extra) if value]
    return size + _json_size(rest) + len(body.prompt or "" if isinstance(body, TokenizeRequest) else "")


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


def _small_picture() -> dict[str, str]:
    from PIL import Image

    Image.linear_gradient("L").resize((56, 56)).save(file := io.BytesIO(), "PNG")
    return {"url": data_url(file.getvalue()), "detail": "low"}
