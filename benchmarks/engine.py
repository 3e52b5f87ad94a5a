"""The bare engine on the CPU, beside the machine's limits: ``python -m benchmarks.engine MODEL``."""

import argparse
import dataclasses
import random
import statistics
from typing import Any

import torch

from benchmarks.roofline import Machine, least_seconds, measured, seconds
from polystage.cluster.launch.planning import plan_or_problem
from polystage.engine.model_runner import ModelRunner
from polystage.engine.request import Request
from polystage.engine.token_engine import TokenEngine
from polystage.models.stage import DecoderStage
from polystage.models.text import Text
from polystage.models.weight_builder import ModelContext
from polystage.placement.options import Options
from polystage.platforms.cpu.kernels import KERNELS
from polystage.platforms.cpu.platform import CpuPlatform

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


class BareEngine:
    """A model as a rank on the CPU would hold it, with nothing around it."""

    def __init__(self, name: str, quantization: str, **flags: Any) -> None:
        options = Options(device="cpu", quantization=quantization, max_model_len=2048 + ANSWER).with_flags(**flags)
        self.planned = plan_or_problem(name, options, None, None)
        self.plan, model = self.planned.plans[0].main, self.planned.models[0]
        assert isinstance(model.language, DecoderStage)
        self.stage, self.text, self._random = model.language, Text(model.source), random.Random(0)
        self.stage.fetch()
        ctx = ModelContext(CpuPlatform().activate("0"), torch.float32, KERNELS, weights=self.plan.weights)
        built, self.builder = self.stage.build(ctx)
        self.builder.load()
        self.runner = ModelRunner(built, self.builder, self.plan.limits)
        self.answer([[1] * 8], 4)

    def answer(self, prompts: list[list[int]], count: int, drafts: int = 0) -> list[int]:
        engine, tokens = TokenEngine(self.runner, dataclasses.replace(self.plan.limits, max_draft_tokens=drafts)), []
        for number, prompt in enumerate(prompts):
            engine.add(Request(str(number), prompt, count))
        while engine.busy:
            tokens += [token for each in engine.step() for token in each.tokens]
        return tokens

    def timed(self, requests: int, length: int) -> float:
        """Seconds to answer that many new prompts at once."""
        prompts = [self._random.choices(range(9999), k=length) for _ in range(requests)]
        return seconds(lambda: self.answer(prompts, ANSWER))


def speed_up(bare: BareEngine, prompt: str, rounds: int) -> float:
    """Of a whole request with 128 tokens out, interleaved."""
    tokenizer, messages = bare.text.tokenizer, [{"role": "user", "content": prompt}]
    chat = tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True)
    tokens, answers = tokenizer.encode(chat, add_special_tokens=False), []

    def timed(drafts: int) -> float:
        return seconds(lambda: answers.append(bare.answer([tokens], 128, drafts)))

    ratio = statistics.median(timed(0) / timed(bare.plan.limits.max_draft_tokens) for _ in range(rounds))
    assert all(each == answers[0] for each in answers), "speculative decoding changed an answer"
    return ratio


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--quantization", default="auto")
    parser.add_argument("--cases", nargs="*", choices=[*CASES, *PROMPTS], default=[*CASES, *PROMPTS])
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    bare, tries, speeds = BareEngine(args.model, args.quantization), [measured()], {}
    for requests, length in (CASES[case] for case in args.cases if case in CASES):
        taken = statistics.median(bare.timed(requests, length) for _ in range(args.rounds))
        speeds[requests, length] = requests * ANSWER / taken
        tries.append(measured())  # a virtual machine's cores come and go, and a limit is the best that they do
    machine = Machine(*map(max, zip(*tries, strict=True)))
    print(f"{bare.plan.weight_format}; {machine.bandwidth / 1e9:.1f} GB/s and {machine.compute / 1e9:.0f} GFLOP/s")
    for (requests, length), speed in speeds.items():
        limit = requests * ANSWER / least_seconds(bare.stage, bare.builder, machine, requests, length, ANSWER)
        print(f"{requests} at once, {length} in: {speed:.1f} tokens/s, {speed / limit:.0%} of {limit:.0f}", flush=True)
    for case in (case for case in args.cases if case in PROMPTS):
        print(f"{case}: speculative decoding gives {speed_up(bare, PROMPTS[case], args.rounds):.2f}x", flush=True)


if __name__ == "__main__":
    main()
