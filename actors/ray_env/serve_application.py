"""A deployment's Serve application, as its supervisor and its launcher see it. Serve is imported on first use."""

from polystage.actors.ray_env import internals

INGRESS = "ingress"  # the name of its one Serve deployment


def is_removed(name: str) -> bool:
    """Whether it has gone, is going, or is now some other program."""
    found = (internals.serve_details() or {}).get("applications", {}).get(name)
    return (
        not found
        or found["status"] == "DELETING"
        or (found["status"] == "RUNNING" and INGRESS not in found["deployments"])
    )


def remove(name: str, started_serve: bool) -> None:
    """Serve itself goes too, if it was started for this application and has no other."""
    from ray import serve

    if started_serve and serve.status().applications.keys() <= {name}:
        serve.shutdown()
    elif name in serve.status().applications:
        serve.delete(name)
