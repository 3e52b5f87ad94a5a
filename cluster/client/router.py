"""Choosing a replica for a request, by load and by the prefixes each has seen."""

from collections.abc import Mapping

from polystage.cluster.client.prefix_index import PrefixIndex, prefix_keys

_LONGEST = 8192  # a prefix longer than this many tokens is as good as any other


class Router:
    def __init__(self, cache_tokens: int) -> None:
        self._seen = PrefixIndex()  # by replica
        self.resize(cache_tokens)

    def resize(self, cache_tokens: int) -> None:
        self._capacity = cache_tokens

    def forget(self, replica: str) -> None:
        self._seen.caches.pop(replica, None)

    def choose(self, prompt: list[int], loads: Mapping[str, int]) -> str:
        """The longest shared prefix, unless that replica is far busier. ``loads`` is each one's requests in flight."""
        seen, keys, least = self._seen, prefix_keys(prompt[:_LONGEST]), min(loads.values())
        near = [replica for replica, load in loads.items() if load <= least + max(1, least // 4)]
        chosen = max(
            near, key=lambda replica: (seen.shared(replica, keys), -loads[replica], -len(seen.caches[replica]))
        )
        seen.add(chosen, keys, self._capacity)
        return chosen
