"""One replica's ranks as real processes with real process groups, but with no Ray or HTTP beside them."""

import contextlib
import dataclasses
import multiprocessing
import queue
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from polystage.actors.protocol import wire
from polystage.actors.protocol.messages import Assignment, Failed, Loaded, Rendezvous
from polystage.actors.protocol.state import driver_ranks
from polystage.actors.worker.message_queue import MessageQueue
from polystage.actors.worker.worker import Worker
from polystage.engine.request import Output, Request
from polystage.placement.plan import Plan

_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload([__name__, "polystage.platforms.cpu.kernels"])
_TIMEOUT = 300


class _Queue(MessageQueue):
    """A message queue between processes."""

    def __init__(self) -> None:
        self._pipe = _CONTEXT.Queue()

    def put(self, *messages: Any) -> None:
        self._pipe.put(wire.encode(list(messages)))

    def take(self, wait: float | None) -> list[Any]:
        try:
            return wire.decode(self._pipe.get(wait != 0, wait))
        except queue.Empty:
            return []


def _work(assignment: bytes, inbox: _Queue, outbox: _Queue) -> None:
    Worker(wire.decode(assignment), "127.0.0.1", Path(tempfile.gettempdir()), inbox, outbox.put).run()


def _receive(outbox: _Queue) -> Iterator[Any]:
    while messages := outbox.take(_TIMEOUT):
        for message in messages:
            if isinstance(message, Failed) or (isinstance(message, Output) and message.error):
                raise RuntimeError(message)
            yield message
    raise TimeoutError("the ranks fell silent")


@contextlib.contextmanager
def running(plan: Plan) -> Iterator[Callable[[list[Request]], list[list[int]]]]:
    """Once the ranks have loaded: a function from requests to their tokens. The engines get requests in turn."""
    stage, outbox = dataclasses.replace(plan.main, turns=None), _Queue()
    inboxes, heard = [_Queue() for _ in stage.ranks], _receive(outbox)

    def answer(requests: list[Request]) -> list[list[int]]:
        tokens: dict[str, list[int]] = {request.id: [] for request in requests}
        for engine, rank in enumerate(driver_ranks(stage)):
            inboxes[rank].put(*requests[engine :: stage.parallel.data])
        unfinished = len(requests)
        while unfinished:
            if isinstance(message := next(heard), Output):
                tokens[message.id] += message.tokens
                unfinished -= bool(message.finish)
        return list(tokens.values())

    with contextlib.ExitStack() as stack:
        for rank, inbox in enumerate(inboxes):
            assignment = Assignment(plan.origin, stage, rank, plan.simulated, plan.options.hang_timeout)
            process = _CONTEXT.Process(target=_work, args=(wire.encode(assignment), inbox, outbox))
            process.start()
            stack.callback(process.join)
            stack.callback(process.kill)
        loading = len(inboxes)
        while loading:
            message = next(heard)
            loading -= isinstance(message, Loaded)
            for inbox in inboxes[1:] if isinstance(message, Rendezvous) else []:
                inbox.put(message)
        yield answer
