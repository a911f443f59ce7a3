"""Which run a launch means, and what `get_cluster_info()` says of it."""

import json
import re
import signal

import pytest

from determined_lite import get_cluster_info, list_runs, open_run
from determined_lite._internal.record.runs.launches import launch_identity
from tests.launch.support import PYTHON, det_lite, start, states, write_counter
from tests.support.processes import run_script, write_script

TRAIN = ("--", PYTHON, "train.py")
# Saves, and leaves its run unfinished.
PAUSES = {"inside": "step += 1; save(); ctx.preempt.acknowledge_preemption_signal(); sys.exit()"}


def names(storage):
    return [run.name for run in list_runs(storage)]


@pytest.mark.slow
def test_the_scripts_arguments_win_unless_the_launcher_was_given_its_own(tmp_path):
    write_counter(tmp_path, arguments="run='mine', checkpoint_storage='own'", **PAUSES)
    det_lite(tmp_path, "run", *TRAIN, expect=75)
    # latest_checkpoint is read before the script says where its run is.
    assert "began at 1 " in det_lite(tmp_path, "run", *TRAIN, expect=75)
    assert states(open_run("mine", tmp_path / "own")) == ["preempted"] * 2
    assert names(tmp_path / "storage") == []

    det_lite(tmp_path, "run", "--run=given", *TRAIN, expect=75)
    det_lite(tmp_path, "run", "--storage=other", *TRAIN, expect=75)
    assert (names(tmp_path / "own"), names(tmp_path / "other")) == (["mine", "given"], ["mine"])


@pytest.mark.slow
@pytest.mark.slow
def test_an_edit_or_other_arguments_start_a_new_run(tmp_path):
    write_counter(tmp_path, before="import helper", **PAUSES)
    (tmp_path / "helper.py").write_text("A = 1")
    det_lite(tmp_path, "run", *TRAIN, expect=75)
    (first,) = names(tmp_path / "storage")
    assert "began at 0 " in det_lite(tmp_path, "run", *TRAIN, "other", expect=75)
    (tmp_path / "helper.py").write_text("A = 22")
    output = det_lite(tmp_path, "run", *TRAIN, expect=75)
    assert "began at 0 " in output and f"--run {first}" in output
    assert len(names(tmp_path / "storage")) == 3


@pytest.mark.slow
def test_other_hparams_never_get_the_old_runs_checkpoint(tmp_path):
    write_counter(tmp_path, arguments="hparams={'lr': os.environ['LR']}", **PAUSES)
    began = [det_lite(tmp_path, "run", *TRAIN, expect=75, env={"LR": lr}) for lr in (1, 2, 1)]
    assert re.findall(r"began at (\d+)", "".join(began)) == ["0", "0", "1"]


@pytest.mark.slow
def test_a_launcher_continues_a_run_begun_by_hand_or_through_a_shell(tmp_path):
    source = """
        from determined_lite import core
        with core.init(hparams={"lr": 1}) as ctx:
            ctx.preempt.acknowledge_preemption_signal()
    """
    write_script(tmp_path / "train.py", source)
    run_script(tmp_path, "train.py", env={"DET_LITE_STORAGE": "storage"}, expect=75)
    det_lite(tmp_path, "run", "--", PYTHON, "-u", "train.py", expect=75)
    for _ in range(2):
        det_lite(tmp_path, "run", "--", "sh", "-c", f"{PYTHON} train.py wrapped; true", expect=75)
    assert [len(run.attempts) for run in list_runs(tmp_path / "storage")] == [2, 2]


@pytest.mark.slow
def test_the_same_command_twice_at_once_makes_two_runs(tmp_path):
    write_counter(tmp_path)
    env = {"DET_LITE_LEASE_SECONDS": 6}
    with start(tmp_path, "run", *TRAIN, env=env) as first, start(tmp_path, "run", *TRAIN, env=env) as second:
        for job in (first, second):
            job.wait_for("listening")
        for job in (first, second):
            job.send(signal.SIGTERM)
            assert job.wait() == 75
    assert [states(run) for run in list_runs(tmp_path / "storage")] == [["preempted"]] * 2


def test_a_restart_after_a_crash_refuses_edited_hparams(tmp_path):
    source = """
        import pathlib
        from determined_lite import core
        with core.init(hparams={"edited": pathlib.Path("edit").exists()}) as ctx:
            ctx.checkpoint.save({}, ctx.checkpoint.resume({}) + 1).wait()
            pathlib.Path("edit").touch()
            raise RuntimeError
    """
    write_script(tmp_path / "train.py", source)
    assert "edited: False -> True" in det_lite(tmp_path, "run", *TRAIN, expect=78)
    (run,) = list_runs(tmp_path / "storage")
    assert (run.hparams, states(run)) == ({"edited": False}, ["failed"])


@pytest.mark.slow
def test_a_script_may_make_several_runs(tmp_path):
    source = """
        from determined_lite import core
        for lr in (1, 2):
            with core.init(hparams={"lr": lr}) as ctx:
                if (lr, ctx.info.attempt) == (2, 1):
                    raise RuntimeError
    """
    write_script(tmp_path / "train.py", source)
    det_lite(tmp_path, "run", *TRAIN)
    found = {run.hparams["lr"]: states(run) for run in list_runs(tmp_path / "storage")}
    assert found == {1: ["completed", "completed"], 2: ["failed", "completed"]}


@pytest.mark.parametrize("any_storage", ["folder", "moto"], indirect=True)
@pytest.mark.slow
def test_cluster_info_is_the_same_before_and_after_init_through_restarts_and_damage(tmp_path, any_storage):
    source = """
        import json, os
        import determined_lite as det
        from determined_lite._internal.storage.locate import open_store

        def describe():
            info = det.get_cluster_info()
            trial = info.trial
            return [info.latest_checkpoint, info.attempt, info.run_name, trial.trial_seed, trial.trial_id]

        before, kept = describe(), det.get_cluster_info()
        with det.core.init(hparams={"lr": 1}) as ctx:
            assert det.get_cluster_info() is ctx.info and kept.trial.hparams == {"lr": 1}
            saved = []
            if ctx.info.attempt == 1:
                for step in (1, 2):
                    with ctx.checkpoint.store_path({"steps_completed": step}) as (path, uuid):
                        (path / "weights").write_text("whole")
                    saved.append(uuid)
                open_store().put(f"{uuid}/weights", b"wrong")
            print("INFO", json.dumps([before, describe(), saved]))
            if saved:
                os._exit(1)
    """
    write_script(tmp_path / "train.py", source)
    output = det_lite(tmp_path, "run", *TRAIN, env={"DET_LITE_STORAGE": any_storage})
    first, second = map(json.loads, re.findall(r"INFO (.*)", output))
    assert first[0] == first[1] and second[0] == second[1]
    assert first[0][:2] == [None, 1]
    assert second[0] == [first[2][0], 2, *first[0][2:]]
    assert get_cluster_info() is None


@pytest.mark.parametrize(
    ("command", "script", "arguments"),
    [
        ("python3.12 -u -X dev train.py -m 1", "/w/train.py", ["-m", "1"]),
        ("/env/bin/python -m pkg.train a", "/w/pkg.train", ["a"]),
        ("python -c pass", "/w/python", ["-c", "pass"]),
        ("./go.sh a", "/w/go.sh", ["a"]),
    ],
)
def test_a_commands_identity(command, script, arguments):
    identity = launch_identity(command.split(), "/w")
    assert (identity.script, identity.arguments) == (script, arguments)
