"""A page of a list, in OpenAI's shape."""

from typing import Any, Literal

Order = Literal["asc", "desc"]


def listing(found: list[dict[str, Any]], limit: int) -> dict[str, Any]:
    """``found`` goes beyond the limit if there are more."""
    data = found[:limit]
    first, last = (data[end]["id"] if data else None for end in (0, -1))
    return {"object": "list", "data": data, "first_id": first, "last_id": last, "has_more": len(found) > limit}
