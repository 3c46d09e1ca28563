import shlex
import subprocess
from dataclasses import replace

import pytest

from ray_msched.errors import Error
from ray_msched.runtime import export_program
from tests.runtime.programs import f32, gather, weighted
from tests.toolchains import GXX, require

NASTY = 'bad */ #error "%s" ??/\n é \\'
MAIN = r"""
#include "scale.h"
#include "exp.h"
#include <atomic>
#include <cstdio>
#include <thread>
#include <vector>
int main() {
    alignas(SCALE_ALIGNMENT) static char packed[SCALE_PACKED_BYTES], first[SCALE_WORKSPACE_BYTES];
    std::vector<float> w(64, 3);
    std::atomic<int> faults(scale_pack(w.data(), packed, first, 0));
    std::vector<std::thread> threads;
    for (int t = 0; t < 8; t++) threads.emplace_back([&, t] {
        alignas(SCALE_ALIGNMENT) char workspace[SCALE_WORKSPACE_BYTES];
        std::vector<float> x(64, t), y(64), z(9);
        int32_t ids[9] = {4};
        for (int call = 0; call < 5; call++) {
            faults += scale_run(x.data(), w.data(), y.data(), packed, workspace, call);
            faults += exp_run(y.data(), ids, z.data(), nullptr, 1) + (z[0] != 6 * t + 1);
        }
    });
    for (auto &thread : threads) thread.join();
    int32_t bad[9] = {5};
    float z[9];
    printf("%d %s", faults.load(), exp_error(exp_run(w.data(), bad, z, nullptr, 1)));
}
"""


def test_two_exports_link_into_one_program_and_serve_eight_threads(tmp_path):
    require(GXX)
    folder = tmp_path / "new folder"
    for name, program in [("scale", weighted()), ("exp", replace(gather(NASTY), outputs=(f32(NASTY, 9),)))]:
        source, header = export_program(program, folder, name)
        assert (source.name, header.name) == (f"{name}.c", f"{name}.h")
        stated = header.read_text().split("Compile: ")[1].splitlines()[0]
        subprocess.run([*shlex.split(stated), "-Werror"], cwd=folder, check=True)
    (folder / "main.cc").write_text(MAIN)
    subprocess.run(
        ["g++", "-Wall", "-Werror", "main.cc", "scale.o", "exp.o", "-fopenmp"], cwd=folder, check=True
    )
    assert subprocess.check_output([folder / "a.out"], encoding="utf-8") == f"0 {NASTY}"


@pytest.mark.parametrize("name", ["", "2x", "a b", "../up", "a\n", "_x", "ms", "ms_run", "stdint"])
def test_bad_names_are_refused_before_anything_is_written(tmp_path, name):
    with pytest.raises(Error, match="name"):
        export_program(gather(), tmp_path, name)
    assert not list(tmp_path.iterdir())


def test_an_unwritable_folder_is_explained(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(Error, match="writable folder"):
        export_program(gather(), tmp_path / "file", "k")
