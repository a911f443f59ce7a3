"""Every release opens, whole, what the first one stored."""

import json
import pathlib
import shutil
import sys

import pytest

from determined_lite import core, list_runs, open_run
from determined_lite._internal.record.log import codec
from determined_lite._internal.record.runs.identity import Identity
from determined_lite.experimental import Determined
from tests.support.processes import run_script, write_script
from tests.support.training import files_under


@pytest.fixture
def stored(tmp_path):
    return shutil.copytree(pathlib.Path(__file__).with_name("format-1"), tmp_path / "stored") / "storage"


def det_lite(stored, *arguments):
    command = (sys.executable, "-m", "determined_lite")
    return run_script(stored.parent, *arguments, command=command, env={"DET_LITE_STORAGE": stored})


def test_its_runs_read_as_they_were_written(stored, tmp_path):
    names = ["train", "export", "grid-trial-1", "grid-trial-2"]
    assert [run.name for run in list_runs(stored)] == names
    run = open_run("train", stored)
    assert [attempt.state for attempt in run.attempts] == ["preempted", "lost", "preempted"]
    assert (run.hparams, run.metadata) == ({"lr": 0.1}, {"dataset": "none"})
    assert [row["attempt_number"] for row in run.metrics()] == [1, 1, 2, 2, 3, 3]
    assert [row["limit"] for row in run.metrics(all_attempts=True) if row["abandoned"]] == [float("inf")]
    assert [checkpoint.steps_completed for checkpoint in run.checkpoints()] == [1, 4, 6]
    [export] = open_run("export", stored).checkpoints()
    assert files_under(export.download(tmp_path / "export"))["weights.txt"] == b"10"
    assert "Run export, attempt 1" in det_lite(stored, "logs", "export")


def test_its_unfinished_run_continues(stored):
    from tests.release.format_1_job import make_state

    state = make_state(0)
    with core.init(checkpoint_storage=stored, run="train", hparams={"lr": 0.1}) as ctx:
        assert (ctx.info.attempt, ctx.checkpoint.resume(state)) == (4, 6)
        ctx.checkpoint.save(state, 7)
    plain = state["plain"]
    assert state["model"].weight.tolist() == [[6, 6], [6, 6]] and state["model"].bias.tolist() == [-6, -6]
    assert (plain["pair"], plain[3].tolist(), plain["half"].tolist()) == ((6, b"bytes"), [6, 6], [6, 6])


def test_its_finished_search_gives_its_result_and_runs_nothing(stored):
    before = {run.name: len(run.attempts) for run in list_runs(stored, experiment="grid")}
    output = det_lite(stored, "run", "experiment.yaml", "--json")
    assert '"x": 1' in json.dumps(json.JSONDecoder().raw_decode(output[output.index("{") :])[0]["best"])
    assert before == {run.name: len(run.attempts) for run in list_runs(stored, experiment="grid")}
    assert list(before.values()) == [1, 1]


@pytest.mark.slow
def test_an_unfinished_trial_keeps_its_id_and_seed_and_so_does_its_fork(stored):
    record = stored / ".det-lite"
    for log, length in (("experiments/grid", 2), ("runs/grid-trial-1", 3)):  # Trial 1 has just saved.
        entries = sorted((record / log / "log").iterdir())
        for entry in entries[:length]:  # Nobody should wait for the dead worker's lease.
            body = codec.to_json(codec.decode(entry.read_bytes()))
            entry.write_bytes(codec.wrap(body.replace(b'"lease":30.0', b'"lease":0.1')))
        for entry in entries[length:]:
            entry.unlink()
    shutil.rmtree(record / "runs/grid-trial-2")
    script = """
        import determined_lite as det
        early = det.get_cluster_info().trial
        with det.core.init() as ctx:
            assert ctx.info.trial.trial_id == early.trial_id
            ctx.train.report_validation_metrics(2, {"loss": ctx.hparams["x"], "id": early.trial_id})
            ctx.train.set_metadata({"seed": ctx.info.trial.trial_seed})
    """
    write_script(stored.parent / "trial.py", script)
    det_lite(stored, "run", "experiment.yaml")
    old, new = (open_run(f"grid-trial-{number}", stored) for number in (1, 2))
    assert (old.metrics("validation")[-1]["id"], old.metadata["seed"]) == (1, 1355603940)
    assert new.metrics("validation")[-1]["id"] == Determined(checkpoint_storage=stored).get_trial(new.name).id
    with core.init(checkpoint_storage=stored, fork="grid-trial-1@1", hparams={"x": 2}) as ctx:
        assert ctx.info.trial.trial_id == 1


def test_an_unnamed_run_is_looked_for_under_the_name_that_the_first_release_gave_it():
    identity = Identity("someone", "/project/train.py", ["--seed", "1"], None, {})
    assert identity.name_prefixes({"lr": 0.1}) == ("train-0af", "train-0af12e", "train-0af12e472-")


@pytest.mark.slow
def test_an_unnamed_run_continues_after_every_file_of_an_editable_install_has_changed(tmp_path):
    package = pathlib.Path(core.__file__).parents[1]
    installed = shutil.copytree(package, tmp_path / "lib" / package.name)
    script = """
        import os
        from determined_lite import core
        with core.init(checkpoint_storage="storage") as ctx:
            done = ctx.checkpoint.resume({})
            ctx.checkpoint.save({}, done + 5).wait()
            print("resumed at", done, "with", core.__file__)
            os._exit(1)
    """
    write_script(tmp_path / "train.py", script)
    for step in (0, 5):
        output = run_script(tmp_path, "train.py", expect=1, env={"PYTHONPATH": installed.parent})
        assert f"resumed at {step} with {installed}" in output
        for path in installed.rglob("*.py"):
            path.write_text(path.read_text() + "# upgraded\n")
