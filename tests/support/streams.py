"""Streamed completions that run in the background while a test does harm."""

import json
import threading


class Stream(threading.Thread):
    def __init__(self, server, **fields):
        super().__init__(daemon=True)
        self._server = server
        self._body = {"ignore_eos": True, "return_token_ids": True, "stream": True} | fields
        self._body["stream_options"] = {"include_usage": True}
        self.tokens, self.text, self.keep_alives = [], "", 0
        self.finish = self.usage = self.error = self.status = None
        self.start()

    def run(self):
        route = "/v1/chat/completions" if "messages" in self._body else "/v1/completions"
        with self._server.http.stream("POST", route, json=self._body) as reply:
            self.status = reply.status_code
            for line in reply.iter_lines():
                self.keep_alives += line.startswith(":")
                event = json.loads(line[6:]) if line.startswith("data: {") else {}
                self.error, self.usage = event.get("error", self.error), event.get("usage") or self.usage
                for choice in event.get("choices", []):
                    self.tokens += choice["token_ids"]
                    self.text += choice["text"] if "text" in choice else choice["delta"]["content"]
                    self.finish = choice["finish_reason"]

    def result(self):
        """All that a client would notice, but for the pauses."""
        self.join(300)
        assert (self.status, self.error) == (200, None) and self.finish
        return self.tokens, self.text, self.finish, self.usage["prompt_tokens"], self.usage["completion_tokens"]
