"""The bare engine on the CPU, beside the machine's limits: ``python -m benchmarks.engine MODEL``."""

import argparse
import dataclasses
import random
import statistics
import time
from collections.abc import Callable

import torch

from polystage.cluster.launch import plan_or_problem
from polystage.engine.request import Limits, Request
from polystage.engine.runner import Runner
from polystage.engine.token_engine import TokenEngine
from polystage.models.registry import open_model
from polystage.models.scope import Scope, Site
from polystage.models.stage import DecoderStage
from polystage.models.text import Text
from polystage.placement.options import Options
from polystage.platforms.cpu.kernels import KERNELS
from polystage.platforms.cpu.platform import CpuPlatform
from polystage.platforms.reference.matrix import Matrix

ANSWER = 64
CASES = {"1": (1, 128), "16": (16, 128), "64": (64, 128), "long": (1, 2048)}  # requests at once, and each one's prompt
CODE = "".join(
    f"def get_{each}(record):\n    return record.get('{each}', None)\n\n"
    for each in ("name", "age", "city", "zip", "mail")
)
PROMPTS = {
    "copying": f"Repeat this code exactly, changing nothing:\n\n{CODE}",
    "writing": "Tell me a story about a lighthouse keeper.",
}


def seconds(work: Callable[[], object]) -> float:
    began = time.perf_counter()
    work()
    return time.perf_counter() - began


def machine_limits() -> tuple[float, float]:
    """Bytes read and float32 operations a second: the best of torch's sum over 1 GiB, and of its matrix product."""
    values, square = torch.ones(1 << 28), torch.ones(2048, 2048)
    reading, multiplying = (min(seconds(work) for _ in range(5)) for work in (values.sum, lambda: square @ square))
    return values.nbytes / reading, 2 * 2048**3 / multiplying


def least_seconds(stage: DecoderStage, scope: Scope, limits: tuple[float, float], requests: int, prompt: int) -> float:
    """For the matrices alone: each step takes the longer of reading its weights and multiplying by them."""
    experts = stage.spec.experts
    matrices = [each.value for each in scope.parameters if isinstance(each.value, Matrix)]

    def step(rows: int, sampled: int) -> float:
        read = operations = 0.0
        for each in matrices:
            spec = each.spec
            picks = experts.top_k if experts and spec.routed else 1
            read += each.nbytes * (1 - (1 - picks / spec.groups) ** rows)
            operations += 2 * spec.rows * spec.columns * picks * (sampled if spec.rows == stage.vocab_size else rows)
        return max(read / limits[0], operations / limits[1])

    return step(requests * prompt, requests) + (ANSWER - 1) * step(requests, requests)


def answer(runner: Runner, limits: Limits, prompts: list[list[int]], count: int) -> list[int]:
    engine, tokens = TokenEngine(runner, limits), []
    for number, prompt in enumerate(prompts):
        engine.add(Request(str(number), prompt, count))
    while engine.busy:
        tokens += [token for each in engine.step() for token in each.tokens]
    return tokens


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--quantization", default="auto")
    parser.add_argument("--cases", nargs="*", choices=[*CASES, *PROMPTS], default=[*CASES, *PROMPTS])
    parser.add_argument("--rounds", type=int, default=3)
    args, rng = parser.parse_args(), random.Random(0)
    options = Options(device="cpu", quantization=args.quantization, max_model_len=2048 + ANSWER)
    plan, model = plan_or_problem(args.model, options, None, None).plans[0].main, open_model(args.model)
    stage = model.language
    assert isinstance(stage, DecoderStage)
    stage.fetch()
    built, scope = stage.build(Site(CpuPlatform().activate("0"), torch.float32, KERNELS, weights=plan.weights))
    scope.load()
    runner, plain, limits = (
        Runner(built, scope, plan.limits),
        dataclasses.replace(plan.limits, guesses=0),
        machine_limits(),
    )
    answer(runner, plain, [[1] * 8], 4)
    print(f"{args.model}, {plan.weight_format}. Limits: {limits[0] / 1e9:.1f} GB/s and {limits[1] / 1e9:.0f} GFLOP/s.")
    for case in args.cases:
        if case in CASES:
            requests, length = CASES[case]
            rounds = [[rng.choices(range(9999), k=length) for _ in range(requests)] for _ in range(args.rounds)]
            taken = statistics.median(seconds(lambda each=each: answer(runner, plain, each, ANSWER)) for each in rounds)  # type: ignore[misc]
            share = least_seconds(stage, scope, limits, requests, length) / taken
            print(
                f"{requests} at once, {length} in: {requests * ANSWER / taken:.1f} tokens/s, {share:.0%} of the limit",
                flush=True,
            )
        else:
            ratio = speed_up(runner, plan.limits, Text(model.source), PROMPTS[case], args.rounds)
            print(f"{case}: guessing gives {ratio:.2f}x", flush=True)


def speed_up(runner: Runner, limits: Limits, text: Text, prompt: str, rounds: int) -> float:
    """Of a whole request with 128 tokens out, interleaved."""
    chat = text.tokenizer.apply_chat_template(
        [{"role": "user", "content": prompt}], tokenize=False, add_generation_prompt=True
    )
    tokens, answers = text.tokenizer.encode(chat, add_special_tokens=False), []

    def timed(guesses: int) -> float:
        return seconds(
            lambda: answers.append(answer(runner, dataclasses.replace(limits, guesses=guesses), [tokens], 128))
        )

    ratio = statistics.median(timed(0) / timed(limits.guesses) for _ in range(rounds))
    assert all(each == answers[0] for each in answers), "guessing changed an answer"
    return ratio


if __name__ == "__main__":
    main()
