import pathlib
import sys

import pytest

from determined_lite import core, errors, list_runs, open_run
from determined_lite._internal.record.redone import ResumeCheck, check_resume
from tests.cli.support import COMMAND, as_json, det_lite
from tests.course.support import board, column, train
from tests.support.processes import Job, write_script
from tests.support.ranks import run_ranks
from tests.support.training import files_under, restore, save, saved_steps


def test_a_fork_equals_its_parent_and_outlives_it(any_storage):
    storage = any_storage
    train(storage, "lm", 8)
    parent = open_run("lm", storage)
    expected = parent.metrics(), parent.metrics("validation")

    assert train(storage, "twin", 6, fork="lm@4") == 4
    assert [run.name for run in parent.forks()] == ["twin"]
    det_lite("gc", "lm", "--remove", "--yes", "--storage", storage)
    assert train(storage, "twin", 8, fork="lm@4") == 6

    twin = open_run("twin", storage)
    assert column(storage, "twin") == [row["weight"] for row in expected[0]]
    assert twin.metrics("validation") == expected[1]
    assert (twin.forked_from.run, twin.forked_from.steps_completed) == ("lm", 4)
    assert saved_steps(storage, "twin") == [4, 6, 8]


def test_changed_hparams_take_effect_and_show_prints_the_lineage(storage):
    train(storage, "lm", 6)
    train(storage, "frozen", 4, rate=0.0, fork="lm@2")
    assert column(storage, "frozen") == [*column(storage, "lm")[:2], *[column(storage, "lm")[1]] * 2]
    train(storage, "twin", 6, fork="lm@4")
    assert board(storage, "twin") == board(storage, "lm")
    assert as_json("checkpoints", "verify", "twin@best")["uuid"] == open_run("twin").checkpoints()[0].uuid

    train(storage, "grandchild", 6, fork="frozen@latest")
    lines = det_lite("show", "grandchild").stdout.partition("Forked from\n")[2].splitlines()
    assert [line.split()[0] for line in lines[:2]] == ["frozen@4", "lm@2"]


def test_a_fork_by_url_leaves_the_parents_storage_as_it_was(storage, tmp_path):
    train(storage, "lm", 6)
    before = files_under(pathlib.Path(storage))
    train(str(tmp_path / "mine"), "lm", 6, fork=f"{open_run('lm').url}@2")
    assert column(str(tmp_path / "mine"), "lm") == column(storage, "lm")
    assert files_under(pathlib.Path(storage)) == before


def test_a_fork_of_a_live_run_takes_the_scripts_own_files_too(storage):
    with core.init(run="lm") as parent:
        parent.checkpoint.resume({"model": {}})
        parent.checkpoint.save({"model": {}}, 3)
        save(parent, 3)
        with core.init(run="twin", fork="lm@3") as ctx:
            assert restore(ctx) == ctx.checkpoint.resume({"model": {}}) == 3
    assert not any(each.pinned for each in open_run("lm").checkpoints())


@pytest.mark.parametrize(
    ("run", "fork", "error", "message"),
    [
        ("new", "lm@3", errors.CheckpointNotFound, "The nearest are at 2, 4"),
        ("new", "ln@2", errors.RunNotFound, "no run 'ln'"),
        ("lm", "lm@2", errors.RunExists, "exists already"),
        ("twin", "lm@4", errors.RunExists, "is a fork of lm@2"),
    ],
)
def test_mistakes_change_nothing(storage, run, fork, error, message):
    def stored():
        return {
            path: data for path, data in files_under(pathlib.Path(storage)).items() if "probe" not in path
        }

    train(storage, "lm", 4)
    train(storage, "twin", 2, fork="lm@2")
    before = stored()
    with pytest.raises(error, match=message):
        train(storage, run, 6, fork=fork)
    assert stored() == before


DETERMINED_SCRIPT = """
    import os, sys
    import determined_lite as det
    from determined_lite import core

    info = det.get_cluster_info()
    latest, seed, done = info.latest_checkpoint, info.trial.trial_seed, 0
    with core.init(fork=os.environ.get("PARENT")) as ctx:
        if latest:
            with ctx.checkpoint.restore_path(latest) as path:
                done = int((path / "step").read_text())
        for step in range(done + 1, 7):
            ctx.train.report_training_metrics(step, {"seed": seed, "began": done})
            with ctx.checkpoint.store_path({"steps_completed": step}) as (path, _):
                (path / "step").write_text(str(step))
            if step == int(os.environ["CRASH"]):
                sys.exit(1)
"""


@pytest.mark.slow
@pytest.mark.parametrize("in_script", [False, True])
def test_the_same_command_continues_the_fork_and_not_its_unfinished_parent(storage, tmp_path, in_script):
    script = write_script(tmp_path / "train.py", DETERMINED_SCRIPT)

    def launch(crash, fork=None):
        option, env = (
            (["--fork", fork], {}) if fork and not in_script else ([], {"PARENT": fork} if fork else {})
        )
        command = ["run", "--max-restarts=0", *option, "--", sys.executable, script]
        with Job(tmp_path, *command, command=COMMAND, env={"CRASH": crash, **env}) as job:
            assert job.wait() == bool(crash), job.output
        assert "STARTED OVER" not in job.output

    launch(3)
    [parent] = list_runs()
    launch(4, f"{parent.name}@2")
    launch(0, f"{parent.name}@2")
    _, fork = list_runs()
    assert column(storage, fork.name, "began") == [0, 0, 2, 2, 4, 4]
    assert set(column(storage, fork.name, "seed")) == set(column(storage, parent.name, "seed"))
    assert len(parent.attempts) == 1


def train_with_a_loader(rank, storage, run, fork):
    import torch

    from determined_lite.data import ResumableLoader

    with core.init(checkpoint_storage=storage, run=run, fork=fork) as ctx:
        torch.manual_seed(ctx.info.trial.trial_seed + rank)
        model = torch.nn.Linear(1, 1)
        optimizer = torch.optim.Adam(model.parameters())
        loader = ResumableLoader(
            torch.arange(32.0)[:, None], batch_size=2, shuffle=True, seed=ctx.info.trial.trial_seed
        )
        state = {"model": model, "optimizer": optimizer, "loader": loader}
        for step, batch in zip(range(ctx.checkpoint.resume(state) + 1, 12), loader, strict=False):
            optimizer.zero_grad()
            model(batch + torch.randn(1)).square().sum().backward()
            optimizer.step()
            if step == 3:
                ctx.checkpoint.save(state, step)
    return step, model.weight.item(), model.bias.item()


def parent_and_fork(rank, storage):
    return [train_with_a_loader(rank, storage, *names) for names in (("lm", None), ("twin", "lm@3"))]


@pytest.mark.slow
def test_every_rank_of_a_fork_ends_as_its_parent_did(storage):
    (parent, fork), (other_parent, other_fork) = run_ranks(parent_and_fork, 2, storage)
    assert parent == fork != other_fork == other_parent


def test_a_fork_claims_no_check_of_its_resume(storage):
    train(storage, "lm", 4)
    train(storage, "twin", 6, fork="lm@2")
    log = open_run("twin")._log
    assert check_resume(log.store, "twin", log.state.attempts, 1) == ResumeCheck()


def test_a_repair_that_loses_the_end_of_the_copy_costs_no_training(storage):
    train(storage, "lm", 2)
    train(storage, "twin", 6, fork="lm@2")
    home = pathlib.Path(storage, ".det-lite/runs/twin")
    lost = [path for path in home.glob("log*/*") if '"copies":{' in path.read_text()]
    assert len(lost) == 2
    for path in [*lost, *home.glob("snapshot.json")]:
        path.unlink()
    det_lite("repair", "twin", "--yes")
    assert train(storage, "twin", 8, fork="lm@2") == 6
    assert saved_steps(storage, "twin") == [2, 4, 6, 8]
