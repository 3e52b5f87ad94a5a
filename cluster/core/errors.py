"""Why a request failed, whatever protocol it came by. Each protocol gives these their status and their shape."""

from polystage.platforms.errors import PolystageError


class RequestError(PolystageError):
    """``param`` is the field at fault, and ``code`` a stable name that a client can test. Raise a subclass."""

    def __init__(self, message: str, param: str | None = None, code: str | None = None) -> None:
        # A message may quote a request, and a request may hold a lone surrogate, which UTF-8 cannot carry.
        super().__init__(message.encode(errors="backslashreplace").decode())
        self.param = param and param.encode(errors="backslashreplace").decode()
        self.code = code

    @property
    def from_storage(self) -> bool:
        """It goes by the code, which is all that a failed job keeps of its error."""
        return self.code in ("disk_full", "disk_limit", "storage_error")


class InvalidRequest(RequestError):
    """It would be refused again as it stands."""


class Unauthenticated(RequestError):
    """Its key is missing or wrong."""


class Forbidden(RequestError):
    """Its sender may not ask for this."""


class NotFound(RequestError):
    """What it names does not exist."""


class RequestTimeout(RequestError):
    """It did not arrive in time."""


class Conflict(RequestError):
    """What it names is in a state that does not allow this."""


class Gone(RequestError):
    """What it names did exist, and cannot be had again."""


class TooLarge(RequestError):
    """It is over a limit of size."""


class Overloaded(RequestError):
    """There is no room for it now. It may be sent again."""


class ServerError(RequestError):
    """Nothing is wrong with the request itself. Raise a subclass."""


class InternalError(ServerError):
    """Sending it again would fail again."""


class Unavailable(ServerError):
    """What it needs is starting, recovering or stopping. It may be sent again."""


class StorageFull(ServerError):
    """The disk, or the part of it that may be used, has no room."""


def unexpected(error: Exception) -> InternalError:
    """Only its kind is told, since its text may hold paths or another request's data."""
    return InternalError(f"polystage failed with {type(error).__name__}. Please report this.")
