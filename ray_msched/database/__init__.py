"""Records in one SQLite file."""

from ray_msched.database.exchange import export_jsonl, import_jsonl, merge
from ray_msched.database.file import DatabaseError, DatabaseWarning
from ray_msched.database.record import Record, Run
from ray_msched.database.store import Database

__all__ = [
    "Database",
    "DatabaseError",
    "DatabaseWarning",
    "Record",
    "Run",
    "export_jsonl",
    "import_jsonl",
    "merge",
]
