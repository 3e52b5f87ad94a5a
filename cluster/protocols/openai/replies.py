"""Answers in OpenAI's shapes: one object, or a stream of server-sent events."""

import asyncio
import contextlib
from collections.abc import AsyncGenerator, Callable
from typing import Any, TypeVar

from polystage.cluster.core.errors import RequestError
from polystage.cluster.protocols.openai.errors import error_body
from polystage.cluster.protocols.openai.generate_schema import ChatRequest, TextRequest
from polystage.cluster.protocols.openai.logprobs import Logprobs
from polystage.cluster.protocols.sse import compact, event
from polystage.cluster.tasks.generate.choices import Answers
from polystage.cluster.tasks.generate.output_processor import Delta, OutputProcessor
from polystage.cluster.tasks.generate.tool_parser import CallPart

_Made = TypeVar("_Made")
_SLICE = 256
_DONE = "data: [DONE]\n\n"


class Reply:
    def __init__(self, body: TextRequest, answers: Answers, model: str) -> None:
        self._body, self._answers = body, answers
        self._logprobs = Logprobs(answers.spell, body.return_tokens_as_token_ids)
        self._written: dict[int, int] = {}  # characters so far, for each choice that has begun
        kind = "chat.completion.chunk" if body.stream else "chat.completion"
        kind = kind if isinstance(body, ChatRequest) else "text_completion"
        self._head = {"id": answers.id, "object": kind, "created": answers.created, "model": model}

    async def whole(self) -> bytes:
        """As JSON."""
        pieces = await self._answers.whole()

        large = len(pieces) > 1 or bool(pieces[0].scores or pieces[0].prompt_scores)

        def write() -> bytes:
            whole = self._head | {"choices": list(map(self._choice, pieces)), "usage": self._usage()}
            return (_in_slices if large else compact)(whole | self._of_the_prompt(pieces[0])).encode()

        return await _made(write, large)

    async def events(self) -> AsyncGenerator[str, None]:
        options = self._body.stream_options

        def write() -> str:
            chunk = self._head | ({} if self._written else self._of_the_prompt(piece))
            if options.include_usage:
                chunk |= {"usage": self._usage() if options.continuous_usage_stats else None}
            return event(chunk | {"choices": [self._choice(piece)]}, _in_slices if piece.prompt_scores else compact)

        async with contextlib.aclosing(self._answers.pieces()) as pieces:
            async for piece in pieces:
                if piece.says or piece.index not in self._written or self._body.return_token_ids:
                    yield await _made(write, bool(piece.prompt_scores))
        if options.include_usage:
            yield event(self._head | {"choices": [], "usage": self._usage()})
        yield _DONE

    @staticmethod
    def error_events(error: RequestError) -> str:
        return event(error_body(error)) + _DONE

    def _choice(self, piece: Delta) -> dict[str, Any]:
        body, answer, first = self._body, self._answers.choices[piece.index], piece.index not in self._written
        choice: dict[str, Any] = {"index": piece.index}
        text = answer.echo + piece.text if first else piece.text
        if isinstance(body, ChatRequest):
            choice["delta" if body.stream else "message"] = self._message(body, piece, text, first)
            scored = None if body.alternatives is None else self._logprobs.of_chat(piece.tokens, piece.scores)
            self._written[piece.index] = 0
        else:
            choice["text"], scored = text, self._completion_logprobs(answer, piece, first)
            choice |= self._prompt_fields(answer, piece) if first else {}
        choice |= {"logprobs": scored, "finish_reason": piece.finish}
        if piece.finish:
            choice["stop_reason"] = piece.stop_reason
        return choice | {"token_ids": piece.tokens} if body.return_token_ids else choice

    def _message(self, body: ChatRequest, piece: Delta, text: str, first: bool) -> dict[str, Any]:
        message: dict[str, Any] = {"role": "assistant"} if first else {}
        message["content"] = text or (None if piece.calls or piece.reasoning else "")
        if piece.reasoning and body.include_reasoning:  # clients know it by either name
            message |= {"reasoning": piece.reasoning, "reasoning_content": piece.reasoning}
        if piece.calls:
            message["tool_calls"] = [_call(each, body.stream) for each in piece.calls]
        return message

    def _completion_logprobs(self, answer: OutputProcessor, piece: Delta, first: bool) -> dict[str, Any] | None:
        offset, most = self._written.setdefault(piece.index, len(answer.echo)), self._body.alternatives
        if most is None:
            return None
        tokens, scores = piece.tokens, [*piece.scores]
        *offsets, self._written[piece.index] = self._logprobs.answer_offsets(tokens, offset, answer.detokenizer.skipped)
        if first and self._body.echo:
            offsets = self._logprobs.echo_offsets(answer.request.prompt, answer.echo) + offsets
            tokens, scores = answer.request.prompt + tokens, [[], *piece.prompt_scores, *scores]
        return self._logprobs.of_completion(tokens, scores, most, offsets)

    def _of_the_prompt(self, piece: Delta) -> dict[str, Any]:
        """vLLM puts these beside a chat's choices, and inside a completion's."""
        chat = isinstance(self._body, ChatRequest)
        return self._prompt_fields(self._answers.choices[piece.index], piece) if chat else {}

    def _prompt_fields(self, answer: OutputProcessor, piece: Delta) -> dict[str, Any]:
        prompt = answer.request.prompt
        fields: dict[str, Any] = {"prompt_token_ids": prompt} if self._body.return_token_ids else {}
        if (most := self._body.prompt_logprobs) is not None:
            fields["prompt_logprobs"] = self._logprobs.of_prompt(prompt, piece.prompt_scores, most)
        return fields

    def _usage(self) -> dict[str, Any]:
        firsts = self._answers.choices[:: self._body.n]  # a prompt counts once
        prompt = sum(len(each.request.prompt) for each in firsts)
        completion = sum(each.completion_tokens for each in self._answers.choices)
        return {
            "prompt_tokens": prompt,
            "completion_tokens": completion,
            "total_tokens": prompt + completion,
            "prompt_tokens_details": {"cached_tokens": sum(each.cached_tokens for each in firsts)},
        }


def _call(part: CallPart, streamed: bool) -> dict[str, Any]:
    place = {"index": part.number} if streamed else {}
    if part.name is None:
        return place | {"function": {"arguments": part.arguments}}
    return place | {"id": part.id, "type": "function", "function": {"name": part.name, "arguments": part.arguments}}


def _in_slices(value: Any) -> str:
    """The same JSON as ``compact`` gives. One call of an encoder holds the GIL, and so every stream, to its end."""
    if isinstance(value, dict):
        return "{" + ",".join(f'"{key}":{_in_slices(each)}' for key, each in value.items()) + "}"
    if not isinstance(value, list) or not value:
        return compact(value)
    if isinstance(value[0], dict) and "finish_reason" in value[0]:
        return f"[{','.join(map(_in_slices, value))}]"
    return f"[{','.join(compact(value[at : at + _SLICE])[1:-1] for at in range(0, len(value), _SLICE))}]"


async def _made(make: Callable[[], _Made], slow: bool) -> _Made:
    return await asyncio.to_thread(make) if slow else make()
