import json
import sys

import pytest

import determined_lite as det
from determined_lite._internal.record import trackers
from determined_lite._internal.record.run_log import RunLog
from determined_lite._internal.storage.locate import open_store
from tests.support.beaker import serving_beaker
from tests.support.processes import run_script, wait_until, write_script

KILLED_ONCE = """
    import os, signal, sys
    from determined_lite import core, hooks

    own = [hooks.Slack(webhook_url=os.environ["OWN_WEBHOOK"]), hooks.Beaker(result_dir="results")]
    with core.init(hooks=own) as ctx:
        if ctx.info.attempt == 1:
            with ctx.checkpoint.store_path({"steps_completed": 7}):
                pass
            os.kill(os.getpid(), signal.SIGKILL)
"""


def det_lite(folder, *arguments, **options):
    return run_script(folder, "-m", "determined_lite", *arguments, **options)


def test_the_supervisor_reports_a_killed_child_to_the_scripts_hooks(slack, storage, tmp_path):
    script = write_script(tmp_path / "train.py", KILLED_ONCE)
    env = {"SLACK_WEBHOOK_URL": "", "OWN_WEBHOOK": slack.url, "BEAKER_WORKLOAD_ID": "01JOB"}
    with serving_beaker(tmp_path) as beaker:
        beaker.descriptions["01JOB"] = "words"
        output = det_lite(tmp_path, "run", "--run", "lm", "--", sys.executable, script, env=env)
        wait_until(lambda: ("01JOB", "[failed at step 7] words") in beaker.updates)  # it may go on alone
    link = f"<{beaker.url}/ex/01JOB|Beaker>"
    assert slack.messages == [
        f"Run `lm`\n:x: Failed at step 7: `the command was killed by SIGKILL`\n{link}",
        f"Run `lm`, attempt 2\n:white_check_mark: Completed at step 7\n{link}",
    ]
    assert slack.SECRET not in output
    assert not any(
        slack.SECRET.encode() in path.read_bytes() for path in storage.rglob("*") if path.is_file()
    )


@pytest.mark.slow
def test_a_launchers_hook_hears_of_each_failure_once(slack, storage, tmp_path):
    launch = ("run", "--hook", "slack:name=job", "--max-restarts", "0", "--", sys.executable, "-c")
    inside = "from determined_lite import core\nwith core.init():\n    "
    det_lite(tmp_path, *launch, "import no_such_module", expect=1)
    det_lite(tmp_path, *launch, f"{inside}1 / 0", expect=1)
    det_lite(tmp_path, *launch, f"{inside}pass\nraise SystemExit(3)", expect=3)
    assert [message.splitlines()[1] for message in slack.messages] == [
        ":x: Failed: `the command exited with code 1`",
        ":x: Failed: `ZeroDivisionError: division by zero`",
        ":white_check_mark: Completed",
        ":x: Failed: `the run completed, but then the command exited with code 3`",
    ]


def test_an_experiment_file_attaches_hooks_to_each_trial(slack, storage, tmp_path):
    write_script(tmp_path / "train.py", "from determined_lite import core\nwith core.init():\n    pass\n")
    experiment = {
        "name": "sweep",
        "entrypoint": [sys.executable, "train.py"],
        "hyperparameters": {"lr": 1},
        "searcher": {"name": "random", "max_trials": 2, "metric": "loss"},
        "hooks": {"slack": None},
    }
    (tmp_path / "sweep.yaml").write_text(json.dumps(experiment))
    det_lite(tmp_path, "run", "sweep.yaml")
    assert slack.text.count("Completed") == 2


def test_run_accepts_a_known_wandb_id(init, storage, tmp_path):
    with init():
        pass
    trackers.adopt(RunLog(open_store(storage), "lm"), "lm", "wandb", "abc-123")
    script = "from determined_lite import core\nwith core.init():\n    pass"
    det_lite(tmp_path, "run", "--run", "abc-123", "--", sys.executable, "-c", script)
    assert [(run.name, len(run.attempts)) for run in det.list_runs(storage)] == [("lm", 2)]


def test_launch_slurm_offline_sets_up_the_job_and_names_the_sync_command(tmp_path):
    options = ("--dry-run", "--offline", "--hook", "wandb:project=lm", "--storage", "my runs")
    output = det_lite(tmp_path, "launch", "slurm", *options, "--", "python", "train.py")
    assert f"det-lite sync --watch --storage '{tmp_path}/my runs'" in output
    assert "DET_LITE_OFFLINE=1" in output
    assert """DET_LITE_HOOKS='{"wandb": {"project": "lm"}}'""" in output
