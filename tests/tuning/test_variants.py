"""Tolerances and rewrites, as a user meets them."""

import numpy as np
import pytest

import ray_msched as ms
from ray_msched.ir.rewrites import replacing_stages

CHAIN = "experiments/real_work.py:chain:n=16"
BRIEF = {"trials": 2, "address": "in-process", "cost_model": "analytic"}


def doubled():
    x = ms.placeholder(64)
    return ms.ComputeDAG(x, ms.compute(64, lambda i: x[i] * 2))


class AsASum:
    def __init__(self, extra=0):
        self.extra = extra

    def apply(self, dag):
        (x,) = dag.inputs
        return replacing_stages(
            dag, lambda stage: ms.compute(stage.shape, lambda i: x[i] + x[i] + self.extra)
        )


def test_a_lookup_may_be_stricter_and_never_looser(tmp_path, capsys):
    db, strict = tmp_path / "tuning.db", ms.workload(CHAIN)
    ms.tune(strict.with_tolerance(1e-4), db=db, **BRIEF)
    assert set(ms.analysis.load(db)["variant"]) == {"OrderContractions"}
    assert ms.load(f"{CHAIN},tolerance=1e-3", db).measured
    for tighter in (strict, strict.with_tolerance(1e-5)):
        with pytest.raises(ms.NotTuned):
            ms.load(tighter, db)
    assert "tolerance" not in capsys.readouterr().err
    ms.tune(strict, db=db, **BRIEF)
    assert "With tolerance=1e-4, OrderContractions would need" in capsys.readouterr().err
    assert ms.load(strict.with_tolerance(1e-5), db).measured


def test_a_users_variant_is_measured_and_loads_without_its_rewrite(tmp_path):
    ms.tune(doubled(), rewrites=[AsASum()], db=tmp_path / "tuning.db", **BRIEF)
    assert set(ms.analysis.load(tmp_path / "tuning.db")["variant"]) == {"original", "AsASum"}
    assert ms.load(doubled(), tmp_path / "tuning.db")(np.ones(64, np.float32)).tolist() == [2] * 64


def test_a_variant_that_misses_is_dropped():
    context = ms.space.TuneContext(doubled(), rewrites=[AsASum(extra=1e-3)])
    assert "are wrong" in context.variants()[-1].fault
    assert {each.variant for each in context.design_spaces()} == {None}


def test_a_variants_trace_fits_only_its_own_computation():
    (trace, *_) = ms.space.TuneContext(ms.workload(f"{CHAIN},tolerance=1e-4")).design_spaces()
    for dag, message in ((ms.workload(CHAIN), "needs a tolerance"), (doubled(), "another computation")):
        with pytest.raises(ms.IllegalStep, match=message):
            trace.apply_to_schedule(ms.Schedule(dag))


def test_the_space_command_lists_variants_with_their_arithmetic(cli):
    spec = "conv2d:h=12,w=12,ci=32,co=32,constant=true"
    _, listed, _ = cli("space", f"{spec},tolerance=1e-4", "--samples", "1")
    assert all(word in listed for word in ("original", "2,654,208", "Winograd(tile=4)", "Winograd(tile=2)"))
    assert "With tolerance=1e-4, Winograd" in cli("space", spec, "--samples", "1")[1]


@pytest.mark.parametrize("tolerance", [-1e-4, 1, "small", True, float("nan")])
def test_a_tolerance_is_a_share(tolerance):
    with pytest.raises(ms.Error, match="share of the largest output"):
        doubled().with_tolerance(tolerance)
