"""The nodes of a running cluster, and running a function on one of them."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import ray
from ray.exceptions import GetTimeoutError, RayError

from polystage.actors.ray_env import internals


class NodeFailure(Exception):
    """A node did not run a function. The message says why, and the remedy."""


@dataclass(frozen=True)
class RayNode:
    id: str
    name: str
    address: str
    labels: dict[str, str]
    offered: dict[str, float]
    available: dict[str, float]
    port: int = 0  # its raylet's

    @property
    def selector(self) -> dict[str, str]:
        return {"ray.io/node-id": self.id}

    def matches(self, selector: dict[str, str]) -> bool:
        return selector.items() <= self.labels.items()

    def call(self, function: Callable[..., Any], *arguments: Any, timeout: float) -> Any:
        """In a process that ends with the call, so that nothing it imports stays in memory."""
        task = ray.remote(num_cpus=0, max_calls=1, max_retries=0, label_selector=self.selector)(function)
        answer = task.remote(*arguments)
        try:
            return ray.get(answer, timeout=timeout)
        except GetTimeoutError:
            ray.cancel(answer, force=True)
            raise NodeFailure(f"did not answer in {timeout:.0f} s. Check it with ray status.") from None
        except RayError as error:
            cause = str(error).strip().rpartition("\n")[2]
            raise NodeFailure(f"cannot run polystage ({cause}). Install the same release there.") from None


def session_folder() -> Path:
    """The folder that this cluster's processes on this node share."""
    context = ray.get_runtime_context()
    return Path(context.get_temp_dir(), context.get_session_name())


def alive() -> list[RayNode]:
    nodes, free = [node for node in ray.nodes() if node["Alive"]], internals.available_resources()
    uses = Counter(node["NodeName"] for node in nodes)
    found = [
        RayNode(
            id=node["NodeID"],
            name=node["NodeName"] + (f"/{node['NodeID'][:6]}" if uses[node["NodeName"]] > 1 else ""),
            address=node["NodeManagerAddress"],
            labels=node["Labels"],
            offered=node["Resources"],
            available=free.get(node["NodeID"], {}),
            port=node["NodeManagerPort"],
        )
        for node in nodes
    ]
    return sorted(found, key=lambda node: node.name)
