"""Rate limits, preemption, and uploads that are cut off."""

import contextlib
import threading

import psutil
import pytest

from determined_lite import hooks
from determined_lite._internal.hooks.trackers.sync import upload_pending
from determined_lite._internal.hooks.trackers.thinning import Thinning, Value
from determined_lite._internal.storage.locate import open_store
from tests.hooks.support import sync, with_long_timeout
from tests.support.processes import run_script, wait_until, write_script


def test_thinning_keeps_to_the_limit_and_keeps_rare_and_last_values():
    thinning, sent = Thinning(per_second=100, burst=500, now=0), []
    for step in range(1, 3001):  # a minute, at 50 steps a second
        names = [*"abcde", *(["validation"] if step % 100 == 0 else [])]
        sent += thinning.admit([Value(name, step, 1.0) for name in names], step / 50)
    assert 6400 < len(sent) <= 6500
    sent += thinning.rest()
    steps = {name: [value.step for value in sent if value.name == name] for name in names}
    assert steps.pop("validation") == list(range(100, 3001, 100))
    assert all(len(each) > 1000 and each[-1] == 3000 for each in steps.values())


@pytest.mark.slow
def test_comet_gets_the_end_of_a_fast_run_within_its_limit(init, comet):
    with init(hooks=[with_long_timeout(hooks.Comet(mode="online"))]) as ctx:
        for step in range(1, 201):
            ctx.train.report_training_metrics(step, {f"loss{n}": 1.0 for n in range(100)})
        ctx.train.report_validation_metrics(200, {"loss": 0.5})
    assert len(comet.metrics) < 12_000
    assert (comet.values("loss99")[-1], comet.values("validation/loss")) == ((200, 1.0), [(200, 0.5)])


@pytest.mark.slow
def test_comets_backlog_can_be_counted(comet, tmp_path):
    """The count is private to Comet's library, and the client's process waits only while it shrinks."""
    script = """
        import os, pathlib, time
        from determined_lite._internal.hooks import client_process, sidecar
        os.environ.update(client_process.environment())
        from determined_lite._internal.hooks.trackers import comet_client

        process = sidecar.Sidecar(False, pathlib.Path.cwd())
        client = comet_client.Client(process)
        client.start("a" * 32, None, "p", "lm", {}, [])
        client.log(1, {f"loss{n}": 1.0 for n in range(4000)})
        while process.backlog() < 1000:
            time.sleep(0.01)
        pathlib.Path("counted").touch()
        client.finish("completed")
        assert process.backlog() < 1000
    """
    comet.after_metrics = lambda: wait_until((tmp_path / "counted").exists)
    run_script(tmp_path, write_script(tmp_path / "backlog.py", script))


@pytest.mark.slow
def test_wandb_hears_of_a_preemption_and_takes_shared_for_online(init, wandb, monkeypatch):
    monkeypatch.setenv("WANDB_MODE", "shared")
    with init(hooks=[with_long_timeout(hooks.WandB(id="abc"))]) as ctx:
        ctx.preempt.acknowledge_preemption_signal()
    assert (wandb.runs["abc"]["preempting"], wandb.runs["abc"]["exit_codes"]) == (True, [1])


def uploaders():
    """Those that this test's `sync` has started."""
    return [child for child in psutil.Process().children() if "uploader" in " ".join(child.cmdline())]


def kill_uploaders():
    for uploader in uploaders():
        for process in [uploader, *uploader.children(recursive=True)]:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()


def upload(storage):
    """The state after one try. A killed process takes a moment to release the folder."""
    store = open_store(storage)
    return wait_until(
        lambda: next((each.state for each in upload_pending(store) if each.state != "waiting"), None)
    )


def train_offline(init, hook):
    with init(hooks=[with_long_timeout(hook)]) as ctx:
        for step in range(1, 7):
            ctx.train.report_training_metrics(step, {"loss": step / 7})
    return [(step, step / 7) for step in range(1, 7)]


@pytest.mark.slow
def test_an_upload_to_wandb_that_is_killed_twice_repeats_no_value(init, wandb, storage):
    expected = train_offline(init, hooks.WandB(id="abc", mode="offline"))
    for arrived in (2, 4):

        def cut_off(arrived=arrived):
            kill_uploaders()
            del wandb.runs["abc"]["history"][arrived:]

        wandb.after_history = cut_off
        assert upload(storage) == "failed"
    wandb.after_history = lambda: None
    assert upload(storage) == "uploaded"
    assert [(row["steps_completed"], row["loss"]) for row in wandb.history("abc")] == expected


@pytest.mark.slow
def test_a_killed_upload_to_comet_repeats_no_value(init, comet, storage):
    expected = train_offline(init, hooks.Comet(mode="offline"))

    def cut_off():
        if len(comet.values("loss")) > 1:
            kill_uploaders()
            batch = next(request for path, request in comet.requests[::-1] if path.endswith("/metric"))
            batch["values"] = [each for each in batch["values"] if each["step"] % 2]

    comet.after_metrics = cut_off
    assert upload(storage) == "failed"
    assert len(comet.values("loss")) == 3
    comet.after_metrics = lambda: None
    assert upload(storage) == "uploaded"
    assert sorted(comet.values("loss")) == expected


@pytest.mark.slow
def test_a_client_that_outlives_its_uploader_keeps_others_out(init, comet, storage):
    expected, released = train_offline(init, hooks.Comet(mode="offline")), threading.Event()

    def orphan():
        comet.after_metrics = lambda: None
        for uploader in uploaders():
            uploader.kill()
        released.wait()

    comet.after_metrics = orphan
    try:
        sync(expect=1)
        assert [result["detail"] for result in sync()] == ["another det-lite sync is uploading it"]
    finally:
        released.set()
    assert upload(storage) == "uploaded"
    assert comet.values("loss") == expected
