"""The host's own work for one decode step: ``python -m benchmarks.host``.

It times a driver's engine thread as on a card with graphs and async scheduling: scheduling, packing, sending to a peer,
the vendor's attention metadata, sampling and outputs. The model does nothing and has two tokens, and CPU tensors stand
for the card's, so what a driver takes to launch a kernel or a copy is not measured.
"""

import argparse
import contextlib
import dataclasses
import multiprocessing
import statistics
import threading
import time
from collections.abc import Iterator
from typing import Any
from unittest import mock

import torch
from torch import Tensor

from polystage.actors.protocol import wire
from polystage.actors.worker.loops import TokenLoop
from polystage.actors.worker.output_batcher import OutputBatcher
from polystage.actors.worker.watchdog import Watchdog
from polystage.engine.model_runner import ModelRunner
from polystage.engine.request import EngineConfig, Request, SamplingParams
from polystage.engine.token_engine import TokenEngine
from polystage.models.batch import Batch
from polystage.models.checkpoint.weights import Checkpoint
from polystage.models.decoder import Decoder
from polystage.models.phases import Spans
from polystage.models.weight_builder import ModelContext, WeightBuilder
from polystage.platforms.ascend.paged_attention import AscendKVCache
from polystage.platforms.kernels import Kernels
from polystage.platforms.nvidia.paged_attention import TritonKVCache
from polystage.platforms.reference.paged_attention import AttentionMetadata, KVCacheSpec
from polystage.platforms.registry import catalogue

PAGES = {"ascend": AscendKVCache, "nvidia": TritonKVCache}  # Kunlun's metadata is made inside the model's layers
SAMPLINGS = {
    "greedy": SamplingParams(),
    "top-p": SamplingParams(temperature=0.8, top_p=0.95),
    "penalties": SamplingParams(temperature=0.8, top_p=0.95, repetition_penalty=1.1, frequency_penalty=0.1),
}
STEPS, ROUNDS = 128, 7


class CardLogits(Tensor):
    """For these the sampler does what it does on a card, and not what is quickest on the CPU."""

    is_cpu = False
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]


class NoModel(Decoder):
    def __init__(self) -> None:
        self.hidden_size = self.vocab_size = 2

    def embed(self, batch: Batch) -> Tensor:
        return torch.ones(len(batch.tokens), 2)

    def forward(self, batch: Batch, hidden: Tensor) -> Tensor:
        return hidden

    def logits(self, hidden: Tensor, spans: Spans = ()) -> Tensor:
        return hidden.as_subclass(CardLogits)


class Peer:
    """The far end of a socket, which another thread empties."""

    def __init__(self) -> None:
        self.received = 0
        self._near, self._far = multiprocessing.Pipe()
        threading.Thread(target=self._drain, daemon=True).start()

    def tell(self, command: Any) -> None:
        self._near.send_bytes(data := wire.encode(command))
        self.received += len(data)

    def _drain(self) -> None:
        with contextlib.suppress(EOFError):
            while True:
                self._far.recv_bytes()


@contextlib.contextmanager
def gathering_one_column() -> Iterator[None]:
    """A card gathers a step's block tables from its own copy. The host's calls for that are the same at any width."""
    whole = AttentionMetadata.copy_tables

    def copy_tables(layout: Any, target: Tensor) -> None:
        whole(layout._replace(tables=dataclasses.replace(layout.tables, width=1)), target)

    with mock.patch.object(AttentionMetadata, "copy_tables", copy_tables):
        yield


def decoding(card: str, sequences: int, context: int, sampling: SamplingParams, peer: Peer) -> TokenEngine:
    """An engine whose sequences have all been prefilled. They reach the ends of their blocks at different steps."""
    platform, size = catalogue()[card].platform, catalogue()[card].block_size
    answer = (ROUNDS + 1) * STEPS + 2 * sequences
    length = context + size + answer
    limits = EngineConfig(length, sequences, length, size, sequences * -(-length // size), steps_in_flight=2)
    kernels = Kernels(pages=PAGES[platform], capture=lambda work: lambda *indices: None)
    ctx = ModelContext(torch.device("cpu"), torch.float32, kernels)
    builder = WeightBuilder(Checkpoint(None, torch.float32, None, False), ctx)
    builder.states.append(KVCacheSpec(1, 1))
    runner = ModelRunner(NoModel(), builder, limits)
    assert not runner.record()
    engine = TokenLoop(Watchdog(60, 2), runner, limits, 0, peer.tell).engine
    for number in range(sequences):
        settings = dataclasses.replace(sampling, seed=number)
        engine.add(Request(str(number), [1] * (context + number * 2 % size), answer, settings, salt=str(number)))
    while len(engine.step()) < sequences:
        pass
    return engine


def measure(card: str, sequences: int, context: int, sampling: SamplingParams) -> tuple[list[float], float]:
    """Each round's CPU seconds a step, and the bytes that a peer gets for a step."""
    peer, batcher, rounds = Peer(), OutputBatcher(0), []
    engine = decoding(card, sequences, context, sampling, peer)
    peer.received = 0
    with gathering_one_column():
        for _ in range(ROUNDS):
            began = time.thread_time()
            outputs = sum(len(batcher.add(engine.step(), time.monotonic())) for _ in range(STEPS))
            rounds.append((time.thread_time() - began) / STEPS)
            assert outputs == STEPS * sequences
    return rounds, peer.received / (ROUNDS * STEPS)


def main() -> None:
    cards = [name for name, card in catalogue().items() if card.platform in PAGES]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--card", choices=cards, default="ascend-910b", help="sets the block size and the metadata")
    parser.add_argument("--sequences", type=int, default=256)
    parser.add_argument("--context", type=int, default=32768)
    parser.add_argument("--sampling", choices=SAMPLINGS, nargs="+", default=list(SAMPLINGS))
    args = parser.parse_args()
    torch.set_num_threads(1)
    print("| Sampling | Median ms a step | Least | KiB to a peer |\n|---|---|---|---|")
    for name in args.sampling:
        rounds, sent = measure(args.card, args.sequences, args.context, SAMPLINGS[name])
        print(f"| {name} | {statistics.median(rounds) * 1e3:.2f} | {min(rounds) * 1e3:.2f} | {sent / 1024:.1f} |")


if __name__ == "__main__":
    main()
