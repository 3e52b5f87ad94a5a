"""The KV cache's memory on one rank: each layer's pages or recurrent state, and the indices that address the pages."""

from collections import Counter
from collections.abc import Container, Iterable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch

from polystage.engine.request import EngineConfig
from polystage.models.batch import PagedSpec, SlotSpec
from polystage.models.weight_builder import ModelContext
from polystage.platforms.reference.paged_attention import AttentionMetadata


class _Backend(NamedTuple):
    """Layers with the same one share an index."""

    pages: Any  # the class
    group: int  # 0 for the layers that hold their whole context, then one for each of ``EngineConfig.windows``


def quantizable(spec: PagedSpec | SlotSpec) -> bool:
    """Whether ``--kv-cache-dtype`` applies to it."""
    return not isinstance(spec, SlotSpec) and hasattr(spec, "dtype")


def _stored_as(spec: Any, dtype: str) -> Any:
    return replace(spec, dtype=dtype) if quantizable(spec) else spec


class KVCache:
    """Where a method takes ``layouts``, there is one for each group."""

    def __init__(
        self, specs: Sequence[PagedSpec | SlotSpec], ctx: ModelContext, limits: EngineConfig, whole: Container[int] = ()
    ) -> None:
        """The states numbered in ``whole`` keep their whole context even if they read only a window of it."""
        self._block_size, self._device = limits.block_size, ctx.device
        self.whole, self._windows = whole, limits.group_windows
        # Like states are stacked, so that one call copies a sequence's for all layers.
        rows = limits.max_num_seqs + limits.snapshots
        self._stacks = {
            spec: torch.empty(count, rows, *spec.shape, dtype=spec.dtype, device=ctx.device)
            for spec, count in Counter(each for each in specs if isinstance(each, SlotSpec)).items()
        }
        layers = {spec: iter(stack.unbind()) for spec, stack in self._stacks.items()}
        groups = {each.window: number for number, each in enumerate(limits.windows, 1)}
        blocks = [limits.blocks, *(each.blocks for each in limits.windows)]
        self.states: list[Any] = []
        self._backends: list[_Backend | None] = []
        for number, spec in enumerate(specs):
            if isinstance(spec, SlotSpec):
                backend, state = None, next(layers[spec])
            else:
                group = 0 if number in whole else groups.get(spec.window, 0)
                backend = _Backend(getattr(ctx.kernels, spec.kernel), group)
                state = backend.pages(
                    _stored_as(spec, limits.kv_cache_dtype),
                    blocks[backend.group],
                    limits.block_size,
                    ctx.dtype,
                    ctx.device,
                )
            self._backends.append(backend)
            self.states.append(state)
        self._distinct = list(dict.fromkeys(filter(None, self._backends)))

    @property
    def nbytes(self) -> int:
        return sum(state.nbytes for state in self.states)

    def window(self, number: int) -> int:
        """That of the group whose blocks a state has, or else 0."""
        backend = self._backends[number]
        return self._windows[backend.group] if backend else 0

    def indices(self, layouts: Sequence[AttentionMetadata]) -> list[Any]:
        """One for each class of pages in each group."""
        return [pages.index(layouts[group], self._block_size, self._device) for pages, group in self._distinct]

    def fixed_indices(self, rows: int, widths: Sequence[int]) -> list[Any]:
        """The same for a graph, given the most blocks in a table of each group."""
        return [
            pages.fixed_index(rows, widths[group], self._block_size, self._device) for pages, group in self._distinct
        ]

    def refill(self, indices: list[Any], layouts: Sequence[AttentionMetadata]) -> None:
        for (pages, group), index in zip(self._distinct, indices, strict=True):
            pages.refill(index, layouts[group], self._block_size)

    def by_state(self, indices: list[Any]) -> list[Any]:
        """As ``Batch.indices``."""
        found = dict(zip(self._distinct, indices, strict=True))
        return [backend and found[backend] for backend in self._backends]

    def copy_states(self, copies: Iterable[Sequence[int]]) -> None:
        """Copy every layer's recurrent state from one row to another, for each such pair."""
        for source, target in copies:
            for stack in self._stacks.values():
                stack[:, target].copy_(stack[:, source])
