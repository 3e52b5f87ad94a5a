"""The experts' load as ``/metrics`` shows it."""

import asyncio
import contextlib
from collections.abc import Iterator, Sequence

from ray.exceptions import RayError

from polystage.actors.protocol.messages import StageExpertLoad
from polystage.cluster.client.deployment_client import DeploymentClient

_TIMEOUT = 8  # within Prometheus's time-out for a scrape
_ROWS, _SHARE = "polystage_expert_rows_total", "polystage_expert_rank_share"
_BALANCEDNESS = "polystage_expert_balancedness"
_MOVES, _FAILURES = "polystage_eplb_moves_total", "polystage_eplb_failures_total"
_HELP = {
    _ROWS: "Rows that a layer's router has sent to an expert.",
    _SHARE: "A rank's part of its pipeline stage's recent rows, as the experts are placed now.",
    _BALANCEDNESS: "The mean rank's recent rows over the busiest rank's, by a pipeline stage's first rank. 1 is even.",
    _MOVES: "Slots that have been given another expert.",
    _FAILURES: "Rebalancings that were given up, since a rank could not read the checkpoint.",
}


async def expert_metrics(deployment: DeploymentClient) -> bytes:
    """Nothing, if no experts are spread over ranks or the supervisor is away."""
    if any(each.stage.parallel.expert_parallel for model in deployment.state.models for each in model.replicas):
        with contextlib.suppress(RayError, asyncio.TimeoutError):
            return exposition(await asyncio.wait_for(deployment.supervisor.expert_loads.remote(), _TIMEOUT))
    return b""


def exposition(loads: Sequence[StageExpertLoad]) -> bytes:
    """Written directly, since prometheus_client would hold up the event loop for a large model's many series."""
    lines = {
        name: [f"# HELP {name} {text}\n# TYPE {name} {'counter' if name.endswith('_total') else 'gauge'}\n"]
        for name, text in _HELP.items()
    }
    for load in loads:
        stage = f'model_name="{_escaped(load.model)}",stage="{_escaped(load.stage)}"'
        for name, labels, value in _samples(load):
            lines[name].append(f"{name}{{{stage}{labels}}} {value}\n")
    return "".join(line for family in lines.values() for line in family).encode()


def _samples(load: StageExpertLoad) -> Iterator[tuple[str, str, float]]:
    for layer, counts in load.rows.items():
        for expert, rows in enumerate(counts):
            yield _ROWS, f',layer="{layer}",expert="{expert}"', rows
    for (replica, first), shares in load.shares.items():
        yield _BALANCEDNESS, f',replica="{replica}",rank="{first}"', load.balancedness[replica, first]
        for rank, share in enumerate(shares, first):
            yield _SHARE, f',replica="{replica}",rank="{rank}"', share
    yield _MOVES, "", load.moves
    yield _FAILURES, "", load.failures


def _escaped(label: str) -> str:
    return label.replace("\\", r"\\").replace('"', r"\"").replace("\n", r"\n")
