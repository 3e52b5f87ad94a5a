"""The loops of several attention groups' drivers, over real engines."""

import fcntl
import threading
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from polystage.actors.protocol.messages import Abort, Assignment, Load
from polystage.actors.worker import watchdog as watchdogs
from polystage.actors.worker.core_lock import CoreLock
from polystage.actors.worker.loops import TokenLoop
from polystage.actors.worker.message_queue import MessageQueue
from polystage.actors.worker.watchdog import Watchdog
from polystage.actors.worker.worker import Worker
from polystage.engine.data_parallel import agree, dummy_step
from polystage.engine.request import Output, Request
from polystage.models.registry import open_model
from polystage.models.weight_builder import ModelContext
from tests.support.engines import CPU, answers, kernels_of, load_once, make_engine, prompt, small_limits
from tests.support.plans import hosts, plan_on
from tests.support.processes import until
from tests.support.thread_ranks import coordinators, in_thread, results, thread_meshes, thread_runners


class Driver(MessageQueue):
    """Its inbox, and what is seen of its loop."""

    def __init__(self, runner, coordinator):
        super().__init__()
        self.asleep, self.said, self.steps, self.costs = False, [], [], []
        self.before_step, watchdog = lambda: None, Watchdog(15, 1)
        watchdog.expect = lambda cost, extra: self.costs.append(cost)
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


@pytest.fixture
def clock(monkeypatch):
    """The watchdogs'."""
    clock = SimpleNamespace(now=0.0)
    monkeypatch.setattr(watchdogs, "time", SimpleNamespace(monotonic=lambda: clock.now))
    return clock


def test_waiting_for_the_cores_is_no_hang_in_any_driver_but_a_stuck_step_is(tiny, tmp_path, clock):
    flags = {"data_parallel_size": 2, "enable_expert_parallel": True, "max_num_seqs": 2, "dtype": "float32"}
    plan, stage = plan_on(tiny("ernie-moe"), hosts(2), **flags), open_model(str(tiny("ernie-moe"))).main
    workers, inboxes, said, stuck, freed = [], [MessageQueue(), MessageQueue()], [], [], threading.Event()

    def tell(step):
        stuck.append(step)
        assert freed.wait(60)

    for rank, (mesh, coordinator) in enumerate(zip(thread_meshes(2), coordinators(2), strict=True)):
        model, builder = stage.build(ModelContext(CPU, torch.float32, kernels_of("cpu"), mesh))
        builder.load()
        assignment = Assignment(plan.origin, plan.main, rank, False, 15)
        workers.append(Worker(assignment, "", tmp_path, inboxes[rank], lambda *more: said.extend(more)))
        peers = SimpleNamespace(rank=rank, drives=True, coordinator=coordinator, broadcast=tell)
        in_thread(workers[-1]._work(stage, model, builder, peers, []))

    def queued():
        with (tmp_path / f"{plan.main.turns}.next").open() as file:
            try:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                return True

    (neighbour := CoreLock(tmp_path / plan.main.turns)).acquire()
    inboxes[1].put(Request("a", [1], 1))
    until(queued, "rank 0 to be woken and ask for the cores")
    clock.now += 10_000
    assert not stuck and [each.watchdog.overdue() for each in workers] == [None, None]
    neighbour.maybe_release(busy=False)
    until(lambda: len(stuck) == 2, "the step")
    clock.now += 200
    assert [each.watchdog.overdue() for each in workers] == [200, 200]
    freed.set()
    until(lambda: any(isinstance(each, Output) and each.finish for each in said), "the answer")


def test_a_drafter_that_catches_up_extends_every_groups_deadline_and_shortens_no_later_one(tiny, clock):
    model, limits, dog = load_once(tiny("ernie-moe"))[0], small_limits(), Watchdog(15, 1)
    step, catching_up = dummy_step(model, limits), dummy_step(model, limits)
    catching_up.tokens = np.zeros(2000)
    step.draft_passes = [catching_up]
    assert watchdogs.draft_cost(step) == 2000
    both = results([in_thread(agree, *each, model, limits) for each in zip(coordinators(2), [step, None], strict=True)])
    assert list(map(watchdogs.draft_cost, both)) == [2000, 2000]

    def overdue_after(seconds, *costs):
        dog.begin()
        dog.expect(*costs)
        clock.now += seconds
        return dog.overdue() or dog.end()

    assert not overdue_after(0.2, 2)
    assert not overdue_after(60, 1, 2000) and not overdue_after(0.2, 2, 2000)
    assert not overdue_after(60, 500) and overdue_after(400, 1) == 400
