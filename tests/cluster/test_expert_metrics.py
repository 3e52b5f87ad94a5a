"""The experts' load, from ranks through the supervisor to Prometheus's text."""

import asyncio
import json
import re
from pathlib import Path

from prometheus_client.parser import text_string_to_metric_families

from polystage.actors.protocol.messages import Failed, StageExpertLoad
from polystage.cluster.client.expert_metrics import expert_metrics, exposition
from polystage.engine.expert_load import ExpertLoad
from tests.support import fake_ray
from tests.support.plans import plan_on

DASHBOARD = Path(__file__).parents[2] / "deploy" / "grafana-experts.json"
ONE = StageExpertLoad('a "b"\\\n', "language", {"3": [5, 0]}, 1, 0, {(0, 0): [0.25, 0.75]}, {(0, 0): 0.5})


def samples(text):
    return [each for family in text_string_to_metric_families(text.decode()) for each in family.samples]


def test_totals_cover_every_replica_and_pipeline_stage_and_outlast_a_restart(tiny, monkeypatch):
    async def expert_load(rank):
        number = rank.assignment.rank
        return ExpertLoad({str(number): [10, number]}, [0.25, 0.75], 0.5, moves=3, failures=0)

    async def scrape(ingress, name, *labels):
        found = samples(await expert_metrics(ingress.deployment))
        return {tuple(each.labels[key] for key in labels): each.value for each in found if each.name.endswith(name)}

    async def script():
        await cluster.launch(plan)
        (ingress,) = await fake_ray.ready(await cluster.ingress())
        rows = {("0", "0"): 20, ("0", "1"): 0, ("2", "0"): 20, ("2", "1"): 4}
        assert await asyncio.gather(*(scrape(ingress, "rows_total", "layer", "expert") for _ in "ab")) == [rows] * 2
        shares = {(replica, rank): (0.25, 0.75)[int(rank) % 2] for replica in "01" for rank in "0123"}
        assert await scrape(ingress, "share", "replica", "rank") == shares

        (silent := next(each for each in cluster.ranks if each.assignment.rank == 2)).frozen = True
        assert await scrape(ingress, "rows_total", "layer", "expert") == rows
        silent.frozen = False
        silent.fail(Failed("a fault", raised=True))
        replicas = cluster.deployment.replicas
        await fake_ray.eventually(
            lambda: any(r.restarts for r in replicas) and all(r.state == "ready" for r in replicas)
        )
        assert await scrape(ingress, "rows_total", "layer", "expert") == {key: 1.5 * n for key, n in rows.items()}
        assert await scrape(ingress, "moves_total") == {(): 18}
        assert await scrape(ingress, "share", "replica", "rank") == shares

    monkeypatch.setattr(fake_ray._Rank, "_expert_load", expert_load, raising=False)
    sizes = {"tensor_parallel_size": 2, "pipeline_parallel_size": 2, "replicas": 2, "warm_spares": False}
    plan = plan_on(tiny("qwen3-moe"), None, simulate="8xascend-910b", enable_expert_parallel=True, **sizes)
    (cluster := fake_ray.FakeRay(8)).run(script())


def test_any_name_of_a_model_is_a_valid_label():
    assert {each.labels["model_name"] for each in samples(exposition([ONE]))} == {ONE.model}


def test_the_dashboard_asks_only_for_metrics_and_labels_that_exist():
    labels = {each.name: set(each.labels) for each in samples(exposition([ONE]))}
    targets = [each for panel in json.loads(DASHBOARD.read_text())["panels"] for each in panel["targets"]]
    asked = set()
    for target in targets:
        words = set(re.findall(r"[A-Za-z_]\w*", re.sub(r'"[^"]*"|\[[^]]*]', "", target["expr"])))
        (name,) = words & labels.keys()
        words |= set(re.findall(r"{{(\w+)}}", target["legendFormat"]))
        assert words - {name, "topk", "rate", "increase"} <= labels[name], target
        asked.add(name)
    assert asked == labels.keys()
