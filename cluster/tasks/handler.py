"""What a task implements. The rest of the server knows a task only by this, and by its name in the registry."""

from abc import ABC, abstractmethod
from typing import TYPE_CHECKING, ClassVar, Generic, TypeVar

from polystage.cluster.client.pipeline import Pipeline
from polystage.cluster.tasks.run_input import Reporter, RunInput
from polystage.placement.options import Options

if TYPE_CHECKING:
    from polystage.models.model import Model

_Input = TypeVar("_Input")


class Handler(ABC, Generic[_Input]):
    """Serves one model. Its methods take the task's own input, whatever protocol that came by.

    Making one takes seconds, so do that on a thread.
    """

    # Its requests are jobs in the store, of the kind that its task is named. They are taken while the model loads.
    has_jobs: ClassVar[bool] = False

    def __init__(self, pipeline: Pipeline, model: "Model") -> None:
        self.pipeline = pipeline

    @abstractmethod
    async def warm_up(self, question: str) -> str:
        """Take a small request through every stage, and say in a few words what came of it."""

    async def run_jobs(self) -> None:
        """Work in the background, from the time that the model is proven until this is cancelled."""

    @classmethod
    @abstractmethod
    def read_question(cls, question: RunInput, model: "Model", options: Options) -> _Input:
        """The input for ``polystage run``. What can be refused before the model loads is refused here."""

    @abstractmethod
    async def answer(self, given: _Input, reporter: Reporter) -> str | bytes:
        """The text, or the file, that ``polystage run`` gives."""
