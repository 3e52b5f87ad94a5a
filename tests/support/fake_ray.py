"""Ray's cards and actors in the test's own process, on a clock that skips every wait.

The supervisor, the planner, the ingresses' clients and the ranks' sessions are the real ones.
"""

import asyncio
import contextvars
import copy
import dataclasses
import itertools
import selectors
import time
import uuid
from types import SimpleNamespace

import pytest
import ray
from ray.exceptions import RayActorError

from polystage.actors.protocol import wire
from polystage.actors.protocol.messages import NAMESPACE, Abort, Failed, Load, Loaded, RankStatus, Rendezvous
from polystage.actors.protocol.state import driver_ranks
from polystage.actors.ray_env import internals, nodes
from polystage.actors.supervisor import node_monitor, placer, planning, reservation, resources
from polystage.actors.supervisor.actor import Lifetime, Supervisor
from polystage.actors.worker.message_queue import MessageQueue
from polystage.actors.worker.sessions import Sessions
from polystage.cluster.client.journal import TokenEntry
from polystage.cluster.frontend import served_model
from polystage.cluster.frontend.frontend import Frontend
from polystage.engine.request import Output, Request
from polystage.models.registry import open_model
from polystage.placement.fleet import NODE_LABEL
from polystage.placement.update import version_of

_STEP = 0.1  # seconds a token
LOAD_TIME = 2.0
POISON = 666  # in a prompt, it kills the rank
_process = contextvars.ContextVar("process", default=None)  # whose task this is


class _Handle:
    """Its calls run as tasks of the actor's own process."""

    def __init__(self, call):
        self._call = call

    def __getattr__(self, name):
        if name.startswith("__"):
            raise AttributeError(name)
        return SimpleNamespace(remote=lambda *given: _as(None, self._call(name, *given)))

    def __deepcopy__(self, _):
        return self


def _as(process, work):
    context = contextvars.copy_context()
    context.run(_process.set, process)
    task = context.run(asyncio.ensure_future, work)
    task.add_done_callback(lambda done: done.cancelled() or done.exception())  # as with Ray, nobody need ask
    return task


class _Rank:
    """Each token of an answer is its own index."""

    def __init__(self, cluster, name, group, card):
        self.name, self.group, self.card = name, group, card
        self.alive, self.frozen, self.assignment, self.rows = True, False, None, None
        self.handle, self.running, self.status = _Handle(self._call), {}, RankStatus(pid=id(self))
        self._cluster, self._inbox = cluster, MessageQueue()
        self._sessions, self._serving_from = Sessions(self._inbox), float("inf")

    def __setattr__(self, name, value):
        super().__setattr__(name, value)
        self._wake()

    def _wake(self):
        for waiter in vars(self).pop("_waiters", ()):
            waiter.done() or waiter.set_result(None)

    async def _until_changed(self, seconds):
        vars(self).setdefault("_waiters", []).append(waiter := asyncio.Future())
        await asyncio.wait([waiter], timeout=max(seconds, 1e-3))

    def fail(self, failed):
        self._update(failed=failed)

    def _update(self, **changes):
        self.status = dataclasses.replace(self.status, **changes, serial=self.status.serial + 1)

    async def _call(self, name, *given):
        await self._wait(lambda: True, 0)
        result = await getattr(self, f"_{name}")(*given)
        if name in ("send", "disconnect"):
            self._wake()
        return result

    async def _wait(self, condition, seconds):
        deadline = time.monotonic() + seconds
        while self.alive and (self.frozen or (not (value := condition()) and time.monotonic() < deadline)):
            await self._until_changed(deadline - time.monotonic() if not self.frozen else 60)
        if not self.alive:
            raise RayActorError
        return value

    async def _preload(self, card):
        pass

    async def _start(self, data):
        if self.assignment is None:
            self.assignment = wire.decode(data)
            self.rows = self.assignment.stage.limits.max_num_batched_tokens
            self._cluster.starts.append((time.monotonic(), self.card))
            self._update(state="loading", rendezvous=Rendezvous("", 0, 0, b""))
            _as(None, self._work())

    async def _join(self, rendezvous):
        pass

    async def _warm_up(self, tokens):
        self._update(warmed_up=True)
        self._serving_from = time.monotonic() + _STEP

    async def _limit_steps(self, rows):
        self.rows = rows

    async def _status(self, seen=-1, wait=0):
        await self._wait(lambda: self.status.serial != seen, wait)
        return copy.deepcopy(self.status)

    async def _connect(self, session):
        self._sessions.open(session)

    async def _disconnect(self, session):
        self._sessions.close(session)

    async def _send(self, encoded):
        self._sessions.submit(*map(wire.decode, encoded))

    async def _receive(self, session, wait):
        messages = await self._wait(lambda: self._sessions.receive(session, 0), wait)
        return wire.encode([self.status.load, *messages])

    async def _transcripts(self, keys):
        return wire.encode(self._sessions.transcripts(keys))

    async def _work(self):
        await asyncio.sleep(LOAD_TIME + self.assignment.rank / 100)
        outcome = self._cluster.loading(self) or Loaded([], "the first weights")
        self._update(**{"failed": outcome} if isinstance(outcome, Failed) else {"loaded": outcome, "state": "ready"})
        second = 0
        while self.alive and self.assignment.rank in driver_ranks(self.assignment.stage):
            await (asyncio.sleep(_STEP) if self.running else self._until_changed(1))
            if self.alive and not any(each.frozen for each in self._cluster.ranks if each.group is self.group):
                self._step()
                if second != (second := int(time.monotonic())):
                    self._sessions.tick()

    def _step(self):
        for message in self._inbox.take(0):
            if isinstance(message, Abort):
                self.running.pop(message.id, None)
            else:
                assert len(message.prompt) + message.max_tokens <= self.assignment.stage.limits.max_model_len
                self.running[message.id] = message
        if self.rows > self._cluster.most_rows and time.monotonic() > self._serving_from and not self.status.failed:
            self.fail(Failed("out of memory", severity="memory", raised=True))
        if any(POISON in each.prompt for each in self.running.values()):
            self.alive = False
            return
        outputs = []
        for request in list(self.running.values()):
            request.answer.append(len(request.answer))
            finish = "length" if len(request.answer) == request.max_tokens else None
            outputs.append(Output(request.id, request.answer[-1:], finish))
            if finish:
                del self.running[request.id]
        self.status.load = Load(running=len(self.running))
        if outputs and not self.status.served:
            self._update(served=True)
        self._sessions.deliver(outputs)
        self._wake()


class _Group:
    """A placement group. A checkpoint keeps only its id."""

    def __init__(self, name):
        self.name, self.id, self.cards = name, ray.PlacementGroupID.from_random(), None

    def __reduce__(self):
        return _find_group, (self.id.hex(),)

    async def ready(self):
        while len(self.cluster.free) < self.count:
            await asyncio.sleep(1)
        self.cards = self.cluster.free[: self.count][::-1]  # bundles get their cards in no promised order


_groups = {}


def _find_group(key):
    return _groups[key]


class _Handler:
    """Stands in for a task's handler, which would take seconds to open."""

    has_jobs = False

    def __init__(self, pipeline):
        self.pipeline = pipeline

    async def warm_up(self, question):
        entry = await generate(self.pipeline, 2)
        if entry.error:
            raise entry.error
        return "an answer"

    async def run_jobs(self):
        pass


class FakeRay:
    """One node. As Ray does, it gives the first cards that are free, and keeps a request that must wait."""

    def __init__(self, cards):
        self.cards = [str(each) for each in range(cards)]
        self.foreign = set()  # the cards that another job holds
        self.groups = []  # the placement groups that have not been removed
        self.starts = []  # when and on which card each rank began to load
        self.loading = lambda rank: None  # gives what it says instead, for a load that is not to go well
        self.open_handler = _Handler
        self.most_rows = float("inf")  # a rank that is allowed larger steps runs out of memory once it is ready
        self.node_answers = True
        self.supervisor = _Handle(self._call_supervisor)
        self.processes = []  # ranks and spares
        self._actor, self._store, self._tasks = None, {}, {}

    @property
    def free(self):
        taken = self.foreign.union(*(group.cards or () for group in self.groups))
        return [card for card in self.cards if card not in taken]

    @property
    def ranks(self):
        return [rank for rank in self.processes if rank.alive and rank.assignment]

    @property
    def deployment(self):
        """What the supervisor knows."""
        return self._actor._deployment

    async def launch(self, *plans):
        """As a launcher does."""
        await self.start_supervisor()
        await self.supervisor.launch.remote("first", [version_of(each, open_model(*each.origin)) for each in plans])

    async def start_supervisor(self):
        async def start():
            self._actor = Supervisor("supervisor:test", Lifetime(), "")

        await _as("supervisor", start())

    def kill_supervisor(self):
        self._actor = None
        self.kill("supervisor")

    async def ingress(self, name="ingress"):
        frontend = await _as(name, Frontend.join(self.supervisor, lambda task, handler: "/"))
        frontend.start()
        return frontend

    def within(self, process, work):
        return _as(process, work)

    def kill(self, process):
        """All of its tasks stop."""
        for task in [task for task, owner in self._tasks.items() if owner == process]:
            task.cancel()

    def run_with_two_ingresses(self, plan, script):
        """Runs ``script(self, first, second)`` once they both serve the plan."""

        async def launched():
            await self.launch(plan)
            await script(self, *await ready(await self.ingress("first"), await self.ingress("second")))

        self.run(launched())

    def run(self, work):
        """The result of a coroutine."""
        now, wall = [time.monotonic()], time.time() - time.monotonic()

        class Skipping(selectors.DefaultSelector):
            def select(self, timeout=None):
                assert timeout is not None, "everything waits for ever"
                now[0] += timeout
                return super().select(0)

        class Loop(asyncio.SelectorEventLoop):
            def run_in_executor(self, _, function, *arguments):
                return self.create_task(inline(function, *arguments))

        async def inline(function, *arguments):
            await asyncio.sleep(0)
            return function(*arguments)

        def create_task(loop, work, **options):
            self._tasks[task := asyncio.Task(work, loop=loop, **options)] = _process.get()
            task.add_done_callback(self._tasks.pop)
            return task

        loop, errors = Loop(Skipping()), []
        loop.set_task_factory(create_task)
        loop.set_exception_handler(lambda _, context: errors.append(context))
        context = SimpleNamespace(get_node_id=lambda: "id", get_actor_id=lambda: "id", current_actor=self.supervisor)
        with pytest.MonkeyPatch.context() as patch:
            for owner, replacements in {
                time: {"monotonic": lambda: now[0], "time": lambda: wall + now[0]},
                nodes: {"alive": self._nodes},
                node_monitor: {"ping": self._ping},
                planning: {
                    "in_task": lambda where, variables, function, *given: inline(function, *copy.deepcopy(given))
                },
                reservation: {"placement_group": self._request, "_cards": self._identify},
                resources: {"RankActor": SimpleNamespace(options=self._spawner), "PlacementGroup": self._group},
                internals: {"kv_get": self._store.get, "kv_put": self._store.__setitem__, "kv_delete": self._store.pop},
                served_model: {"open_handler": lambda pipeline: self.open_handler(pipeline)},
                ray: {"kill": self._kill, "get_actor": self._actor_named, "get_runtime_context": lambda: context},
                ray.util: {"list_named_actors": self._named},
            }.items():
                for name, replacement in replacements.items():
                    patch.setattr(owner, name, replacement)
            for module in (reservation, placer, resources):
                patch.setattr(module, "remove_placement_group", self._remove)
            patch.setattr(resources, "placement_group_table", self._table)
            patch.setattr("os._exit", lambda _: errors.append("the supervisor met an error"))
            try:
                return loop.run_until_complete(work)
            finally:
                for task in (left := asyncio.all_tasks(loop)):
                    task.cancel()
                loop.run_until_complete(asyncio.wait([*left, loop.create_task(asyncio.sleep(0))]))
                loop.close()
                assert not errors, errors

    async def _call_supervisor(self, name, *given):
        """As Ray does, it repeats a call that a restart has interrupted."""
        while True:
            await eventually(lambda: self._actor)
            call = _as("supervisor", getattr(self._actor, name)(*copy.deepcopy(given)))
            await asyncio.wait([call])
            if not call.cancelled():
                return call.result()

    def _nodes(self):
        offered, available = {"CPU": 1, "NPU": len(self.cards)}, {"CPU": 1, "NPU": len(self.free)}
        return [nodes.RayNode("id", "node-0", "127.0.0.1", {NODE_LABEL: "0"}, offered, available)]

    async def _ping(self, node):
        await eventually(lambda: self.node_answers)

    def _request(self, bundles, name="", **_):
        group = _Group(name)
        group.cluster, group.count = self, sum("NPU" in bundle for bundle in bundles)
        self.groups.append(_groups.setdefault(group.id.hex(), group))
        return group

    def _group(self, key):
        return _groups[key.hex()]

    def _table(self):
        return {group.id.hex(): {"name": group.name, "state": "CREATED"} for group in self.groups}

    def _remove(self, group):
        self.groups = [each for each in self.groups if each is not group]
        for rank in self.processes:
            rank.alive &= rank.group is not group

    async def _identify(self, bundles, resource):
        await asyncio.sleep(0.5)
        return [group.cards[bundle] if resource else "0" for group, bundle in bundles]

    def _spawner(self, name, scheduling_strategy, **_):
        group, bundle = scheduling_strategy.placement_group, scheduling_strategy.placement_group_bundle_index
        self.processes.append(rank := _Rank(self, name, group, group.cards[bundle] if group.cards else "0"))
        rank.alive = group in self.groups
        return SimpleNamespace(remote=lambda *_: rank.handle)

    def _named(self, all_namespaces):
        return [{"name": each.name, "namespace": NAMESPACE} for each in self.processes if each.alive]

    def _actor_named(self, name, namespace):
        if found := [each.handle for each in self.processes if each.alive and each.name == name]:
            return found[0]
        raise ValueError(name)

    def _kill(self, handle):
        for rank in self.processes:
            rank.alive &= rank.handle is not handle


async def generate(pipeline, tokens=50, prompt=(1,), **fields):
    """The journal's entry for one request, once it has ended."""
    with pipeline.main.submit(TokenEntry(Request(uuid.uuid4().hex, list(prompt), tokens, **fields))) as entry:
        entry.times = [time.monotonic()]
        while not entry.finish:
            await entry.after(len(entry.request.answer))
            entry.times.append(time.monotonic())
    entry.pause = max((later - earlier for earlier, later in itertools.pairwise(entry.times)), default=0)
    return entry


async def ready(*ingresses):
    """Once the launch is over, and each knows of all."""
    states = lambda: (each.deployment.state for each in ingresses)  # noqa: E731
    await eventually(lambda: all(each.launched and len(each.ingresses) == len(ingresses) for each in states()))
    return ingresses


async def under_way(work, cluster, count=1):
    """A task for this request, once the ranks have given tokens to so many."""
    task = asyncio.ensure_future(work)
    await eventually(
        lambda: sum(len(each.answer) > 2 for rank in cluster.ranks for each in rank.running.values()) >= count
    )
    return task


async def eventually(condition, within=3600):
    """The condition's value, once it is true."""
    deadline = time.monotonic() + within
    while not (value := condition()):
        assert time.monotonic() < deadline, "it never came to pass"
        await asyncio.sleep(0.05)
    return value
