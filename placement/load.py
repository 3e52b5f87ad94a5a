"""The traffic that a plan's speed is predicted for."""

import math
from dataclasses import dataclass, replace

from polystage.platforms.cards import Card
from polystage.platforms.errors import PolystageError

_PROMPT, _OUTPUT = 1024, 256
_MOST = 1 << 24


@dataclass(frozen=True)
class Load:
    """Clients that each send a new request when their last one ends. Each field is a flag of ``polystage plan``."""

    concurrency: int = 0  # in these three, 0 is the default
    prompt_tokens: int = 0
    output_tokens: int = 0
    max_ttft_ms: float = math.inf
    max_tpot_ms: float = math.inf
    draft_acceptance: float = 0.7  # of each draft token, if those before it were accepted

    @classmethod
    def from_flags(cls, **flags: float | None) -> "Load":
        given = {name: value for name, value in flags.items() if value is not None}
        for name, value in given.items():
            if name == "draft_acceptance":
                valid, wanted = type(value) in (int, float) and 0 <= value <= 1, "a number from 0 to 1"
            elif name.endswith("_ms"):
                valid, wanted = type(value) in (int, float) and 0 < value < math.inf, "milliseconds above 0"
            else:
                valid, wanted = type(value) is int and 0 < value <= _MOST, f"a whole number from 1 to {_MOST}"
            if not valid:
                raise PolystageError(f"--{name.replace('_', '-')} must be {wanted}, not {value!r}.")
        return cls(**given)  # type: ignore[arg-type]

    @property
    def length(self) -> int:
        return self.prompt_tokens + self.output_tokens

    def check_within(self, context: int) -> None:
        if self.length > context:
            raise PolystageError(
                f"Requests of {self.prompt_tokens:,} tokens in and {self.output_tokens:,} out do not fit the context "
                f"of {context:,}. Lower --prompt-tokens or --output-tokens."
            )

    def filled(self, card: Card, devices: int, context: int) -> "Load":
        """With its defaults: a quarter of the requests that these devices could run, of a size that fits."""
        output = self.output_tokens or max(1, min(_OUTPUT, context // 5, context - self.prompt_tokens))
        return replace(
            self,
            concurrency=self.concurrency or devices * card.batch_sequences // 4,
            prompt_tokens=self.prompt_tokens or max(1, min(_PROMPT, context - output)),
            output_tokens=output,
        )
