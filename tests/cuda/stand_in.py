"""Builds the stand-in driver, and libraries that it runs in place of cubins."""

import hashlib
import re
from pathlib import Path

from tests.cuda.emulation import COMPILE, HERE, emulator_object, with_launches
from tests.fuzz.standalone import call
from tests.toolchains import CUDA_HEADERS, GXX, NVRTC, require


def build_driver(folder):
    """The environment in which a process finds it."""
    require(GXX, CUDA_HEADERS, NVRTC)
    from cuda.pathfinder import find_nvidia_header_directory

    Path(folder, "emulator.o").write_bytes(emulator_object())
    parts = [str(HERE / "stand_in_driver.cpp"), f"{folder}/emulator.o"]
    headers = f"-I{find_nvidia_header_directory('cudart')}"
    call([*COMPILE, headers, "-shared", "-Wl,-soname,libcuda.so.1", *parts, "-o", f"{folder}/libcuda.so.1"])
    return {"LD_LIBRARY_PATH": str(folder)}


def emulated_image(source, folder):
    """What NVRTC's program would write: no spills, and then the stand-in's kind of cubin."""
    kernels = re.findall(r"(ms_kernel\d+)\((.*)\) \{", source)
    count = kernels[0][1].count(",") + 1 if kernels else 0
    text = with_launches(source, {name: "0, 0, 0" for name, _ in kernels}, count)
    path = Path(folder, f"{hashlib.sha256(source.encode()).hexdigest()}.so")
    if not path.exists():
        command = [*COMPILE, "-shared", "-x", "c++", "-", "-o", str(path), f"-L{folder}", "-l:libcuda.so.1"]
        call(command, f'#include "emulator.h"\nint arguments = {count};\n{text}'.encode())
    return bytes(4) + bytes(path) + b"\0"
