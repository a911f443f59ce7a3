"""A start finds its run with few requests, and whatever the script writes."""

import argparse
import collections
import os
import pathlib
import re
import shutil
import sys

import pytest

from determined_lite import core, errors, list_runs
from determined_lite._internal.record.runs import claim
from determined_lite._internal.storage.stores.filesystem import FilesystemStore
from tests.cli.support import det_lite
from tests.support.processes import run_script, write_script

STATE = {"progress": {}}


class CountingStore(FilesystemStore):
    requests = 0

    def get(self, *arguments):
        self.requests += 1
        return super().get(*arguments)

    def list_names(self, prefix):
        self.requests += 1
        return super().list_names(prefix)


@pytest.fixture
def script(tmp_path):
    return write_script(tmp_path / "train.py", "")


@pytest.fixture
def start(script, folder_storage, monkeypatch):
    """Act as one start of the script. Return its run, the step it resumed at, and the reads it took."""

    def start(*, finish=False, saves=1, arguments=(), **options):
        store = CountingStore(folder_storage)
        with monkeypatch.context() as patch:
            patch.setitem(sys.modules, "__main__", argparse.Namespace(__file__=str(script)))
            patch.setattr(sys, "argv", [str(script), *arguments])
            patch.delenv("PYTEST_CURRENT_TEST")
            patch.setattr(claim, "_begun_in_this_process", collections.Counter())
            patch.setattr("determined_lite._internal.record.runs.identity.project_modules", list)
            with core.init(checkpoint_storage=store, **options) as ctx:
                requests, done = store.requests, ctx.checkpoint.resume(STATE)
                for step in range(saves):
                    ctx.checkpoint.save(STATE, done + step + 1)
                if not finish:
                    ctx.preempt.acknowledge_preemption_signal()
        return argparse.Namespace(run=ctx.info.run_name, step=done, requests=requests)

    return start


@pytest.mark.parametrize("earlier", ["completed", "edited", "other hparams"])
@pytest.mark.slow
def test_a_start_takes_as_many_requests_after_many_runs_as_after_a_few(start, script, earlier):
    first = start(hparams={"lr": -1})
    counts = []
    for number in range(16):
        script.write_text(f"# {number}" if earlier == "edited" else "")
        hparams = {"lr": number if earlier == "other hparams" else 0}
        counts.append(start(hparams=hparams, finish=earlier == "completed").requests)
    assert counts[15] <= counts[4] + 3  # The attempt's own threads make a few.
    script.write_text("")
    assert start(hparams={"lr": -1}).run == first.run


def test_an_ended_run_is_listed_with_few_requests(start, folder_storage):
    start(saves=10)
    store = CountingStore(folder_storage)
    assert len(list_runs(store)) == 1 and store.requests <= 7


def test_a_run_that_was_reopened_or_changed_by_name_is_found_again(start, script):
    run = start(finish=True).run
    assert start(finish=True).run != run
    script.write_text("# edited")
    start(run=run, hparams={"lr": 2}, allow_changed_hparams=True)
    again = start(hparams={"lr": 2})
    assert (again.run, again.step) == (run, 2)


@pytest.mark.parametrize("loss", ["deleted", "damaged"])
def test_the_index_is_only_a_cache(start, folder_storage, loss):
    run = start(hparams={"lr": 1}).run
    start(hparams={"lr": 2})
    (summaries,) = pathlib.Path(folder_storage).glob(".det-lite/index/*/summaries.json")
    shutil.rmtree(summaries.parent) if loss == "deleted" else summaries.write_text("{")
    assert start(hparams={"lr": 1}).run == run


@pytest.mark.parametrize(
    ("argument", "stored"),
    [("--gitlab_token=glpat-0123456789abcdefghij", None), ("--user_token=<|user|>", "--user_token=********")],
)
def test_a_run_is_found_although_the_first_release_masked_its_arguments_otherwise(
    start, monkeypatch, argument, stored
):
    with monkeypatch.context() as patch:
        patch.setattr(
            "determined_lite._internal.util.secrets.mask_arguments",
            lambda words: [stored or argument for _ in words],
        )
        run = start(arguments=[argument]).run
    assert [start(arguments=[argument]).run for _ in range(2)] == [run, run]


def test_a_restart_with_edited_hparams_is_refused_and_leaves_its_run_resumable(start, monkeypatch):
    monkeypatch.setenv("SLURM_JOB_ID", "7")
    monkeypatch.setenv("DET_LITE_DEADLINE", "off")
    start(hparams={"stage": "first"}, finish=True)
    run = start(hparams={"data": "english"}).run
    monkeypatch.setenv("SLURM_RESTART_COUNT", "1")
    assert start(hparams={"stage": "first"}, finish=True).step == 1
    with pytest.raises(errors.HparamsChanged, match="'english' -> 'french'"):
        start(hparams={"data": "french"})
    assert start(hparams={"data": "french"}, resume="never").run != run
    assert start(hparams={"data": "english"}).run == run


WRITER = """
    import os, sys, time
    from determined_lite import core

    def write(moment):
        if moment == os.environ["MOMENT"]:
            with open("partial", "w") as file:
                file.write(str(time.time()))
            os.replace("partial", "out.json") if moment == "after" else open("out.json", "a").write(" ")

    write("before")
    with core.init() as ctx:
        open("config.json").read()
        done = ctx.checkpoint.resume({})
        print("began at", done)
        ctx.checkpoint.save({}, done + 1).wait()
        write("inside")
        if os.environ["MOMENT"] == "inside":
            os._exit(75)
        ctx.preempt.acknowledge_preemption_signal()
    write("after")
"""


@pytest.mark.parametrize(
    ("moment", "launcher"),
    [
        ("before", ()),
        ("inside", ()),
        ("after", ("-m", "determined_lite", "run", "--", sys.executable)),
    ],
)
def test_a_file_that_the_script_writes_is_no_part_of_the_run_but_its_config_is(tmp_path, moment, launcher):
    write_script(tmp_path / "train.py", WRITER)
    (tmp_path / "out.json").write_text("{}")
    steps = []
    for config in ("{}", "{}", "[]"):
        (tmp_path / "config.json").write_text(config)
        env = {"DET_LITE_STORAGE": tmp_path / "runs", "MOMENT": moment}
        output = run_script(
            tmp_path, *launcher, "train.py", "config.json", "--out=out.json", env=env, expect=75
        )
        steps += re.findall(r"began at (\d)", output)
    assert steps == ["0", "1", "0"]


def test_a_generated_name_goes_only_to_the_call_that_it_was_made_for(tmp_path):
    source = """
        from determined_lite import core

        for fold in range(3):
            with core.init() as ctx:
                print("fold", fold, "began at", ctx.checkpoint.resume({}), "in", ctx.info.run_name)
                ctx.checkpoint.save({}, 5).wait()
                assert (fold, ctx.info.attempt) != (1, 1)
            with core.init(run=ctx.info.run_name) as again:
                assert again.checkpoint.resume({}) == 5
    """
    script = write_script(tmp_path / "folds.py", source)
    env = {"DET_LITE_STORAGE": tmp_path / "runs"}
    run = re.search(r"fold 1 began at 0 in (\S+)", run_script(tmp_path, script, env=env, expect=1))[1]
    write_script(script, source + "    # edited")
    output = run_script(tmp_path, script, env={**env, "DET_LITE_RUN": run})
    assert re.findall(r"began at (\d)", output) == ["0", "5", "0"]


def test_a_search_in_a_container_needs_a_storage_too(tmp_path, monkeypatch):
    monkeypatch.setattr("psutil.disk_partitions", lambda all: [])
    monkeypatch.setenv("BEAKER_TASK_ID", "1")
    file = tmp_path / "search.yaml"
    file.write_text("name: one\nentrypoint: python train.py\nsearcher: {name: single, metric: loss}")
    assert "No storage is set" in det_lite("run", file, expect=1).stderr


@pytest.mark.parametrize(
    ("variables", "refusal"),
    [
        ({"BEAKER_TASK_ID": "1"}, "container"),
        ({"BEAKER_TASK_ID": "1", "BEAKER_JOB_KIND": "session"}, None),
        ({"SLURM_JOB_ID": "1", "SLURM_SUBMIT_HOST": "another-machine"}, "local to this node"),
        ({"SLURM_JOB_ID": "1", "SLURM_SUBMIT_HOST": os.uname().nodename}, None),
    ],
)
@pytest.mark.parametrize("filesystem", ["ext4", "nfs4"])
def test_a_job_refuses_a_default_folder_that_it_would_lose(
    monkeypatch, tmp_path, variables, refusal, filesystem
):
    mounts = [argparse.Namespace(mountpoint="/", fstype=filesystem)]
    monkeypatch.setattr("psutil.disk_partitions", lambda all: mounts)
    for name, value in {**variables, "DET_LITE_DEADLINE": "off"}.items():
        monkeypatch.setenv(name, value)
    if refusal and filesystem == "ext4":
        with pytest.raises(errors.Error, match=f"No storage is set.*{refusal}"):
            core.init(run="job")
        assert list_runs() == []
        monkeypatch.setenv("DET_LITE_STORAGE", str(tmp_path))
    with core.init(run="job"):
        assert [run.name for run in list_runs()] == ["job"]
