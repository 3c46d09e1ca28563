import random

import cloudpickle
import pytest

import ray_msched as ms
from ray_msched import space
from tests.space.workloads import context_of, distances, kinds_of, samples, target


def traces(context):
    return [sch.trace for sch in samples(context, 5)]


def test_a_seed_fixes_the_samples_and_the_global_state_is_untouched():
    dag, state = distances(), random.getstate()
    assert (
        traces(context_of(dag, seed=1)) == traces(context_of(dag, seed=1)) != traces(context_of(dag, seed=2))
    )
    assert random.getstate() == state


def test_a_fork_shares_the_spaces_and_nothing_else():
    context = context_of(distances())
    spaces, state, tally = context.design_spaces(), context.rng.getstate(), context.tally.copy()
    fork = context.fork(7)
    assert fork.design_spaces() == spaces
    assert traces(fork) == traces(context.fork(7)) != traces(context.fork(8))
    for trace in traces(fork):
        fork.mutate(trace)
    assert (context.rng.getstate(), context.tally) == (state, tally)


def test_a_pickled_context_goes_on_as_the_original_does():
    class Local:
        def apply(self, sch):
            return sch.fingerprint() % 4 > 0

    context = context_of(distances(), postprocs=[*space.defaults().postprocs, Local()])
    start = traces(context)[0]
    copy = cloudpickle.loads(cloudpickle.dumps(context))
    assert traces(copy) == traces(context)
    mutants = [[m[0].trace for _ in range(9) if (m := each.mutate(start))] for each in (context, copy)]
    assert mutants[0] and mutants[0] == mutants[1]


def test_a_part_is_copied_then_initialised():
    class Aware:
        context = None

        def initialize(self, context):
            self.context = context

        def apply(self, sch):
            return True

    class Cloning(Aware):
        def clone(self):
            return Aware()

    parts = [Aware(), Cloning()]
    context = context_of(distances(), postprocs=parts)
    assert [(type(part), part.context) for part in context.postprocs] == [(Aware, context)] * 2
    assert [part.context for part in parts] == [None, None]


def test_realize_finishes_a_finished_trace_in_the_same_way():
    context = context_of(distances(96, 96, 96))
    for trace in traces(context):
        assert kinds_of(trace).count("enter_postproc") == 1
        assert context.realize(trace).trace == trace


def test_a_trace_of_another_computation_is_rejected():
    context = context_of(ms.workload("softmax"))
    assert context.realize(traces(context_of(ms.workload("conv2d")))[0]) is None
    assert context.tally["replay", "raised"] == 1


class Broken:
    def __init__(self, function):
        self.apply = function


@pytest.mark.parametrize(
    ("function", "message"), [(lambda sch: 1 / 0, "ZeroDivisionError"), (lambda sch: None, "return True")]
)
def test_a_failing_postproc_costs_one_candidate(function, message):
    context = context_of(distances(), postprocs=[Broken(function)])
    assert context.sample() is None
    assert context.tally["Broken", "raised"] == 1
    assert "Broken" in context.last_error and message in context.last_error


@pytest.mark.parametrize(
    ("function", "message"), [(lambda trace: 1 / 0, "ZeroDivisionError"), (lambda trace: 5, "returned 5")]
)
def test_a_failing_mutator_costs_one_candidate(function, message):
    context = context_of(distances(), mutators=[Broken(function)])
    assert context.mutate(traces(context)[0]) is None
    assert context.tally["Broken", "raised"] == 1
    assert "Broken" in context.last_error and message in context.last_error


class Unready(space.AutoInline):
    def initialize(self, context):
        raise KeyError("setting")


@pytest.mark.parametrize(
    ("parts", "message"),
    [
        ({"rules": space.AutoInline()}, "rules must be a list"),
        ({"rules": [space.AutoInline]}, "pass an instance"),
        ({"postprocs": [object()]}, "has `apply`"),
        ({"space": 3}, "has `generate_design_space`"),
        ({"space": space.Union([3])}, "has `generate_design_space`"),
        ({"rules": [Unready()]}, "Unready could not be .*initialised: KeyError"),
    ],
)
def test_a_wrong_part_is_refused_at_once(parts, message):
    with pytest.raises(ms.Error, match=message):
        context_of(distances(), **parts)


def test_a_name_is_not_a_dag():
    with pytest.raises(ms.Error, match=r"ms\.workload"):
        space.TuneContext("matmul")


def test_defaults_are_new_lists_for_a_known_target():
    space.defaults("cpu").rules.clear()
    assert space.defaults(target()).rules
    with pytest.raises(ms.Error):
        space.defaults("abacus")


def test_arguments_are_inputs_then_outputs_and_go_through_json():
    arguments = space.MeasureCandidate.of(ms.Schedule(distances(8, 4, 2))).args_info
    written = [argument.as_json() for argument in arguments]
    assert written == [["TENSOR", "float32", shape] for shape in ([8, 2], [2, 4], [8, 4])]
    assert tuple(map(space.ArgInfo.from_json, written)) == arguments
    assert space.ArgInfo.from_json(["TENSOR", "bfloat16", []]) == space.TensorInfo("bfloat16", ())


@pytest.mark.parametrize(
    "data",
    [
        None,
        ["SCALAR", "float32", []],
        ["TENSOR", "float33", [8]],
        ["TENSOR", "float32", "8"],
        ["TENSOR", "float32", [-1]],
        ["TENSOR", "float32", [True]],
    ],
)
def test_a_damaged_argument_is_refused(data):
    with pytest.raises(ms.Error):
        space.ArgInfo.from_json(data)
