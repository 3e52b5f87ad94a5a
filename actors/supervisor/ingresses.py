"""The supervisor's view of the ingress replicas: which are alive, and what each last reported."""

import time
from collections import Counter
from collections.abc import Iterable
from typing import Any

from polystage.actors.protocol.state import Counters, IngressInfo, IngressReport, Totals

REPORT_PERIOD = 2.0  # seconds, at the most
_SILENCE = REPORT_PERIOD + 3
_FORGOTTEN = 300.0  # seconds of silence, after which only its counters are kept


class Ingresses:
    def __init__(self) -> None:
        self.joined = 0  # how many there have been
        self._reports: dict[IngressInfo, IngressReport] = {}  # oldest ingress first
        self._heard: dict[IngressInfo, float] = {}
        self._retired: Counters = {}

    def add(self, ingress: IngressInfo, report: IngressReport) -> None:
        self._reports[ingress], self._heard[ingress] = report, time.time()

    def reset_heartbeats(self) -> None:
        """The supervisor has been away, so their silence says nothing."""
        latest = max(self._heard.values(), default=0)
        self._heard |= {ingress: time.time() for ingress, when in self._heard.items() if when > latest - _SILENCE}

    def forget_dead(self) -> None:
        for ingress in [ingress for ingress, when in self._heard.items() if when < time.time() - _FORGOTTEN]:
            self._retired = _sum([self._retired, self._reports.pop(ingress).counters])
            del self._heard[ingress]

    @property
    def live(self) -> dict[IngressInfo, IngressReport]:
        since = time.time() - _SILENCE
        return {ingress: report for ingress, report in self._reports.items() if self._heard[ingress] > since}

    @property
    def serving(self) -> list[IngressInfo]:
        """Those that Serve sends requests to. If there are none, those that are starting, or else leaving."""
        live = {ingress: each for ingress, each in self.live.items() if each.opened}
        staying = [ingress for ingress, each in live.items() if not each.leaving]
        return [each for each in staying if live[each].started] or staying or list(live)

    def count(self, field: str, key: str) -> int:
        return sum(getattr(report, field).get(key, 0) for report in self.live.values())

    def totals(self) -> Totals:
        live = self.live.values()
        waiting, backlog, in_flight = (_sum(getattr(each, field) for each in live) for field in Totals._fields[:3])
        counters = _sum([self._retired, *(each.counters for each in self._reports.values())])
        return Totals(waiting, backlog, in_flight, counters)


def _sum(parts: Iterable[dict[Any, Any]]) -> dict[Any, Any]:
    total: Counter[Any] = Counter()
    for part in parts:
        total.update(part)
    return dict(total)
