"""The header that every saved model carries, and saving as JSON."""

from __future__ import annotations

import json
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from cost_models.features import COLUMNS_BY_VERSION, FEATURE_VERSION
from cost_models.protocol import CostModelError

FORMAT_VERSION = 1


def header(model: str) -> dict[str, str]:
    return {"model": model, "format": str(FORMAT_VERSION), "feature_version": str(FEATURE_VERSION)}


def check_header(found: Mapping[str, Any], model: str, path: Path) -> int:
    """Returns how many features the model knows of. An earlier version's are the first of today's."""
    columns = {str(version): count for version, count in COLUMNS_BY_VERSION.items()}
    for key, expected in header(model).items():
        if found.get(key) not in (list(columns) if key == "feature_version" else [expected]):
            raise CostModelError(
                f"{path} was saved with {key.replace('_', ' ')} {found.get(key)!r}, "
                f"but this is {expected!r}.\nFix: train the {model} model again and save it anew."
            )
    return columns[found["feature_version"]]


@contextmanager
def loading(path: Path, model: str) -> Iterator[None]:
    """Turn whatever a missing or malformed file causes into one clear error."""
    try:
        yield
    except CostModelError:
        raise
    except Exception as error:
        raise CostModelError(
            f"{path} is not a saved {model} model: {error}\nFix: name a file that its save method wrote."
        ) from error


def write_whole(path: Path, content: bytes) -> None:
    """Replace `path` in one step, so that a failed save keeps the model that was there."""
    path = Path(path).expanduser()
    partial = Path(f"{path}.{os.getpid()}.partial")
    try:
        partial.write_bytes(content)
        partial.replace(path)
    except OSError as error:
        partial.unlink(missing_ok=True)
        raise CostModelError(f"Cannot write {path}: {error.strerror}.\nFix: choose another path.") from error


def write_json(path: Path, model: str, **state: Any) -> None:
    write_whole(path, json.dumps(header(model) | state).encode())


def read_json(path: Path, model: str) -> dict[str, Any]:
    with loading(path, model):
        state = json.loads(Path(path).expanduser().read_bytes())
        check_header(state, model, path)
    return state
