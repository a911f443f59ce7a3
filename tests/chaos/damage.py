"""Faults that damage the run's record. The job is down meanwhile, and so is `gc`."""

import fnmatch
import json
import signal
import time

from tests.chaos import job, starts
from tests.record.test_repair import DAMAGE

HOME = f".det-lite/runs/{job.RUN}"


def _take_down(harness):
    harness.run_to_next_save()
    harness.kill_job()
    harness.wait_for_exit(harness.job)
    if harness.collector:
        harness.wait_for_exit(harness.collector)
    harness.remember_entries()


def _harm(harness, key, draw, kinds=DAMAGE):
    kind = draw.choice([*kinds])
    content = DAMAGE[kind](harness.place.read(key), draw)
    harness.place.delete(key) if content is None else harness.place.overwrite(key, content)
    harness.note(f"{key} is now {kind}")


def _body(harness, key):
    """None unless the file is intact."""
    try:
        return json.loads(harness.place.read(key))["body"]
    except (ValueError, FileNotFoundError):
        return None


def _twins(number):
    return [f"{HOME}/{folder}/{number:010d}.json" for folder in ("log", "log-copy")]


def _one_of_two(harness, draw):
    """An entry or its copy. A start reads mostly the newest entries, so those are likelier."""
    twins = _twins(draw.choice(range(harness.log.length)[-draw.choice([1, 4, 40, 10**6]) :]))
    return twins if all(_body(harness, key) for key in twins) else []


def _of_attempt(name):
    def keys(harness, draw):
        number = draw.choice(harness.state.attempts[-3:]).number
        return fnmatch.filter(harness.place.keys(f"{HOME}/attempts/{number}/"), f"*/{name}")

    return keys


_FILES = (
    _one_of_two,
    _one_of_two,
    lambda harness, draw: [f"{HOME}/snapshot.json"],
    lambda harness, draw: [f".det-lite/manifests/{harness.saves()[0].uuid}.json"],
    _of_attempt("heartbeat.json"),
    _of_attempt("provenance.json"),
    _of_attempt("metrics/[0-9]*.json"),
)


def damaged_file(harness, draw):
    """Damage one file. The job must go on with no repair, and lose only the rows that the file held."""
    _take_down(harness)
    while not (keys := [key for key in draw.choice(_FILES)(harness, draw) if _body(harness, key)]):
        pass
    key = draw.choice(keys)
    if "/metrics/" in key:
        harness.lost_rows |= {(group, step) for group, step, *_ in _body(harness, key)["rows"]}
    _harm(harness, key, draw)


def lost_entries(harness, draw):
    """Damage some entries together with their copies, and run `det-lite repair`. It may be killed once."""
    _take_down(harness)
    length = harness.log.length
    first = draw.choice(range(length)[-draw.choice([3, 40, 10**6]) :])
    keys = [key for number in range(first, length)[: draw.choice([1, 3, 30])] for key in _twins(number)]
    for key in keys + [f"{HOME}/snapshot.json"] * (draw.random() < 0.7):
        if _body(harness, key):
            # The log's end cannot go without a trace, since that is the same as an earlier crash.
            is_last = key == _twins(length - 1)[0]
            _harm(harness, key, draw, ["empty"] if is_last else DAMAGE)
    if draw.random() < 0.5:
        killed = harness.start_command("repair", job.RUN, "--yes")
        time.sleep(draw.uniform(0.1, 1))
        starts.send(killed.processes(), signal.SIGKILL)
        harness.wait_for_exit(killed)
    assert harness.wait_for_exit(harness.start_command("repair", job.RUN, "--yes")) == [0], "a repair failed"
    harness.open_log()
