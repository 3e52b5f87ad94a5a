"""One replica's ranks as real processes with real process groups, but without Ray, which makes them quick to start."""

import contextlib
import multiprocessing
import queue

from polystage.actors import wire
from polystage.actors.messages import Assignment, Failed, Loaded, Rendezvous
from polystage.actors.worker import Worker
from polystage.engine.request import Output

CONTEXT = multiprocessing.get_context("forkserver")
CONTEXT.set_forkserver_preload(["tests.support.ranks", "polystage.platforms.cpu.kernels"])


class Box:
    """A mailbox between processes."""

    def __init__(self):
        self.queue = CONTEXT.Queue()

    def put(self, *messages):
        self.queue.put(wire.encode(list(messages)))

    def take(self, wait):
        try:
            return wire.decode(self.queue.get(wait != 0, wait))
        except queue.Empty:
            return []


def work(assignment, inbox, outbox):
    Worker(wire.decode(assignment), "127.0.0.1", inbox, outbox).run()


def answers_from_ranks(plan, requests):
    stage, outbox = plan.stages[0], Box()
    inboxes = [Box() for _ in stage.ranks]
    tokens, unfinished, loading = {request.id: [] for request in requests}, len(requests), len(inboxes)
    with contextlib.ExitStack() as stack:
        for rank, inbox in enumerate(inboxes):
            assignment = wire.encode(Assignment(plan.source, plan.revision, stage, rank, plan.simulated, 15))
            process = CONTEXT.Process(target=work, args=(assignment, inbox, outbox))
            process.start()
            stack.callback(process.join)
            stack.callback(process.kill)
        while unfinished:
            messages = outbox.take(300)
            assert messages, "the ranks fell silent"
            for message in messages:
                assert not isinstance(message, Failed) and not getattr(message, "error", None), message
                if isinstance(message, Rendezvous):
                    for inbox in inboxes[1:]:
                        inbox.put(message)
                elif isinstance(message, Loaded) and not (loading := loading - 1):
                    inboxes[0].put(*requests)
                elif isinstance(message, Output):
                    tokens[message.id] += message.tokens
                    unfinished -= bool(message.finish)
    return list(tokens.values())
