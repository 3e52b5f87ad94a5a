"""A batch's files: reading the input however it was saved, and carrying on from any part of the output."""

import codecs
import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from polystage.cluster.batch.lines import read_lines
from polystage.cluster.batch.output import BatchOutput
from polystage.platforms.errors import PolystageError
from tests.support.batches import line, rows

LINES = [line(f"r{number}", prompt="naïve 你好 \u2028 🙂" * number) for number in range(5)]


def finish(source, output, salt="m"):
    """Returns the lines that it had to do. Every other one fails."""
    with BatchOutput(source, salt, output) as batch_output:
        left = [each for each in read_lines(source) if not batch_output.has(each)]
        for each in reversed(left):
            batch_output.add(
                each, json.loads(each.data)["custom_id"], 200, b"{}", {"code": "x"} if each.ordinal % 2 else None
            )
        assert (batch_output.left, batch_output.failed) == (0, (batch_output.total + 1) // 2)
    return len(left)


@pytest.fixture
def source(tmp_path):
    (tmp_path / "in.jsonl").write_text("\n".join(LINES))
    return tmp_path / "in.jsonl"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"])
@pytest.mark.parametrize("mark", ["", "\ufeff"])
@pytest.mark.parametrize("ending", ["\n", "\r\n", "\r"])
def test_a_file_reads_the_same_however_it_was_saved(source, encoding, mark, ending):
    source.write_bytes(codecs.encode(mark + ending.join(["", LINES[0], "  ", *LINES[1:], "", ""]), encoding))
    found = list(read_lines(source))
    assert [each.data.decode() for each in found] == LINES
    assert [each[:2] for each in found] == [(2, 1), (4, 2), (5, 3), (6, 4), (7, 5)]


@pytest.mark.parametrize("mark", [b"", codecs.BOM_UTF8])
def test_bytes_that_are_not_utf_8_reach_their_line_unchanged_and_no_other(source, mark):
    source.write_bytes(mark + b'"caf\xe9"\n' + LINES[1].encode())
    assert [each.data for each in read_lines(source)] == [b'"caf\xe9"', LINES[1].encode()]


@settings(max_examples=150)
@given(st.lists(st.floats(0, 1), min_size=1, max_size=3), st.integers(0, 3))
def test_cut_anywhere_and_run_again_it_has_each_line_once(tmp_path_factory, cuts, zeros):
    folder = tmp_path_factory.mktemp("batch")
    source, output = folder / "in.jsonl", folder / "out.jsonl"
    source.write_text("\n".join(LINES))
    finish(source, output)
    whole = rows(output.read_text())
    for cut in cuts:
        kept = output.read_bytes()[: int(cut * output.stat().st_size)]
        output.write_bytes(kept + bytes(zeros * kept.endswith(b"\n")))
        assert finish(source, output) == len(LINES) - kept.count(b"\n")
        assert rows(output.read_text()) == whole


def test_lines_that_are_added_later_are_all_that_is_done(source, tmp_path):
    finish(source, tmp_path / "out.jsonl")
    source.write_text("\r\n\r\n".join([*LINES, line("new")]), encoding="utf-16")
    assert finish(source, tmp_path / "out.jsonl") == 1


@pytest.mark.parametrize("kind", ["notes", "unended", "zeros", "itself", "other input", "other model", "twice"])
def test_an_unrelated_output_is_left_as_it_is(source, tmp_path, kind):
    output = source if kind == "itself" else tmp_path / "out.jsonl"
    if kind in (foreign := {"notes": b"my notes\n", "unended": b'{"id": 1}', "zeros": bytes(99)}):
        output.write_bytes(foreign[kind])
    elif kind != "itself":
        finish(source, output, "another" if kind == "other model" else "m")
        output.write_bytes(output.read_bytes() * (1 + (kind == "twice")) + b'{"id":"batch_req_')
    if kind == "other input":
        source.write_text("\n".join(LINES).replace("你", "他"))
    before = output.read_bytes()
    with pytest.raises(PolystageError, match="left as it is"):
        finish(source, output)
    assert output.read_bytes() == before


def test_two_batches_cannot_write_one_file(source, tmp_path):
    with BatchOutput(source, "m", tmp_path / "out.jsonl"), pytest.raises(PolystageError, match="Another batch"):
        finish(source, tmp_path / "out.jsonl")
