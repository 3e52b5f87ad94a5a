import pytest
from hypothesis import given
from hypothesis import strategies as st

from polystage.placement.fleet import read_fleet
from polystage.platforms.cards import GIB
from polystage.platforms.errors import PolystageError

FILE = """\
version: 1
nodes:
  - name: npu
    count: 2
    card: ascend-910b
    cards: [4, 5, 6, 7]
    card_memory: 58.5 GiB
  - card: nvidia-t4
    cards: 1
  - name: big
    cores: 96
    memory: 1 TB
"""


def summary(fleet):
    return [(node.name, [(each.card.name, each.id) for each in node.cards]) for node in fleet]


def from_bytes(tmp_path, content):
    (tmp_path / "fleet.yaml").write_bytes(content)
    return read_fleet(str(tmp_path / "fleet.yaml"))


def test_shorthands():
    assert summary(read_fleet("2xascend-910b+nvidia-t4+1xcpu")) == [
        ("node-0", [("ascend-910b", "0"), ("ascend-910b", "1")]),
        ("node-1", [("nvidia-t4", "0")]),
        ("node-2", []),
    ]
    assert [len(node.cards) for node in read_fleet("19xAscend-910B")] == [8, 8, 3]
    assert read_fleet("1xascend-910b")[0].cards[0].capacity == pytest.approx(60.96 * GIB)


def test_a_file(tmp_path):
    fleet = from_bytes(tmp_path, FILE.encode())
    npus = [("ascend-910b", str(number)) for number in range(4, 8)]
    assert summary(fleet) == [("npu-0", npus), ("npu-1", npus), ("node-2", [("nvidia-t4", "0")]), ("big", [])]
    assert (fleet[0].cards[0].capacity, fleet[3].cores, fleet[3].host.capacity) == (58.5 * GIB, 96, 10**12)


@pytest.mark.parametrize(
    "saved",
    [
        FILE.encode("utf-8-sig"),
        FILE.encode("utf-16"),
        f"\ufeff{FILE}".encode("utf-16-be"),
        f"\ufeff{FILE}".encode("utf-8-sig"),
        FILE.replace(" ", "\xa0").encode("utf-16"),
        FILE.replace(" ", "\xa0").encode(),
        FILE.replace("\n", " \r\n").encode(),
    ],
)
def test_files_as_people_save_them(tmp_path, saved):
    assert from_bytes(tmp_path, saved) == from_bytes(tmp_path, FILE.encode())


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        (
            "ascend-910b",
            "acsend-910b",
            "line 5: The card acsend-910b is not in the catalogue. Did you mean ascend-910b?",
        ),
        ("card_memory", "card_memroy", "line 7: the key card_memroy is unknown. Did you mean card_memory?"),
        ("58.5 GiB", "64", "line 7: card_memory must be a size with its unit"),
        ("cards: 1", "cards: one", "line 9: cards must be a whole number"),
        ("    cards: 1\n", "", "line 8: this node does not say how many cards"),
        ("5, 6", "5, 5", "line 6: cards lists an id twice"),
        ("cores: 96", "name: other", "line 11: the key name is given twice"),
        ("cores: 96", "cards: 2", "line 11: cards needs a card"),
        ("name: big", "name: npu-1", "line 10: two nodes are named npu-1"),
        ("version: 1", "version: 2", "line 1: this release reads version 1 only"),
        ("version: 1\n", "", "line 1: the file lacks the key version"),
        ("    count", "\tcount", "line 4: this is not YAML"),
        (
            "version: 1",
            "```yaml\nversion: 1",
            "line 1: this is not YAML (found character '`' that cannot start any token). Remove the code fence.",
        ),
    ],
)
def test_a_mistake_gets_its_line(tmp_path, old, new, message):
    with pytest.raises(PolystageError) as caught:
        from_bytes(tmp_path, FILE.replace(old, new).encode())
    assert f"fleet.yaml, {message}" in str(caught.value)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("8xkunlun-p80", "Did you mean kunlun-p800?"),
        ("0xnvidia-t4", "not a fleet"),
        ("gone.yaml", "Cannot read gone.yaml"),
    ],
)
def test_bad_shorthands(text, message):
    with pytest.raises(PolystageError) as caught:
        read_fleet(text)
    assert message in str(caught.value)


@given(st.integers(0, len(FILE)), st.integers(0, 12), st.text(" \n\t:-[]{}&*!|>'\"#,x1é", max_size=4))
def test_any_damage_gives_a_fleet_or_a_short_message(tmp_path, at, removed, added):
    try:
        assert from_bytes(tmp_path, (FILE[:at] + added + FILE[at + removed :]).encode())
    except PolystageError as error:
        assert "fleet.yaml" in str(error) and len(str(error)) < 500
