"""What Prometheus is told. A name that begins with ``vllm:`` means what it does there."""

import time
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Any

from prometheus_client import CollectorRegistry, Counter, Histogram, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from polystage.cluster.client.journal import JournalEntry, TokenEntry

if TYPE_CHECKING:
    from polystage.cluster.frontend.served_model import ServedModel

_STEPS = (1, 1.5, 2, 3, 5, 7.5)
_SECONDS = [round(step * 10.0**power, 6) for power in range(-3, 4) for step in _STEPS]
_TOKENS = [step * 10**power for power in range(6) for step in (1, 2, 5)]
_MODEL = ("model_name",)
_STAGE = (*_MODEL, "stage")
_RANK = (*_STAGE, "replica", "rank", "node", "device")
_STATES = ("ready", "starting", "restarting", "draining", "asleep", "unplaced", "failed")
_TOTALS = {
    "vllm:num_preemptions_total": "preemptions",
    "vllm:spec_decode_num_draft_tokens_total": "guessed",
    "vllm:spec_decode_num_accepted_tokens_total": "kept",
}
# Read from the pipelines at each scrape.
_READINGS: dict[str, tuple[tuple[str, ...], str]] = {
    "vllm:num_requests_running": (_MODEL, "Requests in the engines' batches."),
    "vllm:num_requests_waiting": (_MODEL, "Requests that wait for a place in a batch."),
    "vllm:kv_cache_usage_perc": (_MODEL, "The part of the cache that running requests hold, from 0 to 1."),
    "vllm:num_preemptions_total": (_MODEL, "Times that a running request gave up its cache."),
    "vllm:spec_decode_num_draft_tokens_total": (_MODEL, "Tokens that were guessed."),
    "vllm:spec_decode_num_accepted_tokens_total": (_MODEL, "Guesses that were right."),
    "polystage_model_ready": (_MODEL, "1 while every stage of the model can answer."),
    "polystage_stage_queued": (_STAGE, "Work that has not begun."),
    "polystage_stage_in_flight": (_STAGE, "Work that replicas have been given."),
    "polystage_stage_replicas": ((*_STAGE, "state"), "Replicas in each state."),
    "polystage_stage_restarts_total": (_STAGE, "Restarts of replicas after a failure."),
    "polystage_stage_resumed_requests_total": (_STAGE, "Requests that a failed replica left to be resumed."),
    "polystage_rank_memory_planned_bytes": (_RANK, "A rank's planned peak, with its reserve."),
    "polystage_rank_memory_used_bytes": (_RANK, "What a rank holds on its card, or in host memory on the CPU."),
}


class Metrics:
    def __init__(self) -> None:
        self.services: Iterable[ServedModel] = ()
        self._registry = CollectorRegistry()
        self._registry.register(self)
        counter, histogram = self._counter, self._histogram
        self.responses = counter("polystage_http_responses", "Replies over HTTP.", ("route", "status"))
        self._latency = histogram("polystage_stage_latency_seconds", "From entering a stage to leaving it.", _STAGE)
        self._successes = counter("vllm:request_success", "Finished requests.", (*_MODEL, "finished_reason"))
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

    def text(self) -> bytes:
        return generate_latest(self._registry)

    def heard(self, model: str, entry: TokenEntry, count: int) -> None:
        """So many more of its tokens have come."""
        if not count or entry.context is None:
            return
        now = time.monotonic()
        self._generated.labels(model).inc(count)
        if entry.heard_at:
            gaps = self._gap.labels(model)
            for _ in range(count):
                gaps.observe((now - entry.heard_at[1]) / count)
        else:
            self._first.labels(model).observe(now - entry.context.arrived)
            for meter in (self._prompt, self._queries):
                meter.labels(model).inc(len(entry.request.prompt))
            self._hits.labels(model).inc(entry.cached)
        entry.heard_at = entry.heard_at[0] if entry.heard_at else now, now

    def finished(self, model: str, stage: str, entry: JournalEntry) -> None:
        if entry.context is None:
            return
        self._latency.labels(model, stage).observe(time.monotonic() - entry.entered)
        if isinstance(entry, TokenEntry) and entry.heard_at:
            (first, last), count = entry.heard_at, len(entry.request.answer)
            self._successes.labels(model, entry.outcome).inc()
            self._whole.labels(model).observe(last - entry.context.arrived)
            self._decode.labels(model).observe(last - first)
            self._pace.labels(model).observe((last - first) / max(1, count - 1))
            self._prompts.labels(model).observe(len(entry.request.prompt))
            self._answers.labels(model).observe(count)

    def collect(self) -> Iterable[Metric]:
        families = {
            name: (CounterMetricFamily if name.endswith("_total") else GaugeMetricFamily)(name, text, labels=labels)
            for name, (labels, text) in _READINGS.items()
        }
        for service in self.services:
            for name, labels, value in _readings(service):
                families[name].add_metric([service.name, *map(str, labels)], value)
        return families.values()

    def _counter(self, name: str, text: str, labels: tuple[str, ...] = _MODEL) -> Counter:
        return Counter(name, text, labels, registry=self._registry)

    def _histogram(self, name: str, text: str, labels: tuple[str, ...] = _MODEL, buckets: Any = _SECONDS) -> Histogram:
        return Histogram(name, text, labels, registry=self._registry, buckets=buckets)


def _readings(service: "ServedModel") -> Iterator[tuple[str, tuple[object, ...], float]]:
    main = service.pipeline.main
    yield "polystage_model_ready", (), service.status.state == "ready"
    if main.stage.kind == "token":
        live = [each for each in main.replicas if each.state == "ready"]
        blocks = sum(each.stage.limits.blocks for each in live)
        yield "vllm:num_requests_running", (), sum(each.load.running for each in live)
        yield "vllm:num_requests_waiting", (), main.queued
        yield "vllm:kv_cache_usage_perc", (), sum(each.load.blocks_used for each in live) / max(1, blocks)
        for metric, count in _TOTALS.items():
            yield metric, (), sum(each.totals[count] for each in main.replicas)
    for name, stage_client in service.pipeline.stages.items():
        replicas = stage_client.replicas
        yield "polystage_stage_queued", (name,), stage_client.queued
        yield "polystage_stage_in_flight", (name,), sum(len(each.entries) for each in replicas)
        yield "polystage_stage_restarts_total", (name,), sum(each.restarts for each in replicas)
        yield "polystage_stage_resumed_requests_total", (name,), sum(each.interrupted for each in replicas)
        for state in _STATES:
            yield "polystage_stage_replicas", (name, state), sum(each.shown_state == state for each in replicas)
        for replica in replicas:
            for number, (rank, status) in enumerate(zip(replica.stage.ranks, replica.ranks, strict=True)):
                labels = name, replica.number, number, rank.node, rank.device_name
                yield "polystage_rank_memory_planned_bytes", labels, rank.claim
                yield "polystage_rank_memory_used_bytes", labels, status.memory
