"""`python nvrtc.py SOURCE OUTPUT ARCHITECTURE`: NVRTC as a program, so that a time-out can end it.

The output is four bytes that count the local memory of the worst kernel, and then the cubin.
"""

from __future__ import annotations

import re
import sys
from pathlib import Path
from typing import Any

from cuda.bindings import nvrtc


def _call(function: Any, *arguments: Any) -> Any:
    status, *results = function(*arguments)
    if status:
        sys.exit(f"{function.__name__} failed with {status.name}.")
    return results[0] if results else None


def _fetched(size_of: Any, get: Any, program: Any) -> bytes:
    content = bytearray(_call(size_of, program))
    _call(get, program, content)
    return bytes(content)


def main(source: str, output: str, architecture: str) -> None:
    program = _call(nvrtc.nvrtcCreateProgram, Path(source).read_bytes(), b"kernel.cu", 0, [], [])
    options = [f"--gpu-architecture={architecture}".encode(), b"--ptxas-options=--verbose"]
    if nvrtc.nvrtcVersion()[1:] >= (
        12,
        9,
    ):  # its own cache would start the driver, and a hit has no log of spills
        options.append(b"--no-cache")
    (status,) = nvrtc.nvrtcCompileProgram(program, len(options), options)
    log = _fetched(nvrtc.nvrtcGetProgramLogSize, nvrtc.nvrtcGetProgramLog, program).rstrip(b"\0").decode()
    print(log)
    if status:
        sys.exit(f"NVRTC failed with {status.name}.")
    local = max(map(int, re.findall(r"(\d+) bytes (?:stack frame|spill stores)", log)), default=0)
    cubin = _fetched(nvrtc.nvrtcGetCUBINSize, nvrtc.nvrtcGetCUBIN, program)
    Path(output).write_bytes(local.to_bytes(4) + cubin)


if __name__ == "__main__":
    main(*sys.argv[1:])
