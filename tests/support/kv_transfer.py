"""Prefill and decode engines as threads, with real loops and sockets, and a faulty network to put between them."""

import contextlib
import gc
import queue
import socket
import threading
import time
from collections import defaultdict
from dataclasses import replace

import torch

from polystage.actors.protocol import wire
from polystage.actors.protocol.messages import Abort
from polystage.actors.worker.core_lock import CoreLock
from polystage.actors.worker.kv_connector.consumer import Consumer
from polystage.actors.worker.kv_connector.producer import Producer
from polystage.actors.worker.kv_connector.rank import TransferRank
from polystage.actors.worker.loops import TokenLoop
from polystage.actors.worker.message_queue import MessageQueue
from polystage.actors.worker.watchdog import Watchdog
from polystage.engine.request import KVTransfer, Output
from polystage.engine.token_engine import follow_driver
from polystage.models.registry import open_model
from polystage.platforms.ports import listen
from tests.support.engines import drain, load_once, make_engine, small_limits
from tests.support.thread_ranks import coordinators, in_thread, results, thread_runners

LOOPBACK = "127.0.0.1"


def until(condition):
    deadline = time.monotonic() + 100
    while not (found := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.002)
    return found


class _Stopped(Exception):
    pass


class Engine:
    """One attention group's ranks. ``run`` is its driver's loop, for whichever thread may use the runner."""

    def __init__(self, kind, runners, limits, coordinator=None, **options):
        self.ranks = [TransferRank(runner, limits, LOOPBACK, **options) for runner in runners]
        self.runners, self.inbox, self.outputs = runners, MessageQueue(), defaultdict(list)
        self._queues, self._stopping, self.load = [queue.SimpleQueue() for _ in runners[1:]], False, None
        self.threads = [
            in_thread(follow_driver, runner, rank.follow(map(wire.decode, iter(commands.get, b""))))
            for runner, rank, commands in zip(runners[1:], self.ranks[1:], self._queues, strict=True)
        ]
        threshold = gc.get_threshold()
        self._loop = TokenLoop(Watchdog(60, 1), runners[0], limits, 0, self._tell, coordinator)
        gc.set_threshold(*threshold)
        self.scheduler = self._loop.engine.scheduler
        self.connector = kind(self._loop.engine, self.ranks[0], len(runners), self._tell, self.inbox.put)
        self._loop.connector, self.endpoint, self.counts = (
            self.connector,
            self.connector.endpoint,
            self.connector.counts,
        )

    def run(self, done=lambda: False):
        def emit(load, *messages):
            if not isinstance(load, Output):
                self.load = load
            for each in (load, *messages):
                if isinstance(each, Output):
                    self.outputs[each.id].append(each)
            if self._stopping or done():
                raise _Stopped

        with contextlib.suppress(_Stopped):
            self._loop.run(self.inbox, emit, CoreLock(None), lambda error: False)

    def start(self):
        self.threads.insert(0, in_thread(self.run))
        return self

    def finished(self, name):
        return any(each.finish for each in self.outputs[name])

    def until(self, condition):
        """Raises what any of its ranks has."""

        def met():
            results([each for each in self.threads if each.done()])
            return condition()

        return until(met)

    def answer(self, name):
        self.until(lambda: self.finished(name))
        assert not self.outputs[name][-1].error
        return [token for each in self.outputs[name] for token in each.tokens]

    def wait_empty(self):
        """Until it holds no request, no block and nothing in host memory."""
        self.until(lambda: not len(self.scheduler) and not any(rank.receiver.nbytes for rank in self.ranks))
        self.until(lambda: all(pool.available == pool.size for pool in self.scheduler.cache.pools))

    def stop(self):
        self._stopping = True
        self.inbox.put(*map(Abort, list(self.scheduler._by_id)))
        results(self.threads[: len(self.threads) - len(self._queues)])

    def close(self):
        for commands in self._queues:
            commands.put(b"")
        for rank in self.ranks:
            rank.close()
        results(self.threads)

    def _tell(self, command):
        for commands in self._queues:
            commands.put(wire.encode(command))


@contextlib.contextmanager
def replica(kind, model, data=1, tensor=1, bounds=None, network=(), **limits):
    """Its engines. ``model`` is a folder or a stage, and ``network`` has options of ``TransferRank``."""
    stage = model if hasattr(model, "build") else open_model(str(model)).stages["language"]
    limits = small_limits(**{"steps_in_flight": len(bounds) - 1 if bounds else 1, "max_model_len": 256} | limits)
    runners = thread_runners(stage, limits, data, tensor, bounds or (0, len(stage.layer_kinds)))
    poison(*runners)
    engines = []
    for group, coordinator in enumerate(coordinators(data)):
        mine = [runner for runner in runners if runner.ctx.mesh.data.rank == group]
        engines.append(Engine(kind, mine, limits, coordinator if data > 1 else None, **dict(network)).start())
    try:
        yield engines
    finally:
        for engine in engines:
            engine.stop()
        for engine in engines:
            engine.close()


@contextlib.contextmanager
def pair(model, prefill=(), decode=(), **both):
    with (
        replica(Producer, model, **both | dict(prefill)) as [one],
        replica(Consumer, model, **both | dict(decode)) as [other],
    ):
        yield one, other


def legs(request, source):
    """What an ingress sends to the prefill engine and to the decode engine."""
    return [replace(request, kv_transfer=KVTransfer(f"key of {request.id}", each)) for each in (None, source)]


def submit(prefill, decode, *requests, source=None):
    for request in requests:
        for engine, leg in zip((prefill, decode), legs(request, source or prefill.endpoint), strict=True):
            engine.inbox.put(wire.decode(wire.encode(leg)))


def disaggregated(prefill, decode, *requests, source=None):
    submit(prefill, decode, *requests, source=source)
    answers = [decode.answer(request.id) for request in requests]
    prefill.inbox.put(*(Abort(request.id) for request in requests))
    return answers


def alone(folder, *requests, **limits):
    """The tokens and the logprobs that one engine gives."""
    outputs = drain(make_engine(load_once(folder), **{"max_model_len": 256} | limits), *requests)
    return joined(outputs, requests, "tokens"), joined(outputs, requests, "logprobs")


def joined(outputs, requests, name):
    return [[value for each in outputs[request.id] for value in getattr(each, name)] for request in requests]


def poison(*runners):
    """So that whatever is read without having been written shows."""
    for state in (state for runner in runners for state in runner.cache.states):
        for each in [state] if torch.is_tensor(state) else getattr(state, "tensors", None) or vars(state).values():
            if torch.is_tensor(each):
                each.fill_(torch.nan if each.is_floating_point() else 126)


def transfer_threads():
    return sum(thread.name == "kv-transfer" for thread in threading.enumerate())


class Network:
    """Relays to the test's own endpoints. Once callers have sent ``offset`` bytes in all, one connection has a fault.

    That is "cut", "flip" for a bit, or "stall" until ``mend``.
    """

    def __init__(self):
        self._lock, self._listeners, self._mended = threading.Lock(), [], threading.Event()
        self.arm(None, 0)

    def __enter__(self):
        return self

    def __exit__(self, *error):
        self.mend()
        for listener in self._listeners:
            listener.shutdown(socket.SHUT_RDWR)

    def arm(self, fault, offset):
        self.mend()
        with self._lock:
            self._fault, self._offset, self.carried = fault, offset, 0
            self.struck, self._mended = False, threading.Event()

    def mend(self):
        self._mended.set()

    def before(self, endpoint):
        self._listeners.append(listener := listen(LOOPBACK))
        in_thread(self._accept, listener, (endpoint.address, endpoint.port))
        return replace(endpoint, port=listener.getsockname()[1])

    def carry_frames_to(self, engine):
        members = [replace(rank.member, endpoint=self.before(rank.member.endpoint)) for rank in engine.ranks]
        engine.connector._encoded_members = wire.encode(members)

    def _accept(self, listener, target):
        with listener:
            while True:
                in_thread(self._relay, listener.accept()[0], target)

    def _relay(self, caller, target):
        with caller, socket.create_connection(target) as called:
            for each in (caller, called):
                each.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            back = in_thread(self._copy, called, caller, lambda data: [data])
            self._copy(caller, called, self._damaged)
            back.result()

    def _copy(self, source, target, change):
        with contextlib.suppress(OSError):
            while data := source.recv(1 << 16):
                for piece in change(data):
                    target.sendall(piece)
        for each in (source, target):
            with contextlib.suppress(OSError):
                each.shutdown(socket.SHUT_RDWR)

    def _damaged(self, data):
        with self._lock:
            at, fault, mended = self._offset - self.carried, self._fault, self._mended
            self.carried += len(data)
        if not fault or not 0 <= at < len(data):
            yield data
            return
        yield data[:at]
        self.struck = True
        if fault == "cut":
            raise ConnectionError
        if fault == "stall":
            mended.wait()
        yield bytes([data[at] ^ 0x10 * (fault == "flip")]) + data[at + 1 :]
