"""CUDA and NPU graphs: decode steps captured once for each of a few batch sizes, and replayed in one call."""

import bisect
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from polystage.engine.input_batch import PackedStep
from polystage.engine.kv_cache import KVCache
from polystage.engine.request import EngineConfig
from polystage.models.batch import Batch, TokenModel
from polystage.models.weight_builder import ModelContext
from polystage.platforms.collectives import Mesh
from polystage.platforms.kernels import Replay
from polystage.platforms.reference.paged_attention import AttentionMetadata
from polystage.platforms.transfer import copy_to_device

CAPTURE_SIZES = (1, 2, 4, 8, 16, 24, 32, 48, 64, 96, 128, 192, 256)
_MOST_RUN = 16  # rows of one sequence, each of which reads the whole context for itself
_TOLERANCE = 1e-2  # of the largest value


def capture_sizes(model: TokenModel, ctx: ModelContext, limits: EngineConfig) -> list[int]:
    """The batch sizes that get a graph."""
    if not ctx.kernels.capture or not model.capturable or model.code_width:
        return []
    most = min(limits.max_num_seqs * (1 + limits.max_draft_tokens), limits.max_num_batched_tokens, CAPTURE_SIZES[-1])
    return [size for size in CAPTURE_SIZES if size < most] + [most]


def on_any_rank(flag: bool, mesh: Mesh, device: torch.device) -> bool:
    """Whether it is set on any of the ranks that share these layers. All of them must ask."""
    group = mesh.experts if mesh.data.size > 1 else mesh.tensor
    return bool(group.all_reduce(torch.tensor([float(flag)]).to(device)).item())


def regular(step: PackedStep, model: TokenModel) -> bool:
    """Whether a graph that has enough rows can run it."""
    return int(step.counts.max()) <= _MOST_RUN and not (model.deepstack and step.embedded_rows is not None)


class GraphRunner:
    """Graphs of a rank's layers, for steps with few rows a sequence. The embedding and LM head are not captured.

    Each row passes as a sequence of its own, so the same graphs verify draft tokens. A step is padded to the next
    size with copies of the row that has the least context. A copy stores the same key and value in the same place, and
    goes to the same experts, so padding needs no room in the cache and no mask in a kernel.

    Attention groups exchange rows inside their graphs, so all capture together, and all replay the same size or none.
    """

    def __init__(
        self, model: TokenModel, ctx: ModelContext, limits: EngineConfig, cache: KVCache, sizes: list[int]
    ) -> None:
        self._model, self._ctx, self._cache, self.sizes = model, ctx, cache, sizes
        reaches = [limits.max_model_len, *(each.window + _MOST_RUN + limits.block_size for each in limits.windows)]
        self._widths = [-(-reach // limits.block_size) for reach in reaches]
        self._indices = {size: cache.fixed_indices(size, self._widths) for size in sizes}
        # The input and the output of every graph.
        self._stream = torch.empty(sizes[-1], model.hidden_size, dtype=ctx.dtype, device=ctx.device)
        self._positions = torch.empty(sizes[-1], model.axes, dtype=torch.int64, device=ctx.device)
        self._replays: dict[int, Replay] = {}

    def covers(self, step: PackedStep) -> bool:
        if step.groups:
            return max(step.groups.rows) <= self.sizes[-1] and not step.groups.irregular
        return len(step.tokens) <= self.sizes[-1] and regular(step, self._model)

    def __call__(self, layouts: list[AttentionMetadata], positions: np.ndarray, hidden: Tensor) -> Tensor:
        """What the model's ``forward`` gives for a step that is covered."""
        rows = self._ctx.mesh.rows
        size = self.sizes[bisect.bisect_left(self.sizes, rows.most(len(hidden)))]
        self._fill(size, layouts, positions, hidden)
        with rows.agreed([size], rows.real(len(hidden))):
            self._replays[size](*self._indices[size])
        return self._stream[: len(hidden)].clone()  # the next step may start while this is still being sent

    def record(self) -> str | None:
        """Returns what went wrong, if any rank that shares these layers cannot replay them. It dirties the cache."""
        # Largest first, so that the others fit in the memory that it has freed.
        for size in reversed(self.sizes):
            self.dummy_run(size)  # kernels are compiled, and peers connect, on first use
            if fault := self._agreed(self._capture, size) or self._agreed(self._compare, size):
                return fault
        return None

    def dummy_run(self, size: int, position: int = 0) -> None:
        """Run a graph's work eagerly, on a dummy row."""
        self._fill_dummy(size, position)
        self._work(size)()

    def _capture(self, size: int) -> None:
        assert self._ctx.kernels.capture
        self._replays[size] = self._ctx.kernels.capture(self._work(size))

    def _compare(self, size: int) -> None:
        """Compare a replay with an eager run at another position, which shows any value frozen in by the capture."""
        self.dummy_run(size, 1)
        expected = self._stream[:size].to("cpu", copy=True).float()
        self._fill_dummy(size, 1)
        self._replays[size](*self._indices[size])
        miss = float((self._stream[:size].cpu().float() - expected).abs().max() / expected.abs().max())
        if not miss <= _TOLERANCE:
            raise ValueError(f"a replay differs by {miss:.1e} of the largest value")

    def _agreed(self, attempt: Callable[[int], None], size: int) -> str | None:
        """The error of ``attempt`` on any rank. All must fall back together, or their collectives' shapes differ."""
        fault = None
        try:
            attempt(size)
        except Exception as error:
            fault = str(error).strip().partition("\n")[0] or type(error).__name__
        failed = on_any_rank(bool(fault), self._ctx.mesh, self._ctx.device)
        return fault or ("another rank failed" if failed else None)

    def _work(self, size: int) -> Callable[[], None]:
        stream, unread = self._stream[:size], self._positions[:0, 0]
        nowhere = AttentionMetadata(*(np.zeros(0, np.int64),) * 3)
        indices = self._cache.by_state(self._indices[size])
        batch = Batch(unread, self._positions[:size].T, nowhere, indices, unread, self._cache.states)

        def work() -> None:
            stream.copy_(self._model.forward(batch, stream))

        return work

    def _fill_dummy(self, size: int, position: int) -> None:
        row = torch.randn(1, self._model.hidden_size, generator=torch.Generator().manual_seed(position)) / 50
        layout = AttentionMetadata(np.array([position]), np.array([1]), np.zeros((1, 1), np.int64))
        hidden = row.to(self._ctx.dtype).to(self._ctx.device)
        self._fill(size, [layout] * len(self._widths), np.full((self._model.axes, 1), position), hidden)

    def _fill(self, size: int, layouts: list[AttentionMetadata], positions: np.ndarray, hidden: Tensor) -> None:
        count, (starts, counts, _) = len(hidden), layouts[0]
        self._stream[:count] = hidden
        if len(counts) < size:
            owners = np.repeat(np.arange(len(counts)), counts)
            within = np.arange(count) - (counts.cumsum() - counts)[owners]
            shortest = int((starts[owners] + within).argmin())
            rows = np.concatenate([np.arange(count), np.full(size - count, shortest)])
            owners, within, ones, positions = owners[rows], within[rows], np.ones_like(rows), positions[:, rows]
            layouts = [AttentionMetadata(each.starts[owners] + within, ones, each.tables[owners]) for each in layouts]
            if count < size:
                self._stream[count:size] = hidden[shortest]
        self._cache.refill(self._indices[size], layouts)
        copy_to_device(self._positions[:size], positions.T)
