"""Writing a grammar in llguidance's Lark, where a tag may be a token of its own or may be spelled out."""

import json
import re


class LarkRules:
    """Each method returns an expression, and keeps what that refers to.

    The lexer takes the longest lexeme that it can and never goes back, so text is one lexeme with the tag that ends it.
    """

    def __init__(self, tokens: dict[str, int]) -> None:
        """``tokens`` are those of the tags, or of parts of them, that the tokenizer has."""
        self.tokens = tokens
        self.lines = ["TEXT: /(?s:.*)/"]
        self._token = re.compile(f"({'|'.join(map(re.escape, tokens)) or '(?!)'})")
        self._names: dict[tuple[str, str], str] = {}

    def grammar(self, start: str) -> str:
        return "\n".join([f"start: {start}", *self.lines])

    def rule(self, body: str) -> str:
        return self._named("rule", body)

    def terminal(self, body: str) -> str:
        return self._named("TERMINAL", body)

    def literal(self, text: str) -> str:
        pieces = filter(None, self._token.split(text))
        return " ".join(f"<[{self.tokens[each]}]>" if each in self.tokens else quoted(each) for each in pieces)

    def through(self, tag: str, text: str = "TEXT") -> str:
        """Such text as far as the first ``tag``, whether that comes with its own token or spelled out."""
        spelled = self._named("through", f"{text} {quoted(tag)}", "[lazy]")
        if not (token := self._token.search(tag)):
            return spelled
        lead = self.terminal(f"{text} {quoted(tag[: token.start()])}") if token.start() else text
        return f"({spelled} | {lead} {self.literal(tag[token.start() :])})"

    @staticmethod
    def without(text: str, *tags: str) -> str:
        """For a terminal."""
        return f"{text} & ~(TEXT ({' | '.join(map(quoted, tags))}) TEXT)"

    def _named(self, kind: str, body: str, options: str = "") -> str:
        if (kind, body) not in self._names:
            self._names[kind, body] = name = f"{kind}{len(self.lines)}"
            self.lines.append(f"{name}{options}: {body}")
        return self._names[kind, body]


def quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", "\\u007f")
