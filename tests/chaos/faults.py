"""The faults. Each takes the arena and a random generator of its own."""

import signal
import time

from tests.chaos import starts


def _signal_any(arena, draw, signum):
    processes = arena.job.processes()
    collectors = arena.collector.processes() if arena.collector else []
    choices = [[process] for process in processes + collectors] + [processes]
    index = int(draw.random() * len(choices))
    arena.tell(f"{signum.name} to choice {index} of {[[each.pid for each in c] for c in choices]}")
    starts.send(choices[index], signum)


def sigkill(arena, draw):
    """To a rank, the supervisor, its guardian, torchrun, `gc`, or all of the job's at once."""
    _signal_any(arena, draw, signal.SIGKILL)


def sigterm(arena, draw):
    _signal_any(arena, draw, signal.SIGTERM)
    if draw.random() < 0.3:  # The scheduler's patience ends during the last save.
        time.sleep(draw.uniform(0, 0.15))
        arena.kill_job()


def freeze(arena, draw):
    """The job stands still, a successor takes the run, and the old attempt wakes and has to leave."""
    arena.run_to_next_save()
    time.sleep(draw.uniform(0, 0.1))
    with arena.frozen() as old:
        if draw.random() < 0.3:
            arena.start_gc()
        attempts = len(arena.state.attempts)
        arena.start_job()
        arena.run_until(lambda: len(arena.state.attempts) > attempts, "a successor")
        if draw.random() < 0.5:
            arena.run_to_next_save()
    arena.see_out(old)


def gc(arena, draw):
    """It goes on beside the job and the next faults."""
    arena.start_gc()
    time.sleep(draw.uniform(0, 0.3))


def _lasting(arena, draw, condition):
    with condition:
        arena.run_for(draw.uniform(0.1, 1.2))
        if draw.random() < 0.25:  # with no chance to make up for what failed
            arena.kill_job()


def storage_errors(arena, draw):
    _lasting(arena, draw, arena.place.failing(draw))


def dropped_replies(arena, draw):
    _lasting(arena, draw, arena.place.dropping(draw))


def full_disk(arena, draw):
    _lasting(arena, draw, arena.place.full(draw))


def flipped_byte(arena, draw):
    """In the newest checkpoint, while an older good one exists. Mostly the job must then resume."""
    while True:
        with arena.frozen():
            saves = [commit.uuid for commit in arena.saves()[:2]]
            if len(saves) == 2 and arena.flipped.isdisjoint(saves):
                key = draw.choice(arena.place.keys(saves[0]))
                content = bytearray(arena.place.read(key))
                content[int(draw.random() * len(content))] ^= 1 << draw.randrange(8)
                arena.place.overwrite(key, bytes(content))
                arena.flipped.add(saves[0])
                arena.tell(f"flipped a byte of {key}")
                if draw.random() < 0.6:
                    arena.kill_job()
                return
        arena.run_to_next_save()


KINDS = {
    fault.__name__: fault
    for fault in (sigkill, sigterm, freeze, gc, storage_errors, dropped_replies, full_disk, flipped_byte)
}


def deal(names, count, draw):
    """Shuffled decks, so that a short run meets every kind too."""
    dealt = []
    while len(dealt) < count:
        dealt += draw.sample(names, len(names))
    return dealt[:count]
