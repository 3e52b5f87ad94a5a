"""Streamed completions that run in the background while a test does harm."""

import json
import threading
import time

import httpx

_PATIENCE = 300  # seconds


def events_of(lines):
    """The data and id of each whole event, with None for the data of a comment."""
    fields = {}
    for line in lines:
        if line.startswith(":"):
            yield None, None
        elif line:
            name, _, fields[name] = line.partition(": ")
        elif fields:
            yield fields["data"], fields.get("id")
            fields = {}


class Stream(threading.Thread):
    """With ``resume``, a request that is cut or cannot be served is sent again, with the id of its last event."""

    def __init__(self, server, resume=False, **fields):
        super().__init__(daemon=True)
        self._server, self._resume = server, resume
        self._body = {"ignore_eos": True, "return_token_ids": True, "stream": True} | fields
        self._body["stream_options"] = {"include_usage": True}
        self.tokens, self.text, self.keep_alives = [], "", 0
        self.resumptions = 0  # replies that carried on from an id
        self.finish = self.usage = self.error = self.status = self.last_id = None
        self.start()

    def run(self):
        deadline = time.monotonic() + _PATIENCE
        while time.monotonic() < deadline:
            try:
                if self._read() or not self._resume:
                    return
            except httpx.TransportError:
                if not self._resume:
                    raise
            time.sleep(0.1)

    def _read(self):
        """Whether there is no point in asking again."""
        route = "/v1/chat/completions" if "messages" in self._body else "/v1/completions"
        headers = {"Last-Event-ID": self.last_id} if self.last_id else {}
        with self._server.http.stream("POST", route, json=self._body, headers=headers) as reply:
            self.status, self.error = reply.status_code, None
            if not reply.is_success:
                self.error = reply.json()["error"] if reply.read().startswith(b'{"error"') else {"message": reply.text}
                return not reply.is_server_error
            self.resumptions += bool(headers)
            for data, event_id in events_of(reply.iter_lines()):
                if data == "[DONE]":
                    return not self.error or self.error["code"] != "server_shutdown"
                self.keep_alives += data is None
                self._take(json.loads(data or "{}"))
                self.last_id = event_id or self.last_id
        return False

    def _take(self, event):
        self.error, self.usage = event.get("error", self.error), event.get("usage") or self.usage
        for choice in event.get("choices", []):
            self.tokens += choice["token_ids"]
            self.text += choice["text"] if "text" in choice else choice["delta"]["content"]
            self.finish = choice["finish_reason"]

    def result(self):
        """All that a client would notice, but for the pauses."""
        self.join(_PATIENCE)
        assert (self.status, self.error) == (200, None) and self.finish
        return self.tokens, self.text, self.finish, self.usage["prompt_tokens"], self.usage["completion_tokens"]
