import signal

import pytest

import determined_lite
from tests.frameworks.forking import EXAMPLES
from tests.frameworks.support import check_kill_and_resume, only_run, series, steps
from tests.support.processes import run_script

SCRIPT = EXAMPLES / "hydra/train.py"
SHORT = ["steps=40", "save_steps=10"]


@pytest.mark.xdist_group("frameworks")
class TestExample:
    def test_it_survives_a_kill_and_a_preemption(self, server, tmp_path, setting):
        command = [SCRIPT, *SHORT]
        run, _ = check_kill_and_resume(server, tmp_path, command, setting, kill_at=25, stop_at=33, last=40)
        assert run.hparams["optimizer"] == {"lr": 0.01, "weight_decay": 0.0}

    def test_timestamps_in_the_config_do_not_start_a_new_run(self, server, tmp_path):
        stamped = ["+paths.out=${hydra:runtime.output_dir}", "+paths.plots=${paths.out}/plots"]
        command = [SCRIPT, *SHORT, *stamped, "+tags=['at ${now:%f}']", "hydra.run.dir=out/${now:%f}"]
        server.run(tmp_path, *command, "hydra.job.chdir=true", signal_at=(15, signal.SIGTERM))
        server.run(tmp_path, *command, "hydra.job.chdir=true")
        run = only_run(tmp_path)
        assert (run.state, len(run.attempts), len(list(tmp_path.glob("out/*")))) == ("completed", 2, 2)
        assert (run.hparams["paths"]["plots"], run.hparams["tags"]) == ("@hydra/plots", ["at @now"])

    def test_each_job_of_a_multirun_is_a_run_and_a_preemption_ends_the_sweep(self, server, tmp_path):
        command = [SCRIPT, "--multirun", *SHORT, "seed=0,1"]
        server.run(tmp_path, *command, signal_at=(15, signal.SIGTERM))
        assert steps(only_run(tmp_path))[-1] == 15
        server.run(tmp_path, *command)
        runs = sorted(determined_lite.list_runs(tmp_path / "storage"), key=lambda run: run.hparams["seed"])
        assert [(run.state, len(run.attempts)) for run in runs] == [("completed", 2), ("completed", 1)]
        assert series(runs[0], "loss")[1] != series(runs[1], "loss")[1]

    def test_a_cluster_config_makes_a_job_of_the_other_overrides(self, server, tmp_path):
        cluster = ["cluster=slurm", "cluster.gpus=2", "cluster.dry_run=true"]
        script = server.run(tmp_path, SCRIPT, *cluster, "+note='two words'")
        (line,) = [line for line in script.splitlines() if "determined_lite run" in line]
        assert (
            "--nproc-per-node=2" in line
            and "two words" in line
            and "cluster" not in line.split("train.py")[1]
        )
        assert not (tmp_path / "storage").exists()


@pytest.mark.services
@pytest.mark.xdist_group("slurm")
def test_the_example_submits_itself_to_slurm(slurm, tmp_path):
    cluster = ["cluster=slurm", f"cluster.storage={tmp_path / 'storage'}"]
    output = run_script(tmp_path, SCRIPT, *SHORT, *cluster)
    job = output.split("Submitted job ")[1].partition(".")[0]
    log = lambda: "".join(path.read_text() for path in tmp_path.glob("slurm-logs/2*/job.log"))  # noqa: E731
    assert slurm.wait(job, log) == {"COMPLETED"}, log()
    assert (only_run(tmp_path).state, steps(only_run(tmp_path))[-1]) == ("completed", 40)
