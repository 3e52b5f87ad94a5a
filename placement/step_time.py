"""The time of one step of a replica: a roofline for each kernel, then the collectives and the host."""

import functools
import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch

from polystage.models.stage import TokenStage
from polystage.placement.step_work import Attention, LayerWork, Matmul, StageWork
from polystage.platforms.cards import Card, CardSpeed
from polystage.platforms.dispatch import ExpertsShape, Method
from polystage.platforms.parallel_config import ParallelConfig

# In seconds. docs/speed.md says where each comes from.
_KERNEL = 3e-6  # on the device, however little it does
_OPERATOR = 10e-6  # of the host, to launch one without a graph
_STEP, _SEQUENCE = 0.8e-3, 3.5e-6  # of the host, to schedule, sample and deliver
_AGREEMENT = 0.3e-3  # of the attention groups on their row counts
_LINK_LATENCY, _NETWORK_LATENCY = 10e-6, 25e-6
_LINK_EFFICIENCY = 0.7
_SAMPLING = 16  # bytes moved for each logit


class Step(NamedTuple):
    """The rows of the attention group that has most. Counts are means, so they need not be whole."""

    decodes: float = 0  # sequences
    context: float = 0  # of each of those
    prefill: float = 0  # rows of prompts
    prompt: float = 0  # the length of those prompts
    drafts: int = 0  # for each sequence that decodes
    others_prefill: float | None = None  # the mean of ``prefill`` over all groups, if it is less

    @property
    def decode_rows(self) -> float:
        return self.decodes * (1 + self.drafts)

    @property
    def rows(self) -> float:
        return self.decode_rows + self.prefill

    @property
    def mean_rows(self) -> float:
        return self.rows if self.others_prefill is None else self.decode_rows + self.others_prefill

    @property
    def sequences(self) -> float:
        return self.decodes + (max(1, self.prefill / self.prompt) if self.prefill else 0)


class Spread(NamedTuple):
    """The most nodes that any tensor group, any set of ranks with the same layers, and any replica lies on."""

    tensor: int = 1
    layer: int = 1
    replica: int = 1

    @classmethod
    def of(cls, nodes: Sequence[str], parallel: ParallelConfig) -> "Spread":
        """From the node of each rank."""
        sizes = parallel.tensor, parallel.layer_size, parallel.world_size
        return cls(*(max(len(set(nodes[at : at + size])) for at in range(0, len(nodes), size)) for size in sizes))


@dataclass(frozen=True)
class StepTimer:
    stage: TokenStage
    work: StageWork
    card: Card
    speed: CardSpeed
    dtype: str
    parallel: ParallelConfig
    spread: Spread
    enforce_eager: bool = False

    def seconds(self, step: Step, in_flight: float = 1) -> float:
        """From one token of a sequence to its next. A pipeline has ``in_flight`` such steps at once."""
        parallel, counts = self.parallel, self._counts
        replayed = not step.prefill and step.rows <= self.work.replayed_rows and not self.enforce_eager
        layers = sum(count * self._layer(self.work.layers[kind], step) for kind, count in counts.items())
        launching = 0 if replayed else _OPERATOR * sum(n * self.work.layers[k].launches for k, n in counts.items())
        ends = self._head(step.decode_rows + (step.prefill and step.prefill / step.prompt)) + self._drafting(step)
        host = _STEP + _SEQUENCE * step.sequences + _AGREEMENT * (parallel.data > 1)
        if parallel.pipeline == 1:
            # A card computes while the host launches, and schedules the next step too unless it needs drafts.
            if self.card.host or step.drafts:
                return self._both(layers + ends, launching) + host
            return max(layers + ends, launching + host)
        layers, depth = self._both(layers, launching), counts.total()
        hop = self._transfer(step.rows * self.work.stream_bytes, self.spread.replica > self.spread.layer)
        slowest = max(math.ceil(depth / parallel.pipeline) * layers / depth, layers / parallel.pipeline + ends + host)
        return max(layers + ends + host + parallel.pipeline * hop, in_flight * (slowest + hop))

    def _both(self, device: float, host: float) -> float:
        return device + host if self.card.host else max(device, host)

    @functools.cached_property
    def _counts(self) -> Counter[int]:
        return Counter(self.stage.layer_kinds)

    def _layer(self, work: LayerWork, step: Step) -> float:
        rows, tensor = step.rows, self.parallel.tensor
        seconds = _KERNEL * work.launches + self._roofline(rows * work.row_bytes, 0)
        seconds += sum(self._matmul(each, rows) for each in work.matmuls)
        seconds += sum(self._attention(each, step) for each in work.attentions)
        if work.state_bytes:
            rate = 1e12 * self.speed.tflops_32 * self.speed.attention_efficiency
            seconds += self._roofline(2 * step.sequences * work.state_bytes, rows * work.state_flops / rate)
        seconds += sum(self._ring(2 * rows * each, tensor, self.spread.tensor) for each in work.reduced)
        return seconds + (self._experts(work, step) if work.experts else 0)

    def _head(self, rows: float) -> float:
        logits, tensor = rows * self.stage.vocab_size, self.parallel.tensor
        gathering = self._ring(logits * (4 if self.dtype == "float32" else 2), tensor, self.spread.tensor)
        return (
            min(1, rows) * self._matmul(self.work.head, max(1, rows))
            + gathering
            + self._roofline(logits * _SAMPLING, 0)
        )

    def _drafting(self, step: Step) -> float:
        """The first pass sees all the rows that the target does. An MTP layer is built as the model's last one is."""
        if not step.drafts:
            return 0.0
        work = self.work.drafter or self.work.layers[self.stage.layer_kinds[-1]]
        later = self._layer(work, Step(step.decodes, step.context)) if step.drafts > 1 and step.decodes else 0
        return self._layer(work, step) + (step.drafts - 1) * later + step.drafts * self._head(step.decodes)

    def _roofline(self, moved: float, computing: float) -> float:
        reading = moved / (1e9 * self.speed.memory_gb_s * self.speed.memory_efficiency)
        # A core waits for memory that its few loads in flight have not hidden.
        return math.hypot(reading, computing) if self.card.host else max(reading, computing)

    @functools.cached_property
    def _flops(self) -> float:
        return 1e12 * (self.speed.tflops_32 if self.dtype == "float32" else self.speed.tflops_16)

    def _matmul(self, each: Matmul, rows: float, matrices: float = 1, routed: bool = False) -> float:
        speed = self.speed
        narrow = each.rounded in speed.formats_8 and (speed.experts_8 or not routed)
        rate = (1e12 * speed.tflops_8 if narrow else self._flops) * speed.matmul_efficiency
        return self._roofline(matrices * each.read + rows * each.row_bytes, rows * each.flops / rate)

    def _attention(self, each: Attention, step: Step) -> float:
        rate = self._flops * self.speed.attention_efficiency

        def part(sequences: float, rows: float, seen: float) -> float:
            moved = max(sequences * each.read, rows * each.pair_bytes) * seen
            return self._roofline(moved, rows * seen * each.flops / rate)

        seconds = part(step.decodes, step.decode_rows, min(step.context / each.ratio, each.most))
        if step.prefill:
            # The mean over a prompt's rows, of which the early ones see fewer entries.
            entries = step.prompt / each.ratio
            most = min(entries, each.most)
            seconds += part(step.sequences - step.decodes, step.prefill, most - most * most / (2 * entries))
        return seconds

    def _experts(self, work: LayerWork, step: Step) -> float:
        """On the busiest rank, if each row chooses its experts at random."""
        ranks, total, rows = self.parallel.expert, work.expert_count, step.mean_rows * self.parallel.data
        held, chance, luck = math.ceil(total / ranks), work.top_k / total, math.sqrt(2 * math.log(ranks))
        chosen = 1 - (1 - chance) ** max(1, rows)
        distinct = min(held, held * chosen + luck * math.sqrt(held * chosen * (1 - chosen)))
        pairs = rows * chance * held + luck * math.sqrt(rows * chance * held)
        seconds = sum(self._matmul(each, pairs, distinct, routed=True) for each in work.experts)
        return seconds + (self._exchange(work, step) if self.parallel.data > 1 else 0)

    def _exchange(self, work: LayerWork, step: Step) -> float:
        """Rows travel to their experts and back."""
        parallel, nodes, row, dtype = self.parallel, self.spread.layer, work.reduced[-1], getattr(torch, self.dtype)
        ranks, slots = parallel.expert, work.expert_count + parallel.redundant_experts
        shape = ExpertsShape(ranks, math.ceil(slots / ranks), work.top_k, row // dtype.itemsize, dtype)
        method = self.work.dispatch.method(math.ceil(step.rows), parallel.tensor, shape)
        if method is Method.ALL_GATHER:
            return 2 * self._ring(step.rows * parallel.data * row, parallel.data, nodes)
        # Fused operators send a row to each of its experts, and an all-to-all to each rank that has any.
        copies = work.top_k if method is Method.FUSED else ranks * (1 - (1 - 1 / ranks) ** work.top_k)
        sent = step.rows / parallel.tensor * copies * row
        local = ranks / nodes
        near, far = sent * (local - 1) / ranks / self._link(local), sent * (1 - 1 / nodes) / self._network
        return 2 * (max(near, far) + (_NETWORK_LATENCY if nodes > 1 else _LINK_LATENCY))

    def _ring(self, size: float, ranks: int, nodes: int) -> float:
        """An all-gather that gives so many bytes: within nodes, and then with each card's share between them."""
        if ranks == 1:
            return 0.0
        local = max(1, ranks / nodes)
        near, far = size * (1 - 1 / local) / self._link(local), size / local * (1 - 1 / nodes) / self._network
        return near + far + (_NETWORK_LATENCY if nodes > 1 else _LINK_LATENCY)

    def _transfer(self, size: float, far: bool) -> float:
        return size / self._network + _NETWORK_LATENCY if far else size / self._link(2) + _LINK_LATENCY

    def _link(self, ranks: float) -> float:
        share = min(1, max(1, ranks - 1) / max(1, self.card.per_node - 1)) if self.speed.full_mesh else 1
        return 1e9 * self.speed.link_gb_s * share * _LINK_EFFICIENCY

    @property
    def _network(self) -> float:
        return 1e9 * self.speed.network_gb_s * _LINK_EFFICIENCY
