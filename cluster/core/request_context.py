"""The request that a task is working for, and the log in which every line names it."""

import contextlib
import json
import logging
import logging.handlers
import re
import sys
import time
import uuid
from collections.abc import Iterator
from contextvars import ContextVar
from dataclasses import dataclass, field

from polystage.cluster.core.errors import RequestError
from polystage.platforms.errors import PolystageError

BACKGROUND = 2**31  # a priority after any that a client can ask for
_PLAIN = re.compile(r"[A-Za-z0-9_.:/@+-]{1,128}")
_log = logging.getLogger("polystage")
_log.propagate = False
_log.addHandler(logging.NullHandler())


@dataclass
class RequestContext:
    id: str
    background: bool = False  # it gives way to live requests
    resuming: bool = False  # it continues a stream that was cut
    model: str = ""  # once that is known
    aborted: RequestError | None = None  # why the server has cancelled it
    arrived: float = field(default_factory=time.monotonic)
    held: contextlib.ExitStack = field(default_factory=contextlib.ExitStack)  # until it ends
    quotas: contextlib.ExitStack = field(default_factory=contextlib.ExitStack)  # until only sending its reply is left


_current: ContextVar[RequestContext | None] = ContextVar("request_context", default=None)
current_request = _current.get


def current_priority() -> int:
    context = _current.get()
    return BACKGROUND if context and context.background else 0


@contextlib.contextmanager
def request_context(name: str = "", background: bool = False) -> Iterator[RequestContext]:
    """The block, and the tasks that it starts, work for one request. A ``name`` that is not plain is replaced."""
    context = RequestContext(name if _PLAIN.fullmatch(name) else f"req_{uuid.uuid4().hex}", background)
    before = _current.get()
    _current.set(context)
    try:
        with context.held, context.quotas:
            yield context
    finally:
        _current.set(before)


def log(context: RequestContext | None, event: str, **facts: object) -> None:
    """One line of logfmt. Never give it a prompt or an answer."""
    pairs = {"request": context.id if context else "-", "event": event} | facts
    texts = ((key, str(value)) for key, value in pairs.items() if value not in (None, ""))
    _log.info(" ".join(f"{key}={text if _PLAIN.fullmatch(text) else json.dumps(text)}" for key, text in texts))


@contextlib.contextmanager
def logging_to(path: str | None) -> Iterator[None]:
    """A file, which may be rotated, or else standard error."""
    try:
        handler = logging.handlers.WatchedFileHandler(path) if path else logging.StreamHandler(sys.stderr)
    except OSError as error:
        raise PolystageError(f"Cannot write to --log-file {path}: {error.strerror}. Give another.") from None
    handler.setFormatter(logging.Formatter("time=%(asctime)s %(message)s", "%Y-%m-%dT%H:%M:%S%z"))
    _log.setLevel(logging.INFO)
    _log.addHandler(handler)
    try:
        yield
    finally:
        _log.removeHandler(handler)
        handler.close()
