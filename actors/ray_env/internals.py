"""All that polystage needs of Ray beyond its public API. Written against Ray 2.60 and 2.61."""

from ray.experimental import internal_kv

_NAMESPACE = b"polystage"


def kv_get(key: str) -> bytes | None:
    """From the cluster's own store, which outlives any actor. Serve keeps its checkpoints there too."""
    return internal_kv._internal_kv_get(key, namespace=_NAMESPACE)


def kv_put(key: str, value: bytes) -> None:
    internal_kv._internal_kv_put(key, value, namespace=_NAMESPACE)


def kv_delete(key: str) -> None:
    internal_kv._internal_kv_del(key, namespace=_NAMESPACE)
