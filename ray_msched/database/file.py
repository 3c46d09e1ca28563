"""Opening, sharing and closing the SQLite file, and saying what is wrong with it."""

from __future__ import annotations

import json
import os
import secrets
import sqlite3
import threading
import time
import warnings
import zlib
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import Any

from ray_msched.database import schema
from ray_msched.errors import Error

BUSY_SECONDS = 120.0
_COMMITS_PER_CHECKPOINT = 200
MOUNT_TABLE = Path("/proc/self/mounts")
_NETWORK_FILE_SYSTEMS = frozenset(
    {"nfs", "nfs4", "cifs", "smb3", "9p", "afs", "lustre", "gpfs", "beegfs", "ceph", "wekafs", "panfs"}
    | {f"fuse.{name}" for name in ("sshfs", "glusterfs", "s3fs", "gcsfuse", "rclone", "juicefs", "ceph-fuse")}
)

_FOREIGN = "is not a ray-msched database, and was left as it is.\nFix: name another file."
_DAMAGED = (
    "is damaged ({error}), and was left as it is.\n"
    "Fix: restore a copy, salvage it with sqlite3's .recover command, or name another file."
)
_UNWRITABLE = (
    "cannot be opened or written ({error}).\n"
    "Fix: check its permissions and its folder's, or name another file."
)
_FULL = (
    "cannot be read or written ({error}); the disk is full or failing. Earlier records are kept.\n"
    "Fix: free some space, or name a file on another disk."
)
_DIAGNOSES = {
    sqlite3.SQLITE_NOTADB: _FOREIGN,
    sqlite3.SQLITE_CORRUPT: _DAMAGED,
    sqlite3.SQLITE_ERROR: _DAMAGED,  # a table or column is missing
    sqlite3.SQLITE_CANTOPEN: _UNWRITABLE,
    sqlite3.SQLITE_READONLY: _UNWRITABLE,
    sqlite3.SQLITE_PERM: _UNWRITABLE,
    sqlite3.SQLITE_FULL: _FULL,
    sqlite3.SQLITE_IOERR: _FULL,
    sqlite3.SQLITE_BUSY: "is locked by another program.\nFix: close that program, or end its transaction.",
}


class DatabaseError(Error):
    """The database, or a file of records, cannot be used as asked."""


class DatabaseWarning(UserWarning):
    """The database, or a file of records, is usable but at risk or incomplete."""


class SqliteFile:
    """One connection, usable from any thread.

    While a writer has the file open it is in write-ahead mode, where a commit needs no disk flush to
    outlive the process and readers never wait. The last writer turns it back into one plain file.
    """

    def __init__(self, path: str | os.PathLike[str], *, readonly: bool) -> None:
        self.path = Path(path).expanduser()
        self.readonly = readonly
        self._lock = threading.RLock()
        self._check_location()
        self._location, self._commits, self._is_open = self.path.absolute(), 0, True
        self._connect_and_open()

    def _connect_and_open(self) -> None:
        with self.explained():
            # Readers ask for `rw` too: it never creates the file, and lets them clear away side files.
            self._connection = _connect(self._location, "rw" if self.readonly else "rwc")
            try:
                self._identity = _identity(self._location)
                self._open()
            except BaseException:
                self._connection.close()
                raise

    def close(self) -> None:
        with self._lock:
            try:
                if not self.readonly and self._is_open:
                    with self.explained():
                        self._restore_if_deleted()
                    # If others still have it open, the last of them tidies up.
                    with suppress(sqlite3.Error, DatabaseError):
                        self._connection.execute("PRAGMA busy_timeout = 0")
                        self._checkpoint()
                        self._connection.execute("PRAGMA journal_mode = DELETE")
            finally:
                self._is_open = False
                self._connection.close()

    def query(self, statement: str, *values: object) -> list[Any]:
        with self.reading() as connection:
            return connection.execute(statement, values).fetchall()

    @contextmanager
    def reading(self) -> Iterator[sqlite3.Connection]:
        """A consistent view for the length of the block."""
        with self._transaction("BEGIN") as connection:
            yield connection

    @contextmanager
    def writing(self) -> Iterator[sqlite3.Connection]:
        """All of the block's changes, or none."""
        if self.readonly:
            raise DatabaseError(f"{self.path} was opened for reading.\nFix: open it without readonly=True.")
        with self._lock, self.explained():
            if not self._connection.in_transaction:
                self._restore_if_deleted()
                self._commits += 1
                if self._commits % _COMMITS_PER_CHECKPOINT == 0:
                    self._checkpoint()
            with self._transaction("BEGIN IMMEDIATE") as connection:
                yield connection

    @contextmanager
    def explained(self) -> Iterator[None]:
        try:
            yield
        except (zlib.error, json.JSONDecodeError, UnicodeDecodeError) as error:
            raise DatabaseError(f"{self.path} {_DAMAGED.format(error=error)}") from error
        except (sqlite3.Error, OverflowError) as error:
            diagnosis = _DIAGNOSES.get(_code(error), "refused an operation: {error}")
            raise DatabaseError(f"{self.path} {diagnosis.format(error=error)}") from error

    @contextmanager
    def _transaction(self, begin: str) -> Iterator[sqlite3.Connection]:
        with self._lock, self.explained():
            if self._connection.in_transaction:
                yield self._connection
                return
            with self._connection:
                self._connection.execute(begin)
                yield self._connection

    def _checkpoint(self) -> None:
        """Under the write lock: SQLite up to 3.51.2 can lose pages if another connection commits meanwhile.

        A connection cannot checkpoint inside its own transaction, hence the second one.
        """
        with self._transaction("BEGIN IMMEDIATE"), closing(_connect(self._location, "rw")) as second:
            second.execute("PRAGMA wal_checkpoint(PASSIVE)")

    def _restore_if_deleted(self) -> None:
        """The open connection still has every record, which would be lost when it closes."""
        if _identity(self._location) == self._identity:
            return
        is_replaced = self._location.exists()
        if is_replaced:
            self._location = self._location.with_stem(f"{self._location.stem}-{secrets.token_hex(3)}")
        copy = self._location.with_name(f".{self._location.name}.{os.getpid()}.partial")
        with suppress(OSError):  # connecting then says what is wrong
            copy.parent.mkdir(parents=True, exist_ok=True)
        with closing(_connect(copy, "rwc")) as destination:
            self._connection.backup(destination)
        self._connection.close()
        for suffix in ("-wal", "-shm"):
            Path(f"{self._location}{suffix}").unlink(missing_ok=True)
        copy.replace(self._location)
        warnings.warn(
            f"{self.path} was {'replaced' if is_replaced else 'deleted'} while in use, so its records have "
            f"been written to {self._location}. To discard them, stop the run first.",
            DatabaseWarning,
            stacklevel=1,
        )
        self.path = self._location
        self._connect_and_open()

    def _check_location(self) -> None:
        if os.path.isdir(self.path):
            raise DatabaseError(
                f"{self.path} is a folder.\nFix: name a file, as in {self.path / 'tuning.db'}."
            )
        if self.readonly and not os.path.exists(self.path):
            raise DatabaseError(f"There is no database at {self.path}.\nFix: check the path, or tune first.")
        if not os.path.isdir(self.path.parent):
            raise DatabaseError(
                f"{self.path} cannot be written: there is no folder {self.path.parent}.\nFix: create it."
            )
        if (kind := _file_system(self.path)) in _NETWORK_FILE_SYSTEMS:
            warnings.warn(
                f"{self.path} is on a network file system ({kind}), where SQLite's locks are unsafe and "
                "sharing can damage it.\nFix: tune into a file on a local disk, then copy it or use "
                "`ray-msched db merge`.",
                DatabaseWarning,
                stacklevel=4,
            )

    def _open(self) -> None:
        with self.reading():
            version = self._version()
        if self.readonly:
            if version < schema.FORMAT_VERSION:  # a copy is migrated, and the file stays as it is
                copy = _connect(self._location, "memory")
                if version:
                    self._connection.backup(copy)
                self._connection.close()
                self._connection = copy
                self._migrate()
            self._connection.execute("PRAGMA query_only = ON")
            return
        (verdict,) = self._connection.execute("PRAGMA quick_check(1)").fetchone()
        if verdict != "ok":
            raise DatabaseError(f"{self.path} {_DAMAGED.format(error=verdict.splitlines()[-1])}")
        self._connection.execute("PRAGMA foreign_keys = ON")
        self._connection.execute("PRAGMA wal_autocheckpoint = 0")
        with self.writing():
            self._migrate()
        self._start_write_ahead_log()

    def _version(self) -> int:
        """0 for a file that is yet to be set up. Raises unless it is that, or ours."""
        application, version, pages = (
            self._connection.execute(f"PRAGMA {name}").fetchone()[0]
            for name in ("application_id", "user_version", "page_count")
        )
        if application == schema.APPLICATION_ID and version > schema.FORMAT_VERSION:
            raise DatabaseError(
                f"{self.path} has format {version}, and this release reads format {schema.FORMAT_VERSION}. "
                "It was left as it is.\nFix: upgrade ray-msched, or name another file."
            )
        if application == schema.APPLICATION_ID and version > 0:
            return version
        has_tables = self._connection.execute("SELECT 1 FROM sqlite_master").fetchone()
        # SQLite takes a file of one byte for an empty one.
        if application or version or has_tables or (pages == 0 and self.path.stat().st_size):
            raise DatabaseError(f"{self.path} {_FOREIGN}")
        return 0

    def _migrate(self) -> None:
        version = self._version()  # again, since another run may have come first
        steps = schema.MIGRATIONS | {0: (*schema.TABLES, f"PRAGMA application_id = {schema.APPLICATION_ID}")}
        for earlier in range(version, schema.FORMAT_VERSION):
            for statement in steps[earlier]:
                self._connection.execute(statement)
        # Always a real write, so that an unwritable file is found now and not after the first trial.
        self._connection.execute(f"PRAGMA user_version = {schema.FORMAT_VERSION}")

    def _start_write_ahead_log(self) -> None:
        # Changing the journal mode does not always wait for other connections by itself.
        deadline = time.monotonic() + BUSY_SECONDS
        while True:
            try:
                self._connection.execute("PRAGMA journal_mode = WAL")
                # Reading joins the log, after which no closing writer can switch it off.
                self._connection.execute("SELECT count(*) FROM sqlite_master").fetchall()
                self._connection.execute("PRAGMA synchronous = NORMAL")
                return
            except sqlite3.OperationalError as error:
                if _code(error) != sqlite3.SQLITE_BUSY or time.monotonic() > deadline:
                    raise
                time.sleep(0.01)


def _identity(path: Path) -> tuple[int, int] | None:
    with suppress(OSError):
        found = path.stat()
        return found.st_dev, found.st_ino
    return None


def _connect(path: Path, mode: str) -> sqlite3.Connection:
    uri = f"{path.as_uri()}?mode={mode}"
    return sqlite3.connect(uri, uri=True, timeout=BUSY_SECONDS, isolation_level=None, check_same_thread=False)


def _code(error: Exception) -> int:
    """SQLite's primary result code."""
    return getattr(error, "sqlite_errorcode", 0) & 0xFF


def _file_system(path: Path) -> str | None:
    if not MOUNT_TABLE.exists():
        return None
    mounts = (line.split() for line in os.fsdecode(MOUNT_TABLE.read_bytes()).splitlines())
    kinds = {fields[1].replace("\\040", " "): fields[2] for fields in mounts}
    return next((kinds[str(folder)] for folder in path.resolve().parents if str(folder) in kinds), None)
