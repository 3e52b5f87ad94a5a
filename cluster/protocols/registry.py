"""Every endpoint that asks a model for something."""

from typing import Any

from polystage.cluster.protocols.endpoint import TaskEndpoint
from polystage.cluster.protocols.openai.generate import CHAT_COMPLETIONS, COMPLETIONS
from polystage.cluster.protocols.openai.speech import SPEECH
from polystage.cluster.protocols.openai.video import VIDEOS
from polystage.cluster.tasks.handler import Handler

_ALL: list[TaskEndpoint[Any]] = [CHAT_COMPLETIONS, COMPLETIONS, SPEECH, VIDEOS]
ENDPOINTS = {each.url: each for each in _ALL}


def route_of(task: str, handler: Handler[Any] | None) -> str:
    """The first URL at which a model can be asked. It has no ``handler`` until it has been opened."""
    return next(each.url for each in _ALL if each.task == task and (handler is None or each.suits(handler)))
