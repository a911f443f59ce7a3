import signal

import pytest

import determined_lite
from tests.frameworks.forking import EXAMPLES
from tests.frameworks.support import check_kill_and_resume, only_run, steps
from tests.support.processes import run_script, write_script

SCRIPT = EXAMPLES / "hydra/train.py"
SHORT = ["steps=40", "save_steps=10"]

FAILS_ONCE = """
    import hydra
    from determined_lite import core

    @hydra.main(version_base=None)
    def main(cfg):
        with core.init(hparams=cfg) as ctx:
            if not ctx.checkpoint.resume({"progress": {}}):
                print("training anew")
                ctx.checkpoint.save({"progress": {}}, 1).wait()
                assert cfg.seed != 1

    main()
"""

KILLED_BETWEEN_JOBS = """
    import os, hydra
    from determined_lite import core

    @hydra.main(version_base=None)
    def main(cfg):
        if os.environ["DIE_AT"] == f"{cfg.a}{cfg.b}":
            os._exit(9)
        with core.init(hparams=cfg) as ctx:
            if not ctx.checkpoint.resume({}):
                print("training anew", flush=True)
                ctx.checkpoint.save({}, 1)

    main()
"""


@pytest.mark.xdist_group("frameworks")
class TestExample:
    @pytest.mark.slow
    def test_it_survives_a_kill_and_a_preemption(self, server, tmp_path, setting):
        command = [SCRIPT, *SHORT]
        run, _ = check_kill_and_resume(server, tmp_path, command, setting, kill_at=25, stop_at=33, last=40)
        assert run.hparams["optimizer"] == {"lr": 0.01, "weight_decay": 0.0}

    @pytest.mark.slow
    def test_timestamps_in_the_config_do_not_start_a_new_run(self, server, tmp_path):
        stamped = ["+paths.out=${hydra:runtime.output_dir}", "+paths.plots=${paths.out}/plots"]
        command = [SCRIPT, *SHORT, *stamped, "+tags=['at ${now:%f}']", "hydra.run.dir=out/${now:%f}"]
        server.run(tmp_path, *command, "hydra.job.chdir=true", signal_at=(15, signal.SIGTERM))
        server.run(tmp_path, *command, "hydra.job.chdir=true")
        run = only_run(tmp_path)
        assert (run.state, len(run.attempts), len(list(tmp_path.glob("out/*")))) == ("completed", 2, 2)
        assert (run.hparams["paths"]["plots"], run.hparams["tags"]) == ("@hydra/plots", ["at @now"])

    @pytest.mark.slow
    def test_a_preempted_multirun_goes_on_where_it_was_and_a_completed_one_anew(self, server, tmp_path):
        def runs():
            found = determined_lite.list_runs(tmp_path / "storage")
            return sorted((run.hparams["steps"], run.state, len(run.attempts), steps(run)) for run in found)

        command = [SCRIPT, "--multirun", "steps=2,4,5"]
        server.run(tmp_path, *command, signal_at=(3, signal.SIGTERM))
        assert runs() == [(2, "completed", 1, [2]), (4, "preempted", 1, [3])]
        assert "resuming at step 2" in server.run(tmp_path, *command)
        assert runs() == [(2, "completed", 2, [2]), (4, "completed", 2, [3, 4]), (5, "completed", 1, [5])]
        assert "resuming" not in server.run(tmp_path, *command)
        assert len(runs()) == 6

    @pytest.mark.slow
    def test_jobs_that_completed_after_a_failed_one_are_not_trained_again(self, server, tmp_path):
        command = [write_script(tmp_path / "sweep.py", FAILS_ONCE), "--multirun", "+seed=0,1,2"]
        assert server.run(tmp_path, *command, expect=1).count("training anew") == 3
        assert "training anew" not in server.run(tmp_path, *command)
        assert [run.state for run in determined_lite.list_runs(tmp_path / "storage")] == ["completed"] * 3

    @pytest.mark.slow
    def test_a_sweep_that_stopped_between_jobs_trains_each_job_once(self, server, tmp_path):
        script = write_script(tmp_path / "sweep.py", KILLED_BETWEEN_JOBS)
        command = [script, "--multirun", "+a=range(2)", "+b=x,y"]
        for die_at, code, trained in (("0y", 9, 1), ("1y", 9, 2), ("", 0, 1), ("", 0, 4)):
            output = server.run(tmp_path, *command, env={"DIE_AT": die_at}, expect=code)
            assert output.count("training anew") == trained

    @pytest.mark.slow
    @pytest.mark.slow
    def test_storage_stays_out_of_the_timestamped_folder(self, server, tmp_path):
        command = [SCRIPT, "steps=1", "hydra.job.chdir=true"]
        server.run(tmp_path, *command, env={"DET_LITE_STORAGE": "storage"})
        assert only_run(tmp_path).state == "completed"
        inside = {"DET_LITE_STORAGE": tmp_path / "out/runs"}
        output = server.run(tmp_path, *command, "hydra.run.dir=${now:out}", env=inside, expect=1)
        assert "lies in Hydra's timestamped output folder" in output

    @pytest.mark.slow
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
