"""A saved kernel: a zip file of its description, source, libraries and constants."""

from __future__ import annotations

import json
import mmap
import os
import struct
import uuid
import zipfile
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from ray_msched.codegen.program import ALIGNMENT, Argument, Band, Launch, Model, Program
from ray_msched.errors import Error
from ray_msched.ir.dtypes import numpy_dtype
from ray_msched.ir.sizes import decode_extent, encode_extent, size, sizes_in
from ray_msched.runtime.toolchain.build import Artifact
from ray_msched.target import Target

# A saved kernel carries its compiled caller.c, so Slot there may not change, and Plan only grow at its end.
_PADDING_FIELD = 0xD935  # the one that Android aligns its archives with
FORMAT = 2  # adds sizes and models. A kernel without them is still written as 1.


def write(
    path: str | os.PathLike[str], artifact: Artifact, constants: Mapping[int, np.ndarray], measured: bool
) -> None:
    program = artifact.program
    if program.model:  # whose state starts afresh when it is loaded
        constants = {min(constants): constants[min(constants)]}
    description = {
        "format": FORMAT if program.sizes or program.model else 1,
        "system": artifact.system,
        "openmp": artifact.openmp,
        "measured": measured,
        "constants": sorted(constants),
        "program": _fields(program),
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
                _write_aligned(file, f"constant{position}.bin", array)
        partial.replace(path)
    except OSError as error:
        if partial.exists():
            partial.unlink()
        raise Error(f"Cannot save the kernel as {path}: {error.strerror}. Choose another path.") from None


def read(path: str | os.PathLike[str]) -> tuple[Artifact, dict[int, np.ndarray], bool]:
    try:
        with zipfile.ZipFile(Path(path).expanduser()) as file:
            description = json.loads(file.read("kernel.json"))
            if description["format"] not in range(1, FORMAT + 1):
                raise Error(
                    f"{path} is a kernel of format {description['format']}, and this version reads "
                    f"up to format {FORMAT}. Upgrade ray-msched, or save the kernel again with this version."
                )
            program = _program(description["program"], file.read("kernel.c").decode())
            libraries = file.read("kernel.so"), file.read("caller.so")
            constants = {}
            for position in description["constants"]:
                argument = program.inputs[position]
                name = f"constant{position}.bin"
                flat = np.frombuffer(
                    _mapped(file, name) if program.model else file.read(name), numpy_dtype(argument.dtype)
                )
                constants[position] = flat.reshape(argument.shape)
            artifact = Artifact(program, *libraries, description["openmp"], description["system"])
            return artifact, constants, description.get("measured", False)
    except OSError as error:
        raise Error(f"Cannot read the kernel {path}: {error.strerror}. Check the path.") from None
    except (zipfile.BadZipFile, zlib.error, EOFError, LookupError, RuntimeError, TypeError, ValueError):
        raise Error(f"{path} is damaged or is not a saved kernel. Write it again with kernel.save.") from None


def _write_aligned(file: zipfile.ZipFile, name: str, array: np.ndarray) -> None:
    """An extra field pads the entry's header, so that the data can be used where the file is mapped."""
    entry = zipfile.ZipInfo(name)
    entry.CRC = entry.compress_size = 0
    padding = -(file.start_dir + len(entry.FileHeader(zip64=True)) + 4) % ALIGNMENT
    entry.extra = struct.pack("<HH", _PADDING_FIELD, padding) + bytes(padding)
    with file.open(entry, "w", force_zip64=True) as opened:
        opened.write(array.reshape(-1).view(np.uint8).data)


def _mapped(file: zipfile.ZipFile, name: str) -> memoryview | bytes:
    entry = file.getinfo(name)
    assert file.fp is not None
    whole = memoryview(mmap.mmap(file.fp.fileno(), 0, prot=mmap.PROT_READ))
    start = entry.header_offset + 30 + sum(struct.unpack_from("<HH", whole, entry.header_offset + 26))
    is_as_written = entry.compress_type == zipfile.ZIP_STORED and not start % ALIGNMENT
    return whole[start:][: entry.file_size] if is_as_written else file.read(name)


def _fields(program: Program) -> dict[str, Any]:
    names = ("workspace_bytes", "packed_bytes", "parallel", "index_errors")
    fields = {"target": program.target.as_json()} | {name: getattr(program, name) for name in names}
    for role in ("inputs", "outputs"):
        fields[role] = [
            vars(each) | {"shape": [encode_extent(extent, program.sizes) for extent in each.shape]}
            for each in getattr(program, role)
        ]
    launches = [{k: v for k, v in vars(each).items() if k != "band" or v} for each in program.launches]
    optional = {
        "launches": launches,
        "sizes": [[each.name, each.low, each.high, each.typical] for each in program.sizes],
        "bands": [vars(each) for each in program.bands],
        "tile_edges": program.tile_edges,
        "model": program.model and vars(program.model),
    }
    return fields | {name: value for name, value in optional.items() if value}


def _program(fields: dict[str, Any], source: str) -> Program:
    sizes = [size(*each) for each in fields.get("sizes", ())]
    rebuilt: dict[str, Any] = {
        role: tuple(
            Argument(**each | {"shape": tuple(decode_extent(extent, sizes) for extent in each["shape"])})
            for each in fields[role]
        )
        for role in ("inputs", "outputs")
    }
    rebuilt |= {
        "target": Target.from_json(fields["target"]),
        "index_errors": tuple(fields["index_errors"]),
        "launches": tuple(Launch(**launch) for launch in fields.get("launches", ())),
        "sizes": sizes_in(sizes),
        "bands": tuple(
            Band(tuple(each["limits"]), each["workspace_bytes"]) for each in fields.get("bands", ())
        ),
        "tile_edges": tuple(map(tuple, fields.get("tile_edges", ()))),
    }
    if model := fields.get("model"):
        rebuilt["model"] = Model(tuple(map(tuple, model["steps"])), model["initial_bytes"])
    return Program(source, **fields | rebuilt)
