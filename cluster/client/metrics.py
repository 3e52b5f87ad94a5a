"""The counters and histograms that an ingress keeps. A name that begins with ``vllm:`` means what it does there."""

import time
from collections.abc import Iterable
from types import SimpleNamespace
from typing import Any

from prometheus_client import CollectorRegistry, Counter, Histogram, generate_latest
from prometheus_client.core import Metric

from polystage.actors.protocol.state import Counters
from polystage.cluster.client.journal import JournalEntry, TokenEntry
from polystage.placement.plan import StagePlan

_STEPS = (1, 1.5, 2, 3, 5, 7.5)
_SECONDS = [round(step * 10.0**power, 6) for power in range(-3, 4) for step in _STEPS]
_TOKENS = [step * 10**power for power in range(6) for step in (1, 2, 5)]
MODEL = ("model_name",)
STAGE = (*MODEL, "stage")
FINISHED, RESUMED = "polystage_stage_finished", "polystage_stage_resumed_requests"


class Metrics:
    def __init__(self) -> None:
        self._registry = CollectorRegistry()
        counter, histogram = self._counter, self._histogram
        self.responses = counter("polystage_http_responses", "Replies over HTTP.", ("route", "status"))
        self._finished = counter(FINISHED, "Requests and jobs that a stage has completed.", STAGE)
        self._resumed = counter(RESUMED, "Requests that a failed or replaced replica left to be resumed.", STAGE)
        self._latency = histogram("polystage_stage_latency_seconds", "From entering a stage to leaving it.", STAGE)
        self._successes = counter("vllm:request_success", "Finished requests.", (*MODEL, "finished_reason"))
        self._prompt = counter("vllm:prompt_tokens", "Tokens of prompts.")
        self._generated = counter("vllm:generation_tokens", "Tokens of answers.")
        self._queries = counter("vllm:prefix_cache_queries", "Prompt tokens that were looked up in the cache.")
        self._hits = counter("vllm:prefix_cache_hits", "Prompt tokens that were found there.")
        self._first = histogram("vllm:time_to_first_token_seconds", "From a request's arrival to its first token.")
        self._gap = histogram("vllm:inter_token_latency_seconds", "Between two tokens.")
        self._pace = histogram("vllm:request_time_per_output_token_seconds", "A request's mean time between tokens.")
        self._decode = histogram("vllm:request_decode_time_seconds", "From a request's first token to its last.")
        self._whole = histogram("vllm:e2e_request_latency_seconds", "From a request's arrival to its last token.")
        self._prompts = histogram("vllm:request_prompt_tokens", "A request's prompt.", buckets=_TOKENS)
        self._answers = histogram("vllm:request_generation_tokens", "A request's answer.", buckets=_TOKENS)

    def counters(self) -> Counters:
        samples = (sample for family in self._registry.collect() for sample in family.samples)
        return {(s.name, tuple(s.labels.items())): s.value for s in samples if not s.name.endswith("_created")}

    def text(self, totals: Counters, readings: Iterable[Metric]) -> bytes:
        """With the ``totals`` of all ingresses in place of its own."""
        families = {each.name: Metric(each.name, each.documentation, each.type) for each in self._registry.collect()}
        for (name, labels), value in totals.items():
            families[name.rpartition("_")[0]].add_sample(name, dict(labels), value)
        everything: Any = SimpleNamespace(collect=lambda: [*readings, *families.values()])
        return generate_latest(everything)

    def add_stage(self, stage: StagePlan) -> None:
        """Its counters are shown from 0."""
        for counter in (self._finished, self._resumed):
            counter.labels(stage.model, stage.name)

    def resumed(self, stage: StagePlan, count: int) -> None:
        self._resumed.labels(stage.model, stage.name).inc(count)

    def record_tokens(self, model: str, entry: TokenEntry, count: int) -> None:
        """So many more of its tokens have come."""
        if not count or entry.context is None:
            return
        now = time.monotonic()
        self._generated.labels(model).inc(count)
        if entry.token_times:
            gaps = self._gap.labels(model)
            for _ in range(count):
                gaps.observe((now - entry.token_times[1]) / count)
        else:
            self._first.labels(model).observe(now - entry.context.arrived)
            for meter in (self._prompt, self._queries):
                meter.labels(model).inc(len(entry.request.prompt))
            self._hits.labels(model).inc(entry.cached)
        entry.token_times = entry.token_times[0] if entry.token_times else now, now

    def finished(self, stage: StagePlan, entry: JournalEntry) -> None:
        self._finished.labels(model := stage.model, stage.name).inc()
        if entry.context is None:
            return
        self._latency.labels(model, stage.name).observe(time.monotonic() - entry.entered)
        if isinstance(entry, TokenEntry) and entry.token_times:
            (first, last), count = entry.token_times, len(entry.request.answer)
            self._successes.labels(model, entry.outcome).inc()
            self._whole.labels(model).observe(last - entry.context.arrived)
            self._decode.labels(model).observe(last - first)
            self._pace.labels(model).observe((last - first) / max(1, count - 1))
            self._prompts.labels(model).observe(len(entry.request.prompt))
            self._answers.labels(model).observe(count)

    def _counter(self, name: str, text: str, labels: tuple[str, ...] = MODEL) -> Counter:
        return Counter(name, text, labels, registry=self._registry)

    def _histogram(self, name: str, text: str, labels: tuple[str, ...] = MODEL, buckets: Any = _SECONDS) -> Histogram:
        return Histogram(name, text, labels, registry=self._registry, buckets=buckets)
