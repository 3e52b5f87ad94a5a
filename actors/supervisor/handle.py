"""Starting, finding and ending a deployment's supervisor, from another process."""

import contextlib
from typing import Any, TypeVar

import ray
from ray.exceptions import RayError

from polystage.actors.protocol.messages import NAMESPACE
from polystage.actors.ray_env import internals
from polystage.actors.ray_env.runtime import job_environment
from polystage.actors.supervisor import resources
from polystage.actors.supervisor.actor import Lifetime, Refusal, Supervisor
from polystage.platforms.errors import PolystageError
from polystage.platforms.release import VERSION

_T = TypeVar("_T")
_PREFIX = "supervisor:"
_STOP_TIMEOUT = 30  # seconds
RUN_PREFIX = "polystage-run-"  # of deployments that serve only their own launcher


def start_supervisor(deployment: str, lifetime: Lifetime, labels: dict[str, str] | None = None) -> Any:
    """It goes on a node with these ``labels``, or else on this one for as long as that lasts.

    A Serve application finds the one that it has. A launcher must not, and gets ``PolystageError``.
    """
    # Ray does not keep to a soft node affinity when it restarts an actor, as it does to a selector.
    here = {"ray.io/node-id": ray.get_runtime_context().get_node_id()}
    options: dict[str, Any] = {"label_selector": labels or here}
    options |= {} if labels else {"fallback_strategy": [{"label_selector": {}}]}
    options |= {"name": _PREFIX + deployment, "namespace": NAMESPACE, "lifetime": "detached"}
    options["get_if_exists"] = not lifetime.launcher
    options |= {"num_cpus": 0, "max_restarts": -1, "max_task_retries": -1, "enable_task_events": False}
    inherited = ray.get_runtime_context().runtime_env.get("env_vars", {})
    options["runtime_env"] = {"env_vars": job_environment() | inherited}
    try:
        return ray.remote(Supervisor).options(**options).remote(_PREFIX + deployment, lifetime, VERSION)
    except ValueError:
        raise PolystageError(
            f"Another server has started as {deployment}. Use polystage apply, or another --route-prefix."
        ) from None


def find_supervisor(deployment: str) -> Any | None:
    return ray.get_actor(_PREFIX + deployment, NAMESPACE) if deployment in deployments() else None


def deployments() -> list[str]:
    """The names of those on the cluster."""
    names = (each["name"] for each in ray.util.list_named_actors(all_namespaces=True) if each["namespace"] == NAMESPACE)
    return sorted(name.removeprefix(_PREFIX) for name in names if name.startswith(_PREFIX) and "#" not in name)


def check_release(supervisor: Any) -> str:
    """Raises unless it runs the same release as this process. Returns its node."""
    release, node, _ = ray.get(supervisor.identify.remote())
    if release != VERSION:
        raise PolystageError(
            f"The server runs polystage {release}, and this is {VERSION}. Stop it, and start it again."
        )
    return str(node)


def stop_supervisor(deployment: str, supervisor: Any) -> None:
    """Whatever state it is in, nothing of the deployment is left."""
    with contextlib.suppress(RayError):
        ray.get(supervisor.stop.remote(), timeout=_STOP_TIMEOUT)
    with contextlib.suppress(RayError):
        ray.kill(supervisor)
        resources.sweep(_PREFIX + deployment)
        internals.kv_delete(_PREFIX + deployment)


def unless_refused(result: _T | Refusal) -> _T:
    if isinstance(result, Refusal):
        raise PolystageError(result.message)
    return result
