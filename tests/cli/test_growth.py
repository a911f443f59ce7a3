"""The shortcuts that keep a long run's saves cheap give the plain way's results."""

import math
import random

import pytest

from determined_lite._internal.checkpoint.retention import Keep, RetentionTracker, expendable
from determined_lite._internal.record.log import codec
from determined_lite._internal.record.log.run_state import Commit
from determined_lite._internal.record.log.snapshot import SnapshotEncoder


def commit(step, chance):
    score = {"loss": chance.choice([chance.random(), math.nan])}
    return Commit(f"id-{step}", 1, step, step, step, chance.choice(["files", "state"]), 1, 0.0, score)


def test_a_paged_snapshot_is_the_plain_one():
    chance, encoder = random.Random(0), SnapshotEncoder()
    commits = []
    for length in range(40):
        commits += [commit(len(commits), chance) for _ in range(20)]
        index = chance.randrange(len(commits))
        commits[index : index + 1] = chance.choice([[], [commits[index]._replace(pins=("pin",))]])
        state = {"about": {"a": 1}, "checkpoints": commits, "empty": []}
        assert encoder.encode(length, state) == codec.encode({"length": length, "state": state})


@pytest.mark.parametrize("meddling", [False, True])
@pytest.mark.parametrize("keep", [Keep(), Keep(latest=1, every=3), Keep(best=2, metric="loss", every=4)])
def test_the_retainer_lets_go_of_what_the_policy_does_and_never_more(keep, meddling):
    chance, retainer, checkpoints = random.Random(1), RetentionTracker(keep), {}
    for step in range(1, 300):
        checkpoints[f"id-{step}"] = commit(step, chance)
        if meddling:
            other = checkpoints[chance.choice(list(checkpoints))]
            change = chance.choice([{"damaged": True}, {"validation": {"loss": -step}}, {"pins": ("pin",)}])
            checkpoints[other.uuid] = other._replace(**change)
            if chance.random() < 0.2:
                del checkpoints[other.uuid]
        going, plain = retainer.expendable(checkpoints), expendable(keep, list(checkpoints.values()))
        assert set(going) <= set(plain) if meddling else going == plain
        for uuid in going:
            del checkpoints[uuid]
    assert len(checkpoints) < 250
