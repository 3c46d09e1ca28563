"""Write a release's folder with the ray_msched that is imported: python -m tests.released.record FOLDER"""

import contextlib
import getpass
import json
import platform
import re
import shutil
import socket
import sys
import tempfile
import zipfile
from pathlib import Path
from unittest import mock

import ray_msched as ms
from ray_msched.database import export_jsonl
from tests.released import machines, models, readings, surface
from tests.released.internals import ROOT
from tests.released.record import computations, devices, names, runs, schedules


def write_json(path, content):
    """An entry a line, which keeps the files small and still lets them be searched."""
    lines = (
        f"{json.dumps(key)}:{json.dumps(value, separators=(',', ':'))}" for key, value in content.items()
    )
    Path(path).write_text("{\n" + ",\n".join(lines) + "\n}\n", "utf-8")


def write_files():
    write_json("dags.json", computations.every_operation())
    write_json("traces.json", schedules.every_instruction())
    write_json("machines.json", devices.descriptions())
    runs.write_database(Path("tuning.db"))
    export_jsonl("tuning.db", "records.jsonl")
    runs.write_kernels(Path("tuning.db"), Path("kernels"))
    runs.write_cost_models(Path("cost_models"))
    runs.write_shards(Path("tuning.db"), Path("shards"))


def read_files(scratch):
    def each(pattern, read):
        return {path.name: read(path) for path in sorted(Path().glob(pattern))}

    return {
        "database": readings.database(Path("tuning.db")),
        "frames": readings.frames(Path("tuning.db")),
        "dags": readings.dags("dags.json"),
        "traces": readings.traces("traces.json"),
        "machines": machines.targets("machines.json", scratch),
        "experiments": each("*.toml", readings.experiment),
        "kernels": each("kernels/*.kernel", readings.kernel) | each("kernels/*.cuda", readings.gpu_kernel),
        "cost_models": each("cost_models/*", readings.cost_model),
        "shards": each("shards/*", readings.shard),
        "workloads": {spec: ms.workload(spec).structural_hash for spec in computations.varied_specs()},
        "subgraphs": models.subgraph_hashes(scratch / "absent.db"),
        "names": {name: surface.describe(surface.resolve(name)) for name in names.offered()},
        "commands": surface.commands(),
        "json_keys": surface.json_keys(scratch / "json.db"),
        "vocabulary": names.vocabulary(),
    }


def refuse_private_text(folder):
    paths = "|".join(re.escape(str(path)) for path in (ROOT, Path.home(), sys.prefix, tempfile.gettempdir()))
    words = "|".join(map(re.escape, (platform.node(), getpass.getuser())))
    private = re.compile(rf"{paths}|[\"/@]({words})[\"/@]".encode())
    for path in filter(Path.is_file, folder.rglob("*")):
        contents = [path.read_bytes()]
        if zipfile.is_zipfile(path):
            with zipfile.ZipFile(path) as archive:
                contents += map(archive.read, archive.namelist())
        if found := next(filter(None, map(private.search, contents)), None):
            sys.exit(f"{path.name} holds {found[0]!r}, which belongs to this machine.")


def record(destination):
    if destination.exists():
        sys.exit(f"{destination} exists, and a release's folder is never rewritten.")
    sys.dont_write_bytecode = True
    with tempfile.TemporaryDirectory() as scratch, mock.patch.object(socket, "gethostname", lambda: "node"):
        folder = shutil.copytree(Path(__file__).with_name("experiments"), Path(scratch, "release"))
        with contextlib.chdir(folder):  # so that runs store relative paths
            write_files()
            Path("expected").mkdir()
            for topic, content in read_files(Path(scratch)).items():
                write_json(f"expected/{topic}.json", content)
        refuse_private_text(folder)
        shutil.copytree(folder, destination, ignore=shutil.ignore_patterns("*-wal", "*-shm", "__pycache__"))


if __name__ == "__main__":
    record(Path(sys.argv[1]).absolute())
