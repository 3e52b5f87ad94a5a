"""The store of uploaded voices, and a folder of recordings."""

import contextlib
import sqlite3

import pytest

from polystage.cluster.core.errors import RequestError
from polystage.cluster.tasks.speech.voices import Recording, Voices
from polystage.platforms.errors import PolystageError

SAID = Recording(b"sound", "Said.")


@pytest.mark.parametrize("name", ["../../away", "a'; DROP TABLE voices; --", "李", "CON", "/"])
def test_an_upload_survives_a_restart_whatever_its_name(tmp_path, name):
    Voices(tmp_path / "a/b/state", None).add(name, SAID, "yes", "")
    again = Voices(tmp_path / "a/b/state", None)
    assert again.find(name) == SAID and [each["name"] for each in again.uploads()] == [name]
    assert [each.name for each in tmp_path.rglob("*") if each.is_file()] == ["voices.sqlite"]
    with pytest.raises(RequestError, match="exists"):
        again.add(name, Recording(b"other", ""), "yes", "")
    again.delete(name)
    assert again.uploads() == [] and b"sound" not in (tmp_path / "a/b/state/voices.sqlite").read_bytes()


def test_a_voice_that_is_replaced_through_one_ingress_is_replaced_for_all(tmp_path):
    here, there = Voices(tmp_path, None), Voices(tmp_path, None)
    here.add("mine", SAID, "yes", "")
    assert here.find("mine") == there.find("mine") == SAID
    there.delete("mine")
    with pytest.raises(RequestError, match="does not exist"):
        here.find("mine")
    there.add("mine", other := Recording(b"other", "Other."), "yes", "")
    assert here.find("mine") == other and here.uploads() == there.uploads()


def test_a_store_of_the_first_version_opens_and_a_later_one_is_left_alone(tmp_path):
    def run(script):
        with contextlib.closing(sqlite3.connect(tmp_path / "voices.sqlite")) as store:
            store.executescript(script)

    run("CREATE TABLE voices (name TEXT PRIMARY KEY, audio, ref_text, consent, speaker_description, created_at)")
    run("INSERT INTO voices VALUES ('old', x'736f756e64', 'Said.', 'yes', '', 1); PRAGMA user_version = 1")
    assert Voices(tmp_path, None).find("old") == SAID
    run("PRAGMA user_version = 2")
    with pytest.raises(PolystageError, match="Upgrade polystage"):
        Voices(tmp_path, None)


def test_a_folder_of_recordings_as_people_save_them(tmp_path):
    (tmp_path / "nested").mkdir()
    files = {
        "a.WAV": b"1",
        "a.txt": "Hé\r\nthere ".encode("utf-16"),
        "alloy.mp3": b"2",
        "._a.wav": b"",
        "notes.txt": b"",
    }
    files |= {"nested/reference_audio.wav": b"3", "nested/reference_text.txt": "Said.\n".encode("utf-8-sig")}
    for name, data in files.items():
        (tmp_path / name).write_bytes(data)
    voices = Voices(tmp_path / "state", tmp_path)
    assert voices.given == {"a": (b"1", "Hé there"), "alloy": (b"2", ""), "nested": (b"3", "Said.")}
    assert voices.find("alloy") == (b"2", "") and not (tmp_path / "state").exists()
    with pytest.raises(RequestError, match="not uploaded"):
        voices.delete("a")
