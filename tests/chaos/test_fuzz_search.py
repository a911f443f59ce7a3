"""Damages one document of an experiment's log, then runs a worker, its trials, `stop` and `gc`."""

import shutil
import traceback

import pytest

from determined_lite import errors
from determined_lite._internal.launch.devices import Share
from determined_lite._internal.launch.trial_job import trial_job
from determined_lite._internal.search import management, names
from determined_lite._internal.search.experiment import Experiment
from determined_lite._internal.search.experiment_log import ExperimentLog
from determined_lite._internal.search.loading import load_experiment
from determined_lite._internal.search.trial import TrialLog, TrialSpec
from determined_lite._internal.search.worker_heartbeat import WorkerHeartbeat
from determined_lite._internal.storage.locate import open_store
from determined_lite.cli import _experiment
from tests.chaos import fuzzing
from tests.search.support import X_RANGE, worker, write_experiment

SEARCHER = {"name": "async_halving", "time_metric": "batches", "num_rungs": 2, "max_time": 4, "max_trials": 9}
SPACE = {**X_RANGE, "kind": {"type": "categorical", "vals": ["a", "b"]}}
ENTRY_TYPES = {"plan", "create", "claim", "release", "best", "rung", "warning", "end", "stop"}
REFUSED = "refused"


def trial_log(experiment, trial):
    job = trial_job(experiment, trial, Share("cpu", {}, []), {})
    return TrialLog(experiment.store, TrialSpec(**job.trial))


@pytest.fixture(scope="module")
def sample(tmp_path_factory):
    """An experiment's file, and the folder of its log, in which two trials are open."""
    folder = tmp_path_factory.mktemp("search")
    file = load_experiment(write_experiment(folder, SEARCHER, hyperparameters=SPACE))
    experiment = Experiment(file, open_store(folder / "store"))
    for outcome in ("completed", "invalid", "failed", "cancelled", "completed", "completed", None, None):
        trial = experiment.take(worker("first"))
        log = trial_log(experiment, trial)
        log.note_best(1 / trial.number)
        log.note_warning("metric", "a warning")
        log.enter_rungs(1, 1, trial.point[1], trial.point[1])
        if outcome:
            experiment.end(trial, outcome)
    experiment.release(trial)
    experiment.take(worker("second"))
    management.StoredExperiment(experiment.store, "exp").request_stop()
    return file, folder / "store" / names.prefix("exp")


def read(file, store):
    return ExperimentLog(store, "exp").state.to_snapshot()


def managed(file, store):
    return management.StoredExperiment(store, "exp").live_workers()


def worked_on(file, store):
    """Act as a worker until the open trials and one more have ended."""
    experiment = Experiment(file, store)
    holders = [trial.worker for trial in experiment.state.open.values() if trial.worker]
    for holder in holders:
        WorkerHeartbeat(store, "exp").is_alive(holder)
    for _ in range(3):
        if trial := experiment.take(worker("last"), gone={holder["id"] for holder in holders}):
            trial_log(experiment, trial).enter_rungs(4, 4, 0.5, 0.5)
            experiment.end(trial, "completed")
    result = _experiment._result(experiment)
    return _experiment._describe({**result, "storage": ""}, is_held=False)


def outcomes(file, storage, change=""):
    found = {}
    for use in (read, managed, worked_on):
        try:
            found[use] = use(file, open_store(storage))
        except (errors.RecordCorrupt, errors.NewerFormat) as error:
            assert names.prefix("exp") in str(error)
            return {**found, use: REFUSED}
        except errors.Error:  # as for a config that seems changed
            found[use] = REFUSED
        except Exception:
            pytest.fail(f"{change}: {use.__name__} met {traceback.format_exc()}")
    return found


def fresh_copy(sample, storage, kind, draw):
    """Returns a document of the copy. Each type of entry is as likely as the others."""
    home = storage / names.prefix("exp")
    shutil.rmtree(home, ignore_errors=True)
    shutil.copytree(sample[1], home, copy_function=shutil.copyfile)
    if kind == "snapshot":
        return home / "snapshot.json"
    (home / "snapshot.json").unlink()  # It would hide the entries.
    entry_type = draw.choice(sorted(ENTRY_TYPES))
    entries = sorted(home.glob("log/*.json"))
    return draw.choice([path for path in entries if f'"type":"{entry_type}"'.encode() in path.read_bytes()])


@pytest.mark.parametrize("kind", ["log", "snapshot"])
def test_garbled_bytes_give_our_error_or_the_right_answer(sample, scratch, kind):
    draw = fuzzing.generator(f"search {kind}")
    fresh_copy(sample, scratch, kind, draw)
    sound = outcomes(sample[0], scratch)
    assert REFUSED not in sound.values()
    for case in fuzzing.cases(20 if kind == "log" else 3):
        path = fresh_copy(sample, scratch, kind, draw)
        before = path.read_bytes()
        path.write_bytes(fuzzing.garbled(before, draw))
        (path.parent.with_name("log-copy") / path.name).unlink(missing_ok=True)
        is_spare = kind == "snapshot" or path.read_bytes().strip() == before.strip()
        assert outcomes(sample[0], scratch) == (sound if is_spare else {read: REFUSED}), case


@pytest.mark.parametrize("kind", ["log", "snapshot"])
def test_wrong_content_under_a_right_checksum_gives_our_error_or_an_answer(sample, scratch, kind):
    draw, refusals = fuzzing.generator(f"search {kind}"), 0
    for _ in fuzzing.cases(60 if kind == "log" else 20):
        path = fresh_copy(sample, scratch, kind, draw)
        body, change = fuzzing.reshaped(fuzzing.body_of(path), draw)
        fuzzing.write_document(path, body)
        refusals += REFUSED in outcomes(sample[0], scratch, f"{path.name} {change}").values()
        assert {path.name for path in scratch.iterdir()} == {".det-lite"}
    assert refusals or kind == "snapshot"  # A wrong snapshot is passed over.
