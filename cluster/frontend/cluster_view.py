"""The whole deployment as ``/v1/cluster`` and ``/metrics`` show it, from what the supervisor has gathered."""

from collections.abc import Iterable, Iterator
from typing import Any

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from polystage.actors.protocol.state import DeploymentState, ReplicaInfo, StageInfo, Status, Totals
from polystage.cluster.client.metrics import FINISHED, MODEL, RESUMED, STAGE

_RANK = (*STAGE, "replica", "rank", "node", "device")
_STATES = ("ready", "starting", "restarting", "draining", "asleep", "unplaced", "failed")
_WORK = ("running", "waiting", "blocks_used", "preemptions")
_PER_POSITION = "vllm:spec_decode_num_accepted_tokens_per_pos_total"
_ENGINE_TOTALS = {
    "vllm:num_preemptions_total": "preemptions",
    "vllm:spec_decode_num_drafts_total": "drafts",
    "vllm:spec_decode_num_draft_tokens_total": "draft_tokens",
    "vllm:spec_decode_num_accepted_tokens_total": "accepted_tokens",
    "polystage_kv_transfers_total": "kv_transfers",
    "polystage_kv_transfer_failures_total": "kv_failures",
    "polystage_kv_transfer_tokens_total": "kv_tokens",
    "polystage_kv_transfer_bytes_total": "kv_bytes",
}
_READINGS: dict[str, tuple[tuple[str, ...], str]] = {
    "vllm:num_requests_running": (MODEL, "Requests in the engines' batches."),
    "vllm:num_requests_waiting": (MODEL, "Requests that wait for a place in a batch."),
    "vllm:kv_cache_usage_perc": (MODEL, "The part of the cache that running requests hold, from 0 to 1."),
    "vllm:num_preemptions_total": (MODEL, "Times that a running request gave up its cache."),
    "vllm:spec_decode_num_drafts_total": (MODEL, "Drafts, each of one or more tokens, that were verified."),
    "vllm:spec_decode_num_draft_tokens_total": (MODEL, "Draft tokens that were proposed."),
    "vllm:spec_decode_num_accepted_tokens_total": (MODEL, "Draft tokens that were accepted."),
    _PER_POSITION: ((*MODEL, "position"), "Draft tokens that were accepted, by their place in the draft."),
    "polystage_kv_transfers_total": (MODEL, "Transfers of KV cache from a prefill engine that have ended."),
    "polystage_kv_transfer_failures_total": (MODEL, "Transfers that ended early, and whose rest was recomputed."),
    "polystage_kv_transfer_tokens_total": (MODEL, "Prompt tokens whose KV cache arrived from a prefill engine."),
    "polystage_kv_transfer_bytes_total": (MODEL, "Bytes of KV cache that arrived from a prefill engine."),
    "polystage_model_ready": (MODEL, "1 while every stage that the model needs can answer."),
    "polystage_stage_queued": (STAGE, "Work that has not begun."),
    "polystage_stage_in_flight": (STAGE, "Work that replicas have been given."),
    "polystage_stage_replicas": ((*STAGE, "state"), "Replicas in each state."),
    "polystage_stage_restarts_total": (STAGE, "Restarts of replicas after a failure."),
    "polystage_rank_memory_planned_bytes": (_RANK, "A rank's planned peak, with its reserve."),
    "polystage_rank_memory_used_bytes": (_RANK, "What a rank holds on its card, or in host memory on the CPU."),
}


class ClusterView:
    def __init__(self, state: DeploymentState, totals: Totals) -> None:
        self._state, self._totals = state, totals

    def as_json(self, routes: dict[str, str]) -> dict[str, Any]:
        """``routes`` has where each model is asked."""
        state = self._state
        ranks = [rank for model in state.models for replica in model.replicas for rank in replica.stage.ranks]
        nodes = [
            {
                "name": name,
                "cards": [
                    {"device": f"{each.card.platform}:{each.id}", "card": each.card.name, "capacity": each.capacity}
                    for each in cards
                ],
            }
            for name, cards in sorted({rank.node: rank.node_cards for rank in ranks}.items())
        ]
        return {
            "models": [self._model(each) | {"route": routes.get(each.name)} for each in state.statuses],
            "nodes": nodes,
            "ingresses": [{"node_id": each.node, "pid": each.pid} for each in state.ingresses],
            "update": state.update and {"state": state.update.state, "detail": state.update.detail},
        }

    def readings(self) -> Iterable[Metric]:
        families = {
            name: (CounterMetricFamily if name.endswith("_total") else GaugeMetricFamily)(name, text, labels=labels)
            for name, (labels, text) in _READINGS.items()
        }
        for status in self._state.statuses:
            for name, labels, value in self._readings(status):
                families[name].add_metric([status.name, *map(str, labels)], value)
        return families.values()

    def _replicas(self, stage: StageInfo) -> list[ReplicaInfo]:
        """During an update: the new version's, and then those of the old that are still awake."""
        models = (each for each in self._state.models if each.plan.model == stage.plan.model)
        found = {
            r.id: r for each in models if stage.plan.name in each.stages for r in each.stages[stage.plan.name].replicas
        }
        return [each for each in found.values() if not each.outgoing or each.state != "asleep"] or stage.replicas

    def _count(self, name: str, stage: StageInfo) -> int:
        labels = tuple(zip(STAGE, (stage.plan.model, stage.plan.name), strict=True))
        return int(self._totals.counters.get((f"{name}_total", labels), 0))

    def _model(self, status: Status) -> dict[str, Any]:
        model, first = status.model, status.model.first_request
        return model.plan.as_json() | {
            "notes": model.notes,
            "problems": list(dict.fromkeys(each.detail for each in model.replicas if each.detail)),
            "fits": all(each.state != "unplaced" for each in model.replicas),
            "stages": [self._stage(model.stages[each.name]) for each in model.plan.stages],
            "events": [{"time": when, "text": text} for when, text in model.events],
            "state": status.state,
            "detail": status.detail,
            "first_request": first and {"prompt": first.question, "answer": first.answer},
        }

    def _stage(self, stage: StageInfo) -> dict[str, Any]:
        """Its plan, with where its ranks are now and what they are doing."""
        shown: dict[str, Any] = stage.plan.as_json() | {"ranks": [], "replicas": []}
        shown |= {"queued": self._totals.waiting.get(stage.key, 0), "finished": self._count(FINISHED, stage)}
        shown["resumed_requests"], replicas = self._count(RESUMED, stage), self._replicas(stage)
        for number, replica in enumerate(replicas):
            now, load = replica.stage.as_json(), replica.load
            split = {f"{key}_parallel": now[f"{key}_parallel"] for key in ("tensor", "expert", "pipeline", "sequence")}
            work = {key: getattr(load, key) for key in _WORK}
            work["engines"] = [{key: getattr(each.load, key) for key in _WORK} for each in replica.drivers]
            work |= {"guessed": load.draft_tokens, "kept": load.accepted_tokens}
            in_flight = self._totals.in_flight.get(replica.id, 0)
            shown["replicas"].append({"state": replica.shown_state, "in_flight": in_flight, **split, **work})
            shown |= split if len(replicas) == 1 else {}
            for rank, live in zip(now["ranks"], replica.ranks, strict=True):
                rank |= {"replica": number, "pid": live.pid, "state": live.state, "used": live.memory}
                shown["ranks"].append(rank | {"restarts": replica.restarts})
        return shown

    def _readings(self, status: Status) -> Iterator[tuple[str, tuple[object, ...], float]]:
        yield "polystage_model_ready", (), status.state == "ready"
        for name, stage in status.model.stages.items():
            replicas, totals = self._replicas(stage), self._totals
            queued = totals.waiting.get(stage.key, 0) + totals.backlog.get(stage.key, 0)
            queued += sum(each.load.waiting for each in replicas)
            if stage.plan.kind == "token" and stage.plan.role != "prefill":  # which has only copies of requests
                live = [each for each in replicas if each.state == "ready"]
                blocks = max(1, sum(each.stage.limits.blocks * each.stage.engines for each in live))
                yield "vllm:num_requests_running", (), sum(each.load.running for each in live)
                yield "vllm:num_requests_waiting", (), queued
                yield "vllm:kv_cache_usage_perc", (), sum(each.load.blocks_used for each in live) / blocks
                for metric, field in _ENGINE_TOTALS.items():
                    yield metric, (), stage.totals.get(field, 0)
                for place in range(stage.plan.limits.max_draft_tokens):
                    yield _PER_POSITION, (place,), stage.totals.get(f"accepted_at_{place}", 0)
            yield "polystage_stage_queued", (name,), queued
            yield "polystage_stage_in_flight", (name,), sum(totals.in_flight.get(each.id, 0) for each in replicas)
            yield "polystage_stage_restarts_total", (name,), stage.totals.get("restarts", 0)
            for state in _STATES:
                yield "polystage_stage_replicas", (name, state), sum(each.shown_state == state for each in replicas)
            for number, replica in enumerate(replicas):
                for at, (rank, live_rank) in enumerate(zip(replica.stage.ranks, replica.ranks, strict=True)):
                    labels = name, number, at, rank.node, rank.device_name
                    yield "polystage_rank_memory_planned_bytes", labels, rank.claim
                    yield "polystage_rank_memory_used_bytes", labels, live_rank.memory
