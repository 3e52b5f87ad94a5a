"""What goes into an engine and what comes out. Plain data, so that it can cross between nodes."""

from dataclasses import dataclass, field
from typing import Any

from polystage.models.phases import Phase


@dataclass(frozen=True)
class Sampling:
    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0  # on the prompt's tokens and the answer's
    presence_penalty: float = 0.0  # these two on the answer's only
    frequency_penalty: float = 0.0
    seed: int = 0
    # These two apply to tokens and not to their codes.
    min_probability: float = 0.0  # a token that is less likely, before temperature, is dropped unless it is the best
    repeat_window: int = 0  # a draw that is among so many last tokens of the answer gives way to the best token

    @property
    def penalizes(self) -> bool:
        return self.repetition_penalty != 1 or self.presence_penalty != 0 or self.frequency_penalty != 0


@dataclass(frozen=True)
class Embedding:
    """Vectors that stand in for a run of the prompt's tokens."""

    start: int
    values: Any  # a [rows, hidden] host tensor
    digest: bytes  # names the content, for the prefix cache


@dataclass
class Request:
    """A request is resumed by sending it again with ``answer`` holding what was already emitted."""

    id: str
    prompt: list[int]
    max_tokens: int
    sampling: Sampling = field(default_factory=Sampling)
    stop_tokens: list[int] = field(default_factory=list)
    answer: list[int] = field(default_factory=list)
    embeddings: list[Embedding] = field(default_factory=list)
    # Each prompt token's rotary position on every axis. The answer carries on from the largest.
    positions: list[list[int]] | None = None
    codes: list[list[int]] | None = None  # a row for each token of the prompt and the answer; by default, zeros
    phases: list[Phase] = field(default_factory=list)  # what the answer may hold, from its first token on


@dataclass
class Job:
    """Work for a batch stage or a chunk stage."""

    id: str
    inputs: Any


@dataclass
class Stepped:
    """A job has taken a step. It would start again from its beginning if it were interrupted."""

    id: str
    done: float  # of its work


@dataclass
class Output:
    """What a step added to one request."""

    id: str
    tokens: list[int]
    finish: str | None = None  # "stop", "length" or "error"
    error: str | None = None
    codes: list[list[int]] | None = None
    cached: int = 0  # prompt tokens that came from the prefix cache


@dataclass(frozen=True)
class Limits:
    """The sizes an engine works within. The planner sets them. A batch engine's tokens are units of job size."""

    max_model_len: int
    max_num_seqs: int
    max_num_batched_tokens: int
    block_size: int
    blocks: int
    prefix_caching: bool = True
    kept_blocks: int | None = None  # idle cached blocks beyond this many are reused before untouched ones
    steps_in_flight: int = 1
