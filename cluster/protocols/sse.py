"""Server-sent events."""

import json
from collections.abc import Callable
from typing import Any


def compact(value: Any) -> str:
    """JSON in ASCII: some clients split lines at Unicode separators too."""
    return json.dumps(value, separators=(",", ":"))


def event(data: dict[str, Any], write: Callable[[Any], str] = compact) -> str:
    return f"data: {write(data)}\n\n"
