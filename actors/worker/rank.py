"""The Ray actor that is one rank of a stage. Its calls only move messages; a thread of its own does the work."""

import contextlib
import dataclasses
import importlib
import os
import threading
import time
from typing import TYPE_CHECKING, Any

import ray
from ray.exceptions import RayError
from ray.util.placement_group import get_current_placement_group, remove_placement_group

from polystage.actors.protocol import wire
from polystage.actors.protocol.messages import (
    NAMESPACE,
    Abort,
    Failed,
    Load,
    Loaded,
    Lost,
    Progress,
    RankStatus,
    Rendezvous,
    StepLimit,
)
from polystage.actors.ray_env import internals, nodes
from polystage.actors.ray_env.gc_freeze import long_lived
from polystage.actors.worker.message_queue import MessageQueue
from polystage.actors.worker.preprocessor import Preprocessor
from polystage.actors.worker.sessions import Sessions
from polystage.engine.expert_load import ExpertLoad
from polystage.engine.request import WARM_UP, JobProgress, KVEndpoint, Output, Request
from polystage.platforms.cards import Card

if TYPE_CHECKING:
    from polystage.actors.worker.worker import Worker

MAX_CONCURRENCY = 80  # each ingress keeps a call waiting, and an update may double the ingresses
_UNSUPERVISED = 10  # seconds without a call from the supervisor, after which it looks for one


class Rank:
    """It is detached, so that it outlives any other process. The supervisor's calls may all be repeated.

    Torch is imported inside the calls, since those who only make the calls can do without it.
    """

    def __init__(self, name: str, supervisor: str) -> None:
        """Both are actor names."""
        self._inbox = MessageQueue()
        self._sessions = Sessions(self._inbox)
        self._preprocessor = Preprocessor(self._sessions.submit, self._emit)
        self._worker: Worker | None = None
        self._importing = threading.Lock()
        self._status, self._changed = RankStatus(pid=os.getpid()), threading.Condition()
        self._once: set[str] = set()  # the calls that have had their effect
        self._unsupervised = 0
        threading.Thread(target=self._keep_time, args=(name, supervisor), daemon=True).start()

    # The supervisor's calls.

    def preload(self, card: Card) -> None:
        """Do the part of starting that needs no card."""
        with self._importing, long_lived():
            importlib.import_module("polystage.actors.worker.worker").preload(card)

    def start(self, assignment: bytes) -> None:
        with self._importing, long_lived():
            from polystage.actors.worker.worker import Worker

            if self._worker is None:
                address, folder = ray.util.get_node_ip_address(), nodes.session_folder()
                self._worker = Worker(wire.decode(assignment), address, folder, self._inbox, self._emit)
                self._update(state="loading")
                threading.Thread(target=self._worker.run, name="engine", daemon=True).start()

    def join(self, rendezvous: Rendezvous) -> None:
        self._put_once("join", rendezvous)

    def warm_up(self, tokens: int) -> None:
        self._put_once("warm_up", Request(WARM_UP, [0], tokens))

    def limit_steps(self, rows: int) -> None:
        self._inbox.put(StepLimit(rows))

    def status(self, seen: int = -1, wait: float = 0) -> RankStatus:
        """As soon as its serial is not ``seen``, or after so many seconds. This is the heartbeat."""
        self._unsupervised = 0
        with self._changed:
            self._changed.wait_for(lambda: self._status.serial != seen, wait)
        if self._worker and not self._status.failed and (seconds := self._worker.watchdog.overdue()):
            cause = f"A step has not finished in {seconds:.0f} s, so this rank or one of its peers is stuck."
            self._update(failed=Failed(cause, "If steps really take so long, raise --hang-timeout."))
        return dataclasses.replace(self._status, memory=self._worker.used_memory() if self._worker else 0)

    def expert_load(self) -> ExpertLoad | None:
        return self._worker.balancer.report() if self._worker and self._worker.balancer else None

    # An ingress's calls, which only a driver gets.

    def connect(self, session: str) -> None:
        self._sessions.open(session)

    def disconnect(self, session: str) -> None:
        self._sessions.close(session)

    def send(self, encoded: list[bytes]) -> None:
        messages = list(map(wire.decode, encoded))
        self._preprocessor.abort(each.id for each in messages if isinstance(each, Abort))
        self._sessions.submit(*messages)

    def send_with_payloads(self, request_id: str, data: bytes, payloads: list[Any]) -> None:
        self._preprocessor.add(request_id, data, payloads)

    def receive(self, session: str, wait: float) -> bytes:
        """The engine's load and all that the session has been sent since its last call, as soon as there is any."""
        messages = self._sessions.receive(session, wait)
        return wire.encode([self._status.load, *messages])

    @ray.method(num_returns=2)
    def collect(self, job_id: str) -> tuple[bool, bytes | None]:
        """The caller waits for the first value and owns the second, which so outlives this rank and never moves."""
        result = self._sessions.collect(job_id)
        return result is not None, result

    def transcripts(self, keys: list[str]) -> bytes:
        return wire.encode(self._sessions.transcripts(keys))

    def _emit(self, *messages: Any) -> None:
        """From the engine's thread."""
        for_clients = []
        for message in messages:
            match message:
                case Load():
                    self._status.load = message
                case Output(id=name) if name == WARM_UP:
                    if message.error:
                        self._update(failed=Failed(message.error, raised=True))
                    elif message.finish:
                        self._update(warmed_up=True)
                case Progress():
                    self._update(progress=message)
                case Rendezvous():
                    self._update(rendezvous=message)
                case KVEndpoint():
                    self._update(kv_endpoint=message)
                case Loaded():
                    self._update(state="ready", progress=None, loaded=message)
                case Failed():
                    self._update(failed=message)
                case _:
                    for_clients.append(message)
        # A restart would undo a job's steps, so those do not count.
        if not self._status.served and any(not isinstance(each, JobProgress | Lost) for each in for_clients):
            self._update(served=True)
        if for_clients:
            self._sessions.deliver(for_clients)

    def _update(self, **changes: Any) -> None:
        with self._changed:
            vars(self._status).update(changes, serial=self._status.serial + 1)
            self._changed.notify_all()

    def _put_once(self, call: str, message: Any) -> None:
        with self._changed:
            if call not in self._once:
                self._once.add(call)
                self._inbox.put(message)

    def _keep_time(self, name: str, supervisor: str) -> None:
        """Nothing else would end a rank whose supervisor has gone for good, or one that a kill did not reach."""
        placement = get_current_placement_group()
        while True:
            time.sleep(1)
            self._sessions.tick()
            self._unsupervised += 1
            if self._unsupervised % _UNSUPERVISED == 0:
                with contextlib.suppress(RayError):  # the head is away
                    named = ray.util.list_named_actors(all_namespaces=True)
                    alive = {each["name"] for each in named if each["namespace"] == NAMESPACE}
                    if supervisor not in alive and placement:
                        internals.kv_delete(supervisor)
                        remove_placement_group(placement)
                    if not {name, supervisor} <= alive:
                        os._exit(1)


RankActor: Any = ray.remote(Rank)
