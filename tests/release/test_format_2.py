"""Every release opens, whole, what was stored when format 2 was new."""

import pathlib
import shutil

import pytest

from determined_lite import core, open_experiment, open_run
from tests.support.processes import run_script, write_script


@pytest.fixture
def stored(tmp_path):
    return shutil.copytree(pathlib.Path(__file__).with_name("format-2"), tmp_path / "stored") / "storage"


@pytest.fixture
def job():
    from tests.release import format_2_job

    return format_2_job


def steps(checkpoints):
    return [checkpoint.steps_completed for checkpoint in checkpoints]


def test_a_state_resumes_in_the_middle_of_an_accumulation(stored, job):
    state, expected = job.torch_state(), job.torch_state()
    job.advance(expected)
    with core.init(checkpoint_storage=stored, run="values") as ctx:
        assert ctx.checkpoint.resume(state) == 1
    for found, wanted in zip(state["model"].parameters(), expected["model"].parameters(), strict=True):
        assert found.equal(wanted) and found.grad.equal(wanted.grad)
    progress = state["progress"]
    assert (progress.phase, progress.pair.right, state["model"].count.item()) == (job.Phase.DECAY, "b", 7)
    assert progress.sparse.to_dense().tolist() == [[1, 0], [0, 1]]
    for name in ("loader", "stream"):
        assert next(state[name]).tolist() == next(expected[name]).tolist()
    assert [item.read() for item in open_run("values", stored).media()] == ["some text"]


def test_the_order_of_stored_positions_has_not_changed(stored, job):
    state = job.torch_state()
    with core.init(checkpoint_storage=stored, run="values") as ctx:
        ctx.checkpoint.resume(state)
    assert (next(state["loader"]).tolist(), next(state["stream"]).tolist()) == (
        [651641668424, 359335826850],
        [100, 101],
    )


@pytest.mark.slow
def test_jax_arrays_resume(stored):
    script = """
        import sys, jax
        from determined_lite import core
        state = {"arrays": {"half": jax.numpy.zeros(2, "bfloat16"), "key": jax.random.key(0)}}
        with core.init(checkpoint_storage=sys.argv[1], run="jax") as ctx:
            ctx.checkpoint.resume(state)
        half, key = state["arrays"].values()
        print(half.dtype, half.tolist(), key == jax.random.key(5))
    """
    write_script(stored.parent / "resume.py", script)
    assert "bfloat16 [5.0, 5.0] True" in run_script(stored.parent, "resume.py", stored)


def test_a_rewound_run_and_its_fork_keep_their_skips(stored, job):
    run = open_run("guarded", stored)
    assert (run.state, run.tags, run.note) == ("rewound", ["baseline"], "a note")
    assert (steps(run.checkpoints()), run.checkpoint(20).metrics["accuracy"]) == ([10, 20], 0.5)
    assert [row["steps_completed"] for row in run.metrics()] == list(range(1, 21))
    assert [fork.name for fork in run.forks()] == ["fork"]
    for name in ("guarded", "fork"):
        assert job.guarded(name, 40, checkpoint_storage=stored) == [*range(13), *range(17, 44)]


def test_a_repaired_run_continues(stored, job):
    assert steps(open_run("repaired", stored).checkpoints()) == [10]
    assert job.guarded("repaired", 12, checkpoint_storage=stored) == list(range(12))


def test_a_reopened_search_gives_its_result(stored):
    experiment = open_experiment("grid", stored)
    assert (experiment.state, experiment.best.hparams) == ("completed", {"x": 1})
