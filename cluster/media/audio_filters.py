"""Changing the speed and the sample rate of sound as it is made."""

import math
from fractions import Fraction

import av
import av.filter
import numpy as np

from polystage.cluster.core.errors import InvalidRequest
from polystage.models.codec import Samples

SLOWEST, FASTEST = 0.25, 4.0
_BLOCK = 256  # the filters are fed so many samples at a time, however they arrive
_TAIL = 0.5  # seconds of silence that push the last samples through them


class Retimer:
    """Plays sound ``speed`` times as fast at the same pitch, and resamples it from ``rate`` to ``output_rate``.

    The result does not depend on how the input is divided among calls, and its length is the exact ratio, rounded.
    """

    def __init__(self, rate: int, speed: float = 1, output_rate: int | None = None) -> None:
        if not SLOWEST <= speed <= FASTEST:
            raise InvalidRequest(f"speed is {speed:g}. Give a number from {SLOWEST:g} to {FASTEST:g}.", "speed")
        output_rate = output_rate or rate
        self._rate, self._ratio = rate, output_rate / rate / speed
        self._waiting, self._ready = np.zeros(0, np.float32), np.zeros(0, np.float32)
        self._received = self._fed = self._sent = 0
        # One pass slows by at most half, and skips input if it more than doubles the speed.
        tempos = [] if speed == 1 else [speed] if 0.5 <= speed <= 2 else [math.sqrt(speed)] * 2
        filters = [("atempo", repr(each)) for each in tempos] + [("aresample", str(output_rate))] * (
            output_rate != rate
        )
        self._graph = _graph(rate, filters) if filters else None

    def add(self, samples: Samples) -> Samples:
        self._received += len(samples)
        self._feed(samples)
        return self._take(int(self._received * self._ratio))

    def close(self) -> Samples:
        total = round(self._received * self._ratio)
        while self._sent + len(self._ready) < total:
            self._feed(np.zeros(int(_TAIL * self._rate), np.float32))
        return self._take(total)

    def _feed(self, samples: Samples) -> None:
        waiting, made = np.concatenate([self._waiting, samples], dtype=np.float32), [self._ready]
        if self._graph is None:
            self._ready = np.concatenate([self._ready, waiting])
            return
        whole = len(waiting) // _BLOCK * _BLOCK
        for block in waiting[:whole].reshape(-1, 1, _BLOCK):
            frame = av.AudioFrame.from_ndarray(block, "flt", "mono")
            frame.sample_rate, frame.time_base, frame.pts = self._rate, Fraction(1, self._rate), self._fed
            self._fed += _BLOCK
            self._graph.push(frame)
            while True:
                try:
                    made.append(self._graph.pull().to_ndarray()[0].astype(np.float32, copy=False))
                except BlockingIOError:
                    break
        self._waiting, self._ready = waiting[whole:], np.concatenate(made)

    def _take(self, total: int) -> Samples:
        """What is ready, as long as no more than ``total`` samples have then been given out."""
        out, self._ready = np.split(self._ready, [total - self._sent])
        self._sent += len(out)
        return out


def _graph(rate: int, filters: list[tuple[str, str]]) -> av.filter.Graph:
    graph = av.filter.Graph()
    first = graph.add("abuffer", f"sample_rate={rate}:sample_fmt=flt:channel_layout=mono:time_base=1/{rate}")
    rest = [graph.add(name, arguments) for name, arguments in [*filters, ("aformat", "sample_fmts=flt")]]
    graph.link_nodes(first, *rest, graph.add("abuffersink")).configure()
    return graph
