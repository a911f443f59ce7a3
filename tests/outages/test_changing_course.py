"""Saves that wait on the local disk, when the run is rewound or diverges."""

import math

import numpy
import pytest

from determined_lite import core, open_run
from tests.cli.support import det_lite
from tests.outages.test_outages import curve, killed_in_an_outage, wait_until_noticed
from tests.support.processes import wait_until

pytestmark = pytest.mark.slow


def test_a_rewind_sets_the_local_saves_aside_and_can_be_undone(site):
    killed_in_an_outage(site)
    det_lite("rewind", "job@1", "--yes", "--storage", site.storage)
    training = site.start()
    assert training.first_step == 1 and "now stored, and set aside" in training.output
    training.save()
    training.end()
    assert curve(site) == [1, 2] and site.backlog() == []

    det_lite("rewind", "job@4", "--yes", "--storage", site.storage)
    assert curve(site) == [commit.step for commit in site.state.current_checkpoints] == [1, 2, 3, 4]


def test_dead_weights_never_replace_the_last_healthy_save(site, monkeypatch):
    monkeypatch.setenv("DET_LITE_STAGING", str(site.folder / "disk-a"))
    with monkeypatch.context() as patch:
        patch.setenv("AWS_ENDPOINT_URL", site.front.url)
        with core.init(checkpoint_storage=site.storage, run="job", keep=core.Keep(latest=1)) as ctx:
            state = {"weights": numpy.ones(2)}
            ctx.checkpoint.resume(state)
            ctx.checkpoint.save(state, 1).wait()
            with site.front.outage("resets"):
                ctx.checkpoint.save(state, 2)
                wait_until_noticed()
                for step in range(3, 8):
                    state["weights"][:] = math.nan if step > 4 else step
                    ctx.checkpoint.save(state, step)
                wait_until(lambda: site.local_steps() == [2, 4, 7], describe=lambda: str(site.local_steps()))
    kept = open_run("job", site.storage).checkpoints()
    assert [(it.steps_completed, it.healthy) for it in kept] == [(4, True), (7, False)]
