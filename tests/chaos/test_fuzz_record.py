"""Damages one document of the record, then runs every reader, a new attempt and `gc`."""

import collections
import contextlib
import io
import re
import shutil
import traceback

import pytest

from determined_lite import core, errors, open_run
from determined_lite._internal.maintenance import gc, gc_plan
from determined_lite._internal.maintenance.gc_rules import GcOptions
from determined_lite._internal.query import overview
from determined_lite._internal.record.run_log import RunLog
from determined_lite._internal.storage.locate import open_store
from determined_lite.cli._query import show
from tests.chaos import fuzzing
from tests.chaos.sample import HPARAMS, LAST_SAVE, NEIGHBOUR, RUN, state_at

_HOME = f".det-lite/runs/{RUN}"
_DOCUMENTS = {
    "log": f"{_HOME}/log/*.json",
    "snapshot": f"{_HOME}/snapshot.json",
    "manifest": ".det-lite/manifests/*.json",
    "metrics": f"{_HOME}/attempts/*/metrics/*.json",
    "heartbeat": f"{_HOME}/attempts/2/heartbeat.json",
    "provenance": f"{_HOME}/attempts/2/provenance.json",
}
_STATES = {"running", "completed", "preempted", "cancelled", "failed", "lost"}
_REFUSED = "refused"


class Bench:
    """A fresh copy of the sample for each case, among files that nothing may touch."""

    def __init__(self, sample, folder, kind):
        self._sample, self._folder, self._kind = sample, folder, kind
        self.storage = folder / "deep" / "storage"
        [self.foreign] = (each.uuid for each in open_run(NEIGHBOUR, sample).checkpoints())
        self._problems = []
        self._is_changed = True
        self._damaged = None

    def reset(self):
        if not self._is_changed:
            self._damaged.write_bytes((self._sample / self._damaged.relative_to(self.storage)).read_bytes())
            return
        shutil.rmtree(self._folder)
        shutil.copytree(self._sample, self.storage, copy_function=shutil.copyfile)
        for path in (self._folder / "outside", self.storage.parent / "outside", self.storage / "x"):
            path.mkdir()
            (path / "precious").write_text("not ours")
        if self._kind == "log":
            (self.storage / _DOCUMENTS["snapshot"]).unlink()  # It would hide the early entries.
        self._others = self._not_the_runs()

    def _not_the_runs(self):
        own = rf"deep/storage/(\.det-lite/(manifests/)?|{_HOME}/|local/tensorboard/experiment/{RUN}/)?"
        own = re.compile(own + r"([0-9a-f-]{36}|probe\.json|(?<=job/))")
        is_foreign = re.compile(rf"deep/storage/(\.det-lite/manifests/)?{self.foreign}").match
        found = fuzzing.contents(self._folder).items()
        return {path: content for path, content in found if not own.match(path) or is_foreign(path)}

    def pick(self, draw):
        """Each type of entry and each stage of manifest is as likely as the others."""
        groups = collections.defaultdict(list)
        for path in sorted(self.storage.glob(_DOCUMENTS[self._kind])):
            if self.foreign not in path.name:
                body = fuzzing.body_of(path)
                order = body.get("metadata", {}).get("steps_completed", 0)
                groups[body.get("type") or body.get("stage") or ""].append((order, path))
        self._damaged = draw.choice(sorted(groups[draw.choice(sorted(groups))])[-3:])[1]
        return self._damaged

    def use(self, change):
        """Return the result of each use. Stop early if the run cannot even be opened."""
        outcomes = {}
        self._is_changed = False
        for use in (opened, summary, curves, files, shown, resumed, collected, removed):
            try:
                outcomes[use] = use(self.storage)
            except errors.Error:
                outcomes[use] = _REFUSED
            except Exception as error:
                place = traceback.extract_tb(error.__traceback__)[-1]
                self.add_problem(change, f"{use.__name__}: {error!r} at {place.filename}:{place.lineno}")
            if outcomes.get(opened) == _REFUSED:
                return outcomes
        self._is_changed = True
        if harmed := set(self._not_the_runs().items()) ^ set(self._others.items()):
            self.add_problem(change, f"it reached {sorted(path for path, _ in harmed)}")
        return outcomes

    def add_problem(self, change, problem):
        self._problems.append(f"{self._damaged and self._damaged.name} {change}: {problem}")

    def check(self):
        assert not self._problems, "\n".join(self._problems)


def opened(storage):
    open_run(RUN, storage)


def summary(storage):
    run = open_run(RUN, storage)
    assert {attempt.state for attempt in run.attempts} <= _STATES
    assert isinstance(run.status, str | None) and isinstance(run.progress, float | int | None)
    assert isinstance(run.metadata, dict) and isinstance(run.hparams, dict)
    assert all(isinstance(each.steps_completed, int | None) and each.size >= 0 for each in run.checkpoints())
    return run.state, run.hparams, run.metadata, run.attempts, [each.uuid for each in run.checkpoints()]


def curves(storage):
    rows = [row for group in ("training", "validation") for row in open_run(RUN, storage).metrics(group)]
    assert all(type(row["steps_completed"]) is int and row["steps_completed"] >= 0 for row in rows)
    return rows


def files(storage):
    target = storage / _HOME / "downloads"
    checkpoints = open_run(RUN, storage).checkpoints()[-3:]
    assert all(isinstance(each.metadata, dict) for each in checkpoints)
    return [(each.metadata, fuzzing.contents(each.download(target / each.uuid))) for each in checkpoints]


def shown(storage):
    overview.overviews(open_store(storage))
    with contextlib.redirect_stdout(io.StringIO()):
        show.show(RUN, str(storage))
        show.show(RUN, str(storage), as_json=True)


def resumed(storage):
    # A damaged holder may seem to be on another machine, and would rightly be watched for a lease.
    options = {"run": RUN, "hparams": HPARAMS, "resume": "take_over", "keep": core.Keep(1, 1, "loss")}
    with core.init(checkpoint_storage=storage, **options) as ctx:
        state = state_at(0)
        step = ctx.checkpoint.resume(state)
        assert step >= LAST_SAVE - 1 and repr(state) == repr(state_at(step))
        ctx.train.report_training_metrics(step + 1, {"loss": 0.0})
        ctx.checkpoint.save(state_at(step + 1), step + 1)
    return step


def collected(storage):
    gc.carry_out(gc_plan.make_plan(open_store(storage), None, GcOptions(core.Keep(1))))


def removed(storage):
    if RunLog(store := open_store(storage), RUN).state.completed:
        gc.carry_out(gc_plan.make_plan(store, [RUN], GcOptions(remove=True, ignore_pins=True)))


@pytest.mark.parametrize("kind", _DOCUMENTS)
@pytest.mark.slow
@pytest.mark.slow
def test_garbled_bytes_give_our_error_or_the_right_answer(sample_storage, scratch, kind, caplog):
    bench, draw = Bench(sample_storage, scratch, kind), fuzzing.generator(kind)
    bench.reset()
    sound = bench.use("with no damage")
    assert _REFUSED not in sound.values() and sound[resumed] == LAST_SAVE
    for case in fuzzing.cases(40 if kind == "log" else 3):
        bench.reset()
        path = bench.pick(draw)
        path.write_bytes(fuzzing.garbled(path.read_bytes(), draw))
        for use, outcome in bench.use(f"in case {case}").items():
            allowed = [sound[use]]
            if kind in ("log", "manifest", "metrics"):  # Damage to the other kinds must cause no error.
                allowed.append(_REFUSED)
            if kind == "manifest" and use is resumed:
                allowed.append(LAST_SAVE - 1)
            if kind == "metrics" and use is curves and "are missing" in caplog.text:
                allowed.append([row for row in sound[use] if row in outcome])
            if outcome not in allowed:
                bench.add_problem(f"in case {case}", f"{use.__name__} gave {outcome}")
    bench.check()


@pytest.mark.parametrize("kind", _DOCUMENTS)
@pytest.mark.slow
def test_wrong_content_under_a_right_checksum_gives_our_error_or_a_sound_answer(
    sample_storage, scratch, kind
):
    bench, draw = Bench(sample_storage, scratch, kind), fuzzing.generator(kind)
    for _ in fuzzing.cases({"log": 100, "snapshot": 12}.get(kind, 6)):
        bench.reset()
        path = bench.pick(draw)
        body, change = fuzzing.reshaped(fuzzing.body_of(path), draw, [bench.foreign, "local", NEIGHBOUR])
        fuzzing.write_document(path, body)
        bench.use(change)
    bench.check()
