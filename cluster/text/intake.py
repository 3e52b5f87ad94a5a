"""Turning a request's body into what the engine runs, with every check that can refuse it."""

import asyncio
import functools
import io
import uuid
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

from polystage.cluster.api.body import Body
from polystage.cluster.api.errors import ApiError
from polystage.cluster.api.messages import TextPart
from polystage.cluster.api.schema import ChatRequest, CompletionRequest, Conversation, TextRequest, TokenizeRequest
from polystage.cluster.media.fetch import Fetcher, data_url
from polystage.cluster.pipeline import Pipeline
from polystage.cluster.text.answer import Answer
from polystage.cluster.text.choices import Answers
from polystage.cluster.text.detokenizer import Detokenizer, StopMatcher
from polystage.cluster.text.encodings import Encodings
from polystage.cluster.text.grammar_court import GrammarCourt
from polystage.cluster.text.grammars import Draft, draft
from polystage.cluster.text.prompts import Prompt, Prompts
from polystage.cluster.text.reader import Reader
from polystage.cluster.text.settings import COMPLETION_TOKENS, Settings
from polystage.engine.request import Lexicon
from polystage.models.config import Config
from polystage.models.model import Model
from polystage.models.stage import DecoderStage
from polystage.models.text import Text
from polystage.models.vision import STAGE as VISION

_Made = TypeVar("_Made")
_LONG = 1 << 16  # characters
_MOST_TOKENIZED = 1 << 20
_MOST_IN_ALL = 1 << 21
_THREADS = {"short": 4, "long": 2, "image": 4, "video": 2}
_MOST_FILES = 64
_MOST_BYTES = {"image": 32 << 20, "video": 256 << 20, "all": 512 << 20}
_HELD = 2 << 30  # bytes of pixels that may wait for the tower, and of vectors that it may be ahead by


class Intake:
    """Making one takes seconds, so do that on a thread."""

    def __init__(self, pipeline: Pipeline, model: Model) -> None:
        plan, stage = pipeline.plan, pipeline.plan.main
        self._pipeline = pipeline
        self._context = stage.limits.max_model_len
        self._vocab_size = model.language.vocab_size
        self.text = Text(model.source, plan.options.chat_template)
        self._settings = Settings(self.text, self._vocab_size, self._context)
        self._at_once = stage.limits.max_num_seqs * stage.data_parallel
        self._court = GrammarCourt(self._lexicon)
        vision = model.vision and model.vision.tuned(Config(plan.options.picture_settings()))
        self._prompts = Prompts(plan.model, self.text, vision, self._context)
        self._fetcher = Fetcher(plan.options)
        # Decoding and long texts take memory and time, so few go at once, and nothing quicker queues behind them.
        self._threads = {kind: ThreadPoolExecutor(count) for kind, count in _THREADS.items()}
        self._file_bytes = 0  # fetched, and not yet decoded
        self._encodings = None
        if vision:
            assert isinstance(model.language, DecoderStage)
            tokens = min(stage.cache_tokens * stage.data_parallel, _HELD // (4 * model.language.spec.hidden_size))
            self._encodings = Encodings(pipeline.stations[VISION].run, tokens, 2 * self._at_once)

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
            except ApiError as error:
                if error.code != "context_length_exceeded":
                    raise
                raise ApiError(
                    f"A context of {self._context} has no room for a picture. Raise --max-model-len."
                ) from None
        tokens = self._prompts_of(self.ask(question), {})[0].tokens[-(self._context // 2) :]
        count = min(COMPLETION_TOKENS, self._context - len(tokens))
        answers = await self.prepare(CompletionRequest(prompt=tokens, max_tokens=count, temperature=0))
        return (await answers.whole())[0].text

    async def prepare(self, body: TextRequest) -> Answers:
        body.refuse_unimplemented()
        answers, grammar = await self._with_files(body, functools.partial(self._answers, body))
        accepted = grammar and await self._court.accept(grammar, min(len(answers.choices), self._at_once))
        for each in answers.choices:
            each.request.grammar = accepted
        return answers

    async def tokenize(self, body: TokenizeRequest) -> list[int]:
        body.refuse_unimplemented()
        if (body.prompt is None) != bool(body.messages):
            raise ApiError("The body needs either prompt or messages.", "prompt")

        def tokens(files: dict[str, bytes]) -> list[int]:
            most = max(self._context, _MOST_TOKENIZED)
            if body.prompt is None:
                return self._prompts.build(body, files, most).tokens
            special = body.add_special_tokens or "add_special_tokens" not in body.model_fields_set
            return self._prompts.plain(body.prompt, special, most).tokens

        return await self._with_files(body, tokens)

    def detokenize(self, tokens: list[int]) -> str:
        self._settings.check_tokens(tokens, "tokens")
        return self.text.decode(tokens)

    async def _with_files(self, body: Body, work: Callable[[dict[str, bytes]], _Made]) -> _Made:
        """Fetch its pictures and videos, and then ``work`` on a thread."""
        media, files = body.media if isinstance(body, Conversation) else {}, dict[str, bytes]()
        self._prompts.check_kinds(media)
        if len(media) > _MOST_FILES:
            message = f"messages has {len(media)} pictures and videos, over the limit of {_MOST_FILES}. Send fewer."
            raise ApiError(message, "messages")
        kind = max(part.kind for part in media.values()) if media else "long" if _size(body) > _LONG else "short"
        few = asyncio.Semaphore(4)

        async def fetch(param: str) -> None:
            async with few:
                self._check_room()
                files[param] = await self._fetcher.fetch(media[param].source.url, _MOST_BYTES[media[param].kind], param)
                self._file_bytes += len(files[param])
            if sum(map(len, files.values())) > _MOST_BYTES["all"]:
                raise ApiError(f"The files are over the limit of {_MOST_BYTES['all'] >> 20} MiB in all.", param)

        def begin() -> _Made:
            if files:
                self._check_room()  # again, since those ahead of it have now been decoded
            return work(files)

        tasks = [asyncio.ensure_future(fetch(param)) for param in media]
        try:
            await asyncio.gather(*tasks)
            return await asyncio.get_running_loop().run_in_executor(self._threads[kind], begin)
        finally:
            for task in tasks:
                task.cancel()
            self._file_bytes -= sum(map(len, files.values()))

    def _check_room(self) -> None:
        if self._encodings and self._file_bytes + self._encodings.pixel_bytes > _HELD:
            raise ApiError("The server has its limit of pictures in hand. Try again shortly.", status=429)

    def _answers(self, body: TextRequest, files: dict[str, bytes]) -> tuple[Answers, Draft | None]:
        text, chat, prompts = self.text, isinstance(body, ChatRequest), self._prompts_of(body, files)
        name, markup = f"{'chatcmpl' if chat else 'cmpl'}-{uuid.uuid4().hex}", prompts[0].markup
        grammar = draft(body, markup, text.added)
        skipped = text.special_tokens if body.skip_special_tokens else frozenset()
        skipped -= {text.added.get(word) for word in markup.words} if markup else set()
        choices: list[Answer] = []
        for index, request in enumerate(self._settings.requests(name, body, prompts, constrained=bool(grammar))):
            prompt = prompts[index // body.n]
            answer = Answer(
                index,
                self._pipeline.main,
                request,
                Detokenizer(text.decode, skipped, () if chat else prompt.tokens),
                StopMatcher([stop for stop in body.stop if stop], body.include_stop_str_in_output),
                Reader(markup) if markup and markup.words else None,
                text.end_tokens,
                prompt.runs,
                self._encodings,
                echo=choices[-1].echo if index % body.n else self._echo(body, index // body.n),
                wanted=body.max_tokens != 0,
            )
            choices.append(answer)
        return Answers(name, choices, body.n, self._at_once, text.spell), grammar

    def _prompts_of(self, body: TextRequest, files: dict[str, bytes]) -> list[Prompt]:
        if isinstance(body, ChatRequest):
            return [self._prompts.build(body, files, self._context)]
        prompts, count = [], 0
        for each in body.prompts:
            prompts.append(self._prompts.plain(each, body.add_special_tokens, self._context))
            if (count := count + len(prompts[-1].tokens)) > max(self._context, _MOST_IN_ALL):
                raise ApiError(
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

    def _lexicon(self) -> Lexicon:
        if not self.text.end_tokens or not hasattr(self.text.tokenizer, "backend_tokenizer"):
            raise ApiError("Formats need a model with tokenizer.json and an end token. Leave the format out.")
        return Lexicon(self.text.description(), self._vocab_size, tuple(self.text.end_tokens))


def _size(body: Body) -> int:
    """About how many characters it has."""
    if isinstance(body, CompletionRequest):
        return sum(map(len, body.prompts)) + 100 * len(body.prompts) * body.n
    assert isinstance(body, Conversation)
    said = sum(len(part.text) for each in body.messages for part in each.content if isinstance(part, TextPart))
    return said + 100 * len(body.messages) + len(body.prompt or "" if isinstance(body, TokenizeRequest) else "")


def _small_picture() -> dict[str, str]:
    from PIL import Image

    Image.linear_gradient("L").resize((56, 56)).save(file := io.BytesIO(), "PNG")
    return {"url": data_url(file.getvalue()), "detail": "low"}
