import json
import sys
import time

import pytest

from determined_lite import errors, hooks
from determined_lite._internal.hooks.beaker import status
from tests.hooks.support import about, with_long_timeout
from tests.support.beaker import TOKEN, serving_beaker
from tests.support.processes import wait_until


@pytest.fixture
def beaker(tmp_path, monkeypatch):
    with serving_beaker(tmp_path) as fake:
        fake.descriptions["01JOB"] = "[big] my words"
        monkeypatch.setenv("BEAKER_WORKLOAD_ID", "01JOB")
        monkeypatch.setenv("BEAKER_JOB_KIND", "batch")
        yield fake


@pytest.fixture
def make_hook(tmp_path):
    return lambda **settings: with_long_timeout(
        hooks.Beaker(**{"result_dir": tmp_path / "results", **settings})
    )


def test_the_description_follows_the_run_and_keeps_the_users_words(init, beaker, make_hook, wandb, tmp_path):
    tracker = with_long_timeout(hooks.WandB("p", "team", id="abc", mode="online"))
    began = time.monotonic()
    link = f"{wandb.address}/team/p/runs/abc"
    with (
        pytest.raises(OSError),
        init(hooks=[tracker, make_hook()], hparams={"lr": 1, "password": "x"}) as ctx,
    ):
        wait_until(lambda: beaker.updates)
        for step in range(1, 43):
            ctx.train.report_progress(step / 100)
        wait_until(lambda: "W&B" in tracker.run.links and tracker.run.links["W&B"].url)
        raise OSError
    assert beaker.updates[0][1].removesuffix(f" {link}") == "[running] [big] my words"
    assert beaker.updates[-1] == ("01JOB", f"[failed at 42%] [big] my words {link}")
    assert len(beaker.updates) <= 2 + (time.monotonic() - began) // 10
    config = wandb.config("abc")
    assert config["beaker_experiment_url"] == f"{beaker.url}/ex/01JOB"
    assert config["beaker_experiment_id"] == "01JOB"
    assert json.loads((tmp_path / "results/config.json").read_text()) == {"lr": 1, "password": "********"}
    assert f"pytest=={pytest.__version__}\n" in (tmp_path / "results/requirements.txt").read_text()

    # The link is not added twice, whether or not this attempt knows it.
    with init(hooks=[make_hook()], hparams={"lr": 1, "password": "x"}):
        pass
    assert beaker.descriptions["01JOB"] == f"[completed] [big] my words {link}"


def test_updates_wait_for_their_interval(init, beaker, make_hook, monkeypatch, storage, tmp_path):
    monkeypatch.setattr("determined_lite._internal.hooks.beaker._SECONDS_BETWEEN_UPDATES", 0)
    beaker.descriptions["01OTHER"] = "replaced"
    hook = make_hook(experiment_id="01OTHER", update_interval=10, description="x" * 2000, config={"a": [1]})
    with init(hooks=[hook]) as ctx:
        wait_until(lambda: beaker.updates)
        ctx.train.report_training_metrics(9, {"loss": 1})
        wait_until(lambda: hook._at.steps_completed == 9)
        ctx.train.report_training_metrics(10, {"loss": 1})
        wait_until(lambda: len(beaker.updates) > 1)
    statuses = [(workload, text.split(" x")[0], len(text)) for workload, text in beaker.updates]
    assert statuses == [("01OTHER", status, 1000) for status in ("[running]", "[step 10]", "[completed]")]
    assert json.loads((tmp_path / "results/config.json").read_text()) == {"a": [1]}
    assert about(storage)["links"]["Beaker"] == {"url": f"{beaker.url}/ex/01OTHER", "id": "01OTHER"}


@pytest.mark.parametrize(
    ("first", "now", "shown"),
    [
        ((0, 0.5), (0, 0.5), "50%"),
        ((0, 0.5), (600, 0.6), "60%, ETA 40m"),
        ((0, 0.0), (3600, 0.29), "29%, ETA 2h 26m"),
        ((0, 0.0), (3600, 0.01), "1%, ETA 4d 3h"),
        ((0, 0.0), (999, 0.999), "99%, ETA 1s"),
    ],
)
def test_the_estimate_counts_only_this_attempt(first, now, shown):
    positions = [hooks.Position(seconds, None, progress) for seconds, progress in (first, now)]
    assert status(*positions) == shown


def test_a_refused_token_and_an_unwritable_folder_only_warn(init, beaker, make_hook, monkeypatch, caplog):
    monkeypatch.setenv("BEAKER_TOKEN", f"wrong-{TOKEN}")
    with init(hooks=[make_hook(result_dir="/dev/null/results")]):
        pass
    assert "UNAUTHENTICATED" in caplog.text
    assert "cannot write its results" in caplog.text
    assert TOKEN not in caplog.text
    assert beaker.descriptions["01JOB"] == "[big] my words"


def test_a_hanging_service_does_not_hold_the_exit(init, beaker, make_hook):
    beaker.answering.clear()
    hook = make_hook()
    hook.exit_timeout = 0.5
    with init(hooks=[hook]):
        wait_until(lambda: beaker.calls)
    assert beaker.updates == []
    beaker.answering.set()
    wait_until(lambda: beaker.descriptions["01JOB"] == "[completed] [big] my words")
    hook._client._process.wait()


def test_it_is_idle_outside_a_batch_job(init, beaker, make_hook, monkeypatch, tmp_path):
    with init(hooks=[make_hook(enabled=False)]):
        pass
    monkeypatch.setenv("BEAKER_JOB_KIND", "session")
    with init(hooks=[make_hook()]):
        pass
    monkeypatch.delenv("BEAKER_WORKLOAD_ID")
    with init(hooks=[make_hook()]):
        pass
    assert beaker.calls == []
    assert not (tmp_path / "results").exists()
    with pytest.raises(ValueError, match="experiment_id"):
        init(hooks=[make_hook(enabled=True)])


def test_configuration_errors(beaker, make_hook, monkeypatch, tmp_path):
    monkeypatch.setenv("BEAKER_CONFIG", str(tmp_path / "absent.yml"))
    with pytest.raises(ValueError, match="does not exist"):
        make_hook().check()
    monkeypatch.delenv("BEAKER_CONFIG")
    with pytest.raises(ValueError, match="BEAKER_TOKEN"):
        make_hook(enabled=True).check()
    monkeypatch.setitem(sys.modules, "beaker", None)
    with pytest.raises(errors.MissingExtra, match=r"determined-lite\[beaker\]"):
        make_hook().check()


@pytest.mark.parametrize(
    ("before", "words"),
    [
        ("[42%, ETA 1h 5m] mine", "mine"),
        ("[42%] mine", "mine"),
        ("[step 1,000] mine", "mine"),
        ("[preempted at 42%] mine", "mine"),
        ("[failed run, again] mine", "[failed run, again] mine"),
        ("[50% of the data] mine", "[50% of the data] mine"),
        # Tasks of one experiment share its description.
        ("[killed] mine http://w/a http://w/ab", "mine http://w/ab"),
    ],
)
def test_only_what_an_earlier_attempt_wrote_is_replaced(before, words):
    from determined_lite._internal.hooks.beaker_client import (
        original_description,  # slow, so not at collection
    )

    assert original_description(before, "http://w/a") == words
