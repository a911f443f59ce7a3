"""The faults. Each takes the harness and a random generator of its own."""

import signal
import time

from tests.chaos import starts


def _signal_any(harness, draw, signum):
    processes = harness.job.processes()
    collectors = harness.collector.processes() if harness.collector else []
    choices = [[process] for process in processes + collectors] + [processes]
    index = int(draw.random() * len(choices))
    harness.note(f"{signum.name} to choice {index} of {[[each.pid for each in c] for c in choices]}")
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


KINDS = {
    fault.__name__: fault
    for fault in (sigkill, sigterm, freeze, gc, storage_errors, dropped_replies, full_disk, flipped_byte)
}


def shuffled_rounds(names, count, draw):
    """Use every kind once per round, so that even a short run includes them all."""
    chosen = []
    while len(chosen) < count:
        chosen += draw.sample(names, len(names))
    return chosen[:count]
