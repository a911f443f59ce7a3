"""The command line, and the parts of Slurm support that need no Slurm."""

import contextlib
import io
import json
import random
import subprocess

import pytest

from determined_lite import __version__, launch
from determined_lite._internal.launch.slurm_script import Resources, render, warning_seconds
from determined_lite._internal.launch.slurm_submit import _copy_new_output, submission_environment
from determined_lite._internal.schedulers.slurm import wants_requeue
from determined_lite._internal.util.redaction import secrets_given
from tests.launch.support import PYTHON, det_lite
from tests.support.processes import run_script


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("run", "Give the command"),
        ("run --run ../x -- true", "not a valid run name"),
        ("run --storage ftp://user:hunter2@host/x -- true", "Unknown storage scheme"),
        ("run --nproc-per-node 0 -- true", "--nproc-per-node must be"),
        ("run --nodes 2 -- true", "--node-rank and --master-addr"),
        ("run --nodes 2 --node-rank 2 --master-addr localhost -- true", "from 0"),
        ("run --restarts 2 -- true", "No such option"),
        ("run python train.py --steps 3", "put -- before the command"),
        ("launch slurm --time soon -- true", "--time must be"),
        ("launch slurm --sbatch=--array=1 -- true", "Use --array"),
        ("launch slurm --dry-run", "Give the command"),
    ],
)
def test_mistakes_get_a_message_and_no_traceback(tmp_path, arguments, message):
    output = det_lite(tmp_path, *arguments.split(), expect=2)
    assert message in output
    assert "Traceback" not in output and "hunter2" not in output
    assert not (tmp_path / "slurm-logs").exists()


def test_help_version_and_completion(tmp_path):
    assert det_lite(tmp_path, "--version") == f"det-lite {__version__}\n"
    assert "launch" in det_lite(tmp_path, "--help")
    env = {
        "_DET_LITE_COMPLETE": "complete_bash",
        "COMP_WORDS": "det-lite launch slurm --par",
        "COMP_CWORD": 3,
    }
    assert det_lite(tmp_path, env=env).split() == ["--partition"]


def test_supervising_imports_nothing_heavy(tmp_path):
    output = run_script(tmp_path, "-X", "importtime", "-m", "determined_lite", "run", "--", "true")
    imported = {line.rpartition("|")[2].strip() for line in output.splitlines()}
    assert "typer" in imported
    assert not imported & {"torch", "numpy", "boto3", "requests", "rich"}


def test_a_dry_run_prints_the_script_and_touches_nothing(tmp_path):
    options = "-p gpu -A lab -N 2 --gpus h100:4 --cpus 16 --mem 64G -t 2:00:00 --sbatch=--qos=long --dry-run"
    script = det_lite(
        tmp_path, "launch", "slurm", *options.split(), "--setup", "module load cuda", "--", "python", "a.py"
    )
    wanted = (
        "partition=gpu account=lab nodes=2 gres=gpu:h100:4 cpus-per-task=16 mem=64G time=2:00:00 qos=long"
    )
    for option in (*wanted.split(), "signal=B:USR1@300", "open-mode=append", "requeue"):
        assert f"#SBATCH --{option}\n" in script
    assert "\nmodule load cuda\n" in script
    assert script.endswith(" run --nproc-per-node=4 -- python a.py\n")
    assert [path.name for path in tmp_path.iterdir() if not path.name.startswith("output-")] == []


def test_no_secret_reaches_the_script():
    storage = {"type": "s3", "bucket": "b", "access_key": "hunter1", "secret_key": "hunter2"}
    environment = {"WANDB_API_KEY": "hunter3", "PLAIN": "shown"}
    command = ["python", "a.py", "password=hunter4", "https://me:hunter5@host"]
    setup = ["export HF_TOKEN=hunter6", "login --password 'hunter7 $x'", 'export HF_TOKEN="$(cat token)"']
    script = launch.slurm(command, storage=storage, environment=environment, setup=setup, dry_run=True).script
    assert "hunter" not in script and "export PLAIN=shown" in script and setup[2] in script


def test_each_rank_gets_a_cpu_unless_a_number_is_given():
    assert "#SBATCH --mincpus=8\n" in launch.slurm(["true"], gpus=8, dry_run=True).script
    assert "mincpus" not in launch.slurm(["true"], gpus=8, cpus=4, dry_run=True).script


def test_an_export_option_that_would_lose_a_secret_is_refused():
    command = ["train", "password=hunter4"]
    assert launch.slurm(command, sbatch=["--export=ALL,A=b c"], dry_run=True).script
    with pytest.raises(ValueError, match="Add ALL"):
        launch.slurm(command, sbatch=["--export=NONE"], dry_run=True)


def test_secrets_are_found_in_shell_commands_and_storage_settings():
    command = ["sh", "-c", "train --api-key 'hunter1 hunter1' --lr 0.00000001 --password short"]
    storage = json.dumps({"type": "s3", "bucket": "the-bucket", "secret_key": "hunter2hunter2"})
    assert secrets_given(command, {"HOME": "/home/hunter"}, storage) == [
        "hunter1%20hunter1",
        "hunter1 hunter1",
        "hunter2hunter2",
    ]


def test_a_log_can_be_followed_in_a_notebook(tmp_path):
    (tmp_path / "job.log").write_bytes(b"step 1\n")
    with contextlib.redirect_stdout(io.StringIO()) as shown:
        _copy_new_output(tmp_path / "job.log", {})
    assert shown.getvalue() == "step 1\n"


def test_any_words_survive_the_shell():
    generator = random.Random(0)
    alphabet = [*" \t\r\n'\"\\$`!#*?~;&|<>(){}%-=aé\x01", "\udcff", "$(id)"]
    words = ["".join(generator.choices(alphabet, k=generator.randrange(6))) for _ in range(500)]
    command = [PYTHON, "-c", "import json, sys; print(json.dumps(sys.argv[1:]))", *words]
    script = render(Resources(), command, name="n", folder="/", log="log", grace=1, environment={})
    assert json.loads(subprocess.run(["bash"], input=script.encode(), capture_output=True).stdout) == words


def test_a_value_cannot_add_a_line_to_the_script():
    with pytest.raises(ValueError, match="control character"):
        launch.slurm(["true"], partition="a\nrm -r x", dry_run=True)


@pytest.mark.parametrize(
    ("time", "seconds"),
    [(None, 300), (4, 60), ("2:00", 30), ("0:08:00", 120), ("1-0", 300), ("0-0:4", 60), (0, 300)],
)
def test_the_warning_leaves_a_short_job_most_of_its_time(time, seconds):
    assert warning_seconds(300, time) == seconds


def test_a_nested_submission_drops_its_parents_variables():
    kept = {"SLURM_CONF": "/c", "PATH": "/bin", "DET_LITE_STORAGE": "/s", "SBATCH_ACCOUNT": "lab"}
    parent = "SLURM_JOB_ID SLURM_NTASKS SLURM_CPU_BIND RANK MASTER_ADDR DET_LITE_STOP_FILE DET_LITE_TREE_1"
    assert submission_environment({**kept, **dict.fromkeys(parent.split(), "1")}) == kept


@pytest.mark.parametrize(
    ("fields", "wanted"),
    [
        ("JobState=RUNNING Reason=None Requeue=1 Restarts=0 BatchFlag=1", True),
        ("JobState=COMPLETING Reason=TimeLimit Requeue=1 Restarts=0 BatchFlag=1", True),
        ("JobState=COMPLETING Reason=None Requeue=1 Restarts=0 BatchFlag=1", False),
        ("JobState=RUNNING Reason=None Requeue=0 Restarts=0 BatchFlag=1", False),
        ("JobState=RUNNING Reason=None Requeue=1 Restarts=1 BatchFlag=1", False),
        ("JobState=RUNNING Reason=None Requeue=1 Restarts=0 BatchFlag=0", False),
    ],
)
def test_which_jobs_are_requeued(fields, wanted):
    assert (
        wants_requeue(f"JobId=1 JobName=x JobState=RUNNING\n {fields}\n Comment=JobState=RUNNING") == wanted
    )
