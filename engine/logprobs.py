"""Logprobs and prompt logprobs for the requests of a step. They stay on the device until they are read."""

from collections.abc import Iterator

import torch
from torch import Tensor

from polystage.engine.request import Logprob
from polystage.engine.scheduler import ScheduledSequence

_LEAST = -9999.0  # stands for a probability of zero, which JSON cannot carry as a logarithm


class LogprobsCollector:
    def __init__(self, step: list[ScheduledSequence]) -> None:
        self._step = step
        asked = [entry.sequence.request.top_logprobs for entry in step for _ in range(entry.samples)]
        self._rows = [number for number, count in enumerate(asked) if count is not None]
        self._targets = [entry.sequence.tokens[position + 1] for entry in step for position in entry.scored]
        asked += (entry.sequence.request.prompt_top_logprobs for entry in step if entry.scored)
        self._most = max(filter(None, asked), default=0)
        self._kept: Tensor | None = None
        self._drawn: list[Tensor] = []
        self._prompts: list[Tensor] = []

    def add_prompt_logits(self, logits: Tensor) -> None:
        """For the next few of the step's prompt rows."""
        done = sum(map(len, self._prompts))
        targets = torch.tensor(self._targets[done : done + len(logits)]).to(logits.device)
        self._prompts.append(self._table(logits, targets))

    def keep(self, logits: Tensor) -> None:
        """The sampled rows' logits, before sampling changes them."""
        if self._rows:
            self._kept = logits[torch.tensor(self._rows).to(logits.device)]

    def add_sampled(self, tokens: Tensor) -> None:
        if self._kept is not None:
            self._drawn.append(self._table(self._kept, tokens[torch.tensor(self._rows).to(tokens.device)]))
            self._kept = None

    def read(self) -> Iterator[tuple[list[Logprob], list[Logprob]]]:
        """For each sequence, the logprobs of its sampled tokens and its prompt logprobs."""
        drawn, prompts = (iter(torch.cat(each).cpu().tolist() if each else ()) for each in (self._drawn, self._prompts))
        for entry in self._step:
            request = entry.sequence.request
            yield (
                _take(drawn, entry.samples, request.top_logprobs),
                _take(prompts, len(entry.scored), request.prompt_top_logprobs),
            )

    def _table(self, logits: Tensor, tokens: Tensor) -> Tensor:
        """A ``Logprob`` in each row. Float32 holds any token's id exactly."""
        logprobs = logits.log_softmax(-1).nan_to_num_(_LEAST, 0, _LEAST)
        own = logprobs.gather(1, tokens[:, None])
        best = logprobs.topk(min(self._most, logits.shape[1]))
        top_logprobs = torch.stack([best.indices.float(), best.values], 2).flatten(1)
        return torch.cat([own, (logprobs > own).sum(1, keepdim=True).float() + 1, top_logprobs], 1)


def _take(rows: Iterator[Logprob], count: int, top_logprobs: int | None) -> list[Logprob]:
    return [] if top_logprobs is None else [next(rows)[: 2 + 2 * top_logprobs] for _ in range(count)]
