"""A writer, stale writers and a deleter take turns on one run, which is checked against a simple model."""

import os
import pathlib
import shutil
import sys
import tempfile

import pytest
from hypothesis import HealthCheck, settings, strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from determined_lite import core, errors, open_run, storage
from determined_lite.exec.gc_checkpoints import delete_checkpoints


class Writer:
    def __init__(self, root, keep):
        self.ctx = core.init(checkpoint_storage=root, run="job", resume="take_over", keep=keep)
        self.block = None
        self.step, self.content = 0, None
        if self.ctx.info.latest_checkpoint:
            with self.ctx.checkpoint.restore_path(self.ctx.info.latest_checkpoint) as path:
                self.content = (path / "weights").read_bytes()
                self.step = self.ctx.checkpoint.get_metadata(path.name)["steps_completed"]

    def begin(self):
        self.step += 1
        self.ctx.train.report_training_metrics(self.step, {"by": self.ctx.info.attempt})
        block = self.ctx.checkpoint.store_path({"steps_completed": self.step})
        self.path, self.uuid = block.__enter__()
        self.block, self.content = block, os.urandom(8)

    def finish(self):
        block, self.block = self.block, None
        try:
            self.path.mkdir(exist_ok=True)
            (self.path / "weights").write_bytes(self.content)
        except FileNotFoundError:  # the successor swept the folder in between
            pass
        block.__exit__(None, None, None)


class Interleaving(RuleBasedStateMachine):
    @initialize(latest=st.sampled_from([None, 1, 2]))
    def start(self, latest):
        self.root = pathlib.Path(tempfile.mkdtemp())
        self.latest = latest
        self.live = Writer(self.root, core.Keep(latest))
        self.stale = []
        self.committed = []  # uuid, content, and the history up to it
        self.history = []

    @rule()
    def take_over(self):
        self.stale.append(self.live)
        self.live = Writer(self.root, core.Keep(self.latest))
        _, content, history = self.committed[-1] if self.committed else (None, None, [])
        assert self.live.content == content
        self.history = list(history)

    @rule(times=st.integers(1, 3))
    def go_on(self, times):
        for _ in range(times):
            if self.live.block is None:
                self.live.begin()
                self.history.append({"by": self.live.ctx.info.attempt, "steps_completed": self.live.step})
            else:
                self.live.finish()
                self.committed.append((self.live.uuid, self.live.content, list(self.history)))
                self.committed = self.committed[-(self.latest or sys.maxsize) :]
                assert open_run("job", self.root).metrics() == self.history

    @precondition(lambda self: self.stale)
    @rule(data=st.data())
    def a_stale_writer_saves(self, data):
        writer = data.draw(st.sampled_from(self.stale))
        # The stale writer finds either that it was replaced or that its folder was removed.
        with pytest.raises(errors.Superseded):
            writer.finish() if writer.block else writer.begin()

    @precondition(lambda self: self.committed)
    @rule(data=st.data(), by=st.sampled_from(["live", "stale", "gc"]))
    def delete(self, data, by):
        index = data.draw(st.integers(0, len(self.committed) - 1))
        uuid = self.committed[index][0]
        if by == "stale" and self.stale:
            with pytest.raises(errors.Superseded):
                self.stale[-1].ctx.checkpoint.delete(uuid)
            return
        if by == "gc":
            delete_checkpoints(storage.from_string(self.root), [uuid])
        else:
            self.live.ctx.checkpoint.delete(uuid)
        del self.committed[index]

    @invariant()
    def exactly_the_committed_checkpoints_are_listed_and_whole(self):
        listed = [checkpoint.uuid for checkpoint in open_run("job", self.root).checkpoints()]
        assert listed == [uuid for uuid, _, _ in self.committed]
        for uuid, content, _ in self.committed:
            assert (self.root / uuid / "weights").read_bytes() == content

    def teardown(self):
        if not hasattr(self, "live"):
            return
        for writer in self.stale:
            with pytest.raises(errors.Superseded):
                writer.finish() if writer.block else writer.begin()
            with pytest.raises(errors.Superseded):
                writer.ctx.close()
        if self.live.block:
            self.go_on(1)
        self.live.ctx.close()
        left = {path.name for path in self.root.iterdir()} - {".det-lite", "local"}
        assert left == {uuid for uuid, _, _ in self.committed}
        shutil.rmtree(self.root)


TestInterleaving = Interleaving.TestCase
TestInterleaving.settings = settings(
    max_examples=20,
    stateful_step_count=15,
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)
