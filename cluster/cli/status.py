"""A live deployment as a person reads it."""

import json
import re
import time
import urllib.error
import urllib.request
from collections import Counter
from http.client import HTTPException
from typing import Any

from polystage.placement.plan import size_text
from polystage.placement.plan_text import plain_table, wide_console
from polystage.platforms.errors import PolystageError

_EVENTS = 5
_CONTROL = re.compile(r"[\x00-\x09\x0b-\x1f\x7f-\x9f]")


def fetch_status(url: str, key: str | None) -> dict[str, Any]:
    base = re.sub(r"(/v1)?/*$", "", url if "://" in url else f"http://{url}")
    if not base.startswith(("http://", "https://")):
        raise PolystageError(f"{url} is not a server's address. Give one such as http://127.0.0.1:8000.")
    try:
        request = urllib.request.Request(f"{base}/v1/cluster")
        if key:
            request.add_unredirected_header("Authorization", f"Bearer {key}")
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))  # http_proxy is for the outside world
        with direct.open(request, timeout=30) as reply:
            found = json.load(reply)
    except urllib.error.HTTPError as error:
        if error.code == 401:
            raise PolystageError(f"{base} wants its API key. Set POLYSTAGE_API_KEY, or give --api-key.") from None
        found = None
    except json.JSONDecodeError:
        found = None
    except (OSError, ValueError, HTTPException) as error:
        cause = getattr(error, "reason", type(error).__name__)
        raise PolystageError(f"{base} does not answer ({cause}). Check the address, and that it is serving.") from None
    if not isinstance(found, dict) or not {"models", "nodes"} <= found.keys():
        raise PolystageError(f"{base} is not a polystage server. Check the address.")
    return found


def show_status(found: dict[str, Any]) -> None:
    console = wide_console()

    def say(text: str, style: str = "") -> None:
        console.print(_CONTROL.sub("?", text), style=style, soft_wrap=True)

    for model in found["models"]:
        say(f"{model['model']} is {model['state']}{', on simulated devices' * model['simulated']}.", "bold")
        if model["detail"]:
            say(model["detail"])
        table = plain_table(("Stage", "Replica", "Node", "Device", "Card", "State"), ("Planned", "Used", "Restarts"))
        for stage in model["stages"]:
            states = Counter(each["state"] for each in stage["replicas"])
            queued = stage["queued"] + sum(each["waiting"] for each in stage["replicas"])
            name = stage["name"] + " (decode)" * (stage.get("role") == "decode")
            say(
                f"Stage {name}: {', '.join(f'{count} {state}' for state, count in states.items())}. "
                f"{sum(each['running'] for each in stage['replicas'])} running, {queued} queued, "
                f"{stage['finished']:,} finished, {stage['resumed_requests']:,} resumed."
            )
            for number, replica in enumerate(stage["replicas"]):
                if len(engines := replica["engines"]) > 1:
                    running = ", ".join(str(each["running"]) for each in engines)
                    say(f"Running in the {len(engines)} attention groups of replica {number}: {running}.")
            for rank in stage["ranks"]:
                words = (rank[key] for key in ("replica", "node", "device", "card", "state"))
                sizes = size_text(rank["claim"]), size_text(rank["used"])
                table.add_row(stage["name"], *map(str, words), *sizes, str(rank["restarts"]))
        console.print(table, crop=False)
        for event in model["events"][-_EVENTS:]:
            say(f"{time.strftime('%b %d %H:%M:%S', time.localtime(event['time']))} {event['text']}", "yellow")
        console.print()
    if (update := found.get("update")) and update["state"] != "done":
        say(f"Latest update: {update['state']}. {update['detail'] or ''}".strip(), "yellow")
