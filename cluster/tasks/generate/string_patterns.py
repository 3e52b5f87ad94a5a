"""A schema's ``pattern`` and ``format`` as regular expressions in llguidance's Lark, for a string that is not JSON."""

import re

_DAYS = r"(0[13578]|1[02])-(0[1-9]|[12][0-9]|3[01])|(0[469]|11)-(0[1-9]|[12][0-9]|30)|02-(0[1-9]|1[0-9]|2[0-8])"
_FOURTH = "(0[48]|[2468][048]|[13579][26])"
_DATE = f"([0-9]{{4}}-({_DAYS})|([0-9]{{2}}{_FOURTH}|{_FOURTH}00)-02-29)"
_MINUTE = "([01][0-9]|2[0-3]):[0-5][0-9]"
_TIME = rf"{_MINUTE}:[0-5][0-9](\.[0-9]+)?(Z|[+-]{_MINUTE})"
_CLOCK = "T([0-9]+H([0-9]+M([0-9]+S)?)?|[0-9]+M([0-9]+S)?|[0-9]+S)"
_LABEL = "[a-zA-Z0-9]([a-zA-Z0-9-]{0,61}[a-zA-Z0-9])?"
_ATOM = r"[a-zA-Z0-9!#$%&'*+\/=?^_`{|}~-]+"
_BYTE = "(25[0-5]|2[0-4][0-9]|1[0-9]{2}|[1-9]?[0-9])"
_HEX = "[0-9a-fA-F]"


def _groups(least: int, most: int) -> str:
    """Of an IPv6 address."""
    some = f"({_HEX}{{1,4}}(:{_HEX}{{1,4}}){{{max(least - 1, 0)},{most - 1}}})" if most else ""
    return some + "?" * (not least and most > 0)


FORMATS = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"{_DATE}T{_TIME}",
    "duration": f"P(([0-9]+Y([0-9]+M([0-9]+D)?)?|[0-9]+M([0-9]+D)?|[0-9]+D)({_CLOCK})?|{_CLOCK}|[0-9]+W)",
    "email": rf"{_ATOM}(\.{_ATOM})*@{_LABEL}(\.{_LABEL})+",
    "hostname": rf"{_LABEL}(\.{_LABEL})*",
    "ipv4": rf"{_BYTE}(\.{_BYTE}){{3}}",
    "ipv6": "|".join([_groups(8, 8), *(f"{_groups(count, count)}::{_groups(0, 7 - count)}" for count in range(8))]),
    "uri": rf"[a-zA-Z][a-zA-Z0-9+.-]*:([a-zA-Z0-9._~:\/?#@!$&'()*+,;=-]|%{_HEX}{{2}})*",
    "uuid": f"{_HEX}{{8}}(-{_HEX}{{4}}){{3}}-{_HEX}{{12}}",
}
_PIECE = re.compile(r"\[(?:\[:\w+:\]|\\.|[^\]\\])*\]|\\.|.", re.DOTALL)


def searched(pattern: str) -> str | None:
    """All texts in which it finds a match. None if it has an anchor within a group."""
    from llguidance import regex_to_lark

    options: list[list[str]] = [[]]
    depth = 0
    for piece in _PIECE.findall(pattern):
        depth += (piece == "(") - (piece == ")")
        if piece == "|" and not depth:
            options.append([])
        else:
            options[-1].append(piece)
    whole = []
    for pieces in options:
        starts, ends = pieces[:1] == ["^"], pieces[-1:] == ["$"]
        if {"^", "$"} & set(inner := pieces[starts : len(pieces) - ends]):
            return None
        whole.append(f"{'(?s:.*)' * (not starts)}(?:{''.join(inner)}){'(?s:.*)' * (not ends)}")
    return regex_to_lark("|".join(whole), "dw")
