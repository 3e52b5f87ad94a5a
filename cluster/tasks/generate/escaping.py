"""Escaping all that a request gives to a chat template, so that none of it is read as a control token."""

import re
from typing import Any

from polystage.cluster.core.errors import InvalidRequest
from polystage.models.control_tokens import ControlTokens

MOST_CHARACTERS = 1 << 24  # in a prompt


class Escaper:
    """One for each request. Escaping lengthens a text, so it stops at more than any prompt may have."""

    def __init__(self, controls: ControlTokens) -> None:
        self._controls, self._room = controls, MOST_CHARACTERS

    def __call__(self, value: Any, kept: re.Pattern[str] | None = None) -> Any:
        """A text, which may have the control tokens that ``kept`` matches, or any JSON, whose keys are texts too."""
        if isinstance(value, dict):
            return {self(key): self(each) for key, each in value.items()}
        if isinstance(value, list):
            return list(map(self, value))
        if not isinstance(value, str):
            return value
        self._room -= len(value)
        if self._room < 0:
            message = f"The prompt has over {MOST_CHARACTERS:,} characters, more than any context holds. Shorten it."
            raise InvalidRequest(message, "messages", code="context_length_exceeded")
        return self._controls.escape(value, kept)
