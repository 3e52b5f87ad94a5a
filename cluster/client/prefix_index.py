"""The prefixes that this ingress has sent to each cache, and that are therefore likely to be there still."""

from collections import OrderedDict, defaultdict
from collections.abc import Sequence

RUN = 32  # tokens per remembered piece of a prefix
_MOST_KEYS = 1 << 16  # for each cache


def prefix_keys(tokens: Sequence[int], seed: int = 0) -> list[int]:
    """One for each whole piece, which stands for all the tokens up to its end."""
    keys = [seed]
    for stop in range(RUN, len(tokens) + 1, RUN):
        keys.append(hash((keys[-1], *tokens[stop - RUN : stop])))
    return keys[1:]


class PrefixIndex:
    def __init__(self) -> None:
        self.caches: defaultdict[str, OrderedDict[int, None]] = defaultdict(OrderedDict)  # least recently used first

    def shared(self, cache: str, keys: list[int]) -> int:
        """The tokens of this prefix that it has."""
        seen = self.caches[cache]
        return RUN * next((at for at, key in enumerate(keys) if key not in seen), len(keys))

    def add(self, cache: str, keys: list[int], capacity: int) -> None:
        """``capacity`` is in tokens. As in the cache itself, a prefix's end is dropped before its beginning."""
        seen = self.caches[cache]
        for key in reversed(keys):
            seen[key] = None
            seen.move_to_end(key)
        while len(seen) > min(capacity // RUN, _MOST_KEYS):
            seen.popitem(last=False)
