"""Running a layer's routed experts wherever they are: dispatching rows to their ranks, and combining the results."""

import functools
from collections.abc import Callable

import torch
from torch import Tensor

from polystage.platforms.collectives import Mesh
from polystage.platforms.dispatch import DispatchConfig, ExpertsShape, Method
from polystage.platforms.reference.matrix import Matrix

# Every row may come to the same rank. So these, and not the number of attention groups, bound a step's memory.
ROWS_IN_A_ROUND = 1 << 15  # of all groups, that are exchanged at once
ROWS_AT_ONCE = 1 << 12  # that go through a rank's experts, which copy a row for each of its choices

Shared = Callable[[Tensor], Tensor]  # a tensor-parallel rank's term of the shared experts' result


class TokenDispatcher:
    """The ranks of one attention group give it the same rows, and get the same result. Rows never mix.

    ``up`` and ``down`` are this rank's share of the layer's ``slots``, or else a slice of every expert.
    """

    def __init__(
        self, config: DispatchConfig, mesh: Mesh, slots: int, up: Matrix, down: Matrix, movable: bool = False
    ) -> None:
        """Experts are ``movable`` if the rank that runs one may change."""
        self._config, self._mesh, self._up, self._down, self._slots = config, mesh, up, down, slots
        self._first = mesh.experts.share(slots).start
        self._per_rank = len(mesh.experts.share(slots, rank=0))
        self._ordered = config.ordered and (movable or mesh.data.size > 1)
        self.distinct = True  # no row chooses an expert twice, which fused operators forbid

    def __call__(self, x: Tensor, ids: Tensor, weights: Tensor, shared: Shared | None = None) -> Tensor:
        """The weighted sum of the results of each row's slots, and the shared experts' result."""
        mesh = self._mesh
        if mesh.data.size == 1:
            return self._reduce(self._terms(x, ids - self._first if self._first else ids, weights), x, shared)
        shape = self._shape(x, ids) if self.distinct else None
        return self.run(self._config.method(mesh.rows.most(len(x)), mesh.tensor.size, shape), x, ids, weights, shared)

    def run(self, method: Method, x: Tensor, ids: Tensor, weights: Tensor, shared: Shared | None = None) -> Tensor:
        """The same, by a method that all ranks agree on."""
        mesh, most = self._mesh, self._mesh.rows.most(len(x))
        if method is Method.ALL_GATHER:
            return self._reduce(_in_rounds(self._all_gather, mesh.data.size, most, x, ids, weights), x, shared)
        # Each rank of the group sends a run of its rows.
        group = mesh.tensor
        longest, each = -(-most // group.size), -(-len(x) // group.size)
        mine = slice(group.rank * each, (group.rank + 1) * each)
        exchange = self._fused if method is Method.FUSED else self._all_to_all
        mixed = _in_rounds(exchange, mesh.experts.size, longest, x[mine], ids[mine], weights[mine])
        if shared and not self._ordered:  # one collective then serves both
            total = shared(x)
            total[mine].add_(mixed)
            return group.all_reduce(total)
        if group.size > 1:
            mixed = group.all_gather(padded(mixed, each)).flatten(0, 1)[: len(x)]
        return mixed.add_(group.all_reduce(shared(x))) if shared else mixed

    def _terms(self, x: Tensor, local: Tensor, weights: Tensor) -> Tensor:
        """This rank's term of each row's sum. If the order matters, the terms of a row's choices lie side by side.

        Each of those is zero on all ranks but one, so adding them up across ranks rounds nothing.
        """
        if not self._ordered:
            return self._compute(x, local, weights)
        singly = x.repeat_interleave(local.shape[1], 0), local.reshape(-1, 1), weights.reshape(-1, 1)
        return self._compute(*singly).view(len(x), -1)

    def _compute(self, x: Tensor, local: Tensor, weights: Tensor) -> Tensor:
        if self._mesh.data.size == 1:
            return self._up.experts(self._down, x, local, weights)

        def piece(x: Tensor, local: Tensor, weights: Tensor, rows: int) -> Tensor:
            return self._up.experts(self._down, x, local, weights) if rows else x

        return _in_pieces(piece, ROWS_AT_ONCE, len(x), x, local, weights)

    def _reduce(self, terms: Tensor, x: Tensor, shared: Shared | None) -> Tensor:
        group = self._mesh.tensor
        if not self._ordered:
            return group.all_reduce(terms.add_(shared(x)) if shared else terms)
        mixed = _sum_in_order(group.all_reduce(terms), x.shape[1])
        return mixed.add_(group.all_reduce(shared(x))) if shared else mixed

    def _all_gather(self, x: Tensor, ids: Tensor, weights: Tensor, rows: int) -> Tensor:
        """A rank takes the rows of its counterparts in all groups, and so gets the sum of their terms for its own."""
        group = self._mesh.data

        def gathered(own: Tensor) -> Tensor:
            return group.all_gather(padded(own, rows)).flatten(0, 1)

        every, chosen, shares = _carry(gathered, x, ids + 1, weights)  # so that padding's zeros choose no expert
        terms = self._terms(every, chosen.sub_(1 + self._first), shares)
        return group.reduce_scatter(terms.view(group.size, rows, -1))[: len(x)]

    def _all_to_all(self, x: Tensor, ids: Tensor, weights: Tensor, rows: int) -> Tensor:
        """A row goes once to each rank that has any of its experts. One sum comes back, or else each choice's term."""
        group, top_k = self._mesh.experts, ids.shape[1]
        owners = self._spaced(ids) // self._per_rank
        choices = owners == torch.arange(group.size, device=x.device)[:, None, None]  # [ranks, rows, top k]
        visits = choices.any(2)
        (sent, received), (asked, answered) = self._counts(visits, choices, rows)
        sources = _places(visits, sum(sent))
        arrived, local, shares = _carry(
            lambda each: group.all_to_all(each.index_select(0, sources), sent, received), x, ids, weights
        )
        local -= self._first
        if not self._ordered:
            returned = group.all_to_all(self._compute(arrived, local, shares), received, sent).float()
            return returned.new_zeros(x.shape).index_add_(0, sources, returned).to(x.dtype)
        own = _places(((local >= 0) & (local < self._up.spec.groups))[None], sum(answered))
        results = self._compute(arrived[own // top_k], local.view(-1, 1)[own], shares.view(-1, 1)[own])
        terms = x.new_zeros(ids.numel(), x.shape[1])
        terms.index_copy_(0, _places(choices, sum(asked)), group.all_to_all(results, answered, asked))
        return _sum_in_order(terms.view(len(x), top_k * x.shape[1]), x.shape[1])

    def _counts(self, visits: Tensor, choices: Tensor, rows: int) -> list[list[list[int]]]:
        """Of rows and then of choices: how many go to each rank, and how many come from it. The host waits for them."""
        group, top_k = self._mesh.experts, choices.shape[2]
        if visits.is_meta:  # the worst: all ranks' rows come here, and this rank's go to as many as they can
            spread = [len(group.share(rows * top_k, rank=rank)) for rank in range(group.size)]
            crowded = [rows * min(top_k, self._per_rank)] * group.size
            return [[[min(rows, each) for each in spread], [rows] * group.size], [spread, crowded]]
        going, ones = torch.stack([visits.sum(1), choices.sum((1, 2))], 1).int(), [1] * group.size
        return torch.stack([going, group.all_to_all(going, ones, ones)]).cpu().permute(2, 0, 1).tolist()

    def _fused(self, x: Tensor, ids: Tensor, weights: Tensor, rows: int) -> Tensor:
        assert self._config.fused
        return self._config.fused(self._shape(x, ids), self._up, self._down, x, self._spaced(ids), weights, rows)

    def _shape(self, x: Tensor, ids: Tensor) -> ExpertsShape:
        return ExpertsShape(self._mesh.experts.size, self._per_rank, ids.shape[1], x.shape[1], x.dtype)

    def _spaced(self, ids: Tensor) -> Tensor:
        """Slots as they would be numbered if every rank had as many as the first."""
        fewer, fuller = divmod(self._slots, self._mesh.experts.size)
        return ids + (ids - fuller * self._per_rank).clamp_(min=0) // fewer if fuller else ids


def _in_rounds(exchange: Callable[..., Tensor], senders: int, most: int, *routed: Tensor) -> Tensor:
    """Each of the ``senders`` has up to ``most`` rows, and takes part in every round even when it has none left."""
    return _in_pieces(exchange, max(1, ROWS_IN_A_ROUND // senders), most, *routed)


def _in_pieces(work: Callable[..., Tensor], step: int, most: int, *routed: Tensor) -> Tensor:
    """``work`` takes a piece of each of ``routed``, and the length of that piece of ``most`` rows."""
    if most <= step:
        return work(*routed, most)
    whole = None
    for start in range(0, most, step)[: 2 if routed[0].is_meta else None]:  # a profile run learns all from two
        part = work(*(each[start : start + step] for each in routed), min(step, most - start))
        whole = part.new_empty(len(routed[0]), part.shape[1]) if whole is None else whole
        whole[start : start + step] = part
    assert whole is not None
    return whole


def _carry(move: Callable[[Tensor], Tensor], x: Tensor, ids: Tensor, weights: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Move rows with their choices, in as few collectives as their types allow. Float32 holds any id exactly."""
    top_k, routing = ids.shape[1], [ids.float(), weights.float()]
    if x.dtype == torch.float32:
        x, choices = move(torch.cat([x, *routing], 1)).split([x.shape[1], 2 * top_k], 1)
    else:
        x, choices = move(x), move(torch.cat(routing, 1))
    return x.contiguous(), choices[:, :top_k].long().contiguous(), choices[:, top_k:].contiguous()


def _places(flags: Tensor, count: int) -> Tensor:
    """Where in its own ``flags[i]``, flattened, each of the ``count`` true ones lies."""
    if flags.is_meta or not count:
        return flags.new_empty(count, dtype=torch.int64)
    return flags.flatten(1).nonzero()[:, 1].contiguous()


def _sum_in_order(terms: Tensor, width: int) -> Tensor:
    """Torch's own sum takes its terms in an order that depends on the tensor's shape."""
    first, *rest = terms.split(width, 1)
    return functools.reduce(Tensor.add_, rest, first.clone(memory_format=torch.contiguous_format))


def padded(x: Tensor, rows: int) -> Tensor:
    """With zeros after it, up to so many rows."""
    if len(x) == rows:
        return x
    longer = x.new_zeros(rows, *x.shape[1:])
    longer[: len(x)] = x
    return longer
