"""The voices that a server has: built in, from a folder of recordings, and uploaded. A name is never a path."""

import contextlib
import json
import sqlite3
import time
from pathlib import Path
from typing import Any, NamedTuple

from polystage.cluster.core.errors import Conflict, InvalidRequest, NotFound
from polystage.cluster.storage.database import transaction
from polystage.models.speech import Style
from polystage.platforms.errors import PolystageError

MOST_UPLOADS = 1000
# OpenAI's names. They stand for stable voices of this model's own, not for imitations.
BUILT_IN = {
    "alloy": Style("female"),
    "ash": Style("male"),
    "ballad": Style("male", "high"),
    "cedar": Style("male", "low"),
    "coral": Style("female", "high"),
    "echo": Style("male"),
    "fable": Style("male", "high"),
    "marin": Style("female"),
    "nova": Style("female", "high"),
    "onyx": Style("male", "very_low"),
    "sage": Style("female", "moderate", "low"),
    "shimmer": Style("female", "low"),
    "verse": Style("male", "moderate", "high"),
}
_SOUNDS = {".wav", ".flac", ".mp3", ".ogg", ".opus", ".m4a", ".aac", ".aif", ".aiff", ".webm"}
_TABLE = """CREATE TABLE IF NOT EXISTS voices (
    name TEXT PRIMARY KEY, audio BLOB NOT NULL, ref_text TEXT NOT NULL,
    consent TEXT NOT NULL, speaker_description TEXT NOT NULL, created_at INTEGER NOT NULL)"""
_LISTED = ("name", "ref_text", "consent", "speaker_description", "created_at")


class Recording(NamedTuple):
    """As it was given, so that any model can use it."""

    audio: bytes
    transcript: str


def read_folder(folder: Path) -> dict[str, Recording]:
    """``NAME.wav`` beside ``NAME.txt``, or a subfolder ``NAME`` with a recording and a text file."""
    voices = {}
    try:
        for path in sorted(each for each in folder.iterdir() if not each.name.startswith(".")):
            inside = sorted(path.glob("[!.]*")) if path.is_dir() else [path, *map(path.with_suffix, (".txt", ".TXT"))]
            sound = next((each for each in inside if each.suffix.lower() in _SOUNDS), None)
            text = next((each for each in inside if each.suffix.lower() == ".txt" and each.exists()), None)
            name = path.name if path.is_dir() else path.stem
            if sound and name in voices:
                raise PolystageError(f"{folder} has two recordings for the voice {name}. Keep one.")
            if sound:
                voices[name] = Recording(sound.read_bytes(), _transcript(text) if text else "")
    except OSError as error:
        raise PolystageError(f"Cannot read {error.filename}: {error.strerror}. Check --voices-dir.") from None
    return voices


def _transcript(path: Path) -> str:
    data = path.read_bytes()
    try:
        return " ".join(data.decode(json.detect_encoding(data)).split())
    except UnicodeError:
        raise PolystageError(f"{path} is not text in UTF-8 or UTF-16. Save it as UTF-8.") from None


class Voices:
    """Its methods block. Uploads are in SQLite, which several servers may share."""

    def __init__(self, state: Path, folder: Path | None) -> None:
        self.given = read_folder(folder) if folder else {}  # these replace built-in voices of the same name
        self.fixed: dict[str, Recording | Style] = {**BUILT_IN, **self.given}
        self._path = state / "voices.sqlite"
        self.uploads()  # a store that cannot be read stops the launch

    def find(self, name: str) -> Recording | Style:
        if name in self.fixed:
            return self.fixed[name]
        with self._store() as store:
            found = store.execute("SELECT audio, ref_text FROM voices WHERE name = ?", [name]).fetchone()
        if found is None:
            raise InvalidRequest(f"voice {name[:100]} does not exist. Use alloy, or see GET /v1/audio/voices.", "voice")
        return Recording(*found)

    def uploads(self) -> list[dict[str, Any]]:
        with self._store() as store:
            rows = store.execute(f"SELECT {', '.join(_LISTED)} FROM voices ORDER BY name").fetchall()
        return [dict(zip(_LISTED, row, strict=True)) for row in rows]

    def add(self, name: str, recording: Recording, consent: str, description: str) -> dict[str, Any]:
        taken = Conflict(f"The voice {name} exists. Choose another name, or delete it first.", "name")
        if name in self.fixed:
            raise taken
        now = int(time.time())
        with self._store(create=True) as store:
            if store.execute("SELECT count(*) FROM voices").fetchone()[0] >= MOST_UPLOADS:
                raise InvalidRequest(f"The server has its limit of {MOST_UPLOADS} voices. Delete one first.", "name")
            row = (name, *recording, consent, description, now)
            if not store.execute("INSERT OR IGNORE INTO voices VALUES (?, ?, ?, ?, ?, ?)", row).rowcount:
                raise taken
        return dict(zip(_LISTED, (name, recording.transcript, consent, description, now), strict=True))

    def delete(self, name: str) -> None:
        if name in self.fixed:
            raise InvalidRequest(f"The voice {name} was not uploaded, so it cannot be deleted here.", "name")
        with self._store() as store:
            if not store.execute("DELETE FROM voices WHERE name = ?", [name]).rowcount:
                raise NotFound(f"The voice {name[:100]} does not exist.", "name")

    def _store(self, create: bool = False) -> contextlib.AbstractContextManager[sqlite3.Connection]:
        return transaction(self._path, {1: _TABLE}, create)
