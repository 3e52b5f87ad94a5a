"""The one kind of failure that is shown without a traceback. It lives here because every folder may import this one."""


class PolystageError(Exception):
    """A failure the user can act on. The message is short, and names the cause and the remedy."""
