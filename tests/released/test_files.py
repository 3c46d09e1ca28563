"""Each file that a release wrote still holds all that the release read from it."""

import pytest

import ray_msched as ms
from ray_msched.database import export_jsonl, import_jsonl, merge
from tests.released import readings
from tests.released.folders import assert_kept, expected, needs_x86, read_json
from tests.released.internals import internal


def assert_each_kept(folder, recorded, read, suffix=""):
    recorded = {name: content for name, content in recorded.items() if name.endswith(suffix)}
    assert_kept(recorded, {name: read(folder / name) for name in recorded})


def test_the_database_opens_whole_and_reading_leaves_it_as_it_was(release):
    before = (release / "tuning.db").read_bytes()
    assert_kept(expected(release, "database"), readings.database(release / "tuning.db"))
    assert (release / "tuning.db").read_bytes() == before


def test_opening_the_database_to_write_loses_nothing(release):
    ms.database.Database(release / "tuning.db").close()
    assert_kept(expected(release, "database"), readings.database(release / "tuning.db"))


def test_the_frames_keep_their_columns_and_values(release):
    assert_kept(expected(release, "frames"), readings.frames(release / "tuning.db"), tolerance=1e-12)


def test_the_export_imports_whole(release, tmp_path):
    import_jsonl(release / "records.jsonl", tmp_path / "new.db")
    assert_kept(expected(release, "database"), readings.database(tmp_path / "new.db"))
    assert import_jsonl(release / "records.jsonl", release / "tuning.db") == 0


def test_the_database_merges_and_exports_whole(release, tmp_path):
    merge(release / "tuning.db", tmp_path / "merged.db")
    export_jsonl(release / "tuning.db", tmp_path / "new.jsonl")
    import_jsonl(tmp_path / "new.jsonl", tmp_path / "imported.db")
    for name in "merged.db", "imported.db":
        assert_kept(expected(release, "database"), readings.database(tmp_path / name))


def test_dags_keep_their_hashes_and_values(release):
    # NumPy's float functions differ in the last place between processors.
    assert_kept(expected(release, "dags"), readings.dags(release / "dags.json"), tolerance=2**-22)


def test_traces_replay_to_the_same_loops_with_the_same_decisions(release):
    assert_kept(expected(release, "traces"), readings.traces(release / "traces.json"))
    stored = read_json(release / "traces.json")
    for name, (schedule, _) in readings.stored_schedules(release / "traces.json").items():
        assert schedule.trace == ms.schedule.Trace.from_json(stored[name]["trace"])


def test_gpu_traces_still_lower(release):
    pairs = readings.stored_schedules(release / "traces.json").values()
    sources = [ms.codegen.generate(*pair).source for pair in pairs if pair[1].kind == "cuda"]
    assert all("__global__" in source for source in sources)
    assert any("mma" in source for source in sources)


@needs_x86
def test_processor_traces_give_right_numbers(release):
    pairs = [
        pair for pair in readings.stored_schedules(release / "traces.json").values() if pair[1].kind == "cpu"
    ]
    assert pairs
    for schedule, target in pairs:
        kernel = ms.build(schedule, target=target)
        ms.runtime.check_kernel(kernel, ms.runtime.Problem(schedule.dag))


def test_experiments_resolve_to_the_same_plans(release):
    assert_each_kept(release, expected(release, "experiments"), readings.experiment)


@needs_x86
def test_saved_kernels_run_without_a_compiler(release, monkeypatch):
    monkeypatch.setenv("CC", "no-such-compiler")
    assert_each_kept(release / "kernels", expected(release, "kernels"), readings.kernel, ".kernel")


@needs_x86
def test_a_saved_kernel_takes_constants_reports_a_bad_index_and_saves_again(release, tmp_path):
    kernel = ms.load_kernel(release / "kernels/parallel.kernel")
    x, rows, scale = readings.inputs_for(kernel.inputs)
    kernel.with_constants({"scale": scale}).save(tmp_path / "again")
    results = readings.listed(ms.load_kernel(tmp_path / "again")(x, rows))
    assert_kept(expected(release, "kernels")["parallel.kernel"]["results"], results)
    with pytest.raises(ms.Error, match="ind"):
        kernel(x, rows + 100, scale)


def test_a_saved_gpu_kernel_reads_whole(release):
    assert_each_kept(release / "kernels", expected(release, "kernels"), readings.gpu_kernel, ".cuda")


def test_saved_cost_models_give_the_same_scores(release):
    recorded = expected(release, "cost_models")
    today = {name: readings.cost_model(release / "cost_models" / name) for name in recorded}
    assert_kept(recorded, today, tolerance=1e-5)  # float32 sums, in the order of this machine's BLAS


def test_shards_open_whole_and_every_sample_still_teaches(release):
    assert_each_kept(release / "shards", expected(release, "shards"), readings.shard)
    for shard in internal("read_shards")([release / "shards"]):
        assert len(internal("lesson_of")(shard).features) == len(shard.samples)
