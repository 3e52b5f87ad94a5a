"""The planner's predictions beside the bare engine on this CPU: ``python -m benchmarks.predicted MODEL...``."""

import argparse
import dataclasses
import itertools
import math
import random
import statistics
import time
from unittest import mock

import torch

from benchmarks.engine import ANSWER, BareEngine
from polystage.engine.request import Request, SamplingParams
from polystage.engine.token_engine import TokenEngine
from polystage.placement.load import Load
from polystage.placement.prediction import predict
from polystage.placement.speed_report import planned_engines
from polystage.platforms.host_speed import host_speed

MODELS = (
    "HuggingFaceTB/SmolLM2-135M-Instruct",
    "HuggingFaceTB/SmolLM2-360M-Instruct",
    "ibm-granite/granite-3.1-1b-a400m-instruct",
)
TIMED_TOKENS = 1024  # of prompts, at the least


class Clients:
    """Each sends a new request when its last one ends. They begin at evenly spaced steps."""

    def __init__(self, bare: BareEngine, load: Load) -> None:
        limits = dataclasses.replace(bare.plan.limits, max_draft_tokens=0)
        self._engine, self._load, self._random = TokenEngine(bare.runner, limits), load, random.Random(0)
        self._steps_each = load.output_tokens - 1 + math.ceil(load.prompt_tokens / limits.max_num_batched_tokens)
        self._numbers = itertools.count()
        self._latest: dict[str, float] = {}  # when each request was sent, or gave its last token
        self._waiting: set[str] = set()
        self.first_tokens: list[float] = []  # the seconds that each took
        self.later_tokens: list[float] = []

    def begin(self) -> None:
        for step in range(self._steps_each):
            while len(self._latest) * self._steps_each <= step * self._load.concurrency:
                self._send()
            self._step()

    def run(self, requests: int) -> float:
        """Until so many have ended, in seconds. It keeps the times of the tokens in that span alone."""
        self.first_tokens, self.later_tokens, began = [], [], time.perf_counter()
        for request in self._latest:
            self._latest[request] = began
        while requests > 0:
            requests -= self._step()
        return time.perf_counter() - began

    def _send(self) -> None:
        number, load = next(self._numbers), self._load
        prompt, sampling = self._random.choices(range(9999), k=load.prompt_tokens), SamplingParams(1.0, seed=number)
        self._engine.add(Request(str(number), prompt, load.output_tokens, sampling))
        self._latest[str(number)] = time.perf_counter()
        self._waiting.add(str(number))

    def _step(self) -> int:
        outputs, now = self._engine.step(), time.perf_counter()
        for each in outputs:
            (self.first_tokens if each.id in self._waiting else self.later_tokens).append(now - self._latest[each.id])
            self._latest[each.id] = now
            self._waiting.discard(each.id)
            if each.finish:
                del self._latest[each.id]
                self._send()
        return sum(bool(each.finish) for each in outputs)


def measured(bare: BareEngine, load: Load) -> tuple[float, float, float]:
    """Seconds to the first token and for each later one, and tokens a second."""
    clients = Clients(bare, load)
    # The steady state is reached without the layers, which would take minutes. Those requests' caches hold zeros.
    with mock.patch.object(bare.runner.model, "forward", lambda batch, hidden: hidden):
        clients.begin()
        clients.run(1)
    seconds = clients.run(1 if load.concurrency == 1 else max(3, TIMED_TOKENS // load.prompt_tokens))
    first, later = clients.first_tokens, clients.later_tokens
    return statistics.mean(first), statistics.mean(later), (len(first) + len(later)) / seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=MODELS)
    parser.add_argument("--concurrency", type=int, nargs="+", default=[1, 16])
    parser.add_argument("--prompt-tokens", type=int, nargs="+", default=[128, 1024])
    args = parser.parse_args()
    print(f"{host_speed().memory_gb_s:.0f} GB/s and {1e3 * host_speed().tflops:.0f} GFLOP/s. Predicted / measured:\n")
    print("| Model | At once | Tokens in | First token, ms | Each token, ms | Tokens/s |\n|---|--:|--:|--:|--:|--:|")
    for name in args.models:
        sizes = {"max_model_len": max(args.prompt_tokens) + ANSWER, "max_num_seqs": max(args.concurrency)}
        bare = BareEngine(name, "auto", **sizes, enable_prefix_caching=False)
        for state in bare.runner.cache.states:
            torch._foreach_zero_(state.tensors)
        for concurrency, prompt in itertools.product(args.concurrency, args.prompt_tokens):
            load = Load(concurrency, prompt, ANSWER)
            engines = planned_engines(bare.stage, bare.plan, bare.planned.fleet, load)
            assert engines
            expected = predict(engines, load)
            figures = (expected.ttft, expected.tpot, expected.tokens_per_second), measured(bare, load), (1e3, 1e3, 1)
            cells = (f"{a * k:,.1f} / {b * k:,.1f} ({a / b - 1:+.0%})" for a, b, k in zip(*figures, strict=True))
            print(f"| {name.split('/')[-1]} | {concurrency} | {prompt} | {' | '.join(cells)} |", flush=True)
        del bare


if __name__ == "__main__":
    main()
