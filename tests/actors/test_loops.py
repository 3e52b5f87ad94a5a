"""A driver's loop over a real engine."""

import contextlib
from unittest import mock

from polystage.actors.protocol.messages import StepLimit
from polystage.actors.worker.core_lock import CoreLock
from polystage.actors.worker.loops import TokenLoop
from polystage.actors.worker.message_queue import MessageQueue
from polystage.actors.worker.watchdog import Watchdog
from polystage.engine import scheduler
from polystage.engine.model_runner import ModelRunner
from polystage.engine.request import Output, Request
from tests.support.engines import load_once, prompt, small_limits
from tests.support.tiny import greedy, reference


def test_steps_grow_to_a_raised_limit_and_the_answer_stays(tiny, monkeypatch):
    monkeypatch.setattr(scheduler, "_REGROW", 2)
    limits, steps, outbox = small_limits(max_num_batched_tokens=4), [], MessageQueue()
    loop = TokenLoop(Watchdog(15, 1), ModelRunner(*load_once(tiny("llama")), limits), limits, 0, steps.append)
    letters = [Request("a", prompt(100), 5), StepLimit(16)]

    def take(wait):
        if wait is None and not letters:
            raise EOFError
        return [letters.pop()] if letters else []

    with contextlib.suppress(EOFError):
        loop.run(mock.Mock(take=take), outbox.put, CoreLock(None), lambda error: False)
    tokens = [token for each in outbox.take(0) if isinstance(each, Output) for token in each.tokens]
    assert max(len(step.tokens) for step in steps) == 16 and tokens == greedy(reference(tiny("llama")), prompt(100), 5)
