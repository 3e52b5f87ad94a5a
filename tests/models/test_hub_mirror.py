"""The hub's real client against a mirror whose metadata is a commit ahead of its files."""

import json
import os
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

NAMED, HELD = "b" * 40, "a" * 40
FILES = {"README.md": b"A model.", "LLM/config.json": b'{"layers": 2}', "tokenizer.json": b"{}"}
OPEN = """
from polystage.models.checkpoint.source import Source
source = Source.open("owner/name")
print(source.revision, source.within("LLM").json("config.json"), source.json("tokenizer.json"))
"""


class Mirror(BaseHTTPRequestHandler):
    def do_GET(self):
        self.wfile.write(self.do_HEAD())

    def do_HEAD(self):
        listing = [{"type": "file", "path": name, "size": len(data), "oid": name[0]} for name, data in FILES.items()]
        info = {"id": "owner/name", "sha": NAMED, "siblings": [{"rfilename": name} for name in FILES]}
        pages = {"/api/models/owner/name/revision/main": json.dumps(info).encode()}
        for revision in ("main", HELD):
            pages[f"/api/models/owner/name/tree/{revision}"] = json.dumps(listing).encode()
            pages |= {f"/owner/name/resolve/{revision}/{name}": data for name, data in FILES.items()}
        body = pages.get(self.path.partition("?")[0], b"")
        self.send_response(200 if body else 404)
        for header in {"Content-Length": len(body), "X-Repo-Commit": HELD, "ETag": f'"{body.hex()[:40]}"'}.items():
            self.send_header(*header)
        self.end_headers()
        return body


def test_a_mirror_that_lags_gives_the_commit_that_it_has_and_that_opens_offline(tmp_path):
    with ThreadingHTTPServer(("127.0.0.1", 0), Mirror) as mirror:
        threading.Thread(target=mirror.serve_forever, daemon=True).start()
        env = os.environ | {"HF_ENDPOINT": f"http://127.0.0.1:{mirror.server_port}", "HF_HUB_CACHE": str(tmp_path)}
        runs = [
            subprocess.run([sys.executable, "-c", OPEN], env=env | {"HF_HUB_OFFLINE": offline}, capture_output=True)
            for offline in "01"
        ]
        mirror.shutdown()
    for run in runs:
        assert run.stdout.decode() == f"{HELD} {{'layers': 2}} {{}}\n", run.stderr.decode()
