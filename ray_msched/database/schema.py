"""The file's format: the tables of version 1, and the steps from each version to the next."""

APPLICATION_ID = int.from_bytes(b"msch")
FORMAT_VERSION = 2

TABLES = (
    """CREATE TABLE workloads (
        hash TEXT PRIMARY KEY,
        name TEXT NOT NULL,
        flops REAL NOT NULL,
        bytes REAL NOT NULL,  -- of the inputs and outputs
        dag TEXT NOT NULL
    )""",
    "CREATE TABLE targets (key TEXT PRIMARY KEY, target TEXT NOT NULL)",
    """CREATE TABLE tasks (  -- times compare only within one
        id INTEGER PRIMARY KEY,
        workload TEXT NOT NULL REFERENCES workloads,
        target TEXT NOT NULL REFERENCES targets,
        cache TEXT NOT NULL,
        dictionary BLOB,  -- the task's first trace, which zlib compresses all its traces against
        UNIQUE (workload, target, cache)
    )""",
    """CREATE TABLE runs (
        number INTEGER PRIMARY KEY,
        id TEXT NOT NULL UNIQUE,
        experiment TEXT,
        started REAL NOT NULL,
        ended REAL,
        settings TEXT NOT NULL,
        versions TEXT NOT NULL,
        summary TEXT
    )""",
    """CREATE TABLE records (
        id INTEGER PRIMARY KEY,
        run INTEGER NOT NULL REFERENCES runs,
        serial INTEGER NOT NULL,  -- with the run's id, names this record in any database
        task INTEGER NOT NULL REFERENCES tasks,
        standing REAL,  -- what records are ranked by; NULL for one that cannot win
        revised REAL,  -- when it was last confirmed or rejected
        node TEXT,
        trial INTEGER NOT NULL,
        program TEXT,
        status TEXT NOT NULL,
        error TEXT,
        seconds REAL,
        confirmed_seconds REAL,
        predicted REAL,
        elapsed REAL,
        cost_model TEXT,
        strategy TEXT,
        seed INTEGER,
        origin TEXT,
        arm TEXT,
        build_seconds REAL,
        run_seconds REAL,
        started REAL,
        trace BLOB
    )""",
    "CREATE UNIQUE INDEX records_by_run ON records (run, serial)",
    "CREATE INDEX records_by_standing ON records (task, standing, seconds)",
)

MIGRATIONS = {
    1: tuple(
        f"ALTER TABLE records ADD COLUMN {column}"
        for column in (
            "search_seconds REAL",
            "model_seconds REAL",
            "audit_seconds REAL",
            "chosen INTEGER",
            "optimum_seconds REAL",
            "variant TEXT",
            "by_size TEXT",
        )
    )
}

# The fields of a `Record` that are stored as they are, each in the column of its name.
VALUE_COLUMNS: dict[str, type] = {
    "node": str,
    "trial": int,
    "program": str,
    "status": str,
    "error": str,
    "seconds": float,
    "confirmed_seconds": float,
    "predicted": float,
    "elapsed": float,
    "cost_model": str,
    "strategy": str,
    "seed": int,
    "origin": str,
    "arm": str,
    "build_seconds": float,
    "run_seconds": float,
    "started": float,
    "search_seconds": float,
    "model_seconds": float,
    "audit_seconds": float,
    "chosen": int,
    "optimum_seconds": float,
    "variant": str,
    "by_size": str,
}
