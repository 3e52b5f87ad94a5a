"""From the times of steps to what clients see: time to first token, time per output token and throughput.

The state is steady: requests are spread evenly over the engines, and start at evenly spaced times.
"""

import math
from dataclasses import dataclass, replace
from typing import Any

from polystage.placement.load import Load
from polystage.placement.step_time import Step, StepTimer

_SOCKET_GB_S = 2.0  # what one rank sends of a KV cache, through host memory


@dataclass(frozen=True)
class Prediction:
    load: Load
    ttft: float  # seconds, with any wait for a place in an engine
    tpot: float  # seconds
    queued: bool  # there are more requests than the engines can run
    drafts: int  # for each sequence in a step

    @property
    def tokens_per_second(self) -> float:
        """Of output, for all requests together."""
        load = self.load
        return load.concurrency * load.output_tokens / (self.ttft + (load.output_tokens - 1) * self.tpot)

    @property
    def within_limits(self) -> bool:
        return 1e3 * self.ttft <= self.load.max_ttft_ms and 1e3 * self.tpot <= self.load.max_tpot_ms

    @property
    def carries(self) -> bool:
        return self.within_limits and not self.queued

    @property
    def score(self) -> tuple[bool, float]:
        return self.within_limits, self.tokens_per_second

    def as_json(self) -> dict[str, Any]:
        load = {key: getattr(self.load, key) for key in ("concurrency", "prompt_tokens", "output_tokens")}
        times = {"ttft_ms": 1e3 * self.ttft, "tpot_ms": 1e3 * self.tpot, "tokens_per_second": self.tokens_per_second}
        verdicts = {"queued": self.queued, "within_limits": self.within_limits, "draft_tokens": self.drafts}
        return load | {key: round(value, 2) for key, value in times.items()} | verdicts


@dataclass(frozen=True)
class Engines:
    """The engines of a stage, which are all alike."""

    timer: StepTimer
    replicas: int
    most_running: int  # requests of the load's length in each
    step_rows: int
    drafts: int = 0

    @property
    def count(self) -> int:
        return self.replicas * self.timer.parallel.data

    @property
    def ranks(self) -> int:
        return self.replicas * self.timer.parallel.world_size


def predict(engines: Engines, load: Load, prefill: Engines | None = None) -> Prediction:
    """With ``prefill``, those compute the prompts. Engines draft only as many tokens as pay, which may be none."""
    options = (replace(engines, drafts=count) for count in range(engines.drafts + 1))
    found = (_apart(prefill, each, load) if prefill else _together(each, load) for each in options)
    return max(found, key=lambda each: (each.carries, *each.score))


def predict_decode(engines: Engines, load: Load) -> Prediction:
    """If other engines computed the prompts in no time."""
    wait, tpot, queued = _serve(engines, replace(load, output_tokens=max(2, load.output_tokens)), load.concurrency, 0)
    return Prediction(load, wait + tpot, tpot, queued, engines.drafts)


def by_prefill_speed(stages: list[Engines], load: Load) -> list[Engines]:
    """Those that compute the most prompts for each card come first, when their steps are full."""

    def speed(engines: Engines) -> float:
        prompts = Load(engines.count * _prompts_at_once(engines, load), load.prompt_tokens, 1)
        return _together(replace(engines, drafts=0), prompts).tokens_per_second / engines.ranks

    return sorted(stages, key=speed, reverse=True)


def _prompts_at_once(engines: Engines, load: Load) -> int:
    return engines.timer.parallel.pipeline * math.ceil(engines.step_rows / load.prompt_tokens)


def _together(engines: Engines, load: Load) -> Prediction:
    ttft, tpot, queued = _serve(engines, load, load.concurrency, load.prompt_tokens)
    return Prediction(load, ttft, tpot, queued, engines.drafts)


def _serve(engines: Engines, load: Load, requests: float, computed: int) -> tuple[float, float, bool]:
    """The two times, and whether requests queue, if the engines compute so many rows of each prompt."""
    timer, drafts = engines.timer, engines.drafts
    offered = max(1, requests / engines.count)
    running = min(offered, max(1, engines.most_running), max(1, engines.step_rows // (1 + drafts)))
    in_flight = min(running, timer.parallel.pipeline)
    batch = running / in_flight
    busy = min(1, max(1, requests / engines.replicas) / timer.parallel.data)  # the share of a replica's groups

    # A request lives for so many steps, in which every request of its batch is replaced once.
    decoding = (load.output_tokens - 1) / sum(load.draft_acceptance**each for each in range(drafts + 1))
    chunks = math.ceil(computed / max(1, engines.step_rows - (batch - 1) * (1 + drafts) * bool(decoding)))
    steps = max(1e-9, chunks + decoding, batch * (computed + decoding * (1 + drafts)) / engines.step_rows)
    context = load.prompt_tokens + load.output_tokens / 2
    mixed = pure = 0.0
    own = min(1, batch * chunks / steps)  # the share of its steps that have rows of a prompt
    # Attention groups, and the steps in a pipeline, all wait for the slowest.
    slowed = 1 - (1 - own) ** (busy * timer.parallel.data * in_flight)
    if own:
        rows, decodes = batch * computed / (own * steps), max(0, batch * (decoding / steps - 1 + own) / own)
        step = Step(decodes, context, rows, load.prompt_tokens, drafts, rows * busy * own / slowed)
        mixed = timer.seconds(step, in_flight)
    if slowed < 1:
        pure = timer.seconds(Step(batch, context, drafts=drafts), in_flight)
    life, ttft = steps * (slowed * mixed + (1 - slowed) * pure), (steps - decoding) * mixed
    tpot = (life - ttft) / (load.output_tokens - 1) if decoding else 0.0
    return ttft + life * (offered / running - 1), tpot, offered > running


def _apart(prefill: Engines, decode: Engines, load: Load) -> Prediction:
    """Requests divide between the two so that as many pass through each in a second."""
    prompts, total = replace(load, output_tokens=1), load.concurrency
    # It has room for more, but any beyond the prompts of its steps in flight, and of the next, only wait.
    prefill = replace(prefill, drafts=0, most_running=min(prefill.most_running, 2 * _prompts_at_once(prefill, load)))
    rate = 1e9 * min(_SOCKET_GB_S, prefill.timer.speed.network_gb_s, decode.timer.speed.network_gb_s)
    sending = load.prompt_tokens * decode.timer.work.cache_bytes / decode.timer.parallel.pipeline / rate
    last_chunk = sending * min(1, prefill.step_rows / load.prompt_tokens)

    def at(decoding: float) -> tuple[Prediction, float]:
        """And how many requests would then be decoding."""
        waiting = total - decoding
        computing, _, crowded = _serve(prefill, prompts, waiting, load.prompt_tokens)
        # Each chunk is sent while the next is computed.
        first = max(computing + last_chunk, sending * max(1, waiting / min(prefill.count, decode.count)))
        wait, tpot, queued = _serve(decode, load, decoding, 0)
        later = wait + (load.output_tokens - 1) * tpot
        return Prediction(load, first + wait, tpot, queued or crowded, decode.drafts), total * later / (first + later)

    low, high = 0.0, float(total)
    for _ in range(12):
        middle = (low + high) / 2
        low, high = (middle, high) if at(middle)[1] > middle else (low, middle)
    return at((low + high) / 2)[0]
