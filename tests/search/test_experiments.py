"""`det-lite run experiment.yaml`, with real workers and trials."""

import json
import os
import pathlib
import pty
import re
import shutil
import subprocess
import sys

import pytest

import determined_lite
from determined_lite._internal.launch import devices
from tests.search.support import X_RANGE, run, set_up
from tests.support.processes import run_script

HALVING = {"name": "async_halving", "num_rungs": 3, "divisor": 3}
WORSE_AND_WORSE = """
    import determined_lite as det
    from determined_lite import core

    with core.init() as ctx:
        loss = ctx.info.trial.trial_id + 0 * ctx.hparams["x"]
"""


def runs(folder, experiment="exp"):
    found = determined_lite.list_runs(folder / "store", experiment=experiment)
    return sorted(found, key=lambda run: int(run.name.rpartition("-")[2]))


def result(folder, *arguments, **options):
    return json.loads(run(folder, "--json", *arguments, **options).splitlines()[-1])


def steps(run):
    return [checkpoint.steps_completed for checkpoint in run.checkpoints()]


@pytest.mark.slow
def test_a_script_that_obeys_should_preempt_is_stopped_at_its_rung(tmp_path):
    loop = """
        for epoch in range(1, 100):
            with ctx.checkpoint.store_path({"steps_completed": 10 * epoch}) as (path, _):
                (path / "weights").write_text("w")
            ctx.train.report_validation_metrics(10 * epoch, {"epochs": epoch})
            ctx.train.report_validation_metrics(10 * epoch, {"loss": loss + abs(epoch - 4) / 10})
            if ctx.preempt.should_preempt():
                break
    """
    searcher = {**HALVING, "time_metric": "epochs", "max_time": 9, "max_trials": 3}
    set_up(tmp_path, WORSE_AND_WORSE + loop, searcher, bind_mounts=[], labels=["a"])
    output = run(tmp_path)

    trials = runs(tmp_path)
    assert [trial.state for trial in trials] == ["completed"] * 3
    assert [len(trial.metrics("validation")) for trial in trials] == [9, 1, 1]
    assert [steps(trial) for trial in trials] == [[40, 90], [10], [10]]
    assert len(list((tmp_path / "store").glob("*/weights"))) == 4
    assert output.count("bind_mounts, labels") == 1 and "Warning" not in output
    assert "Trial 2 stopped at epochs 1, best loss 2.3" in output
    assert f"Best hparams: {json.dumps(trials[0].hparams)}" in output
    assert f"Best checkpoint: {trials[0].checkpoints()[0].uuid} (step 40, loss 1)" in output

    files = sorted((tmp_path / "store").rglob("*"))
    assert run(tmp_path).splitlines()[1:] == output.splitlines()[-4:]
    assert sorted((tmp_path / "store").rglob("*")) == files

    assert "divisor: 3.0 -> 2.0" in run(tmp_path, "--config", "searcher.divisor=2", expect=2)
    assert result(tmp_path, "--config", "searcher.max_trials=4")["trials"]["stopped"] == 3
    assert [len(trial.attempts) for trial in runs(tmp_path)] == [1] * 4


@pytest.mark.slow
def test_runs_are_never_adopted_and_a_deleted_checkpoint_is_never_named(tmp_path):
    save = """
        ctx.train.report_validation_metrics(1, {"loss": loss})
        with ctx.checkpoint.store_path({"steps_completed": 1}) as (path, _):
            (path / "weights").write_text("w")
    """
    set_up(tmp_path, WORSE_AND_WORSE + save, {"name": "single"})
    assert result(tmp_path)["best"]["checkpoint"]["steps_completed"] == 1
    shutil.rmtree(tmp_path / "store/.det-lite/experiments")
    assert "already a run 'exp-trial-1'" in run(tmp_path, expect=2)

    remove = ["-m", "determined_lite", "gc", "--storage=store", "--remove", "--yes", "exp-trial-1"]
    run_script(tmp_path, *remove)
    assert result(tmp_path)["best"]["checkpoint"]["steps_completed"] == 1
    run_script(tmp_path, *remove)
    assert result(tmp_path)["best"]["checkpoint"] is None


@pytest.mark.slow
def test_a_script_that_loops_over_operations(tmp_path):
    loop = """
        lengths = []
        for op in ctx.searcher.operations():
            lengths.append(op.length)
            op.report_progress(op.length)
            ctx.train.report_validation_metrics(op.length * 50, {"loss": loss})
            op.report_completed(loss)
            assert not ctx.preempt.should_preempt()
        ctx.train.set_metadata({"lengths": lengths, "unit": ctx.searcher.get_configured_units().name})
    """
    set_up(tmp_path, WORSE_AND_WORSE + loop, {**HALVING, "max_length": {"records": 900}, "max_trials": 2})
    assert result(tmp_path)["best"]["trial"] == 1
    assert [trial.metadata["lengths"] for trial in runs(tmp_path)] == [[100, 300, 900], [100]]
    run(tmp_path, "--run", "plain", "--config", "searcher.name=single")
    assert [trial.metadata for trial in runs(tmp_path, "plain")] == [{"lengths": [900], "unit": "RECORDS"}]


def test_what_a_trial_is_told_and_what_stays_out_of_the_record(tmp_path):
    script = """
        import json, os, pathlib
        import determined_lite as det
        from determined_lite import core

        early = det.get_cluster_info()
        told = {"early": early.trial.hparams, "data": early.user_data, "seeds": [early.trial.trial_seed]}
        with core.init(run="mine", checkpoint_storage="mine", hparams={"net": {"a": 0, "b": 0}}) as ctx:
            assert type(ctx.hparams) is dict
            told["seeds"].append(ctx.info.trial.trial_seed)
            told["hparams"], told["best"] = ctx.hparams, ctx.train.get_experiment_best_validation()
            told["variables"] = [os.environ[name] for name in ("B", "HOOKED", "CUDA_VISIBLE_DEVICES")]
            ctx.train.report_validation_metrics(1, {"score": ctx.hparams["net"]["a"], "loss": -1})
            told["then"] = ctx.train.get_experiment_best_validation()
        pathlib.Path(f"told-{ctx.info.trial.trial_id}.json").write_text(json.dumps(told))
    """
    project = tmp_path / "a project"
    project.mkdir()
    (project / "startup-hook.sh").write_text("export HOOKED=$PWD\n")
    set_up(
        project,
        script,
        {"name": "grid", "metric": "score", "smaller_is_better": False},
        name="ResNet/50: [a] ../b",
        entrypoint=f"{sys.executable} train.py --password hunter2-1",
        hyperparameters={"net": {"a": {"type": "categorical", "vals": [1, 2]}}, "api_key": "hunter2-2"},
        environment={"environment_variables": {"cuda": ["A=hunter2-3", "B=${A}=$UNSET"], "cpu": ["B=no"]}},
        data={"secret": "hunter2-4"},
        checkpoint_storage="../store",
    )
    command = [sys.executable, "-m", "determined_lite", "run", "a project/experiment.yaml"]
    environment = {**os.environ, "CUDA_VISIBLE_DEVICES": "3,5"}
    done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr

    first, second = (json.loads((project / f"told-{number}.json").read_text()) for number in (1, 2))
    assert first["early"] == {"net": {"a": 2}, "api_key": "hunter2-2"}
    assert second["hparams"] == {"net": {"a": 1, "b": 0}, "api_key": "hunter2-2"}
    assert first["data"] == {"secret": "hunter2-4"}
    assert first["variables"] == ["hunter2-3=$UNSET", str(project), "3"]
    assert first["seeds"][0] == first["seeds"][1] != second["seeds"][1]
    assert [first["best"], first["then"], second["best"], second["then"]] == [None, 2, 2, 2]
    assert len(runs(tmp_path, "ResNet/50: [a] ../b")) == 2 and not (project / "mine").exists()
    stored = [path for path in (tmp_path / "store").rglob("*") if path.is_file()]
    assert [path for path in stored if b"hunter2" in path.read_bytes()] == []
    assert "hunter2" not in done.stdout + done.stderr


@pytest.mark.slow
def test_bad_trials_never_end_the_experiment(tmp_path):
    loop = """
        number = ctx.info.trial.trial_id
        if number == 1:
            raise det.InvalidHP("too wide")
        if number == 2:
            raise RuntimeError("out of memory")
        for step in range(1, 10):
            metrics = {3: {"loss": float("nan")}, 4: {"los": 0}}.get(number, {"loss": loss})
            ctx.train.report_validation_metrics(step, metrics)
            if ctx.preempt.should_preempt():
                break
    """
    searcher = {**HALVING, "time_metric": "batches", "max_time": 9, "max_trials": 4}
    set_up(tmp_path, WORSE_AND_WORSE + loop, searcher, max_restarts=1)
    output = run(tmp_path, "--workers", "2", expect=1)
    assert "(1 completed, 2 stopped early, 1 with invalid hparams, 1 failed)" in output
    assert "Best trial: 5" in output and "too wide" in output and "Trial 2: Restart 1 of 1" in output
    assert re.search(r"Trial 2 failed.*out of memory\n(    .*\n)*    Traceback", output)
    assert re.search(r"Warning: searcher.metric is 'loss'.* has reported 'los'", output)
    assert [len(trial.attempts) for trial in runs(tmp_path)] == [1, 2, 1, 1, 1]
    assert [len(trial.metrics("validation")) for trial in runs(tmp_path)] == [0, 0, 1, 2, 9]


@pytest.mark.slow
def test_an_experiment_that_failed_goes_on_once_its_script_is_fixed_and_warm_starts_others(tmp_path):
    script = """
        import os
        import determined_lite as det
        from determined_lite import core

        source, step = det.get_cluster_info().latest_checkpoint, 0
        with core.init() as ctx:
            assert ctx.info.latest_checkpoint == source
            if source:
                with ctx.checkpoint.restore_path(source) as path:
                    step = int((path / "step").read_text())
            print("from step", step)
            with ctx.checkpoint.store_path({"steps_completed": step + 1}) as (path, _):
                (path / "step").write_text(str(step + 1))
            ctx.train.report_validation_metrics(step + 1, {"loss": 1 / (step + 1)})
            assert os.path.exists("mended")
    """
    set_up(tmp_path, script, {"name": "single"}, hyperparameters={}, max_restarts=0)
    assert "Experiment exp failed" in run(tmp_path, "--config=entrypoint=exit 1", expect=1)
    assert "Experiment exp failed" in run(tmp_path, expect=1)
    (tmp_path / "mended").touch()
    assert "from step 1" in run(tmp_path)
    assert "began with another config" in run(tmp_path, "--config=entrypoint=exit 1", expect=2)
    source = runs(tmp_path)[0].checkpoints()[-1]

    warm = ["--run=warm", "--config=searcher.name=random", "--config=searcher.max_trials=2", "--config"]
    assert "no checkpoint 'typo'" in run(tmp_path, *warm, "searcher.source_checkpoint_uuid=typo", expect=1)
    keep_one = [f"--config=checkpoint_storage.save_{rule}" for rule in ("trial_best=0", "trial_latest=0")]
    keep_one.append("--config=checkpoint_storage.save_experiment_best=1")
    run(tmp_path, *warm, f"searcher.source_checkpoint_uuid={source.uuid}", *keep_one)
    assert [steps(trial) for trial in runs(tmp_path, "warm")] == [[3], []]
    assert runs(tmp_path)[0]._log.state.checkpoints[source.uuid].pins == ("warm start of experiment warm",)


@pytest.mark.slow
def test_determineds_launcher_starts_a_rank_for_each_slot_and_all_obey_the_search(tmp_path):
    script = """
        import pathlib
        from determined_lite import core

        with core.init() as ctx:
            for step in range(1, 100):
                if ctx.distributed.rank == 0:
                    ctx.train.report_validation_metrics(step, {"loss": ctx.hparams["x"]})
                if ctx.preempt.should_preempt():
                    break
            best = ctx.train.get_experiment_best_validation()
            pathlib.Path(f"rank-{ctx.distributed.rank}").write_text(f"{step} {best == ctx.hparams['x']}")
    """
    set_up(
        tmp_path,
        script,
        {**HALVING, "time_metric": "batches", "max_time": 9, "max_trials": 1},
        entrypoint=f"python3 -m determined.launch.torch_distributed -- {sys.executable} train.py",
        resources={"slots_per_trial": 2},
    )
    run(tmp_path, env={"CUDA_VISIBLE_DEVICES": ""})
    assert [(tmp_path / f"rank-{rank}").read_text() for rank in (0, 1)] == ["9 True"] * 2


def test_python_in_the_entrypoint_is_ours_without_an_activated_environment(tmp_path):
    set_up(tmp_path, "import determined_lite, pydantic", {"name": "single"}, entrypoint="python train.py")
    if sys.prefix != sys.base_prefix:
        (tmp_path / "python").symlink_to(shutil.which("false"))
    (tmp_path / "sh").symlink_to(shutil.which("sh"))
    command = [sys.executable, "-m", "determined_lite", "run", "experiment.yaml", "--max-restarts=0"]
    kept = {name: value for name, value in os.environ.items() if name not in ("VIRTUAL_ENV", "CONDA_PREFIX")}
    subprocess.run(command, cwd=tmp_path, env={**kept, "PATH": str(tmp_path)}, check=True)


def test_a_worker_that_is_one_of_sruns_tasks_runs_whole_trials(tmp_path):
    set_up(tmp_path, WORSE_AND_WORSE + "        print('ranks:', ctx.distributed.size)", {"name": "single"})
    step = {"STEP_ID": 0, "STEP_NUM_TASKS": 4, "STEP_TASKS_PER_NODE": "2(x2)", "PROCID": 3}
    variables = {f"SLURM_{name}": value for name, value in {**step, "LOCALID": 1, "NODEID": 1}.items()}
    assert "ranks: 1" in run(tmp_path, env=variables)


@pytest.mark.slow
def test_a_terminal_shows_a_table(tmp_path):
    hyperparameters = {**X_RANGE, "[bold]": {"type": "categorical", "vals": ["[/red]\x1b[2J"]}}
    script = WORSE_AND_WORSE + "        ctx.train.report_validation_metrics(1, {'loss': loss / 8})"
    set_up(tmp_path, script, {"name": "random", "max_trials": 2}, hyperparameters=hyperparameters)
    ours, theirs = pty.openpty()
    command = [sys.executable, "-m", "determined_lite", "run", "experiment.yaml", "--storage=store"]
    environment = {**os.environ, "TERM": "xterm", "COLUMNS": "100", "NO_COLOR": "1"}
    with subprocess.Popen(command, cwd=tmp_path, env=environment, stdout=theirs, stderr=theirs) as process:
        os.close(theirs)
        seen = b""
        try:
            while data := os.read(ours, 4096):
                seen += data
        except OSError:  # how Linux says that the other side has closed
            pass
    os.close(ours)
    screen = seen.decode()
    assert process.returncode == 0, screen
    assert re.search(r"trial.*state.*best loss.*\[bold\]", screen) and "exp: 2 of 2 trials" in screen
    assert re.search(r"2 +completed +0.25 +'\[/red\]", screen) and "\x1b[2J" not in screen


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--config", "searcher.max_trial=1"], "Did you mean 'max_trials'"),
        (["--config", "hooks.slak={}"], "Did you mean 'slack'"),
        (
            [
                "--config=entrypoint=python -m determined.launch.horovod x",
                "--config=resources.slots_per_trial=2",
            ],
            "horovodrun",
        ),
        (["--nproc-per-node", "2"], "--nproc-per-node does not apply"),
    ],
)
def test_mistakes_are_refused_before_anything_is_stored(tmp_path, arguments, message):
    set_up(tmp_path, "", {"name": "single"})
    output = run(tmp_path, *arguments, expect=2)
    assert message in output and "Traceback" not in output and not (tmp_path / "store").exists()


@pytest.mark.parametrize(
    ("visible", "workers", "slots", "expected"),
    [
        ("0,1,2,3", 2, 2, ["0,1", "2,3"]),
        ("4, 6", 3, 1, ["4", "6", "4"]),
        ("GPU-a,GPU-b", 2, 0, ["", ""]),
        ("", 2, 8, [None, None]),
    ],
)
def test_gpus_are_divided(monkeypatch, visible, workers, slots, expected):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    shares = devices.divide(devices.visible_gpus(), workers, slots)
    assert [share.environment.get("CUDA_VISIBLE_DEVICES") for share in shares] == expected


def test_gpus_are_listed_by_nvidia_smi_and_too_few_are_refused(tmp_path, monkeypatch):
    (tmp_path / "nvidia-smi").write_text("#!/bin/sh\necho GPU-a; echo GPU-b\n")
    (tmp_path / "nvidia-smi").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    assert devices.visible_gpus() == ("cuda", ["GPU-a", "GPU-b"])
    with pytest.raises(ValueError, match="shows 2 GPUs"):
        devices.divide(devices.visible_gpus(), 1, 4)


def test_an_integrated_amd_gpu_does_not_hide_nvidias_cards(tmp_path, monkeypatch):
    (tmp_path / "nodes/1").mkdir(parents=True)
    (tmp_path / "nodes/1/gpu_id").write_text("4242")
    monkeypatch.setattr(devices, "_KFD_NODES", tmp_path / "nodes")
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    assert devices.visible_gpus() == ("rocm", ["0"])
    (tmp_path / "nvidia-smi").write_text("#!/bin/sh\necho GPU-a; echo GPU-b\n")
    (tmp_path / "nvidia-smi").chmod(0o755)
    assert devices.visible_gpus() == ("cuda", ["GPU-a", "GPU-b"])
    monkeypatch.setenv("ROCR_VISIBLE_DEVICES", "0")
    assert devices.visible_gpus() == ("rocm", ["0"])


@pytest.mark.slow
def test_the_example_runs(tmp_path):
    example = pathlib.Path(__file__).parents[2] / "examples/asha/experiment.yaml"
    short = ["searcher.max_trials=1", "searcher.max_time=2", "hyperparameters.validate_every=2"]
    command = [
        "-m",
        "determined_lite",
        "run",
        example,
        "--storage=store",
        *(f"--config={key}" for key in short),
    ]
    assert re.search(r"Best checkpoint: \S+ \(step 2, loss \d", run_script(tmp_path, *command))
