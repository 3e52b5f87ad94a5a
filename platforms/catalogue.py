"""Reading a vendor's cards.json, and recognising a live card in it."""

import dataclasses
import functools
import json
import re
from importlib import resources
from typing import NamedTuple

from polystage.platforms.cards import GIB, Card, CardSpeed


class CatalogueEntry(NamedTuple):
    card: Card
    model: str  # one name that the vendor's tool gives it
    pattern: str  # matches them all
    capability: str  # CUDA's compute capability, on NVIDIA's cards only


@functools.cache
def entries(platform: str) -> dict[str, CatalogueEntry]:
    text = resources.files(f"polystage.platforms.{platform}").joinpath("cards.json").read_text()
    found = {}
    for name, row in json.loads(text).items():
        memory, reserve = (int(row[key] * GIB) for key in ("memory_gib", "reserve_gib"))
        speed = CardSpeed.from_json(row["speed"])
        card = Card(name, platform, memory, reserve, tuple(row["dtypes"]), **row.get("layout", {}), speed=speed)
        found[name] = CatalogueEntry(card, row["model"], row["pattern"], row.get("capability", ""))
    return found


def identify(platform: str, model: str, memory: int, bfloat16: bool) -> Card:
    """The card that a tool calls ``model``, with its live memory. ``bfloat16`` matters only if it is not listed."""
    listed = entries(platform).values()
    matching = [entry.card for entry in listed if re.search(entry.pattern, model)]
    nearest = min(matching or [entry.card for entry in listed], key=lambda card: abs(card.memory - memory))
    if matching:
        return dataclasses.replace(nearest, memory=memory)
    words = re.findall(r"[a-z0-9]+", model.lower().removeprefix(platform))
    # It borrows the reserve of the listed card nearest in size, but a small card is not all reserve.
    reserve = min(nearest.reserve, memory // 5)
    dtypes = ("bfloat16",) * bfloat16 + ("float16", "float32")
    name = "-".join([platform, *words])
    if name in entries(platform):  # a bare 910B is the generation before the listed one
        name += "-unlisted"
    return Card(name, platform, memory, reserve, dtypes)
