"""The faults. Each takes the harness and a random generator of its own."""

import itertools
import signal
import time

from determined_lite._internal.record.hangs import read_hangs
from tests.chaos import job, starts
from tests.chaos.damage import damaged_file, lost_entries


def _signal_any(harness, draw, signum):
    processes = harness.job.processes()
    collectors = harness.collector.processes() if harness.collector else []
    choices = [[process] for process in processes + collectors] + [processes]
    index = int(draw.random() * len(choices))
    harness.note(f"{signum.name} to choice {index} of {[[each.pid for each in c] for c in choices]}")
    harness.signalled = harness.job
    starts.send(choices[index], signum)


def sigkill(harness, draw):
    """Kill a rank, the supervisor, its guardian, torchrun, `gc`, or all of the job's processes."""
    _signal_any(harness, draw, signal.SIGKILL)


def sigterm(harness, draw):
    _signal_any(harness, draw, signal.SIGTERM)
    if draw.random() < 0.3:  # The scheduler's grace period ends during the last save.
        time.sleep(draw.uniform(0, 0.15))
        harness.kill_job()


def freeze(harness, draw):
    """Suspend the job and let a new attempt take the run. The old attempt must exit when it continues."""
    harness.run_to_next_save()
    time.sleep(draw.uniform(0, 0.1))
    with harness.frozen() as old:
        if draw.random() < 0.3:
            harness.start_gc()
        attempts = len(harness.state.attempts)
        harness.start_job()
        harness.run_until(lambda: len(harness.state.attempts) > attempts, "a successor")
        if draw.random() < 0.5:
            harness.run_to_next_save()
    harness.wait_for_exit(old)


def gc(harness, draw):
    """Start `gc`, and leave it running alongside the job and the next faults."""
    harness.start_gc()
    time.sleep(draw.uniform(0, 0.3))


def _lasting(harness, draw, condition):
    with condition:
        harness.run_for(draw.uniform(0.1, 1.2))
        if draw.random() < 0.25:  # Kill the job before it can retry what failed.
            harness.kill_job()


def storage_errors(harness, draw):
    _lasting(harness, draw, harness.place.failing(draw))


def dropped_replies(harness, draw):
    _lasting(harness, draw, harness.place.dropping(draw))


def full_disk(harness, draw):
    _lasting(harness, draw, harness.place.full(draw))


def outage(harness, draw):
    """Storage is away for longer than the lease and the retries last. A bucket's job must outlive that."""
    harness.run_to_next_save()
    if harness.job is harness.signalled:  # It might still end because of that signal.
        harness.kill_job()
        harness.run_until(lambda: harness.job is not harness.signalled, "a new start")
        harness.run_to_next_save()
    start = harness.job
    with harness.place.away(draw):
        time.sleep(draw.uniform(1, 2.5))
        assert not (harness.place.has_backlog and start.has_ended()), "an outage ended the job"
        if draw.random() < 0.4:  # The next attempt finds the saves that wait on the disk.
            harness.kill_job()


def hang(harness, draw):
    """One rank stands still. The supervisor must name it, and start the job again."""
    harness.run_to_next_save()
    rank, how = draw.randrange(2), draw.choice([*job.HANGS])
    start, number = harness.job, len(harness.state.attempts)
    harness.note(f"rank {rank} of attempt {number} {how}")
    (harness.folder / "hang").write_text(how)
    (harness.folder / "hang").rename(harness.folder / f"hang-{rank}")
    harness.run_until(lambda: len(harness.state.attempts) > number, "a restart")
    assert harness.job is start, "the supervisor gave up after a hang"
    hangs = read_hangs(harness.log.store, job.RUN, number)
    assert [each.behind for each in hangs] == [[rank]], hangs


def flipped_byte(harness, draw):
    """Damage the newest checkpoint while an older good one exists, and usually force a resume."""
    while True:
        with harness.frozen():
            saves = [commit.uuid for commit in harness.saves()[:2]]
            if len(saves) == 2 and harness.flipped.isdisjoint(saves):
                key = draw.choice(harness.place.keys(saves[0]))
                content = bytearray(harness.place.read(key))
                content[int(draw.random() * len(content))] ^= 1 << draw.randrange(8)
                harness.place.overwrite(key, bytes(content))
                harness.flipped.add(saves[0])
                harness.note(f"flipped a byte of {key}")
                if draw.random() < 0.6:
                    harness.kill_job()
                return
        harness.run_to_next_save()


_USUAL = (sigkill, sigterm, freeze, gc, storage_errors, dropped_replies, full_disk, flipped_byte)
KINDS = {fault.__name__: fault for fault in (*_USUAL, outage, damaged_file, lost_entries, hang)}
# These take long, so they come only once in so many rounds.
_EVERY = {"lost_entries": 4, "hang": 12}


def shuffled_rounds(names, count, draw):
    """The first round has every kind, so that even a short run includes them all."""
    chosen = []
    for number in itertools.count():
        due = [name for name in names if number % _EVERY.get(name, 1) == 0]
        chosen += draw.sample(due, len(due))
        if len(chosen) >= count:
            return chosen[:count]
