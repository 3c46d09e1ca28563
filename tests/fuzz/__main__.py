"""Compare random schedules of random computations with the reference: `python -m tests.fuzz`."""

import argparse
import os
import sys

import pytest

from ray_msched.codegen import verify
from ray_msched.target import resolve_target
from tests.fuzz.campaign import PATTERNS, SIZES, run_campaign
from tests.toolchains import COMPILERS

_ENOUGH_TO_USE_ALL = 300

parser = argparse.ArgumentParser(prog="python -m tests.fuzz", description=__doc__)
parser.add_argument("--programs", type=int, default=300)
parser.add_argument("--seed", type=int, default=0, help="the first program's; the next has one more")
parser.add_argument("--patterns", action="store_true", help="pipelines, scans and what rewrites look for")
parser.add_argument("--sizes", action="store_true", help="with extents that vary")
parser.add_argument("--sanitize", action="store_true", help="addresses and undefined behaviour")
parser.add_argument("--compiler", choices=COMPILERS)
parser.add_argument(
    "--target", help="an instruction set; another processor's runs under qemu-user, and sm_90 emulated"
)
options = parser.parse_args()
os.environ[verify.SWITCH] = "1"

isa = options.target and options.target.rpartition(":")[2]
if isa:
    resolve_target(f"{'cuda' if isa.startswith('sm_') else 'cpu'}:{isa}")
try:
    report = run_campaign(
        options.seed + PATTERNS * options.patterns + SIZES * options.sizes,
        options.programs,
        isa,
        options.compiler,
        options.sanitize,
    )
except (pytest.skip.Exception, pytest.fail.Exception) as absent:
    sys.exit(f"This run {absent.msg}")
for failure in report.failures:
    print(failure, end="\n\n")
print("accepted:", ", ".join(f"{kind} {count}" for kind, count in sorted(report.uses.items())))
unused = report.unused if report.programs >= _ENOUGH_TO_USE_ALL else []
if unused:
    print("never accepted:", ", ".join(unused))
print(f"{report.programs} programs, {len(report.failures)} failed")
sys.exit(1 if report.failures or unused else 0)
