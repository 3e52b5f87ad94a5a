"""What a deployment file pins for one stage: its own settings, its nodes and its cards."""

from dataclasses import dataclass, field
from typing import Any

from polystage.platforms.errors import PolystageError


@dataclass(frozen=True)
class Pin:
    settings: dict[str, Any] = field(default_factory=dict)  # fields of ``Options``
    # For each node that it may use, the ids of the cards; none means any. The name is empty if the file gave none.
    places: dict[str, tuple[str, ...]] = field(default_factory=dict)
    lines: dict[str, str] = field(default_factory=dict)  # the file and line of each key, and of "" for the stage

    def admits(self, node: str, card: str | None = None) -> bool:
        """Without a ``card``, this asks about the node's CPU."""
        ids = self.places.get(node, self.places.get(""))
        return not self.places or (ids is not None and (not ids or card in ids))

    def refuse(self, key: str, why: str) -> PolystageError:
        return PolystageError(f"{self.lines.get(key) or self.lines['']}: {why}")
