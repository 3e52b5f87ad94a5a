"""The console as one document, which a browser without the key can be given whole."""

import base64
import functools
import hashlib
from importlib import resources

from starlette.responses import HTMLResponse

_SCRIPTS = ("client.js", "fleet.js", "playground.js")


def page(status: int) -> HTMLResponse:
    text, policy = _document()
    headers = {"Content-Security-Policy": policy, "X-Content-Type-Options": "nosniff", "Cache-Control": "no-cache"}
    return HTMLResponse(text, status, headers | ({"WWW-Authenticate": "Bearer"} if status == 401 else {}))


@functools.cache
def _document() -> tuple[str, str]:
    """With a policy under which nothing else can run, or be loaded from elsewhere."""

    def read(name: str) -> str:
        return resources.files(__package__).joinpath(name).read_text("utf-8")

    def source(text: str) -> str:
        return f"'sha256-{base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()}'"

    style, script = read("console.css"), "\n".join(map(read, _SCRIPTS))
    text = read("index.html").replace("<style></style>", f"<style>{style}</style>")
    text = text.replace('<script type="module"></script>', f'<script type="module">{script}</script>')
    allowed = (
        f"script-src {source(script)}; style-src {source(style)}; connect-src 'self'; img-src data:; media-src blob:"
    )
    return text, f"default-src 'none'; {allowed}; base-uri 'none'; form-action 'none'; frame-ancestors 'none'"
