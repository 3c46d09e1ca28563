"""A user's own workload, named as `file.py:function`."""

from __future__ import annotations

import ast
import inspect
import re
import runpy
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from difflib import get_close_matches
from pathlib import Path
from typing import Any

from ray_msched.errors import Error
from ray_msched.ir import ComputeDAG
from ray_msched.ir.sizes import size_from_text

FILE_SPEC = re.compile(r"(?P<path>.+?\.py)(:(?P<function>[^:/\\]*)(:(?P<arguments>.*))?)?")


def workload_from_file(file: str, function: str | None, arguments: dict[str, str]) -> ComputeDAG:
    """Run the file, and call the function with the arguments, read as Python literals where they are."""
    path = Path(file).expanduser().absolute()
    if not function:
        raise Error(f"name the function that returns the ComputeDAG, as in {file}:my_workload.")
    if not path.is_file():
        raise Error(f"there is no file {path}. Give its path from the current directory.")
    with _running(path):
        names = runpy.run_path(str(path), run_name="ray_msched_workload")
    if not callable(names.get(function)):
        close = get_close_matches(function, [name for name in names if callable(names[name])], n=1)
        fix = f"Did you mean {close[0]}?" if close else "Name one that returns a ComputeDAG."
        raise Error(f"{file} has no function {function!r}. {fix}")
    values = {key: size_from_text(key, text) or _literal(text) for key, text in arguments.items()}
    is_its_own = "tolerance" in inspect.signature(names[function]).parameters
    tolerance = None if is_its_own else values.pop("tolerance", None)
    with _running(path):
        dag = names[function](**values)
    if not isinstance(dag, ComputeDAG):
        raise Error(
            f"{file}:{function} returned a {type(dag).__name__}. Return ms.ComputeDAG(inputs, outputs)."
        )
    return dag if tolerance is None else dag.with_tolerance(tolerance)


@contextmanager
def _running(path: Path) -> Iterator[None]:
    """Let the file import its neighbours, as a script can, and report its failures by their line."""
    sys.path.insert(0, str(path.parent))
    try:
        yield
    except (Exception, SystemExit) as error:
        lines = [
            frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == str(path)
        ]
        cause = error if isinstance(error, Error) else f"{type(error).__name__}: {error}"
        raise Error(f"{path}{f', line {lines[-1]}' if lines else ''}: {cause}") from error
    finally:
        sys.path.remove(str(path.parent))


def _literal(text: str) -> Any:
    try:
        return ast.literal_eval({"true": "True", "false": "False"}.get(text, text))
    except (ValueError, SyntaxError):
        return text
