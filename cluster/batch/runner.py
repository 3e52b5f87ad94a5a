"""Taking a batch's lines through the models, enough at once to keep them full."""

import asyncio
import contextlib
import hashlib
import itertools
import sqlite3
from collections.abc import Awaitable, Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import IO, Any, TypeVar

from pydantic import ValidationError

from polystage.cluster.batch.lines import Line, read_lines
from polystage.cluster.batch.output import BatchOutput
from polystage.cluster.core.errors import InvalidRequest, Overloaded, RequestError, Unavailable, unexpected
from polystage.cluster.core.json_limits import MOST_BODY, parse
from polystage.cluster.core.request_context import log, request_context
from polystage.cluster.core.schema import validation_error
from polystage.cluster.frontend.frontend import Frontend
from polystage.cluster.frontend.served_model import ServedModel
from polystage.cluster.protocols.endpoint import BatchLine, TaskRequest
from polystage.cluster.protocols.openai.errors import error_body, status_of
from polystage.cluster.protocols.registry import ENDPOINTS
from polystage.cluster.protocols.sse import compact
from polystage.cluster.storage.job_store import JobStore
from polystage.cluster.storage.provenance import outdated
from polystage.cluster.storage.threads import closed_on_a_thread

# Stores a line's sound or video under a file's name. It returns the fields of the row that say where.
SaveFile = Callable[[str, IO[bytes]], Awaitable[dict[str, Any]]]
_Made = TypeVar("_Made")
_STREAMING = ("stream", "stream_options", "stream_format")
_LARGE = 1 << 16  # bytes
_BUSY = 1.0  # seconds until a model that was full is asked again
_READ_AHEAD = 64  # the most lines that are read at a time
UPDATING = "An update is changing its model. It carries on when that ends."


class BatchRunner:
    def __init__(
        self, frontend: Frontend, batch_output: BatchOutput, save_file: SaveFile, scope: str, endpoint: str = ""
    ) -> None:
        """``scope`` keeps its lines' jobs apart from another batch's. Lines must be for ``endpoint``, if given."""
        self._frontend, self._output, self._save_file = frontend, batch_output, save_file
        self._scope, self._endpoint = scope, endpoint
        self._capacity: dict[str, int] = {}  # the requests that each model runs at once, of those that lines are for
        self._running: dict[asyncio.Task[None], int] = {}  # with the size of its line
        self._unavailable: RequestError | None = None
        self._disk = ThreadPoolExecutor(1)  # its own, so that a slow disk holds up nothing else

    async def run(self) -> None:
        """Lines whose model cannot answer get no row. The rest are done, and then the reason is raised."""
        async with closed_on_a_thread() as stack:
            # An unnamed database moves to disk as it grows.
            seen = stack.enter_context(contextlib.closing(sqlite3.connect("", check_same_thread=False)))
            seen.executescript("PRAGMA cache_size = -512; CREATE TABLE names (name PRIMARY KEY, line) WITHOUT ROWID")
            lines = stack.enter_context(contextlib.closing(read_lines(self._output.source)))
            stack.enter_context(self._disk)
            try:
                while (found := await self._on_disk(self._read_ahead, lines, seen)) is not None:
                    for line, fields in found:
                        await self._submit(line, fields)
                while self._running:
                    await self._one_ends()
            finally:
                for task in self._running:
                    task.cancel()
                await asyncio.gather(*self._running, return_exceptions=True)
        if self._unavailable:
            raise self._unavailable

    async def _on_disk(self, work: Callable[..., _Made], *arguments: Any) -> _Made:
        return await asyncio.wrap_future(self._disk.submit(work, *arguments))

    def _read_ahead(self, lines: Iterator[Line], seen: sqlite3.Connection) -> list[tuple[Line, dict[str, Any]]] | None:
        """The requests among the next few lines that have no row, or None at the end. Bad lines get theirs here."""
        found, size = [], 0
        for line in itertools.islice(lines, _READ_AHEAD):
            fields: dict[str, Any] = {}
            try:
                fields = _fields(line)
                self._check(line, fields, seen)
            except RequestError as error:
                if not self._output.has(line):
                    name = fields.get("custom_id")
                    self._output.add(line, name if isinstance(name, str) else None, None, b"", _row_error(line, error))
            if not self._output.has(line):
                found.append((line, fields))
            if (size := size + len(line.data)) >= _LARGE:
                break
        return found if size else None

    async def _submit(self, line: Line, fields: dict[str, Any]) -> None:
        with contextlib.suppress(RequestError):
            models = self._frontend.models_for_task(
                ENDPOINTS[fields["url"]].task, str(fields["body"].get("model") or "")
            )
            self._capacity |= {each.name: each.at_once for each in models}
        window = max(1, 2 * sum(self._capacity.values()))
        while len(self._running) >= window or sum(self._running.values()) > MOST_BODY:
            await self._one_ends()
        self._running[asyncio.create_task(self._run_line(line, fields))] = len(line.data)

    async def _one_ends(self) -> None:
        for task in (await asyncio.wait(self._running, return_when=asyncio.FIRST_COMPLETED))[0]:
            del self._running[task]
            task.result()

    def _check(self, line: Line, fields: dict[str, Any], seen: sqlite3.Connection) -> None:
        name, url = fields.get("custom_id"), fields.get("url")
        if not isinstance(name, str) or not name:
            raise InvalidRequest(
                "custom_id must be a string that names this request.", "custom_id", code="invalid_custom_id"
            )
        key = hashlib.sha256(name.encode(errors="surrogatepass")).digest()[:16]
        if not seen.execute("INSERT OR IGNORE INTO names VALUES (?, ?)", (key, line.number)).rowcount:
            (first,) = seen.execute("SELECT line FROM names WHERE name = ?", [key]).fetchone()
            message = f"Line {first} has the same custom_id. Give each request its own."
            raise InvalidRequest(message, "custom_id", code="duplicate_custom_id")
        if str(fields.get("method") or "POST").upper() != "POST":
            raise InvalidRequest("method must be POST.", "method", code="invalid_method")
        if url not in (allowed := [self._endpoint] if self._endpoint else list(ENDPOINTS)):
            raise InvalidRequest(f"url must be {' or '.join(allowed)}.", "url", code="invalid_url")
        if not isinstance(fields.get("body"), dict):
            raise InvalidRequest(
                "body must be an object, as it would be sent to that url.", "body", code="invalid_body"
            )

    def _admit(self, task: str, name: str | None) -> ServedModel:
        """A line waits for the end of an update that decides whether it has a model, or which."""
        frontend = self._frontend
        try:
            model = frontend.admit(task, name)
        except RequestError:
            if frontend.deployment.state.updating:
                raise Unavailable(UPDATING) from None
            raise
        # Versions that differ only in their options share replicas, so either might be the one to answer.
        if outdated([model.pipeline.fingerprint], frontend.fingerprints):
            raise Unavailable(UPDATING)
        if model.pipeline.fingerprint:
            self._output.fingerprints.add(model.pipeline.fingerprint)
        return model

    async def _run_line(self, line: Line, fields: dict[str, Any]) -> None:
        row_id, fingerprint = self._output.row_id(line), None

        async def save(suffix: str, file: IO[bytes]) -> dict[str, Any]:
            """Under a name that no other model's result for the line has."""
            return await self._save_file(f"{row_id}_{fingerprint}.{suffix}", file)

        async def complete(body: TaskRequest) -> bytes:
            nonlocal fingerprint
            model = self._admit(endpoint.task, body.model)
            fingerprint = model.pipeline.fingerprint
            return await endpoint.complete(model, body, batch_line)

        endpoint, batch_line = ENDPOINTS[fields["url"]], BatchLine(_job_name(self._scope, row_id), save)
        with request_context(row_id, background=True) as context:
            try:
                status, body, row_error = 200, await _retry_when_busy(complete, await _body(line, fields)), None
            except RequestError as error:
                if error.from_storage:
                    raise
                if isinstance(error, Unavailable):
                    self._unavailable = error
                    return
                status, body, row_error = status_of(error), compact(error_body(error)).encode(), _row_error(line, error)
            await self._on_disk(self._output.add, line, fields["custom_id"], status, body, row_error, fingerprint)
            log(context, "answered", route=fields["url"], model=context.model, status=status)
            if batch_line.clean_up:
                await batch_line.clean_up()


async def _body(line: Line, fields: dict[str, Any]) -> TaskRequest:
    given = {key: value for key, value in fields["body"].items() if key not in _STREAMING}
    validate: Callable[[Any], TaskRequest] = ENDPOINTS[fields["url"]].body.model_validate
    try:
        return validate(given) if len(line.data) < _LARGE else await asyncio.to_thread(validate, given)
    except ValidationError as error:
        raise validation_error(error.errors()) from None


async def _retry_when_busy(complete: Callable[[TaskRequest], Awaitable[bytes]], body: TaskRequest) -> bytes:
    while True:
        try:
            return await complete(body)
        except Overloaded:
            await asyncio.sleep(_BUSY)
        except Exception as error:
            if isinstance(error, RequestError) or (isinstance(error, OSError) and error.errno):  # a result's disk
                raise
            raise unexpected(error) from None


def drop_jobs(stores: Iterable[JobStore], scope: str) -> None:
    """Of a batch that will not be carried on, since they would otherwise still be run. It blocks."""
    for store in stores:
        for job in store.page(None, -1, False):
            if job.id == store.id_of(_job_name(scope, job.request_id)):
                store.delete(job)


def _job_name(scope: str, row_id: str) -> str:
    return f"{scope} {row_id}"


def _fields(line: Line) -> dict[str, Any]:
    if len(line.data) > MOST_BODY:
        raise InvalidRequest(
            f"The line is over the limit of {MOST_BODY >> 20} MiB. Send files by URL.", code="too_large"
        )
    try:
        fields = parse(line.data)
    except UnicodeDecodeError:
        raise InvalidRequest("This is not UTF-8 or UTF-16. Save the file as UTF-8.", code="invalid_encoding") from None
    except ValueError as error:
        cause = f"{error.msg} at column {error.colno}" if hasattr(error, "colno") else "a number is too long"  # type: ignore[attr-defined]
        remedy = "Put each request on one line, with no comments, code fences or trailing commas."
        raise InvalidRequest(f"This is not JSON ({cause}). {remedy}", code="invalid_json") from None
    if not isinstance(fields, dict):
        raise InvalidRequest("This is not an object. Give custom_id, method, url and body.", code="invalid_json")
    return fields


def _row_error(line: Line, error: RequestError) -> dict[str, Any]:
    code = error.code or error_body(error)["error"]["type"]
    return {"code": code, "message": f"Line {line.number}: {error}", "param": error.param, "line": line.number}
