"""How a protocol offers a task at a URL. HTTP routes and batch lines are both served from this."""

from collections.abc import AsyncGenerator, Awaitable, Callable
from dataclasses import dataclass
from typing import IO, TYPE_CHECKING, Any, Generic, NamedTuple, TypeVar

from starlette.responses import Response

from polystage.cluster.core.errors import RequestError
from polystage.cluster.core.schema import Body, Name

if TYPE_CHECKING:
    from polystage.cluster.frontend.served_model import ServedModel


class TaskRequest(Body):
    model: Name | None = None


class RawRequest(NamedTuple):
    """A request as it came, before validation."""

    url: str
    json: Any
    last_event_id: str = ""


class StreamedReply(NamedTuple):
    chunks: AsyncGenerator[Any, None]
    media_type: str = "text/event-stream"
    headers: dict[str, str] | None = None
    on_error: Callable[[RequestError], str] | None = None  # its last chunk, if its format has a place for an error


@dataclass
class BatchLine:
    job_name: str  # the same in every run of the batch
    # Stores a result that is not JSON, given its file's suffix. It returns the fields of the row that say where.
    save: Callable[[str, IO[bytes]], Awaitable[dict[str, Any]]]
    clean_up: Callable[[], Awaitable[None]] | None = None  # called once the line's row is on the disk


_Body = TypeVar("_Body", bound=TaskRequest)


@dataclass(frozen=True)
class TaskEndpoint(Generic[_Body]):
    url: str
    body: type[_Body]
    task: str
    complete: Callable[["ServedModel", _Body, BatchLine], Awaitable[bytes]]  # the JSON in a batch's row
    # The reply to a POST of JSON. One that takes forms as well has a route of its own instead.
    respond: Callable[["ServedModel", _Body, RawRequest], Awaitable[Response | StreamedReply]] | None = None
    suits: Callable[[Any], bool] = lambda handler: True  # whether a model with this handler can be asked here
