import os
import pickle
import shlex
import subprocess
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from unittest import mock

import numpy as np
import psutil
import pytest

from ray_msched.errors import Error
from ray_msched.runtime import BuildError, Kernel, compile_program, find_compiler
from ray_msched.runtime.toolchain import cache
from ray_msched.target import resolve_target
from tests.runtime.programs import add_one, eventually, is_gone, weighted
from tests.toolchains import COMPILERS, CROSS_COMPILERS, require

X = np.arange(64, dtype="float32")


def wrap_compiler(tmp_path, monkeypatch, before):
    """Sets CC to a script that runs `before` on every compilation."""
    script = tmp_path / "my cc"
    real = shlex.join(find_compiler(resolve_target()).command)
    script.write_text(f'#!/bin/sh\nif [ "$1" != -v ]; then\n{before}\nfi\nexec {real} "$@"\n')
    script.chmod(0o755)
    monkeypatch.setenv("CC", str(script))


def test_the_cache_is_keyed_by_source_and_survives_damage(tmp_path, monkeypatch):
    log = tmp_path / "log"
    wrap_compiler(tmp_path, monkeypatch, f"echo >> '{log}'")
    monkeypatch.setenv("RAY_MSCHED_CACHE", str(tmp_path / "cache"))
    first = compile_program(add_one(64, size=64))
    compilations = log.stat().st_size
    assert compile_program(add_one(64, size=64)) == first
    assert log.stat().st_size == compilations
    assert compile_program(add_one(64, size=63)).library != first.library
    for path in (tmp_path / "cache").rglob("*.bin"):
        path.write_bytes(path.read_bytes()[:100])
    with ThreadPoolExecutor(3) as pool:
        for artifact in pool.map(compile_program, [first.program] * 3):
            assert (Kernel(pickle.loads(pickle.dumps(artifact)))(X) == X + 1).all()


def test_the_cache_drops_what_was_used_least_recently(tmp_path, monkeypatch):
    monkeypatch.setenv("RAY_MSCHED_CACHE", str(tmp_path))
    monkeypatch.setattr(cache, "LIMIT_BYTES", 16 * 3000)
    for i in range(10):
        cache.store(f"a{i}", bytes(1000))
        os.utime(next(tmp_path.rglob(f"a{i}.bin")), (i, i))
        assert cache.fetch("a0")
    assert {path.stem for path in tmp_path.rglob("*.bin")} == {"a0", "a8", "a9"}


def test_a_cache_that_cannot_be_written_stops_nothing(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("RAY_MSCHED_CACHE", str(tmp_path / "file"))
    assert compile_program(add_one(1, size=1)).library
    with pytest.raises(BuildError, match=r"(?s)undeclared.*RAY_MSCHED_CACHE"):
        compile_program(replace(add_one(1, size=1), source="int f(void) { return nothing; }"))


def test_another_users_cache_can_be_read(tmp_path, monkeypatch):
    monkeypatch.setenv("RAY_MSCHED_CACHE", str(tmp_path))
    before = os.umask(0o022)
    cache.store("abc", b"library")
    os.umask(before)
    assert all(path.stat().st_mode & 0o004 for path in tmp_path.rglob("*"))
    monkeypatch.setattr(os, "utime", mock.Mock(side_effect=PermissionError))
    assert cache.fetch("abc") == b"library"


def test_a_failure_keeps_its_source_and_a_command_that_repeats_it(tmp_path):
    with pytest.raises(BuildError, match="nonsense") as failure:
        compile_program(replace(add_one(1, size=1), source="int f(void) { return nonsense; }"))
    again = subprocess.run(
        str(failure.value).split("Reproduce: ")[1], shell=True, capture_output=True, cwd=tmp_path
    )
    assert again.returncode != 0
    assert b"nonsense" in again.stderr


def test_a_time_out_ends_the_compilers_children(tmp_path, monkeypatch):
    wrap_compiler(tmp_path, monkeypatch, f"sleep 60 & echo $! > '{tmp_path}/pid'; wait")
    with pytest.raises(BuildError, match="did not finish"):
        compile_program(add_one(1, size=1), timeout=0.5)
    pid = int((tmp_path / "pid").read_text())
    eventually(lambda: not psutil.pid_exists(pid) or is_gone(psutil.Process(pid)))


@pytest.mark.parametrize(
    ("name", "value"), [("PATH", "/nowhere"), ("CC", "no-such-cc"), ("CC", "true"), ("CC", "'")]
)
def test_a_missing_compiler_names_the_fix(monkeypatch, name, value):
    monkeypatch.delenv("CC", raising=False)
    monkeypatch.setenv(name, value)
    with pytest.raises(Error, match="Install gcc or clang"):
        find_compiler(resolve_target())


def test_without_openmp_a_kernel_runs_on_one_thread_with_a_notice(tmp_path, monkeypatch):
    wrap_compiler(tmp_path, monkeypatch, 'case "$*" in *-fopenmp*) exit 1;; esac')
    with pytest.warns(UserWarning, match="one thread"):
        artifact = compile_program(weighted())
    assert not artifact.openmp
    assert (Kernel(artifact)(X, X) == 2 * X * X + 1).all()


def test_clang_builds_the_caller_and_the_kernel(monkeypatch):
    require(COMPILERS["clang"])
    monkeypatch.setenv("CC", "clang")
    artifact = compile_program(weighted())
    assert b"clang" in artifact.caller
    assert (Kernel(artifact)(X, X) == 2 * X * X + 1).all()


@pytest.mark.skipif(resolve_target().isa == "armv8-a", reason="needs another architecture than AArch64")
def test_another_architecture_builds_here_and_is_refused_here():
    require(CROSS_COMPILERS["aarch64"])
    artifact = compile_program(weighted(target=resolve_target("cpu:armv8-a")))
    assert artifact.library[18] == artifact.caller[18] == 183  # ELF's number for AArch64
    with pytest.raises(Error, match="needs armv8-a"):
        Kernel(artifact)
