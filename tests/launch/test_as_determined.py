"""Jobs in which `import determined` gives us. The real package is installed beside us."""

import os
import signal
import sys

import pytest

from determined_lite import open_run
from determined_lite._internal.launch import run_experiment
from determined_lite._internal.search.loading import load_experiment
from determined_lite._internal.util import as_determined
from tests.search import support as search
from tests.support.processes import Job, run_script, write_script

DET_LITE = ("-m", "determined_lite")

NAMES = """
    import multiprocessing, subprocess, sys

    def check():
        import determined as det, determined.common.storage.shared, determined_lite.common.storage.shared
        from determined.core import PreemptMode
        import determined_lite

        assert det is determined_lite and PreemptMode is determined_lite.core.PreemptMode
        shared = sys.modules["determined.common.storage.shared"]
        assert shared is sys.modules[shared.__spec__.name] is determined_lite.common.storage.shared
        assert det.get_cluster_info() and not hasattr(det, "keras")
        assert sys.modules["sitecustomize"].IS_MINE

    if __name__ == "__main__":
        check()
        worker = multiprocessing.get_context("spawn").Process(target=check)
        worker.start()
        worker.join()
        assert worker.exitcode == 0
        subprocess.run([sys.executable, "-m", "determined.launch.wrap_rank", "7", "echo", "wrapped"])
"""

TRAIN = """
    import os, time
    import determined as det

    distributed = det.core.DistributedContext.from_deepspeed() if "USE_DEEPSPEED" in os.environ else None
    slots = det.get_cluster_info().slot_ids
    with det.core.init(distributed=distributed) as ctx:
        state = {"progress": {}}
        done = ctx.checkpoint.resume(state)
        print(f"rank {ctx.distributed.rank} has {slots} in {det.__name__} from {done}, {bool(distributed)}")
        for step in range(done + 1, done + 2 if "ONE_MORE" in os.environ else 4):
            ctx.train.report_training_metrics(step, {"loss": 1 / step})
            ctx.checkpoint.save(state, step)
            while "PAUSE" in os.environ and not ctx.preempt.should_preempt():
                print("waiting")
                time.sleep(0.05)
            if ctx.preempt.should_preempt():
                break
"""


def test_every_process_of_the_job_gets_our_own_modules(tmp_path):
    write_script(tmp_path / "names.py", NAMES)
    (tmp_path / "site").mkdir()
    write_script(tmp_path / "site/sitecustomize.py", "IS_MINE = True")
    path = {"PYTHONPATH": os.pathsep.join(filter(None, [str(tmp_path / "site"), os.getenv("PYTHONPATH")]))}
    command = ["run", "--as-determined", "--max-restarts=0", "--", sys.executable, "names.py"]
    assert "[rank=7] wrapped" in run_script(tmp_path, *DET_LITE, *command, env=path)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("from determined import keras", "Determined's Keras classes are not supported"),
        ("import determined as det; det.lightning.Logger", "Lightning classes are not supported"),
        ("import determined.searcher", "Custom searchers are not supported"),
        ("import determined as det; det.core.Nothing", "which has no determined.core.Nothing"),
        ("from determined.errors import Nothing", "which has no determined.errors.Nothing"),
    ],
)
def test_a_name_that_we_lack_gives_one_line(tmp_path, line, message):
    write_script(tmp_path / "train.py", f"\n{line}")
    output = run_script(tmp_path, "train.py", env=as_determined.variables(os.environ), expect=1)
    assert (
        output.startswith(f"{tmp_path}/train.py, line 2: ") and message in output and output.count("\n") == 1
    )


def test_a_search_stops_at_the_first_trial_that_asks_for_such_a_name(tmp_path):
    entrypoint = f"PYTHONPATH=src:{os.getenv('PYTHONPATH', '')} {sys.executable} train.py"
    search.set_up(
        tmp_path, "import determined.estimator", {"name": "random", "max_trials": 9}, entrypoint=entrypoint
    )
    output = search.run(tmp_path, expect=1)
    assert "Trial 1 cannot continue" in output and "EstimatorTrial is not supported" in output
    assert "Restart" not in output and "Trial 2" not in output and "Traceback" not in output


def test_an_experiment_can_keep_the_installed_package(tmp_path):
    script = "import importlib.util; print('found', importlib.util.find_spec('determined').origin)"
    search.set_up(tmp_path, script, {"name": "single"})
    assert "/determined/__init__.py" in search.run(tmp_path, "--no-as-determined")


@pytest.mark.parametrize("entrypoint", ["python src/train.py --x 1", "python -m src.train"])
def test_a_project_that_imports_both_packages_keeps_the_installed_one(tmp_path, entrypoint):
    (tmp_path / "src").mkdir()
    (tmp_path / "src/__init__.py").touch()
    write_script(tmp_path / "unrelated.py", "import determined_lite")
    write_script(tmp_path / "upload.py", "def upload():\n    from determined.experimental import client")
    file = load_experiment(search.write_experiment(tmp_path, {"name": "single"}, entrypoint=entrypoint))
    for imports, is_aliased in (
        ("upload", True),
        ("determined_lite", True),
        ("upload, determined_lite.core", False),
    ):
        write_script(tmp_path / "src/train.py", f"import {imports}")
        assert run_experiment._is_aliased_by_default(file) is is_aliased


def test_a_slurm_job_keeps_the_flag(tmp_path):
    command = ["launch", "slurm", "--dry-run", "--as-determined", "--", "python", "train.py"]
    assert "run --as-determined -- python train.py" in run_script(tmp_path, *DET_LITE, *command)


@pytest.mark.slow
def test_check_resume_keeps_the_flag(tmp_path):
    write_script(tmp_path / "train.py", TRAIN)
    command = ["check-resume", "--as-determined", "--stop-at=1", "--", sys.executable, "train.py"]
    assert "resumes exactly" in run_script(tmp_path, *DET_LITE, *command)


@pytest.mark.slow
def test_a_deepspeed_entrypoint_stops_and_continues_on_its_ranks(tmp_path):
    search.set_up(
        tmp_path,
        TRAIN,
        {"name": "single"},
        entrypoint=f"python3 -m determined.launch.deepspeed {sys.executable} train.py",
        resources={"slots_per_trial": 2},
        hyperparameters={},
        max_restarts=0,
    )
    hook = f"echo once >> hook.txt; export PYTHONPATH={os.getenv('PYTHONPATH', '')}"
    (tmp_path / "startup-hook.sh").write_text(hook)
    with search.start(tmp_path, env={"CUDA_VISIBLE_DEVICES": "", "PAUSE": 1}) as job:
        job.wait_for("waiting")
        job.send(signal.SIGTERM)
        assert job.wait() == 75, job.output
        assert "rank 1 has [0, 1] in determined_lite from 0, True" in job.output
    assert (tmp_path / "hook.txt").read_text() == "once\n"
    assert open_run("exp-trial-1", tmp_path / "store").state == "preempted"
    with Job(tmp_path, *DET_LITE, "continue", "exp-trial-1", "--storage=store", env={"ONE_MORE": 1}) as job:
        assert job.wait() == 0, job.output
        assert "rank 1 has [0, 1] in determined_lite from 1, True" in job.output
    assert (tmp_path / "hook.txt").read_text() == "once\n" * 2
