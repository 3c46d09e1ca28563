"""What the probe reads: of the recording machine, and of made-up ones that take its other paths."""

import os
import re
from pathlib import Path

from ray_msched.target import host_architecture

_CPUS = "sys/devices/system/cpu"
_AVX512 = (
    "cx16 lahf_lm popcnt pni sse4_1 sse4_2 ssse3 abm avx avx2 bmi1 bmi2 f16c fma movbe xsave "
    "avx512bw avx512cd avx512dq avx512f avx512vl"
)
_XEON = "model name\t: Intel(R) Xeon(R) Platinum 8375C CPU @ 2.90GHz\ncpu family\t: 6\nmodel\t\t: 106\n"
_APPLE = (
    "machdep.cpu.brand_string: Apple M2\nhw.logicalcpu: 8\nhw.physicalcpu: 8\nhw.perflevel0.physicalcpu: 4\n"
    "hw.perflevel0.l1dcachesize: 131072\nhw.perflevel0.l2cachesize: 16777216\n"
)


def descriptions():
    siblings = {f"{_CPUS}/cpu{n}/topology/thread_siblings_list": f"{n % 4},{n % 4 + 4}" for n in range(8)}
    xeon = {"proc/cpuinfo": f"{_XEON}flags\t\t: {_AVX512}\n", **siblings}
    arm = {"proc/cpuinfo": "CPU implementer\t: 0x41\nCPU part\t: 0xd40\n"}
    return {
        "recorder": {"architecture": host_architecture(), "cpus": os.cpu_count(), "files": _own_files()},
        "hyperthreaded": {"architecture": "x86_64", "cpus": 8, "files": xeon},
        "arm": {"architecture": "aarch64", "cpus": 4, "files": arm},
        "macos": {"architecture": "aarch64", "cpus": 8, "sysctl": _APPLE},
    }


def _own_files():
    root = Path("/")
    first = (root / "proc/cpuinfo").read_text().split("\n\n")[0]
    kept = re.findall(r"^(?:vendor_id|cpu family|model|stepping|flags).*\n", first, re.MULTILINE)
    paths = [path for name in ("level", "size", "type") for path in root.glob(f"{_CPUS}/cpu0/cache/*/{name}")]
    paths += root.glob(f"{_CPUS}/cpu[0-9]*/topology/thread_siblings_list")
    files = {str(path.relative_to(root)): path.read_text() for path in sorted(paths)}
    return {"proc/cpuinfo": "".join(kept), **files}
