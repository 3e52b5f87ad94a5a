"""The record of work in flight in one stage: what was asked, and what has come of it so far."""

import asyncio
import dataclasses
import time
from abc import ABC, abstractmethod
from collections.abc import Callable

from polystage.actors.protocol.messages import Lost
from polystage.actors.protocol.wire import PayloadRef
from polystage.cluster.client.connection import Result
from polystage.cluster.core.errors import InternalError, InvalidRequest, RequestError, Unavailable
from polystage.cluster.core.request_context import current_priority, current_request
from polystage.engine.request import KVTransfer, Logprob, Output, Request, StageJob
from polystage.placement.plan import StagePlan

Watcher = Callable[[float], None]  # hears what part of a job is done


class JournalEntry(ABC):
    def __init__(self, entry_id: str) -> None:
        self.id = entry_id
        self.finish: str | None = None  # an output's, "done" for a job, or "lost" if its payloads must be made again
        self.error: RequestError | None = None
        self.finish_override: str | None = None  # how its reader found it to end, which a stop string may bring forward
        self.context = current_request()
        self.precedence = current_priority(), 0.0  # as ``StageJob.precedence``
        self.group = entry_id  # as ``Request.group``
        self.entered = self.waiting_since = time.monotonic()
        self.attempt_id = ""  # its id on the replica that has it
        self.acknowledged = False  # that replica has sent something back
        self.interrupted = False  # it has been taken back from a replica, and has not made progress since
        # Since it last made progress: the workers that have died under it, and those of them that it had to itself.
        self._crashes = self._alone = 0
        self._changed = asyncio.Event()

    @property
    def outcome(self) -> str:
        return self.finish_override or self.finish or "abandoned"

    @property
    def suspect(self) -> bool:
        """Whether it must run by itself until it makes progress. One crash says nothing about those it caught."""
        return self._crashes >= 2

    @property
    def guilty(self) -> bool:
        return self._alone >= 2

    @property
    def prefix(self) -> list[int]:
        """What a replica may have cached for it."""
        return []

    def fits(self, stage: StagePlan) -> bool:
        """Whether a replica can make progress with it. An update may leave replicas with different contexts."""
        return True

    def can_finish(self, stage: StagePlan) -> bool:
        return True

    def finish_over_context(self, context: int) -> None:  # noqa: B027
        """End it, because it fits no replica that is left."""

    @abstractmethod
    def attempt(self, stage: StagePlan) -> Request | StageJob:
        """What to send to a replica."""

    def record(self, delivery: Output | Result | Lost) -> None:
        if isinstance(delivery, Lost):
            self.finish = "lost"
        elif isinstance(delivery, Output) and delivery.error:
            self.fail((InvalidRequest if delivery.finish == "refused" else InternalError)(delivery.error))
        else:
            self.finish = self._advance(delivery)
            self._crashes, self._alone, self.interrupted = 0, 0, False
        self._changed.set()

    @abstractmethod
    def _advance(self, delivery: Output | Result) -> str | None:
        """Returns how it finished, if it has."""

    def interrupt(self, crashed: bool, alone: bool, opened_at: float) -> None:
        """Its replica has given it back. That one was found ready at ``opened_at``, on the monotonic clock.

        One that has not been since this request's previous crash may have been lost with the same node.
        """
        self._alone += alone and (self._crashes == 0 or opened_at >= self.waiting_since)
        self._crashes, self.interrupted, self.waiting_since = self._crashes + crashed, True, time.monotonic()

    def fail(self, error: RequestError) -> None:
        self.finish, self.error = "error", error
        self._changed.set()


def finish_of(request: Request) -> str | None:
    """How its answer has ended, if it has. That of a resumed stream may be whole already."""
    if request.answer and request.answer[-1] in request.stop_tokens:
        return "stop"
    return "length" if len(request.answer) >= request.max_tokens else None


class TokenEntry(JournalEntry):
    """The request's ``answer`` grows as tokens arrive, so sending it again resumes it."""

    def __init__(self, request: Request) -> None:
        super().__init__(request.id)
        self.request, self.finish = request, finish_of(request)
        request.priority = current_priority() or request.priority
        self.precedence, self.group = (request.priority, 0.0), request.group or request.id
        self.token_times: tuple[float, float] | None = None  # its first tokens, and its latest
        self.cached = self.transferred = 0  # as in ``Output``
        self.kv_transfer: KVTransfer | None = None  # while a prefill engine has a copy of this attempt
        self.prefill_failures: list[str] = []  # the replicas on which such copies have failed
        self.scores: list[Logprob] = []  # of the tokens that this entry has added
        self.prompt_scores: list[Logprob] = []

    @property
    def prefix(self) -> list[int]:
        return self.request.prompt

    def fits(self, stage: StagePlan) -> bool:
        return len(self.request.prompt) + len(self.request.answer) < stage.limits.max_model_len

    def can_finish(self, stage: StagePlan) -> bool:
        return len(self.request.prompt) + self.request.max_tokens <= stage.limits.max_model_len

    def finish_over_context(self, context: int) -> None:
        if self.request.answer:
            self.finish = "length"
            self._changed.set()
        else:
            message = f"An update has lowered this model's context to {context} tokens. Shorten the prompt."
            self.fail(InvalidRequest(message, code="context_length_exceeded"))

    def attempt(self, stage: StagePlan) -> Request:
        """A suspect asks for one token only, so that it has the replica only that long."""
        request = self.request
        most = len(request.answer) + 1 if self.suspect else request.max_tokens
        most = min(most, stage.limits.max_model_len - len(request.prompt))
        return dataclasses.replace(request, max_tokens=most, kv_transfer=self.kv_transfer)

    def _advance(self, delivery: Output | Result) -> str | None:
        assert isinstance(delivery, Output)
        request = self.request
        if not request.answer:
            self.cached, self.prompt_scores = delivery.cached, delivery.prompt_logprobs
        self.transferred = delivery.transferred
        request.answer += delivery.tokens
        self.scores += delivery.logprobs
        if request.codes is not None:
            request.codes += delivery.codes or []
        cut_short = delivery.finish == "length" and len(request.answer) < request.max_tokens
        return None if cut_short else delivery.finish

    async def after(self, count: int) -> list[int]:
        """The tokens after the first ``count``, once there are any or it has finished."""
        while len(self.request.answer) <= count and self.finish is None:
            self._changed.clear()
            await self._changed.wait()
        return self.request.answer[count:]


class JobEntry(JournalEntry):
    def __init__(self, job: StageJob, watch: Watcher | None = None) -> None:
        super().__init__(job.id)
        self._job, self._watch, self.precedence = job, watch, job.precedence
        self._reached = self._died_at = 0.0
        self._payload: PayloadRef | None = None

    def attempt(self, stage: StagePlan) -> StageJob:
        return self._job

    def stepped(self, done: float) -> None:
        self._reached = done
        if self._watch:
            self._watch(done)

    def interrupt(self, crashed: bool, alone: bool, opened_at: float) -> None:
        """A job of many steps is blamed only for dying at the same one."""
        if self._reached != self._died_at:
            self._crashes = self._alone = 0
        self._died_at, self._reached = self._reached, 0.0
        super().interrupt(crashed, alone, opened_at)

    def _advance(self, delivery: Output | Result) -> str:
        assert isinstance(delivery, Result)
        self._payload = delivery.payload
        return "done"

    async def result(self) -> PayloadRef:
        await self._changed.wait()
        if self._payload is None:
            raise self.error or Unavailable("An earlier stage's result was lost with its node. Try again.")
        return self._payload
