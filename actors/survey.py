"""Asking each node of a running cluster what it has."""

import dataclasses
from collections import Counter
from typing import Any

import ray
from ray.exceptions import GetTimeoutError, RayError

from polystage.actors import wire
from polystage.placement.fleet import Fleet, this_node
from polystage.platforms.errors import PolystageError

_TIMEOUT = 120.0


@ray.remote(num_cpus=0, max_calls=1)
def _describe() -> bytes:
    return wire.encode(this_node())


def survey() -> Fleet:
    """The nodes that offer CPUs. One that offers none, as a head often does, is not meant for ranks."""
    nodes = [node for node in ray.nodes() if node["Alive"] and node["Resources"].get("CPU")]
    if not nodes:
        raise PolystageError("No node of the cluster offers a CPU. Add a worker node.")
    selectors = [{"ray.io/node-id": node["NodeID"]} for node in nodes]
    answers = [_describe.options(label_selector=selector).remote() for selector in selectors]
    here, fleet = ray.get_runtime_context().get_node_id(), []
    for node, name, selector, answer in zip(nodes, _names(nodes), selectors, answers, strict=True):
        try:
            found = wire.decode(ray.get(answer, timeout=_TIMEOUT))
        except GetTimeoutError:
            raise PolystageError(f"Node {name} did not answer in {_TIMEOUT:.0f} s. Check it with ray status.") from None
        except RayError as error:
            cause = str(error).strip().rpartition("\n")[2]
            raise PolystageError(
                f"Node {name} cannot run polystage ({cause}). Install the same release there."
            ) from None
        cores = max(1, min(found.cores, int(node["Resources"]["CPU"])))
        fleet.append(
            dataclasses.replace(found, name=name, cores=cores, selector=selector, local=node["NodeID"] == here)
        )
    return fleet


def _names(nodes: list[dict[str, Any]]) -> list[str]:
    uses = Counter(node["NodeName"] for node in nodes)
    return [node["NodeName"] + (f"/{node['NodeID'][:6]}" if uses[node["NodeName"]] > 1 else "") for node in nodes]
