import argparse
import dataclasses
import enum
import pathlib
import re
import signal

import pytest

from determined_lite import core, errors, get_cluster_info, list_runs, open_run
from tests.support.processes import Job, run_script, write_script
from tests.support.training import files_under, make_run, restore, save, saved_steps

SCRIPT = """
    import json, os, sys
    import model
    from determined_lite import core

    with core.init(hparams={"lr": os.environ.get("LR"), **json.load(open("config.json"))}) as ctx:
        if ctx.info.latest_checkpoint:
            ctx.checkpoint.download(ctx.info.latest_checkpoint, "restored")
        with ctx.checkpoint.store_path({"steps_completed": ctx.info.attempt}):
            pass
        if "HOLD" in os.environ:
            print("holding")
            input()
            with ctx.checkpoint.store_path({"steps_completed": 99}):
                pass
        if "FINISH" not in os.environ:
            ctx.preempt.acknowledge_preemption_signal()
"""


class Project:
    def __init__(self, folder, storage):
        self.folder, self.storage = folder, storage
        write_script(folder / "train.py", SCRIPT)
        (folder / "model.py").write_text("WIDTH = 1\n")
        (folder / "config.json").write_text("{}")

    def job(self, *arguments, **env):
        env = {"DET_LITE_STORAGE": self.storage, **env}
        return Job(self.folder, "train.py", "--config=config.json", *arguments, env=env)

    def start(self, *arguments, **env):
        """The run's name and the attempt's number."""
        with self.job(*arguments, **env) as job:
            assert job.wait() == (0 if "FINISH" in env else 75), job.output
            self.output = job.output
        name, attempt = re.search(r"Run (\S+), attempt (\d+)", self.output).groups()
        return name, int(attempt)

    def edit(self, name):
        with (self.folder / name).open("a") as file:
            file.write("\n")


@pytest.fixture
def project(tmp_path, folder_storage):
    return Project(tmp_path, folder_storage)


def test_the_same_command_continues_until_the_run_completes(project):
    name, _ = project.start()
    (project.folder / "unimported.py").touch()
    assert project.start(FINISH=1) == (name, 2)
    assert project.start() == (name[:-1] + "2", 1) and "unfinished" not in project.output


@pytest.mark.parametrize("file", ["train.py", "model.py", "config.json"])
def test_an_edit_starts_a_new_run_and_says_how_to_continue_the_old(project, file):
    name, _ = project.start()
    project.edit(file)
    assert project.start()[0] != name
    assert f"{file} changed. To continue it, set DET_LITE_RUN={name}." in project.output
    assert project.start(DET_LITE_RUN=name) == (name, 2)


@pytest.mark.slow
def test_arguments_hparams_user_and_array_task_tell_runs_apart(project):
    variants = [
        ((), {}),
        (("--fast",), {}),
        ((), {"LR": 1}),
        ((), {"LOGNAME": "x"}),
        ((), {"SLURM_ARRAY_TASK_ID": 1}),
    ]
    names = [project.start(*arguments, **env)[0] for arguments, env in variants]
    assert len(set(names)) == len(variants)
    assert [project.start(*arguments, **env) for arguments, env in variants] == [(name, 2) for name in names]


@pytest.mark.slow
def test_a_restarted_job_continues_its_run_through_edits_of_its_code(project):
    name, _ = project.start(SLURM_JOB_ID=7)
    project.edit("model.py")
    assert project.start(SLURM_JOB_ID=7, SLURM_RESTART_COUNT=1, DET_LITE_RESUME="never") == (name, 2)
    assert "continues although" in project.output and "model.py changed" in project.output
    assert project.start(SLURM_JOB_ID=7, SLURM_RESTART_COUNT=2, FINISH=1) == (name, 3)
    assert project.start(SLURM_JOB_ID=7, SLURM_RESTART_COUNT=3, FINISH=1) == (name, 4)
    assert project.start(SLURM_JOB_ID=8, SLURM_RESTART_COUNT=1)[0] != name


@pytest.mark.slow
def test_resume_modes_of_an_unnamed_run(project):
    with project.job(DET_LITE_RESUME="must") as job:
        assert job.wait() == 1 and "RunNotFound" in job.output
    name, _ = project.start()
    assert project.start(DET_LITE_RESUME="must") == (name, 2)
    assert project.start(DET_LITE_RESUME="never")[0] != name


def test_tests_and_python_c_always_start_anew(folder_storage, tmp_path):
    code = "from determined_lite import core\nwith core.init(): 1 / 0"
    for _ in range(2):
        run_script(tmp_path, "-c", code, env={"DET_LITE_STORAGE": folder_storage}, expect=1)
        with core.init(checkpoint_storage=folder_storage) as ctx:
            ctx.preempt.acknowledge_preemption_signal()
    assert [run.state for run in list_runs(folder_storage)] == ["failed", "preempted"] * 2


@pytest.mark.slow
def test_a_live_run_refuses_a_named_start_and_sends_an_unnamed_one_elsewhere(project):
    with project.job(HOLD=1, DET_LITE_LEASE_SECONDS=6, SLURM_JOB_ID=7) as holder:
        holder.wait_for("holding")
        [run] = list_runs(project.storage)
        with project.job(DET_LITE_RUN=run.name, SLURM_JOB_ID=7) as second:
            assert second.wait() == 1
            assert (
                f"is live in process {holder.process.pid}" in second.output and "take_over" in second.output
            )
        assert project.start()[0] != run.name
        holder.release()
        assert holder.wait() == 75, holder.output
    assert saved_steps(project.storage, run.name) == [1, 99]


@pytest.mark.parametrize(
    "successor",
    [{}, {"DET_LITE_RESUME": "take_over"}, {"SLURM_RESTART_COUNT": 1}],
    ids=["lease", "evict", "requeue"],
)
def test_a_frozen_attempt_that_wakes_after_its_successor_commits_nothing(project, successor):
    env = {"DET_LITE_RUN": "job", "SLURM_JOB_ID": 7, "DET_LITE_LEASE_SECONDS": 600 if successor else 1}
    with project.job(HOLD=1, **env) as stale:
        stale.wait_for("holding")
        stale.send(signal.SIGSTOP)
        assert project.start(FINISH=1, **env, **successor) == ("job", 2)
        stale.send(signal.SIGCONT)
        stale.release()
        assert stale.wait() == 1 and "Superseded: Attempt 1 may no longer write" in stale.output
    assert [attempt.state for attempt in open_run("job", project.storage).attempts] == ["lost", "completed"]
    assert (
        saved_steps(project.storage) == [1, 2] and len(list(pathlib.Path(project.storage).glob("*-*-*"))) == 2
    )


def test_an_attempt_evicted_during_a_save_removes_its_files(folder_storage):
    with pytest.raises(errors.Superseded), core.init(checkpoint_storage=folder_storage, run="job") as stale:
        with stale.checkpoint.store_path() as (path, _):
            make_run(folder_storage, [5], resume="take_over")
            path.mkdir()
            (path / "weights").write_text("stale")
    assert not path.exists() and saved_steps(folder_storage) == [5]


def test_an_attempt_whose_files_a_newer_one_removed_is_told_so(folder_storage):
    with pytest.raises(errors.Superseded), core.init(checkpoint_storage=folder_storage, run="job") as stale:
        with pytest.raises(errors.Superseded), stale.checkpoint.store_path() as (path, _):
            (path / "weights").write_text("stale")
            make_run(folder_storage, [5], resume="take_over")
        stale.checkpoint.save({"progress": {}}, 6)
    assert saved_steps(folder_storage) == [5]


def test_resume_modes_of_a_named_run(folder_storage):
    with pytest.raises(errors.RunNotFound, match="does not exist"):
        make_run(folder_storage, [], resume="must")
    with pytest.raises(ValueError, match="resume must be one of"):
        make_run(folder_storage, [], resume="yes")
    assert list_runs(folder_storage) == []
    make_run(folder_storage, [1], resume="never")
    with pytest.raises(errors.RunExists, match="never erased"):
        make_run(folder_storage, [], resume="never")
    with core.init(checkpoint_storage=folder_storage, run="job", resume="must") as ctx:
        save(ctx, restore(ctx) + 1)
    assert saved_steps(folder_storage) == [1, 2]


def test_changed_hparams_need_consent(folder_storage):
    make_run(folder_storage, [1], hparams={"optimizer": {"lr": 0.1}, "steps": 5, "clip": float("nan")})
    changed = {"optimizer": {"lr": 0.2}, "steps": 5.0, "clip": float("nan")}
    before = files_under(pathlib.Path(folder_storage))
    with pytest.raises(errors.HparamsChanged, match=r"\(optimizer.lr: 0.1 -> 0.2\).*allow_changed_hparams"):
        make_run(folder_storage, [], hparams=changed)
    assert files_under(pathlib.Path(folder_storage)) == before

    make_run(folder_storage, [2], hparams=changed, allow_changed_hparams=True)
    make_run(folder_storage, [3], hparams=changed)
    assert open_run("job", folder_storage).hparams["optimizer"] == {"lr": 0.2}


class Activation(enum.Enum):
    RELU = "relu"


@dataclasses.dataclass
class Config:
    data: pathlib.Path
    model: argparse.Namespace


def test_hparams_keep_their_types_for_the_script_and_are_plain_in_the_record(folder_storage):
    for _ in range(2):
        model = {
            "sizes": (1, 2),
            "activation": Activation.RELU,
            "init": print,
            "helper": object(),
            "tags": {"b", "a"},
        }
        config = Config(pathlib.Path("corpus"), argparse.Namespace(**model))
        with core.init(checkpoint_storage=folder_storage, run="job", hparams=config) as ctx:
            assert ctx.hparams == ctx.info.trial.hparams == {"data": pathlib.Path("corpus"), "model": model}
    plain = {
        "sizes": [1, 2],
        "activation": "relu",
        "init": "builtins.print",
        "helper": "<object object>",
        "tags": ["a", "b"],
    }
    assert open_run("job", folder_storage).hparams == {"data": "corpus", "model": plain}
    with pytest.raises(TypeError, match="hparams must be a mapping"):
        core.init(checkpoint_storage=folder_storage, hparams=[1])


def test_secrets_in_arguments_and_hparams_stay_out_of_the_record(project):
    (project.folder / "config.json").write_text('{"hf_token": "hunter2", "eos_token": "</s>"}')
    name, _ = project.start(
        "--api-key", "hunter2", "db.password=hunter2", "https://me:hunter2@host/x?sig=hunter2"
    )
    assert not any(b"hunter2" in data for data in files_under(pathlib.Path(project.storage)).values())
    assert open_run(name, project.storage).hparams["eos_token"] == "</s>"


def test_info_describes_the_attempt(folder_storage):
    seen = []
    for _ in range(2):
        with core.init(checkpoint_storage=folder_storage, run="my run [1]") as ctx:
            seen.append(
                (ctx.info.run_name, ctx.info.attempt, ctx.info.trial.trial_seed, ctx.info.trial.trial_id)
            )
            assert get_cluster_info() is None and ctx.info.latest_checkpoint is None
    assert [item[:2] for item in seen] == [("my run [1]", 1), ("my run [1]", 2)] and seen[0][2:] == seen[1][
        2:
    ]


def test_each_call_of_init_in_a_script_continues_its_own_run(folder_storage, tmp_path):
    script = write_script(
        tmp_path / "folds.py",
        """
        from determined_lite import core

        for fold in range(3):
            with core.init() as ctx:
                if uuid := ctx.info.latest_checkpoint:
                    ctx.checkpoint.download(uuid, "restored")
                    print("fold", fold, "restored", ctx.checkpoint.get_metadata(uuid)["fold"])
                with ctx.checkpoint.store_path({"fold": fold}):
                    pass
                assert (fold, ctx.info.attempt) != (1, 1)
        """,
    )
    run_script(tmp_path, script, env={"DET_LITE_STORAGE": folder_storage}, expect=1)
    output = run_script(tmp_path, script, env={"DET_LITE_STORAGE": folder_storage})
    assert re.findall("fold . restored .", output) == ["fold 1 restored 1"]


def test_relative_inputs_in_another_folder_and_late_imports_count(folder_storage, tmp_path):
    script = write_script(
        tmp_path / "train.py",
        """
        from determined_lite import core

        with core.init() as ctx:
            import late
            ctx.checkpoint.resume({"counts": []})
            ctx.checkpoint.save({"counts": []}, 1)
            ctx.preempt.acknowledge_preemption_signal()
        """,
    )

    def attempt_in(name):
        (tmp_path / name).mkdir(exist_ok=True)
        (tmp_path / name / "data.txt").touch()
        output = run_script(
            tmp_path / name, script, "data.txt", env={"DET_LITE_STORAGE": folder_storage}, expect=75
        )
        return int(re.search(r"attempt (\d)", output)[1])

    (tmp_path / "late.py").touch()
    assert [attempt_in("a"), attempt_in("b"), attempt_in("a")] == [1, 1, 2]
    (tmp_path / "late.py").write_text("WIDTH = 2")
    assert attempt_in("a") == 1


def test_a_start_is_refused_beyond_the_limit_of_kept_checkpoints_but_a_save_never(
    folder_storage, monkeypatch
):
    monkeypatch.setattr("determined_lite._internal.record.runs.claim.MOST_CHECKPOINTS", 2)
    make_run(folder_storage, [1, 2, 3])
    with pytest.raises(errors.Error, match=r"keeps 3 checkpoints.*det-lite gc"):
        make_run(folder_storage, [4])
    assert saved_steps(folder_storage) == [1, 2, 3]
