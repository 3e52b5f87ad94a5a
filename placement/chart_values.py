"""Plans as the values of the Helm chart in deploy/: a worker group for each kind of node, and the deployment."""

from collections import Counter, defaultdict
from typing import Any

from polystage.engine.kv_transfer import STAGING_BYTES
from polystage.placement.deployment import as_yaml, described
from polystage.placement.fleet import Fleet
from polystage.placement.plan import Plan, RankPlan
from polystage.platforms.cards import GIB

_RAY = 4 * GIB  # host memory for Ray's own processes and its object store
_PROCESS = 3 * GIB  # for a rank on a card and its spare, beside what the card holds
_CORES = 4  # for each card


def chart_values(plans: list[Plan], fleet: Fleet) -> str:
    """Kubernetes chooses the nodes and the cards, so none is named."""
    ranks: dict[str, list[RankPlan]] = defaultdict(list)
    staging: Counter[str] = Counter()  # a rank on the CPU has this in its claim
    for rank, role in ((rank, stage.role) for plan in plans for stage in plan.stages for rank in stage.ranks):
        ranks[rank.node].append(rank)
        staging[rank.node] += STAGING_BYTES if role and not rank.card.host else 0
    workers: dict[str, dict[str, Any]] = {}
    for node in (node for node in fleet if node.name in ranks):
        kinds = Counter(
            card for card, _ in {(each.card, each.device) for each in ranks[node.name] if not each.card.host}
        )
        card, count = next(iter(kinds.items()), (node.host.card, 0))
        on_host = [each for each in ranks[node.name] if each.card.host]
        memory = (
            _RAY + staging[node.name] + sum(each.claim if each.card.host else _PROCESS for each in ranks[node.name])
        )
        cores = max(_CORES * count, node.cores if on_host else 0)
        group = workers.setdefault(card.name + f"-x{count}" * bool(count), {"vendor": card.platform, "replicas": 0})
        group |= {"replicas": group["replicas"] + 1, "card": card.name, "cards": count}
        group |= {
            "cpu": max(cores, group.get("cpu", 0)),
            "memoryGiB": max(-(-memory // GIB), group.get("memoryGiB", 0)),
        }
    return as_yaml({"models": [_model(plan, fleet) for plan in plans], "workers": workers})


def _model(plan: Plan, fleet: Fleet) -> dict[str, Any]:
    """A context that nobody asked for is left open, since a real card may have a little less room."""
    left_out = ("state_dir", "log_file", *["max_model_len"] * (not plan.options.max_model_len))
    model = {key: value for key, value in described(plan, fleet).items() if key not in left_out}
    for stage in model["stages"].values():
        stage.pop("node", None)
        stage.pop("cards", None)
    return model
