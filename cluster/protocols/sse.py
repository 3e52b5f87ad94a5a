"""Server-sent events."""

import json
from collections.abc import Callable
from typing import Any


def compact(value: Any) -> str:
    """JSON in ASCII: some clients split lines at Unicode separators too."""
    return json.dumps(value, separators=(",", ":"))


def event(data: dict[str, Any], write: Callable[[Any], str] = compact, event_id: str = "") -> str:
    """The id comes last, so that even a client that reads line by line has had the data of any id that it has."""
    return f"data: {write(data)}\nid: {event_id}\n\n" if event_id else f"data: {write(data)}\n\n"
