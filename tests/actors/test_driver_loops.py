"""The loops of several attention groups' drivers, over real engines."""

import numpy as np
import pytest

from polystage.actors.protocol.messages import Abort, Load
from polystage.actors.worker.core_lock import CoreLock
from polystage.actors.worker.loops import TokenLoop
from polystage.actors.worker.message_queue import MessageQueue
from polystage.actors.worker.watchdog import Watchdog
from polystage.engine.request import Output, Request
from polystage.models.registry import open_model
from tests.support.engines import answers, load_once, make_engine, prompt, small_limits
from tests.support.processes import until
from tests.support.thread_ranks import coordinators, in_thread, thread_runners


class Driver(MessageQueue):
    """Its inbox, and what is seen of its loop."""

    def __init__(self, runner, coordinator):
        super().__init__()
        self.asleep, self.said, self.steps, self.costs = False, [], [], []
        self.before_step, watchdog = lambda: None, Watchdog(15, 1)
        watchdog.expect = self.costs.append
        loop = TokenLoop(watchdog, runner, small_limits(), 0, self._tell, coordinator)
        self.ended = in_thread(loop.run, self, lambda *said: self.said.extend(said), CoreLock(None), lambda _: False)

    def take(self, wait):
        self.asleep = wait is None
        messages = super().take(wait)
        self.asleep = False
        if EOFError in messages:
            raise EOFError
        return messages

    def _tell(self, step):
        self.steps.append(step)
        self.before_step()

    @property
    def tokens(self):
        return [token for each in self.said if isinstance(each, Output) for token in each.tokens]


@pytest.fixture
def drivers(tiny):
    runners = thread_runners(open_model(str(tiny("ernie-moe"))).main, small_limits(), data=3)
    made = list(map(Driver, runners, coordinators(3)))
    yield made
    until(lambda: all(each.asleep for each in made), "all to sleep")
    for each in made:
        each.put(EOFError)
        assert isinstance(each.ended.exception(60), EOFError)


def test_any_group_wakes_the_others_which_expect_as_long_a_step_and_then_all_sleep(tiny, drivers):
    request = Request("a", prompt(60), 4)
    (expected,) = answers(make_engine(load_once(tiny("ernie-moe"))), request)
    for turn, busy in enumerate(reversed(drivers), 1):
        until(lambda: all(each.asleep for each in drivers), "all to sleep")
        busy.put(request)
        until(lambda: len(busy.tokens) == 4 and all(each.asleep for each in drivers), "the answer")  # noqa: B023
        assert busy.tokens == expected and [len(each.steps) for each in drivers] == [4 * turn] * 3
    costs = np.array([each.costs for each in drivers])
    assert (costs == costs[0]).all() and costs[0, 0] > 60 > 10 * costs[0, 1]


def test_a_group_that_only_keeps_step_reports_that_it_is_empty(drivers):
    (first, second, _), seen = drivers, []
    letters = {1: [Request("aborted", [1], 30)], 4: [Abort("aborted")]}

    def before_step():
        first.put(*letters.get(len(first.steps), []))
        seen.append(first.said[-1:])

    first.before_step = before_step
    second.put(Request("long", [2], 9))
    until(lambda: len(second.tokens) == 9, "the long answer")
    assert len(first.tokens) == 3 and seen[-1] == [Load()]
