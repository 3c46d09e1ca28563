"""An experiment and all that it reads, as one file that Python can run: `ray submit` copies only one."""

from __future__ import annotations

import json
import os
import shutil
import sys
import zipfile
from collections.abc import Iterator
from pathlib import Path

from ray_msched.cluster.probe import versions
from ray_msched.cluster.shipping import is_users_module
from ray_msched.errors import Error
from ray_msched.experiment.plan import read_plan

FORMAT = 1

_MANIFEST, _FILES = "manifest.json", "files"
_MAIN = """\
import sys

try:
    from ray_msched.frontend.cli import main
except ImportError as error:
    sys.exit(f"error: {error}. Install ray-msched on every node, for {sys.executable}.")
main(["head", *sys.argv])
"""


def write_bundle(experiment: Path, out: Path) -> str:
    """Check the experiment, pack it into `out`, and return its name."""
    known = set(sys.modules)
    plan = read_plan(experiment)
    folder = plan.path.parent
    for file in plan.files:
        if Path(file).expanduser().is_absolute():
            raise Error(f"The cluster will have no {file}.\nFix: give its path from the experiment's folder.")
    sources = [
        plan.path,
        *folder.glob("*.py"),
        *(each for file in plan.files for each in _walk(folder / file)),
    ]
    places = {Path(os.path.normpath(source)): source for source in sources}
    for name in sys.modules.keys() - known:
        if is_users_module(name):  # wherever it was found, it lands beside the experiment
            places |= _module_files(name, Path(os.path.normpath(folder)))
    root = Path(os.path.commonpath([place.parent for place in places]))
    inside = Path(os.path.normpath(plan.path)).relative_to(root)
    manifest = {"format": FORMAT, "name": plan.name, "experiment": str(inside), "versions": versions()}
    with zipfile.ZipFile(out, "w", zipfile.ZIP_DEFLATED, strict_timestamps=False) as archive:
        archive.writestr("__main__.py", _MAIN)
        archive.writestr(_MANIFEST, json.dumps(manifest))
        for place, source in places.items():
            archive.write(source, _FILES / place.relative_to(root))
    return plan.name


def unpack_bundle(bundle: Path, results: Path) -> Path:
    """Put the files in the experiment's folder under `results`, and return the path of its TOML."""
    with zipfile.ZipFile(bundle) as archive:
        manifest = json.loads(archive.read(_MANIFEST))
        sent, here = manifest["versions"]["ray-msched"], versions()["ray-msched"]
        if manifest["format"] != FORMAT or sent != here:
            raise Error(f"This was sent by ray-msched {sent}, and the head has {here}.\nFix: match them.")
        folder = results / manifest["name"]
        shutil.rmtree(
            folder / _FILES, ignore_errors=True
        )  # a module that is no longer sent must not be found
        archive.extractall(folder, [name for name in archive.namelist() if name.startswith(f"{_FILES}/")])
    return folder / _FILES / manifest["experiment"]


def _module_files(name: str, folder: Path) -> dict[Path, Path]:
    file = Path(sys.modules[name].__file__ or "")
    is_package = file.name == "__init__.py"
    top = file.parents[name.count(".") + is_package]
    sources = file.parent.rglob("*.py") if is_package else [file]
    return {folder / source.relative_to(top): source for source in sources}


def _walk(path: Path) -> Iterator[Path]:
    found = path.rglob("*") if path.is_dir() else [path]
    return (file for file in found if file.is_file() and "__pycache__" not in file.parts)
