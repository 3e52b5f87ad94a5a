"""The tokens of recent streamed answers, so that another ingress can continue the very same answer."""

from array import array
from collections import OrderedDict
from dataclasses import dataclass

from polystage.actors.protocol.messages import Transcript
from polystage.engine.request import Output, Request

RETENTION = 120.0  # seconds after a request has ended
_MOST_TOKENS = 1 << 23  # of requests that have ended: 32 MiB
_OVERHEAD = 128  # tokens' worth, for each of them


@dataclass
class _Record:
    key: str
    tokens: "array[int]"
    cached: int = 0


class Transcripts:
    def __init__(self) -> None:
        self._by_key: dict[str, _Record] = {}
        self._running: dict[str, _Record] = {}  # by request id
        self._ended: OrderedDict[str, tuple[_Record, float]] = OrderedDict()  # the same, oldest first
        self._size = 0  # of those

    def begin(self, request: Request) -> None:
        """A later request with the same key takes the place of an earlier one."""
        if key := request.transcript:
            earlier = self._by_key.get(key)
            record = _Record(key, array("i", request.answer), earlier.cached if earlier else 0)
            self._by_key[key] = self._running[request.id] = record

    def add(self, output: Output) -> None:
        if record := self._running.get(output.id):
            record.cached = record.cached if record.tokens else output.cached
            record.tokens.extend(output.tokens)

    def end(self, request_id: str, now: float) -> None:
        if record := self._running.pop(request_id, None):
            self._ended[request_id] = record, now
            self._size += len(record.tokens) + _OVERHEAD
            self.expire(now)

    def expire(self, now: float) -> None:
        while self._ended and (self._size > _MOST_TOKENS or next(iter(self._ended.values()))[1] + RETENTION < now):
            record, _ = self._ended.popitem(last=False)[1]
            self._size -= len(record.tokens) + _OVERHEAD
            if self._by_key.get(record.key) is record:
                del self._by_key[record.key]

    def get(self, key: str) -> Transcript | None:
        record = self._by_key.get(key)
        return Transcript(record.tokens.tolist(), record.cached) if record else None
