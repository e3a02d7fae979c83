"""The checkpoint's file: records of named arrays, in SQLite for its locks and atomic writes."""

import hashlib
import io
import json
import os
import sqlite3
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from cbsample.errors import CheckpointError

VERSION = 1
_APPLICATION_ID = int.from_bytes(b"cbsm")


class Record(NamedTuple):
    info: Any  # JSON
    arrays: dict[str, np.ndarray]


def _digest(kind: str, number: int, info: str, arrays: bytes) -> str:
    digest = hashlib.sha256(f"{kind} {number} {info}".encode())
    digest.update(arrays)
    return digest.hexdigest()


class Store:
    """Locked from opening to `close`. The system releases the lock of a process that is killed."""

    def __init__(self, path: str | os.PathLike) -> None:
        self.path = Path(path).expanduser().absolute()
        with self._explaining("opened"):
            self.path.parent.mkdir(parents=True, exist_ok=True)
            self._database = sqlite3.connect(self.path, timeout=0, isolation_level=None)
        try:
            with self._explaining("opened"):
                self._database.execute("PRAGMA page_size = 32768")  # writes draws faster
                self._database.execute("PRAGMA locking_mode = EXCLUSIVE")
                self._database.execute("BEGIN EXCLUSIVE")
                self.is_new = self._check_format()
                self._database.execute("ROLLBACK")
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        self._database.close()

    def refusal(self, reason: str, remedy: str = "") -> CheckpointError:
        remedy = remedy or "To start again, give `checkpoint` another path."
        return CheckpointError(f"The checkpoint {self.path} {reason}. It is unchanged. {remedy}")

    def damage(self, detail: object) -> CheckpointError:
        return self.refusal(f"is damaged, or is no checkpoint ({detail})")

    @contextmanager
    def _explaining(self, action: str) -> Iterator[None]:
        try:
            yield
        except (sqlite3.DatabaseError, OSError) as error:
            code = getattr(error, "sqlite_errorcode", sqlite3.SQLITE_IOERR) & 0xFF
            if code == sqlite3.SQLITE_BUSY:
                raise self.refusal("is in use by another run", "Wait for it, or stop it.") from None
            if isinstance(error, sqlite3.OperationalError | OSError) and action != "read":
                remedy = "Check the path, its permissions and the disk's free space, and run again."
                raise self.refusal(f"could not be {action} ({error})", remedy) from error
            raise self.damage(error) from error

    def _check_format(self) -> bool:
        """Whether the file is empty."""
        application, version, tables = (
            self._database.execute(f"PRAGMA {name}").fetchone()[0]
            for name in ("application_id", "user_version", "schema_version")
        )
        if (application, version, tables) == (0, 0, 0) and self.path.stat().st_size == 0:
            return True
        if application != _APPLICATION_ID:
            raise self.damage("cbsample did not write it")
        if version != VERSION:
            raise self.refusal(f"has format {version}, not {VERSION}", "Upgrade cbsample.")
        return False

    def read(self, kind: str) -> list[Record]:
        query = "SELECT number, info, arrays, sha256 FROM records WHERE kind = ? ORDER BY number"
        with self._explaining("read"):
            rows = self._database.execute(query, (kind,)).fetchall()
        records = []
        for number, (_, info, arrays, digest) in enumerate(rows):
            if not isinstance(arrays, bytes) or digest != _digest(kind, number, info, arrays):
                raise self.damage(f"record {number} of its {kind} fails its checksum")
            records.append(Record(json.loads(info), dict(np.load(io.BytesIO(arrays)))))
        return records

    def write(self, added: list[tuple[str, Record]], cleared: list[str]) -> None:
        """Clear some kinds, and add records to some: all of that, or none."""
        execute = self._database.execute
        with self._explaining("written"), self._database:
            execute("BEGIN")
            if self.is_new:
                execute(f"PRAGMA application_id = {_APPLICATION_ID}")
                execute(f"PRAGMA user_version = {VERSION}")
                execute(
                    "CREATE TABLE IF NOT EXISTS records (kind TEXT, number INTEGER, info TEXT, "
                    "arrays BLOB, sha256 TEXT, PRIMARY KEY (kind, number))"
                )
            for kind in cleared:
                execute("DELETE FROM records WHERE kind = ?", (kind,))
            for kind, record in added:
                (number,) = execute(
                    "SELECT count(*) FROM records WHERE kind = ?", (kind,)
                ).fetchone()
                info, buffer = json.dumps(record.info), io.BytesIO()
                np.savez(buffer, allow_pickle=False, **record.arrays)
                row = kind, number, info, buffer.getvalue()
                execute("INSERT INTO records VALUES (?, ?, ?, ?, ?)", (*row, _digest(*row)))
        self.is_new = False
