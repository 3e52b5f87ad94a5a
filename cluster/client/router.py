"""Choosing a replica for a request, by load and by the prefixes each has seen."""

from collections import OrderedDict, defaultdict
from collections.abc import Mapping

_RUN = 32  # tokens per remembered piece of a prefix
_MOST_RUNS = 256  # a prefix longer than this many pieces is as good as any other


class Router:
    def __init__(self, cache_tokens: int) -> None:
        self._seen: defaultdict[str, OrderedDict[int, None]] = defaultdict(OrderedDict)  # by replica
        self.resize(cache_tokens)

    def resize(self, cache_tokens: int) -> None:
        self._capacity = min(cache_tokens // _RUN, 1 << 16)

    def forget(self, replica: str) -> None:
        self._seen.pop(replica, None)

    def choose(self, prompt: list[int], loads: Mapping[str, int]) -> str:
        """The longest shared prefix, unless that replica is far busier. ``loads`` is each one's requests in flight."""
        keys = [0]
        for stop in range(_RUN, min(len(prompt), _RUN * _MOST_RUNS) + 1, _RUN):
            keys.append(hash((keys[-1], *prompt[stop - _RUN : stop])))
        del keys[0]

        def shared(replica: str) -> int:
            return next((at for at, key in enumerate(keys) if key not in self._seen[replica]), len(keys))

        least = min(loads.values())
        near = [replica for replica, load in loads.items() if load <= least + max(1, least // 4)]
        chosen = max(near, key=lambda replica: (shared(replica), -loads[replica], -len(self._seen[replica])))
        seen = self._seen[chosen]
        for key in reversed(keys):
            seen[key] = None
            seen.move_to_end(key)
        while len(seen) > self._capacity:
            seen.popitem(last=False)
        return chosen
