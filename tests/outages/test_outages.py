"""Training goes on while the bucket is away, and what waited on the local disks is never lost or misused."""

import json
import shutil
import signal
import stat
import threading
import time

import pytest

from determined_lite import core, open_run
from determined_lite._internal.record.output import OutputReader
from determined_lite._internal.storage.locate import open_store
from tests.support.faulty_front import refusal
from tests.support.processes import run_script, wait_until
from tests.tensorboard.support import curves

pytestmark = pytest.mark.slow

TWO_MACHINES = ("disk-a", "disk-b")


def curve(site):
    return [row["steps_completed"] for row in open_run("job", site.storage).metrics()]


def tensorboard_curve(site):
    store, folder = open_store(site.storage), site.folder / "events"
    folder.mkdir()
    for key, _ in store.list("local/tensorboard"):
        (folder / key.rpartition("/")[2]).write_bytes(store.get(key))
    return [step for step, _ in curves(folder)["Determined/loss"]]


def wait_until_noticed():
    """A process counts the bucket as away only after a second without an answer."""
    began = time.monotonic()
    wait_until(lambda: time.monotonic() - began > 1.3)


@pytest.mark.parametrize("kind", ["errors", "hangs"])
def test_the_loop_goes_on_and_everything_is_stored_afterwards(site, kind):
    training = site.start()
    training.commit()
    with site.front.outage(kind):
        training.save(6)
        training.describe()
        training.save()
        training.wait_until_on_disk()
        assert site.committed_steps() == [1]
        assert [stat.S_IMODE(folder.stat().st_mode) for folder in site.backlog()] == [0o700]
    training.end()
    assert site.committed_steps() == curve(site) == [*range(1, 9)]
    assert site.backlog() == [] and site.state.metadata == {"step": 7}


def test_all_ranks_replace_the_saves_that_retention_would_delete(site):
    keep = {"latest": 1, "best": 1, "metric": "error", "every": 5}
    training = site.start(TWO_MACHINES, KEEP=json.dumps(keep))
    training.commit()
    with site.front.outage("resets"):
        training.save()
        wait_until_noticed()
        training.save(6)
        # Step 2 is being uploaded, 3 is the best, and 5 is a multiple.
        wait_until(lambda: site.local_steps() == [2, 3, 5, 8], describe=lambda: str(site.local_steps()))
        wait_until(lambda: len(site.backlog("/*/rank-1.json")) == 4)
    training.end()
    assert site.committed_steps() == [3, 5, 8] and curve(site) == [*range(1, 9)]
    assert site.backlog() == []


def test_unhealthy_saves_do_not_replace_the_newest_healthy_one(site):
    training = site.start(KEEP=json.dumps({"latest": 1}), NAN_FROM=5)
    training.commit()
    with site.front.outage():
        training.save()
        wait_until_noticed()
        training.save(5)
        wait_until(lambda: site.local_steps() == [2, 4, 7], describe=lambda: str(site.local_steps()))
    training.end()
    assert site.committed_steps() == [4, 7]


def killed_in_an_outage(site, disks=("disk-a",)):
    """Step 1 is committed, and steps 2 to 4 wait on the disks."""
    training = site.start(disks)
    training.commit()
    with site.front.outage():
        training.save(2)
        training.describe()
        training.save()
        training.kill()


@pytest.mark.parametrize("disks", [("disk-a",), TWO_MACHINES])
def test_a_restart_on_the_same_machines_continues_from_the_local_saves(site, disks):
    killed_in_an_outage(site, disks)
    training = site.start(disks[::-1])
    assert training.first_step == 4 and site.state.metadata == {"step": 3}
    training.save()
    training.end()
    assert site.committed_steps() == curve(site) == tensorboard_curve(site) == [1, 2, 3, 4, 5]
    assert [commit.validation["error"] for commit in site.state.checkpoints.values()] == [2, 1, 0, 1, 2]
    assert site.backlog() == [] and not site.state.intents


def test_a_damaged_local_save_gives_way_to_the_one_before(site):
    killed_in_an_outage(site)
    [newest] = [it for it in site.backlog("/*/save.json") if '"steps_completed":4' in it.read_text()]
    values = newest.with_name("rank-0.json")
    values.write_text(values.read_text().replace("xxx", "xyx", 1))
    training = site.start()
    assert training.first_step == 3 and "step 4 is not used" in training.output
    training.end()
    assert curve(site) == [1, 2, 3]


@pytest.mark.parametrize("loss", ["disk-b", "disk-a/*/objects"])
def test_a_local_save_is_not_used_without_all_its_files_and_metrics(site, loss):
    killed_in_an_outage(site, TWO_MACHINES)
    for folder in site.folder.glob(loss):
        shutil.rmtree(folder)
    training = site.start(TWO_MACHINES)
    assert training.first_step == 1
    training.save()
    training.end()
    assert site.committed_steps() == curve(site) == [1, 2] and site.backlog() == []


def test_a_local_save_is_not_used_once_the_run_has_gone_on_elsewhere(site):
    killed_in_an_outage(site)
    elsewhere = site.start(["disk-b"])
    elsewhere.commit()
    elsewhere.kill_at_once()
    training = site.start()
    assert training.first_step == 2
    training.save()
    training.end()
    assert site.committed_steps() == curve(site) == [1, 2, 3]
    assert not [*site.folder.glob("disk-a/det-lite-backlog-*")]


def test_a_local_save_does_not_undo_a_rewind(site):
    killed_in_an_outage(site)
    run_script(site.folder, "-m", "determined_lite", "rewind", "job@1", "--yes", "--storage", site.storage)
    assert site.start().first_step == 1


def test_an_attempt_that_was_replaced_meanwhile_commits_nothing(site, monkeypatch):
    training = site.start()
    training.commit()
    monkeypatch.setenv("DET_LITE_STAGING", str(site.folder / "disk-a"))
    with site.front.outage():
        training.save(2)
        training.wait_until_on_disk()
        with core.init(checkpoint_storage=site.storage, run="job", resume="take_over") as ctx:
            assert ctx.checkpoint.resume({"steps": [], "ballast": {}}) == 1
    training.tell("end")
    assert training.ranks[0].wait() == 1 and "Superseded" in training.output
    assert site.committed_steps() == [1] and site.local_steps() == []


def test_without_room_on_the_disk_a_save_goes_straight_to_the_bucket(site):
    training = site.start(DET_LITE_BACKLOG_GB=5e-5)
    training.commit()
    with site.front.outage():
        training.save()
        training.wait_until_on_disk()
        for _ in range(20):
            training.tell("save")
        wait_until_noticed()
        assert "saved 22." not in training.output and len(site.local_steps()) < 20
    training.end()
    assert site.committed_steps() == curve(site) == [*range(1, 23)]


def test_a_stop_waits_for_the_bucket_until_its_deadline(site):
    training = site.start(DET_LITE_DEADLINE=int(time.time()) + 14, DET_LITE_DEADLINE_MARGIN=0.1)
    training.commit()
    with site.front.outage():
        training.ranks[0].send(signal.SIGTERM)
        training.save()
        assert training.ranks[0].wait() == 1 and "The save is kept in" in training.output
    assert site.start().first_step == 2


@pytest.mark.parametrize(
    ("disks", "nan_from", "committed"), [(TWO_MACHINES, 6, [1, 2, 5]), (("disk-a",), 5, [1, 2, 4, 5])]
)
def test_near_the_deadline_the_newest_healthy_save_goes_first(site, disks, nan_from, committed):
    training = site.start(disks, DET_LITE_DEADLINE=int(time.time()), ASKS_FROM=5, NAN_FROM=nan_from)
    training.commit()
    released = threading.Event()
    site.front.rule = lambda request: released.wait(120) and request.forward()
    try:
        training.save(4)
        training.wait_for("stopping.")
        training.wait_until_on_disk()
        wait_until_noticed()
    finally:
        released.set()
    assert {rank.wait() for rank in training.ranks} == {75}, training.output
    assert site.committed_steps() == committed and curve(site) == [1, 2, 3, 4, 5]
    assert "in place of those of step 3" in training.output and site.backlog() == []


def test_a_store_path_that_is_killed_in_an_outage_keeps_its_files(site):
    training = site.start()
    training.tell("files")
    training.wait_for("written.")
    with site.front.outage():
        training.tell("leave the block")
        training.wait_for("files are kept in")
        training.ranks[0].send(signal.SIGKILL)
        training.ranks[0].wait()
    training = site.start()
    training.tell("files\nleave the block")  # Its staging folder is made after a sweep.
    training.end()
    assert [path.read_text() for path in site.folder.glob("disk-a/*/weights")] == ["weeks of work"]


def test_a_stop_outlasts_an_outage_and_a_second_ctrl_c_ends_the_wait(site):
    training = site.start()
    training.commit()
    with site.front.outage():
        training.ranks[0].send(signal.SIGINT)
        training.wait_for("Press Ctrl-C again")
        training.save()
        training.wait_for("stopping.")
        wait_until_noticed()
        assert training.ranks[0].process.poll() is None
        training.ranks[0].send(signal.SIGINT)
        assert training.ranks[0].wait() != 0
    assert site.start().first_step == 2


def test_a_supervised_job_shows_its_backlog_and_keeps_its_output(site):
    training = site.start(command=["-m", "determined_lite", "run", "--", "python"])
    training.commit()
    with site.front.outage():
        training.save(2)
        training.wait_for("2 save(s)")
        wait_until(lambda: site.backlog("output-0/objects/*"))
    training.end()
    assert b"saved 3." in b"".join(OutputReader(open_store(site.storage), "job", 1).read())
    assert site.backlog() == []


@pytest.mark.parametrize("disk_gb", [1, 0])
def test_metrics_that_fail_around_a_commit_leave_no_hole(site, disk_gb):
    site.front.rule = lambda it: refusal(400, "InvalidRequest") if "/metrics/" in it.path else it.forward()
    training = site.start(DET_LITE_BACKLOG_GB=disk_gb)
    training.commit()
    training.commit()
    training.kill_at_once()
    site.front.rule = lambda it: it.forward()
    training = site.start(["disk-b"])
    training.save()
    training.end()
    assert curve(site) == [1, 2, 3] and not site.state.about["unstored_metrics"]


@pytest.mark.parametrize("commits", [0, 2])
def test_events_that_a_killed_attempt_never_stored_leave_no_hole(site, commits):
    killed_in_an_outage(site)
    site.front.rule = lambda it: refusal(400, "InvalidRequest") if "tfevents" in it.path else it.forward()
    training = site.start()
    for _ in range(commits):
        training.commit()
    training.kill_at_once()
    site.front.rule = lambda it: it.forward()
    training = site.start(["disk-b"])
    training.save()
    training.end()
    assert tensorboard_curve(site) == [*range(1, 6 + commits)] and not site.state.about["unstored_events"]
