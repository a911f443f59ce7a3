import json
import pathlib
import sys

import pytest

from determined_lite import list_runs, open_run
from tests.cli.support import COMMAND, det_lite
from tests.course.support import column, train
from tests.support.processes import Job, run_script, write_script
from tests.support.training import files_under

SCRIPT = """
    import argparse, itertools, os, pathlib
    import determined_lite as det
    from determined_lite import core

    parser = argparse.ArgumentParser()
    parser.add_argument("style")
    parser.add_argument("--steps", type=int, default=2)
    parser.add_argument("--api-key")
    args = parser.parse_args()
    defaults = {"steps": args.steps, "opt": {"lr": float(os.environ.get("LR", 0.5)), "betas": (1, 2)}}
    defaults["folder"] = pathlib.Path(os.environ.get("FOLDER", "default"))
    hparams = defaults
    if args.style == "context":
        os.chdir(os.sep)
    if args.style in ("info", "endless"):
        hparams, defaults = det.get_cluster_info().trial.hparams, None

    with core.init(hparams=defaults, max_length={"batches": 2}) as ctx:
        if args.style == "context":
            hparams = ctx.hparams
            assert (hparams["folder"].name, hparams["opt"]["betas"]) == ("mine", (1, 2))
        done = ctx.checkpoint.resume({"model": {}})
        operation = next(iter(ctx.searcher.operations())) if args.style in ("searcher", "info") else None
        last = operation.length if operation else hparams.get("steps", 100)
        for step in range(done + 1, last + 1):
            ctx.train.report_training_metrics(step, {"lr": hparams["opt"]["lr"]})
            ctx.train.report_validation_metrics(step, {"loss": hparams["opt"]["lr"], "epochs": step})
            ctx.checkpoint.save({"model": {}}, step)
            if args.style == "endless" and ctx.preempt.should_preempt():
                break
        if operation:
            operation.report_completed(hparams["opt"]["lr"])
"""


def first_run(folder, *arguments):
    write_script(folder / "train.py", SCRIPT)
    run_script(folder, "train.py", *arguments, env={"DET_LITE_RUN": "lm", "FOLDER": "mine"})


def command(folder, *arguments, expect=0, env=None):
    with Job(folder, *arguments, command=COMMAND, env=env) as job:
        assert job.wait() == expect, job.output
    return job.output


@pytest.mark.slow
def test_stored_hparams_replace_the_scripts_defaults_and_overrides_last(storage, tmp_path):
    first_run(tmp_path, "context")
    command(
        tmp_path.parent, "continue", "lm", "--config", "steps=3", "--config", "opt.lr=1e-1", env={"LR": 9}
    )
    command(tmp_path.parent, "continue", "lm", "--config", "steps=4", "--config", "folder=other/mine")
    assert column(storage, "lm", "lr") == [0.5, 0.5, 0.1, 0.1]
    assert [run.state for run in list_runs()] == ["completed"]


@pytest.mark.slow
def test_a_script_that_reads_only_its_options_gets_them_changed(storage, tmp_path):
    first_run(tmp_path, "options", "--steps", 1)
    command(tmp_path, "continue", "lm", "--config", "steps=3", env={"FOLDER": "mine"})
    assert len(column(storage, "lm", "lr")) == 3

    before = files_under(pathlib.Path(storage))
    for option, code, message in [
        ("opt.lr=0.1", 1, "--config opt.lr cannot reach the script"),
        ("searcher.max_length=9", 1, "does not take its length"),
        ("step=9", 2, "Did you mean 'steps'"),
        ("steps=many", 2, "another kind of value"),
        ("steps", 2, "KEY=VALUE"),
    ]:
        assert message in det_lite("continue", "lm", "--config", option, expect=code).stderr
    assert "folder: 'mine' -> 'default'" in command(tmp_path, "continue", "lm", expect=78)
    assert files_under(pathlib.Path(storage)) == before


@pytest.mark.slow
def test_a_masked_command_has_to_be_retyped_and_the_length_can_change(storage, tmp_path):
    first_run(tmp_path, "searcher", "--api-key", "a1b2c3d4e5f6g7h8")
    assert "had a secret, which was not stored: --api-key" in det_lite("continue", "lm", expect=1).stderr
    retyped = [sys.executable, "train.py", "searcher"]
    command(tmp_path, "continue", "lm", "--config", "searcher.max_length=4", "--", *retyped)
    assert len(column(storage, "lm", "lr")) == 4


@pytest.mark.slow
@pytest.mark.parametrize(
    ("style", "searcher", "key"),
    [
        ("info", {"name": "random", "max_length": {"batches": 2}}, "searcher.max_length.batches"),
        (
            "endless",
            {"name": "async_halving", "num_rungs": 1, "time_metric": "epochs", "max_time": 2},
            "searcher.max_time",
        ),
    ],
)
def test_a_trial_continues_as_a_fork(storage, tmp_path, style, searcher, key):
    config = {
        "name": "sweep",
        "entrypoint": [sys.executable, str(write_script(tmp_path / "train.py", SCRIPT)), style],
        "hyperparameters": {"opt": {"lr": {"type": "double", "minval": 2, "maxval": 3}}},
        "searcher": {"metric": "loss", "max_trials": 1, **searcher},
        "environment": {"environment_variables": ["DATA=/data"]},
    }
    (tmp_path / "sweep.json").write_text(json.dumps(config))
    command(tmp_path, "run", "sweep.json")
    trial, record = open_run("sweep-trial-1"), pathlib.Path(storage, ".det-lite")
    before = files_under(record / "experiments"), files_under(record / "runs/sweep-trial-1")
    assert "Did you mean 'sweep'" in det_lite("runs", "--experiment", "swep", expect=1).stderr
    assert "is a trial" in det_lite("rewind", "sweep-trial-1@latest", "--yes", expect=1).stderr
    assert "set DATA" in det_lite("continue", trial.name, expect=1).stderr

    command(tmp_path, "continue", trial.name, "--config", f"{key}=4", env={"DATA": "/data"})
    [fork] = trial.forks()
    command(tmp_path, "continue", fork.name, "--config", f"{key}=5", env={"DATA": "/data"})

    assert column(storage, fork.name, "lr") == [trial.hparams["opt"]["lr"]] * 5
    assert fork.state == "completed"
    assert [run.name for run in list_runs(experiment="sweep")] == [trial.name]
    assert (files_under(record / "experiments"), files_under(record / "runs/sweep-trial-1")) == before


@pytest.mark.slow
def test_a_run_continues_with_as_many_ranks_as_it_had(storage, tmp_path):
    code = """
        from determined_lite import core

        with core.init(run="lm", hparams={"steps": 1}) as ctx:
            for step in range(ctx.checkpoint.resume({"model": {}}) + 1, ctx.hparams["steps"] + 1):
                if ctx.distributed.rank == 0:
                    ctx.train.report_training_metrics(step, {"ranks": ctx.distributed.size})
                ctx.checkpoint.save({"model": {}}, step)
    """
    command(
        tmp_path, "run", "--nproc-per-node=2", "--", sys.executable, write_script(tmp_path / "train.py", code)
    )
    command(tmp_path, "continue", "lm", "--config", "steps=2")
    assert column(storage, "lm", "ranks") == [2, 2]


@pytest.mark.slow
def test_a_script_that_names_its_own_parent_can_be_continued_as_another_fork(storage, tmp_path):
    code = """
        from determined_lite import core

        with core.init(run="twin", fork="lm@2", hparams={"steps": 3}) as ctx:
            for step in range(ctx.checkpoint.resume({"model": None}) + 1, ctx.hparams["steps"] + 1):
                ctx.train.report_training_metrics(step, {"by": ctx.info.run_name})
                ctx.checkpoint.save({"model": {}}, step)
    """
    train(storage, "lm", 2)
    run_script(tmp_path, write_script(tmp_path / "train.py", code))
    command(tmp_path, "continue", "twin", "--run", "longer", "--config", "steps=4")
    command(tmp_path, "continue", "longer", "--config", "steps=5")
    assert column(storage, "longer", "by") == [1, 1, "twin", "longer", "longer"]
