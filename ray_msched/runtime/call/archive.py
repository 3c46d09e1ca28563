"""A saved kernel: a zip file of its description, source, libraries and constants."""

from __future__ import annotations

import json
import os
import uuid
import zipfile
import zlib
from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np

from ray_msched.codegen.program import Argument, Launch, Program
from ray_msched.errors import Error
from ray_msched.ir.dtypes import numpy_dtype
from ray_msched.runtime.toolchain.build import Artifact
from ray_msched.target import Target

# A saved kernel carries its compiled caller.c, so Slot there may not change, and Plan only grow at its end.
FORMAT = 1


def write(
    path: str | os.PathLike[str], artifact: Artifact, constants: Mapping[int, np.ndarray], measured: bool
) -> None:
    program = artifact.program
    fields = asdict(program) | {"target": program.target.as_json()}
    del fields["source"]
    if not program.launches:
        del fields["launches"]
    description = {
        "format": FORMAT,
        "system": artifact.system,
        "openmp": artifact.openmp,
        "measured": measured,
        "constants": sorted(constants),
        "program": fields,
    }
    path = Path(path).expanduser()
    partial = path.parent / f".{uuid.uuid4().hex}.partial"
    try:
        with zipfile.ZipFile(partial, "x") as file:
            file.writestr("kernel.json", json.dumps(description, indent=1))
            file.writestr("kernel.c", program.source)
            file.writestr("kernel.so", artifact.library)
            file.writestr("caller.so", artifact.caller)
            for position, array in constants.items():
                file.writestr(f"constant{position}.bin", array.tobytes())
        partial.replace(path)
    except OSError as error:
        if partial.exists():
            partial.unlink()
        raise Error(f"Cannot save the kernel as {path}: {error.strerror}. Choose another path.") from None


def read(path: str | os.PathLike[str]) -> tuple[Artifact, dict[int, np.ndarray], bool]:
    try:
        with zipfile.ZipFile(Path(path).expanduser()) as file:
            description = json.loads(file.read("kernel.json"))
            if description["format"] != FORMAT:
                raise Error(
                    f"{path} is a kernel of format {description['format']}, and this version reads "
                    f"format {FORMAT}. Upgrade ray-msched, or save the kernel again with this version."
                )
            program = _program(description["program"], file.read("kernel.c").decode())
            libraries = file.read("kernel.so"), file.read("caller.so")
            constants = {}
            for position in description["constants"]:
                argument = program.inputs[position]
                flat = np.frombuffer(file.read(f"constant{position}.bin"), numpy_dtype(argument.dtype))
                constants[position] = flat.reshape(argument.shape)
            artifact = Artifact(program, *libraries, description["openmp"], description["system"])
            return artifact, constants, description.get("measured", False)
    except OSError as error:
        raise Error(f"Cannot read the kernel {path}: {error.strerror}. Check the path.") from None
    except (zipfile.BadZipFile, zlib.error, EOFError, LookupError, RuntimeError, TypeError, ValueError):
        raise Error(f"{path} is damaged or is not a saved kernel. Write it again with kernel.save.") from None


def _program(fields: dict[str, Any], source: str) -> Program:
    arguments = {
        role: tuple(Argument(**argument | {"shape": tuple(argument["shape"])}) for argument in fields[role])
        for role in ("inputs", "outputs")
    }
    rebuilt = {"target": Target.from_json(fields["target"]), "index_errors": tuple(fields["index_errors"])}
    rebuilt["launches"] = tuple(Launch(**launch) for launch in fields.get("launches", ()))
    complete: dict[str, Any] = fields | arguments | rebuilt
    return Program(source, **complete)
