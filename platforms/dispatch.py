"""The ways in which a platform can carry rows to other attention groups' experts and back, and the choice of one."""

import enum
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from polystage.platforms.parallel_config import ParallelConfig
from polystage.platforms.reference.matrix import Matrix


class Method(enum.Enum):
    FUSED = "fused dispatch and combine"
    ALL_GATHER = "all-gather and reduce-scatter"
    ALL_TO_ALL = "all-to-all"


class ExpertsShape(NamedTuple):
    """All that decides whether a vendor's operators take a layer."""

    ranks: int
    per_rank: int  # the experts of the rank that has most
    top_k: int
    hidden: int
    dtype: torch.dtype


class FusedDispatch(ABC):
    """A vendor's operators that both move rows and sort them by expert, with no help from the host."""

    title: str

    @abstractmethod
    def most_rows(self, shape: ExpertsShape) -> int:
        """How many each rank may send. It is 0 where the operators do not apply."""

    @abstractmethod
    def remedy(self, shape: ExpertsShape, rows: int) -> str | None:
        """The setting with which each rank could send so many, if there is one."""

    @abstractmethod
    def connected(self, handle: Any, shape: ExpertsShape) -> "FusedDispatch":
        """The same for layers of one shape, over a process group that nothing else uses. Until then it has no peers."""

    @abstractmethod
    def __call__(
        self, shape: ExpertsShape, up: Matrix, down: Matrix, x: Tensor, ids: Tensor, weights: Tensor, rows: int
    ) -> Tensor:
        """As ``Matrix.experts`` over all ranks, each of which gives the same ``rows``, and has no more in ``x``.

        Rank r's experts are numbered from ``r * shape.per_rank``. No row may choose an expert twice.
        """


@dataclass(frozen=True)
class DispatchConfig:
    """The default needs least of a back end. The ranks that share experts must all have the same."""

    all_to_all: bool = False  # the back end has one with uneven splits, and it pays in large steps
    small_step: int = 256  # up to so many rows in a group, shapes are fixed and the host reads nothing, as graphs need
    fused: FusedDispatch | None = None
    ordered: bool = False  # a row's results are added in the router's order, whichever ranks they come from
    group_bytes: int = 0  # what each process group keeps on the device, if that is known
    reserved_bytes: int = 0  # what the card's reserve allows for them all

    def method(self, rows: int, tensor: int, shape: ExpertsShape | None) -> Method:
        """For a step whose largest group has so many rows, and ``tensor`` ranks. No ``shape`` is ever fused."""
        if rows > self.small_step:
            return Method.ALL_TO_ALL if self.all_to_all else Method.ALL_GATHER
        fused = self.fused and shape and rows <= tensor * self.fused.most_rows(shape)
        return Method.FUSED if fused else Method.ALL_GATHER

    def buffer_bytes(self, parallel: ParallelConfig) -> int:
        """What a rank's process groups take beyond the card's reserve, once attention groups add theirs."""
        groups = (3 if parallel.tensor > 1 else 1) + bool(self.fused) + 2 * (parallel.pipeline > 1)
        return max(0, groups * self.group_bytes - self.reserved_bytes) if parallel.data > 1 else 0
