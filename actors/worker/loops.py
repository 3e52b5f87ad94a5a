"""What a driver does for as long as it lives: take in messages, run a step, and hand out what came of it."""

import dataclasses
import functools
import gc
import time
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

from polystage.actors.protocol import wire
from polystage.actors.protocol.messages import Abort, JobResult, Load, StepLimit
from polystage.actors.worker.core_lock import CoreLock
from polystage.actors.worker.kv_connector.connector import Connector, TransferCounts
from polystage.actors.worker.message_queue import MessageQueue
from polystage.actors.worker.output_batcher import OutputBatcher
from polystage.actors.worker.watchdog import Watchdog, draft_cost, step_cost
from polystage.engine.batch_engine import BatchEngine
from polystage.engine.diffusion_engine import DiffusionEngine
from polystage.engine.dp_coordinator import Coordinator
from polystage.engine.model_runner import ModelRunner
from polystage.engine.request import EngineConfig, Output
from polystage.engine.token_engine import StepCommand, TokenEngine
from polystage.models.stage import BatchModel, DenoiseStep, DiffusionModel, DiffusionStage

_OBJECTS_IN_FLIGHT = 16  # for each running sequence: its rows, its output and their lists


class Loop(ABC):
    engine: TokenEngine | BatchEngine | DiffusionEngine
    connector: Connector | None = None  # it stands before a prefill or decode engine

    def __init__(self, watchdog: Watchdog) -> None:
        self._watchdog = watchdog

    def run(
        self,
        inbox: MessageQueue,
        emit: Callable[..., None],
        cores: CoreLock,
        recoverable: Callable[[BaseException], bool],
    ) -> None:
        sleep = self._sleeper(inbox)
        while True:
            messages = [] if self.engine.busy else sleep()
            cores.acquire()
            messages += inbox.take(0)
            for message in messages:
                self._take(message, emit)
            self._watchdog.begin()
            try:
                due = self._step()
            except (RuntimeError, MemoryError) as error:
                if not recoverable(error) or not self.engine.shrink_batch():
                    raise
                due = []
            finally:
                self._watchdog.end()
            if due or messages or not self.engine.busy:
                emit(self._load(), *due)
            cores.maybe_release(self.engine.busy)

    def _sleeper(self, inbox: MessageQueue) -> Callable[[], list[Any]]:
        """A function that waits until there may be work, and gives any messages."""
        return functools.partial(inbox.take, None)

    def _take(self, message: Any, emit: Callable[..., None]) -> None:
        if isinstance(message, Abort):
            (self.connector or self.engine).abort(message.id)
            return
        try:
            (self.connector or self.engine).add(message)
        except ValueError as error:
            emit(Output(message.id, [], "error", f"The engine refused the request: {error}."))

    @abstractmethod
    def _step(self) -> list[Any]:
        """The messages that should leave now."""

    @abstractmethod
    def _load(self) -> Load: ...


class TokenLoop(Loop):
    engine: TokenEngine

    def __init__(
        self,
        watchdog: Watchdog,
        runner: ModelRunner,
        limits: EngineConfig,
        interval: float,
        tell_peers: Callable[[StepCommand], None],
        coordinator: Coordinator | None = None,
    ) -> None:
        super().__init__(watchdog)

        def tell(order: StepCommand) -> None:
            if order is not None:
                watchdog.expect(step_cost(order), draft_cost(order))
            tell_peers(order)

        self.engine = TokenEngine(runner, limits, tell_peers=tell, coordinator=coordinator)
        self._batcher, self._coordinator = OutputBatcher(interval), coordinator
        # These would set off several collections in each step, and in time full ones, which visit every token held.
        gc.set_threshold(max(gc.get_threshold()[0], _OBJECTS_IN_FLIGHT * limits.max_num_seqs))

    def _sleeper(self, inbox: MessageQueue) -> Callable[[], list[Any]]:
        if not self._coordinator:
            return super()._sleeper(inbox)
        set_alarm = self._coordinator.alarm(wake=inbox.put)

        def sleep() -> list[Any]:
            set_alarm()
            return inbox.take(None)

        return sleep

    def _take(self, message: Any, emit: Callable[..., None]) -> None:
        if isinstance(message, StepLimit):
            scheduler = self.engine.scheduler  # its steps grow towards its limit by themselves
            scheduler.limits = dataclasses.replace(scheduler.limits, max_num_batched_tokens=message.rows)
            return
        if isinstance(message, Abort):
            self._batcher.forget(message.id)
        super()._take(message, emit)

    def _step(self) -> list[Any]:
        return self._batcher.add((self.connector or self.engine).step(), time.monotonic())

    def _load(self) -> Load:
        scheduler = self.engine.scheduler
        used = round(scheduler.cache.usage * scheduler.limits.blocks)
        moved = self.connector.counts if self.connector else TransferCounts()
        return Load(
            len(scheduler.running),
            len(scheduler.waiting),
            used,
            scheduler.preemptions,
            scheduler.num_draft_tokens,
            scheduler.num_accepted_tokens,
            scheduler.num_drafts,
            [scheduler.num_accepted_per_position[place] for place in range(scheduler.limits.max_draft_tokens)],
            kv_transfers=moved.transfers,
            kv_failures=moved.failures,
            kv_tokens=moved.tokens,
            kv_bytes=moved.bytes,
        )


class BatchLoop(Loop):
    engine: BatchEngine

    def __init__(self, watchdog: Watchdog, model: BatchModel, size: Callable[[Any], int], limits: EngineConfig) -> None:
        super().__init__(watchdog)
        # Encoding reads the results back from the device, so it is part of the step, and can fail as a step does.
        self.engine = BatchEngine(lambda inputs: [wire.encode(each) for each in model(inputs)], size, limits)

    def _step(self) -> list[Any]:
        if size := self.engine.upcoming()[1]:
            self._watchdog.expect(size * (1 + size / 1024))  # attention within a job grows with its square
        return [JobResult(*each) for each in self.engine.step().items()]

    def _load(self) -> Load:
        return Load(waiting=len(self.engine.waiting))


class DiffusionLoop(Loop):
    engine: DiffusionEngine

    def __init__(
        self, watchdog: Watchdog, model: DiffusionModel, stage: DiffusionStage, tell_peers: Callable[[Any], None]
    ) -> None:
        super().__init__(watchdog)

        def tell(upcoming: DenoiseStep) -> None:
            watchdog.expect(upcoming.cost)
            tell_peers(upcoming.inputs)

        self.engine = DiffusionEngine(model, stage.denoise, tell)

    def _step(self) -> list[Any]:
        if not self.engine.busy:
            return []
        outcome = self.engine.step()
        return [JobResult(outcome[0], wire.encode(outcome[1])) if isinstance(outcome, tuple) else outcome]

    def _load(self) -> Load:
        return Load(running=int(self.engine.busy), waiting=max(0, len(self.engine.waiting) - 1))
