"""Speculative decoding with a drafter's model, in the bare engine on the CPU: ``python -m benchmarks.speculation``."""

import argparse
import dataclasses
import json
import statistics
import time
from typing import Any

from benchmarks.engine import BareEngine
from polystage.engine.request import Request, SamplingParams
from polystage.engine.token_engine import TokenEngine

_TASKS = (
    "Write a Python function that {}, and explain it.",
    "Explain in detail {}.",
    "Tell me a long story about {}.",
    "List ten tips for {}.",
)
_TOPICS = (
    ("merges two sorted lists", "how vaccines work", "a lighthouse keeper", "learning a language"),
    ("counts the words in a file", "why the sky is blue", "a lost robot", "a job interview"),
    ("finds prime numbers", "what inflation is", "two rival bakers", "saving money"),
    ("reverses a linked list", "how rivers form", "a winter journey", "sleeping well"),
)
QUESTIONS = [task.format(topic) for topics in _TOPICS for task, topic in zip(_TASKS, topics, strict=True)]


def serve(engine: TokenEngine, requests: list[Request], at_once: int) -> tuple[float, dict[str, list[int]]]:
    """Tokens a second, prefill included, and the answers."""
    answers: dict[str, list[int]] = {each.id: [] for each in requests}
    began = time.perf_counter()
    for first in range(0, len(requests), at_once):
        for request in requests[first : first + at_once]:
            engine.add(request)
        while engine.busy:
            for output in engine.step():
                answers[output.id] += output.tokens
    return sum(map(len, answers.values())) / (time.perf_counter() - began), answers


def compare(bare: BareEngine, requests: list[Request], at_once: int, rounds: int) -> str:
    """A row of the table. The engines take turns, and each keeps what it has learned, as a server does."""
    modes: list[dict[str, Any]] = [{"max_draft_tokens": 0}, {"adaptive_drafts": False}, {}]
    engines = [TokenEngine(bare.runner, dataclasses.replace(bare.plan.limits, **each)) for each in modes]
    runs = [[serve(engine, requests, at_once) for engine in engines] for _ in range(rounds)]
    assert all(answers == runs[0][0][1] for run in runs for _, answers in run), "drafts changed an answer"
    plain, *others = (statistics.median(speed for speed, _ in mode) for mode in zip(*runs, strict=True))
    forced = engines[1].scheduler
    accepted = forced.num_accepted_tokens
    cells = [at_once, f"{accepted / forced.num_draft_tokens:.0%}", f"{1 + accepted / forced.num_drafts:.2f}"]
    cells += [f"{plain:.1f}", *(f"{each:.1f} ({each / plain:.2f}x)" for each in others)]
    return f"| {' | '.join(map(str, cells))} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    default = {"model": "HuggingFaceTB/SmolLM2-135M-Instruct", "num_speculative_tokens": 3}
    parser.add_argument("--speculative-config", default=json.dumps(default))
    parser.add_argument("--quantization", default="auto")
    parser.add_argument("--requests", type=int, nargs="+", choices=range(1, len(QUESTIONS) + 1), default=[1, 16])
    parser.add_argument("--tokens", type=int, default=64)
    parser.add_argument("--temperature", type=float, default=0.0)
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    bare = BareEngine(
        args.model, args.quantization, speculative_config=args.speculative_config, enable_prefix_caching=False
    )
    tokenizer, requests = bare.text.tokenizer, []
    for number, question in enumerate(QUESTIONS):
        messages = [{"role": "user", "content": question}]
        chat = tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True)
        sampling = SamplingParams(args.temperature, seed=number)
        requests.append(Request(str(number), tokenizer.encode(chat, add_special_tokens=False), args.tokens, sampling))
    bare.answer([[1] * 8], 8, bare.plan.limits.max_draft_tokens)
    print(
        "| Requests | Accepted | Tokens a step | No drafts, tokens/s | Forced | Adaptive |\n|--:|--:|--:|--:|--:|--:|"
    )
    for count in args.requests:
        print(compare(bare, requests[: max(count, len(_TASKS))], count, args.rounds), flush=True)


if __name__ == "__main__":
    main()
