"""Turning a request's body into what the engine runs, with every check that can refuse it."""

import secrets
import uuid
from typing import Any

from polystage.cluster.answer import Answer
from polystage.cluster.api.errors import ApiError
from polystage.cluster.api.schema import ChatRequest, CompletionRequest, Generation
from polystage.cluster.detokenizer import Detokenizer, StopMatcher
from polystage.cluster.pipeline import Pipeline
from polystage.engine.request import Request, Sampling
from polystage.models.text import TemplateRefusal, Text

_COMPLETION_TOKENS = 16  # OpenAI's default for completions; a chat may use the rest of the context
_COLDEST = 1e-5  # a lower temperature is taken as zero


class Intake:
    """Making one and preparing a request can both take seconds, so call them on a thread."""

    def __init__(self, pipeline: Pipeline) -> None:
        from polystage.models.registry import open_model  # torch is imported while the ranks start, not before

        plan = pipeline.plan
        model = open_model(plan.source, plan.revision)
        self._pipeline = pipeline
        self._name = plan.model
        self._context = plan.stages[0].limits.max_model_len
        self._vocab_size = model.stages[plan.stages[0].name].spec.vocab_size
        self._text = Text(model.source)

    @property
    def chats(self) -> bool:
        return self._text.chats

    def ask(self, prompt: str, **fields: Any) -> ChatRequest | CompletionRequest:
        """A prompt as this model takes it: a chat, or a completion if it has no template."""
        if self._text.chats:
            return ChatRequest.model_validate({"messages": [{"role": "user", "content": prompt}], **fields})
        return CompletionRequest.model_validate({"prompt": prompt, **fields})

    def brief(self, question: str) -> Answer:
        """A short greedy answer, within whatever context was planned."""
        tokens = self._encode(self.ask(question))[-(self._context // 2) :]
        count = min(_COMPLETION_TOKENS, self._context - len(tokens))
        return self.prepare(CompletionRequest(prompt=tokens, max_tokens=count, temperature=0))

    def prepare(self, body: ChatRequest | CompletionRequest) -> Answer:
        body.refuse_unimplemented()
        text, chat = self._text, isinstance(body, ChatRequest)
        prompt = self._encode(body)
        self._check_tokens(prompt, "messages" if chat else "prompt")
        self._check_tokens(body.stop_token_ids, "stop_token_ids")
        request = Request(
            id=f"{'chatcmpl' if chat else 'cmpl'}-{uuid.uuid4().hex}",
            prompt=prompt,
            max_tokens=self._max_tokens(body, len(prompt)),
            sampling=self._sampling(body),
            stop_tokens=body.stop_token_ids + ([] if body.ignore_eos else text.end_tokens),
        )
        skipped = text.special_tokens if body.skip_special_tokens else ()
        detokenizer = Detokenizer(text.decode, skipped, () if chat else prompt)
        stops = StopMatcher([stop for stop in body.stop if stop], body.include_stop_str_in_output)
        return Answer(self._pipeline, request, detokenizer, stops, text.end_tokens)

    def _encode(self, body: ChatRequest | CompletionRequest) -> list[int]:
        if isinstance(body, CompletionRequest):
            return (
                self._text.encode(body.prompt, body.add_special_tokens) if isinstance(body.prompt, str) else body.prompt
            )
        if not self._text.chats:
            raise ApiError(f"{self._name} has no chat template. Use /v1/completions.", "messages")
        # Templates know the developer role by its older name.
        messages = [each.model_dump() | {"role": each.role.replace("developer", "system")} for each in body.messages]
        try:
            return self._text.encode_chat(messages)
        except TemplateRefusal as refusal:
            raise ApiError(f"The model's chat template refused the messages: {refusal}", "messages") from None

    def _check_tokens(self, tokens: list[int], param: str) -> None:
        if tokens and not 0 <= min(tokens) <= max(tokens) < self._vocab_size:
            raise ApiError(f"{param} has a token id outside the vocabulary, 0 to {self._vocab_size - 1}.", param)

    def _max_tokens(self, body: ChatRequest | CompletionRequest, prompt: int) -> int:
        if isinstance(body, ChatRequest):
            param, asked, default = "messages", body.max_completion_tokens or body.max_tokens, self._context
        else:
            param, asked, default = "prompt", body.max_tokens, _COMPLETION_TOKENS
        if prompt == 0:
            raise ApiError(f"{param} is empty. Send at least one token.", param)
        room = self._context - prompt
        if room < (asked or 1):
            answer = f"{asked} more were asked for" if asked else "the answer needs at least 1"
            remedy = f"Ask for at most {room}, or shorten the prompt." if room > 0 else "Shorten the prompt."
            message = f"This model's maximum context length is {self._context} tokens, but the prompt has {prompt}"
            raise ApiError(f"{message} and {answer}. {remedy}", param, code="context_length_exceeded")
        return asked or min(default, room)

    def _sampling(self, body: Generation) -> Sampling:
        def setting(name: str, neutral: float) -> Any:
            given = getattr(body, name)
            return self._text.defaults.get(name, neutral) if given is None else given

        temperature = setting("temperature", 1.0)
        return Sampling(
            temperature=temperature if temperature >= _COLDEST else 0.0,
            top_k=max(0, setting("top_k", 0)),
            top_p=setting("top_p", 1.0),
            min_p=setting("min_p", 0.0),
            repetition_penalty=setting("repetition_penalty", 1.0),
            presence_penalty=body.presence_penalty,
            frequency_penalty=body.frequency_penalty,
            seed=secrets.randbits(63) if body.seed is None else body.seed,
        )
