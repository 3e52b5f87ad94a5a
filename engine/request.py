"""Requests, outputs and the engine's config. They are plain data, so that they can cross between nodes."""

from dataclasses import dataclass, field
from typing import Any

from polystage.models.phases import Phase

# A token under the model's own distribution, before any sampling setting: its log-probability, its rank from 1, and
# then the id and the log-probability of each of the likeliest tokens in turn.
Logprob = list[float]
MAX_LOGPROBS = 20
WARM_UP = "warm-up"  # the id of the request that an engine runs before any client's


@dataclass(frozen=True)
class SamplingParams:
    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0  # on the prompt's tokens and the answer's
    presence_penalty: float = 0.0  # these two on the answer's only
    frequency_penalty: float = 0.0
    seed: int = 0
    bias: dict[int, float] = field(default_factory=dict)  # added to these tokens' logits
    min_tokens: int = 0  # no stop token is drawn while the answer is shorter
    # These two apply to tokens and not to their codes.
    min_probability: float = 0.0  # a token that is less likely, before temperature, is dropped unless it is the best
    repeat_window: int = 0  # a draw that is among so many last tokens of the answer gives way to the best token

    @property
    def penalizes(self) -> bool:
        return self.repetition_penalty != 1 or self.presence_penalty != 0 or self.frequency_penalty != 0


def nth_seed(seed: int, number: int) -> int:
    """For one of a request's several answers. Neighbouring seeds must not give one's second another's first."""
    return (seed + number * 0x9E3779B97F4A7C15) % 2**64


@dataclass(frozen=True)
class Embedding:
    """Multimodal embeddings that replace a run of the prompt's placeholder tokens."""

    start: int
    values: Any  # a [rows, (1 + deepstack) * hidden] host tensor
    digest: bytes  # names the content, for the prefix cache


@dataclass(frozen=True)
class TokenizerInfo:
    """What a grammar needs to know of a model's tokens."""

    tokenizer: bytes = field(hash=False)  # as in tokenizer.json
    size: int
    ends: tuple[int, ...]


@dataclass(frozen=True)
class Grammar:
    rules: str  # in llguidance's JSON
    tokenizer_info: Any  # a ``TokenizerInfo``
    step_budget: float = 0.05  # the seconds that it may add to a step, on average


@dataclass(frozen=True)
class KVEndpoint:
    """Where a rank listens for KV transfers. That of a prefill engine's driver stands for the whole engine."""

    address: str
    port: int
    secret: bytes = field(repr=False)  # a caller must prove that it knows this. Each start of a rank has a new one
    block_size: int


@dataclass(frozen=True)
class KVTransfer:
    """Joins a request on a decode engine to its copy on a prefill engine. They may arrive in either order.

    The copy waits, holding nothing, until the decode engine has room and asks for what it lacks of the KV cache of all
    tokens but the last. It ends without a token. The decode engine computes the last position, and whatever did not
    arrive. It may never ask, so the copy should be aborted once the request has given any output.
    """

    key: str  # the same in both, and new for each attempt
    source: KVEndpoint | None = None  # the prefill engine. None in the copy


@dataclass
class Request:
    """A request is resumed by sending it again with ``answer`` holding what was already emitted."""

    id: str
    prompt: list[int]
    max_tokens: int
    sampling: SamplingParams = field(default_factory=SamplingParams)
    stop_tokens: list[int] = field(default_factory=list)
    answer: list[int] = field(default_factory=list)
    embeddings: list[Embedding] = field(default_factory=list)
    # Each prompt token's rotary position on every axis. The answer carries on from the largest.
    positions: list[list[int]] | None = None
    codes: list[list[int]] | None = None  # a row for each token of the prompt and the answer; by default, zeros
    phases: list[Phase] = field(default_factory=list)  # what the answer may hold, from its first token on
    grammar: Grammar | None = None
    matcher: Any = None  # the grammar, once the rank that runs this has compiled it
    top_logprobs: int | None = None  # if given, each output token has a logprob, with so many top ones
    prompt_top_logprobs: int | None = None  # the same for each prompt token but the first
    priority: int = 0  # the lowest goes first
    salt: str = ""  # only requests with the same one share cached prefixes
    group: str = ""  # the same for the n choices of one API request, which are scheduled fairly as one
    transcript: str = ""  # if given, the driver keeps the answer under this key, for its stream to be resumed
    kv_transfer: KVTransfer | None = None


@dataclass
class StageJob:
    """Work for a batch stage or a diffusion stage."""

    id: str
    inputs: Any
    precedence: tuple[int, float] = (0, 0.0)  # a priority, then a virtual finish time. The least goes first


@dataclass
class JobProgress:
    """A diffusion job has run one more step. If it were interrupted, it would start again from its beginning."""

    id: str
    done: float  # of its work


@dataclass(slots=True)
class Output:
    """What a step added to one request."""

    id: str
    tokens: list[int]
    finish: str | None = None  # "stop", "length", "error", or "refused" if the error is the request's own doing
    error: str | None = None
    codes: list[list[int]] | None = None
    cached: int = 0  # prompt tokens that came from the prefix cache
    logprobs: list[Logprob] = field(default_factory=list)
    prompt_logprobs: list[Logprob] = field(default_factory=list)  # all of them, with the answer's first token
    transferred: int = 0  # positions whose KV cache came from a prefill engine

    def prepend(self, earlier: "Output") -> None:
        """Merge the output before this one into it, so that both are sent as one."""
        self.tokens, self.logprobs = earlier.tokens + self.tokens, earlier.logprobs + self.logprobs
        self.codes = (earlier.codes or []) + (self.codes or []) or None


@dataclass(frozen=True)
class WindowPool:
    """The blocks of the layers that have one size of sliding window."""

    window: int
    blocks: int


@dataclass(frozen=True)
class EngineConfig:
    """The sizes an engine works within. The planner sets them. A batch engine's tokens are units of job size."""

    max_model_len: int
    max_num_seqs: int
    max_num_batched_tokens: int
    block_size: int
    blocks: int  # of the layers that hold their whole context
    prefix_caching: bool = True
    max_idle_blocks: int | None = None  # idle cached blocks beyond this many are reused before untouched ones
    steps_in_flight: int = 1
    max_draft_tokens: int = 0  # for each sequence in a step
    spare_rows: int = 32  # so many rows cost little more than one, and draft tokens may fill a step up to them
    adaptive_drafts: bool = True  # a drafter's model makes only as many tokens as pay
    drafter_graphs: bool = True
    max_drafting_seqs: int | None = None  # nothing is drafted while more than so many run
    lookahead: int = 0  # a position's cache depends on so many later tokens, as an MTP layer's does on the next
    windows: tuple[WindowPool, ...] = ()  # a layer whose window is not here holds its whole context
    snapshots: int = 0  # copies of a sequence's recurrent state, for the prefix cache and for rolling drafts back
    kv_cache_dtype: str = "auto"  # or "fp8" or "int8"

    @property
    def group_windows(self) -> list[int]:
        """For each group of the KV cache. The first holds whole contexts, and has 0."""
        return [0, *(each.window for each in self.windows)]
