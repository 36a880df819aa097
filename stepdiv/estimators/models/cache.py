"""Keeps what a model has already answered, so that an interrupted job loses nothing."""

import hashlib
import json
import os
import sqlite3
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

FORMAT_VERSION = 1
_APPLICATION = int.from_bytes(b"stdv")


def digest(*parts: Any) -> bytes:
    def plain(value: Any) -> Any:
        if hasattr(value, "convert"):  # an image
            return [value.size, hashlib.sha256(value.convert("RGBA").tobytes()).hexdigest()]
        return dict(value)

    return hashlib.sha256(json.dumps(parts, default=plain).encode()).digest()


class ReplyCache:
    """An SQLite table from the hash of a request to its JSON result. Requests are not stored."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self._path = path
        with self._explained():
            self._db = sqlite3.connect(path, timeout=60, check_same_thread=False)
            made_by, version, tables = (
                self._db.execute(f"PRAGMA {name}").fetchone()[0]
                for name in ("application_id", "user_version", "schema_version")
            )
            if not tables:
                self._db.executescript(
                    f"BEGIN; PRAGMA application_id = {_APPLICATION};"
                    f"PRAGMA user_version = {FORMAT_VERSION};"
                    "CREATE TABLE IF NOT EXISTS results (key BLOB PRIMARY KEY, value TEXT); COMMIT"
                )
            elif made_by != _APPLICATION:
                raise ValueError(f"{path} is another program's database, not a stepdiv cache")
            elif version > FORMAT_VERSION:
                raise ValueError(f"{path} has the newer format version {version}; upgrade stepdiv")

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except sqlite3.Error as error:
            raise OSError(f"cannot use {self._path} as a cache: {error}") from None

    def get(self, key: bytes) -> Any:
        with self._explained():
            row = self._db.execute("SELECT value FROM results WHERE key = ?", [key]).fetchone()
        return row and json.loads(row[0])

    def put(self, results: dict[bytes, Any]) -> None:
        rows = [(key, json.dumps(value)) for key, value in results.items()]
        with self._explained(), self._db:
            self._db.executemany("INSERT OR REPLACE INTO results VALUES (?, ?)", rows)
