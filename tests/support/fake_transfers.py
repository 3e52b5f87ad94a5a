"""Ranks for ``fake_ray`` that keep to the protocol of ``KVTransfer``, without a cache to move."""

import asyncio
import time

from polystage.actors.protocol.messages import Abort, Load
from polystage.engine.request import KVEndpoint, Output
from tests.support import fake_ray

CHUNK = 50  # positions that a prefill engine computes in a step
SILENCE = 15  # seconds that a decode engine waits for a word
PREFILL_POISON = 555  # in a prompt, it kills a prefill rank and no other


class TransferringRank(fake_ray._Rank):
    """``held`` has its copies, or its requests that wait for theirs. ``received`` has all that it has been sent."""

    def __init__(self, *arguments):
        self.held, self.received, self.sent, self._heard = {}, [], {}, {}
        super().__init__(*arguments)
        self.status.kv_endpoint = KVEndpoint(self.name, 0, b"secret", 1)

    @property
    def role(self):
        return self.assignment.stage.role

    async def _until_changed(self, seconds):
        await (asyncio.sleep(0.1) if self.held else super()._until_changed(seconds))

    def _step(self):
        for message in self._inbox.take(0):
            self.received.append(message)
            if isinstance(message, Abort):
                self.held.pop(message.id, None)
                self.running.pop(message.id, None)
            else:
                (self.held if message.kv_transfer else self.running)[message.id] = message
        for request in list(self.held.values()):
            self._prefill(request) if self.role == "prefill" else self._pull(request)
        if self.alive:
            super()._step()
            self.status.load = Load(len(self.running), max(0, len(self.held) - 1))

    def _prefill(self, copy):
        key = copy.kv_transfer.key
        waiting = [each.kv_transfer for rank in self._cluster.ranks for each in rank.held.values()]
        if not any(each.key == key and each.source == self.status.kv_endpoint for each in waiting):
            return
        if {fake_ray.POISON, PREFILL_POISON} & set(copy.prompt):
            self.alive = False
        self.sent[key] = min(self.sent.get(key, 0) + CHUNK * self.alive, _positions(copy))
        if self.sent[key] == _positions(copy):
            self._sessions.deliver([Output(self.held.pop(copy.id).id, [], "stop")])

    def _pull(self, request):
        source = next(each for each in self._cluster.processes if each.name == request.kv_transfer.source.address)
        arrived = source.sent.get(request.kv_transfer.key, 0)
        if self._heard.get(request.id, (-1,))[0] != arrived:
            self._heard[request.id] = arrived, time.monotonic()
        silent = time.monotonic() - self._heard[request.id][1] > SILENCE
        if arrived == _positions(request) or silent or not source.alive:
            self.running[request.id] = self.held.pop(request.id)
            self._sessions.deliver([Output(request.id, [], transferred=arrived)] * (arrived == _positions(request)))


def _positions(request):
    return len(request.prompt) + len(request.answer) - 1
