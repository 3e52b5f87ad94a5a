"""Reading an answer in Harmony, gpt-oss's format: a series of messages, each on a channel."""

import re
from collections.abc import Collection

from polystage.cluster.tasks.generate.scanner import Reading, Scanner, Sink
from polystage.cluster.tasks.generate.tool_parser import CallParser

_HEADERS = ("<|start|>", "<|channel|>", "<|constrain|>", "<|message|>", "to=")  # how one may begin
_CHANNEL = re.compile(r"<\|channel\|>\s*(\w*)")
_RECIPIENT = re.compile(r"\bto=([^\s<]+)")


class HarmonyParser:
    def __init__(self, scan: Scanner, calls: CallParser, thought: Sink, text: Sink) -> None:
        self._scan, self._calls, self._thought, self._text = scan, calls, thought, text

    def messages(self, tools: Collection[str], continues: bool, constrained: bool) -> Reading[None]:
        """Those on the analysis channel are reasoning, as are those to tools that we do not have."""
        scan, begun = self._scan, set[bool]()
        header = "" if continues else (yield from self._header())
        while header is not None:
            channel, recipient = (found[1] if (found := each.search(header)) else "" for each in (_CHANNEL, _RECIPIENT))
            name = recipient.removeprefix("functions.")
            if name in tools or (tools and name and name != recipient):
                yield from self._calls.named(name)
                yield from self._message(lambda _: None)
            else:
                thinks = channel == "analysis" or recipient not in ("", "assistant")
                sink = self._thought if thinks else self._text
                sink("\n" * (thinks in begun))
                begun.add(thinks)
                last = constrained and (channel == "final" or not header)  # whatever it quotes
                yield from scan.until((), sink) if last else self._message(sink)
            header = None if scan.ended and scan.at == len(scan.text) else (yield from self._header())

    def _header(self) -> Reading[str | None]:
        """Empty if the message has none, and None if the answer ends within it."""
        start = self._scan.at
        found = yield from self._scan.after_space(*_HEADERS)
        self._scan.at = start
        if not found:
            return ""
        header, marker = yield from self._scan.past("<|message|>")
        return header if marker else None

    def _message(self, sink: Sink) -> Reading[None]:
        """A message may quote its end, so that counts only before another or at the end of the answer."""
        scan = self._scan
        while marker := (yield from scan.until(("<|end|>",), sink)):
            scan.at += len(marker)
            if (yield from scan.peek("<|start|>", "<|channel|>")) or scan.at == len(scan.text):
                return
            sink(marker)
