"""The chart's example of DeepSeek on four Ascend nodes. ``test_chart.py`` checks it against KubeRay's schemas."""

import json

import yaml

from tests.support.charts import DEPLOY, render
from tests.support.plans import command, real_config

EXAMPLE = DEPLOY / "examples/deepseek-910c.yaml"


def test_what_the_chart_renders_plans_each_role_on_two_whole_nodes(tmp_path):
    service = render(EXAMPLE)["RayService"]["spec"]
    (model,) = yaml.safe_load(service["serveConfigV2"])["applications"][0]["args"]["models"]
    (group,) = service["rayClusterConfig"]["workerGroupSpecs"]
    models = [model | {"model": str(real_config("DeepSeek-V3"))}]
    (tmp_path / "models.yaml").write_text(yaml.safe_dump({"version": 2, "models": models}))
    fleet = f"{group['replicas'] * int(group['resources']['NPU'])}x{group['labels']['polystage/card']}"
    code, said = command(tmp_path / "models.yaml", "--fleet", fleet, "--json")
    assert code == 0, said
    prefill, decode = json.loads(said)["stages"]
    assert [(each["role"], each["replicas"], each["expert_parallel"]) for each in (prefill, decode)] == [
        ("prefill", 2, 16),
        ("decode", 1, 32),
    ]
    *first, second = (
        {r["node"] for r in s["ranks"] if r["replica"] == n} for s, n in [(prefill, 0), (prefill, 1), (decode, 0)]
    )
    assert list(map(len, (*first, second))) == [1, 1, 2] and len(second.union(*first)) == 4


def test_pods_can_reach_each_others_transfer_ports():
    """A rank listens at its node's Ray address, on a port that the system picks, so no list of ports would do."""
    objects = render(EXAMPLE)
    (group,) = objects["RayService"]["spec"]["rayClusterConfig"]["workerGroupSpecs"]
    pod = group["template"]["spec"]
    variables = {f"${each['name']}": each.get("valueFrom") for each in pod["containers"][0]["env"]}
    assert variables[group["rayStartParams"]["node-ip-address"]] == {"fieldRef": {"fieldPath": "status.podIP"}}
    assert pod["hostNetwork"] and "NetworkPolicy" not in objects
