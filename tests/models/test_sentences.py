# ruff: noqa: RUF001
import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from polystage.models.sentences import split_text

COUNTS = {
    "characters": len,
    "bytes": lambda text: len(text.encode()),
    "merging": lambda text: len(re.findall(r" ?Hello|你好|.", text, re.DOTALL)),  # "Hell" has more than "Hello"
}
PIECES = ["Hello", " ", "\n", ". ", "Dr. ", "3.14", "你好", "。", "，", "です", "！」", "?", "e\u0301", ", ", "\u200d"]


@settings(max_examples=100)
@given(
    st.lists(st.sampled_from(PIECES) | st.integers(0, 0xD7FF).map(chr), max_size=60).map("".join),
    st.integers(1, 80),
    st.sampled_from(sorted(COUNTS)),
)
def test_nothing_is_lost_and_every_segment_fits(text, limit, name):
    count = COUNTS[name]
    segments = split_text(text, limit, count)
    assert "".join(segments) == text and all(segments)
    assert all(count(each) <= limit or len(each) == 1 for each in segments)
    if name != "merging" and text and count(text) <= limit:
        assert segments == [text]


@pytest.mark.parametrize(
    ("marked", "limit"),
    [
        ("One. Two. |Three, four. |Five six.", 17),
        ("Go. |Ask Dr. Lee or Mrs. Ng.", 24),
        ("Go. |It is 3.14 or 2.5 now.", 23),
        ("Go. |See e.g. Fig. 2 by J. Doe in the U.S. Army.", 44),
        ("Go. |Nuts, figs etc. are good.", 26),
        ('He said "Stop!" |Then he left, fast.', 32),
        ('Go. |"Why?" she asked him.', 22),
        ("Plan\n\n|1. Buy some milk.", 20),
        ("So did I. |Then we all left.", 22),
        ("今天很好。|我们去公园，好吗？|好！", 10),
        ("彼は「行く。」|と言った、そうです。", 12),
        ("我用Python 3.11。|It works!|真的非常好。", 14),
        ("No stop here, |only a pause and |then more words", 20),
        ("It costs |1,000,000 now", 13),
        ("没有标点|符号的话|就这样", 4),
        ("我们用|Python写", 7),
        ("abc|e\u0301fg|h", 4),
    ],
)
def test_where_a_text_is_cut(marked, limit):
    assert split_text(marked.replace("|", ""), limit, len) == marked.split("|")


def test_a_long_text_is_not_tokenised_again_for_each_segment():
    text, counted = "A short sentence. " * 2000, []
    split_text(text, 100, lambda part: counted.append(len(part)) or len(part))
    assert sum(counted) < 15 * len(text)
