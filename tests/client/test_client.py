import enum
import importlib
import inspect
import itertools
import json
import pathlib
import sys

import pytest

import determined_lite
from determined_lite import core, errors, open_run
from determined_lite._internal.record import ids
from determined_lite.common.api.errors import NotFoundException
from determined_lite.experimental import Determined, client
from tests.cli.support import COMMAND, as_json, det_lite, supervised
from tests.course.support import train
from tests.master.test_migration_guide import MISSING, accepts_every_call, member, parameters, public_names
from tests.support.processes import run_script, write_script
from tests.support.training import files_under, make_run, save

TRIAL = """
    import json
    import determined_lite as det
    from determined_lite.experimental import client, core_v2

    early = det.get_cluster_info().trial
    core_v2.init(config=core_v2.Config(external_trial_id="ignored", hparams={"x": 100}))
    own = core_v2.info.trial
    assert (early.trial_id, early.experiment_id) == (own.trial_id, own.experiment_id)
    assert client.get_trial(own.trial_id).hparams == own.hparams
    assert client.get_experiment(own.experiment_id).state is client.ExperimentState.RUNNING
    for step in (1, 2):
        core_v2.train.report_validation_metrics(step, {"score": own.hparams["x"] * step})
        with core_v2.checkpoint.store_path({"steps_completed": step}) as (path, uuid):
            (path / "ids").write_text(json.dumps([own.trial_id, own.experiment_id]))
        if (own.hparams["x"], step) == (1, 1):
            det.open_run(core_v2.info.run_name, "runs").checkpoint().register("worst")
    core_v2.close()
"""


def steps(checkpoints):
    return [it.metadata["steps_completed"] for it in checkpoints]


@pytest.mark.slow
def test_searches_are_read_by_the_ids_that_their_trials_saw(tmp_path):
    write_script(tmp_path / "trial.py", TRIAL)
    for name, values in (("a search", [1, 3, 2]), ("other", [5])):
        config = {
            "name": name,
            "labels": [f"{len(values)} trials"],
            "entrypoint": [sys.executable, "trial.py"],
            "hyperparameters": {"x": {"type": "categorical", "vals": values}},
            "searcher": {"name": "grid", "metric": "score", "smaller_is_better": False},
        }
        (tmp_path / "search.json").write_text(json.dumps(config))
        run_script(tmp_path, "run", "search.json", "--storage", "runs", command=COMMAND)
    reader = Determined(checkpoint_storage=tmp_path / "runs")
    search, other = reader.list_experiments()
    assert (search.name, search.wait(), search.progress) == ("a search", client.ExperimentState.COMPLETED, 1)
    assert [it.config["name"] for it in reader.list_experiments(labels=["1 trials"])] == ["other"]
    assert as_json("show", "a search", "--storage", tmp_path / "runs")["experiment_id"] == search.id
    assert reader.get_experiment(search.id).config == reader.get_experiment("a search").config

    trials = search.list_trials(client.TrialSortBy.BEST_VALIDATION_METRIC)
    assert [it.hparams["x"] for it in trials] == [3, 2, 1]
    for trial in [*trials, other.await_first_trial()]:
        folder = reader.get_trial(trial.id).top_checkpoint().download(tmp_path / "best")
        assert json.loads(pathlib.Path(folder, "ids").read_text()) == [trial.id, trial.get_experiment().id]
    best = [it.training for it in search.top_n_checkpoints(2)]
    assert [it.validation_metrics["avgMetrics"]["score"] for it in best] == [6, 4]
    assert best[0].trial_id == trials[0].id and best[0].experiment_config["searcher"]["name"] == "grid"
    # The search's clean-up spares a registered checkpoint.
    assert [steps(it.list_checkpoints()) for it in trials] == [[2], [2], [2, 1]]
    assert search.list_checkpoints()[-1].uuid == reader.get_checkpoint("worst:1").uuid


def test_an_id_outlasts_a_display_name_and_a_copy_and_is_refused_if_two_runs_share_it(storage, tmp_path):
    seen = {}
    for name in (f"run-{number}" for number in itertools.count()):
        if (first := seen.setdefault(ids.id_of(name), name)) != name:
            break
    with core.init(run=first) as ctx:
        trial_id = ctx.info.trial.trial_id
    open_run(first).annotate(display_name="A title")
    det_lite("copy", first, tmp_path / "copy")
    assert Determined(checkpoint_storage=tmp_path / "copy").get_trial(trial_id).name == first
    with core.init(run=name):
        pass
    for get in (client.get_trial, client.get_experiment):
        assert get(name).id == trial_id
        with pytest.raises(ValueError, match=r"share the id .* Give the name"):
            get(trial_id)


def test_a_single_run_is_an_experiment_with_one_trial(storage):
    train(storage, "job", 8)
    det_lite("rewind", "job@6", "--yes")
    train(storage, "job", 7)
    open_run("job").annotate(add_tags=["baseline"])
    open_run("job").checkpoint(2).report_metrics({"bleu": 30})
    shown = as_json("show", "job")
    trial, experiment = (
        client.get_trial(shown["trial_id"]),
        client.get_experiment(str(shown["experiment_id"])),
    )
    assert f"trial {trial.id}, experiment {experiment.id}" in det_lite("show", "job").stdout
    assert (trial.name, trial.hparams, trial.state) == ("job", {"rate": 1.0}, client.TrialState.COMPLETED)
    assert [it.id for it in experiment.list_trials()] == [trial.id]
    assert [it.id for it in client.list_experiments(labels=["baseline"], name="JO")] == [experiment.id]
    assert client.list_experiments(states=[client.ExperimentState.ERROR]) == []

    rows = list(client.iter_trials_metrics([trial.id], "training"))
    assert [(it.steps_completed, it.trial_run_id) for it in rows] == [(n, 1 + n // 7) for n in range(1, 8)]
    assert next(iter(trial.iter_metrics("validation"))).metrics == {"loss": 2, "accuracy": 2, "bleu": 30}
    loss = trial.summary_metrics["validation_metrics"]["loss"]
    assert (loss["min"], loss["max"], loss["last"], loss["count"]) == (0, 2, 2, 3)

    assert steps(trial.list_checkpoints()) == [4, 6, 2]
    assert steps(trial.list_checkpoints("bleu", client.OrderBy.DESC, 1)) == [2]
    assert steps(trial.list_checkpoints(client.CheckpointSortBy.BATCH_NUMBER, client.OrderBy.ASC)) == [
        2,
        4,
        6,
    ]
    chosen = [experiment.top_checkpoint(), trial.top_checkpoint("accuracy"), trial.select_checkpoint(True)]
    assert steps(chosen) == [4, 6, 6]
    with pytest.raises(ValueError, match="'accuracy'"):
        trial.top_checkpoint("acuracy", False)


def test_no_best_checkpoint_is_guessed(storage):
    with core.init(run="job") as ctx:
        ctx.train.report_validation_metrics(1, {"this": 1, "that": 2})
        save(ctx, 1)
    with pytest.raises(ValueError, match="Give sort_by"):
        client.get_trial("job").top_checkpoint()
    with pytest.raises(ValueError, match="Give smaller_is_better"):
        client.get_trial("job").top_checkpoint("this")


def test_a_download_is_whole_and_verified_whatever_the_folder_held(storage, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    first, second = map(client.get_checkpoint, make_run(storage, [1, 2]))
    assert first.download() == f"checkpoints/{first.uuid}"
    folder, stored = tmp_path / first.download(), pathlib.Path(storage, second.uuid)
    second.download(folder)
    assert files_under(folder) == files_under(stored) and second.resources["step"] == "1"
    (stored / "step").write_text("9")
    assert (pathlib.Path(second.download(folder)) / "step").read_text() == "2"
    with pytest.raises(errors.CheckpointCorrupt):
        second.download("elsewhere")

    first.remove_files(["step"])
    assert first.state is client.CheckpointState.PARTIALLY_DELETED and "step" not in first.resources
    first.delete()
    with pytest.raises(NotFoundException, match="deleted"):
        first.download("gone")


def test_an_evaluation_is_found_from_the_version_that_it_used(storage):
    version = client.create_model("lm").register_version(make_run(storage, [1])[0])
    with core.init(run="evaluation") as ctx:
        ctx.experimental.report_task_using_model_version(version)
        ctx.train.report_metrics("inference", 1, {"accuracy": 0.9})
    assert [(it.group, it.metrics) for it in version.get_metrics()] == [("inference", {"accuracy": 0.9})]


@pytest.mark.slow
def test_a_live_job_is_followed_and_cancelled(storage, tmp_path):
    with supervised(tmp_path, "--hold", 3) as job:
        job.wait_for("holding")
        experiment, trial = client.get_experiment("job"), client.get_trial("job")
        assert experiment.state is client.ExperimentState.RUNNING
        experiment.cancel()
        assert "holding\n" in list(trial.iter_logs(follow=True))
        assert experiment.wait(0.05) is client.ExperimentState.CANCELED
        job.wait()
    lines = list(trial.logs())
    assert list(trial.logs(head=1)) == lines[:1] and list(trial.logs(True, tail=2)) == lines[-2:]
    assert list(trial.logs(search_text="begins")) == ["attempt 1 begins after 0\n"]


def test_waiting_ends_for_a_job_that_nobody_restarts(storage, monkeypatch):
    with pytest.raises(ZeroDivisionError), core.init(run="job"):
        raise ZeroDivisionError
    monkeypatch.setenv("DET_LITE_LEASE_SECONDS", "0.05")
    assert client.get_experiment("job").wait(0.01) is client.ExperimentState.ERROR


def test_what_is_missing_or_needs_a_master_says_so(storage, tmp_path):
    make_run(tmp_path, [1])
    for find in (client.get_trial, client.get_experiment, client.get_model):
        for unknown in (7, "job"):
            with pytest.raises(NotFoundException, match=storage):
                find(unknown)
    with pytest.raises(
        errors.Error, match=r"create_experiment\(\) needs a Determined master: .*det-lite run"
    ):
        client.create_experiment({}, ".")
    client.login(checkpoint_storage=tmp_path)
    try:
        with pytest.raises(errors.Error, match="filter needs a Determined master"):
            client.get_trial("job").logs(rank_ids=[0])
    finally:
        client.logout()


def test_a_checkpoints_code_is_imported_beside_the_present_code(tmp_path, monkeypatch):
    for folder, age in ((tmp_path, "new"), (tmp_path / "code", "old")):
        (folder / "my_layers").mkdir(parents=True)
        (folder / "my_layers/dense.py").write_text(f"AGE = {age!r}")
        (folder / "my_model.py").write_text("from my_layers.dense import AGE")
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    path, new = list(sys.path), __import__("my_model")
    with determined_lite.import_from_path("code"):
        old = __import__("my_model")
        with pytest.raises(RuntimeError, match="nested"), determined_lite.import_from_path("code"):
            pass
    assert (old.AGE, sys.path) == ("old", path) and not list(tmp_path.glob("code/**/__pycache__"))
    assert sys.modules.pop("my_model") is new and sys.modules.pop("my_layers.dense").AGE == "new"
    del sys.modules["my_layers"]


def fits(theirs, ours):
    if isinstance(theirs, enum.EnumMeta):
        return ours is not MISSING and theirs.__members__.keys() <= ours.__members__.keys()
    if not inspect.isroutine(theirs) or ours is MISSING:
        return ours is not MISSING
    return accepts_every_call(parameters(theirs), [it for it in parameters(ours) if it[0] != "options"])


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_the_names_and_signatures_are_determineds(storage):
    [uuid] = make_run(storage, [1])
    objects = [client.get_trial("job"), client.get_experiment("job"), client.get_checkpoint(uuid)]
    known = {name: it for it in objects for name in dir(it)}  # Some of their properties are attributes here.
    differences = set()
    for path in ("experimental", "experimental.client", "experimental.core_v2"):
        theirs, ours = (importlib.import_module(f"{it}.{path}") for it in ("determined", "determined_lite"))
        for name, value in public_names(theirs):
            kind = getattr(ours, name, MISSING)
            if not (inspect.ismodule(value) or fits(value, kind)):
                differences.add(name)
            elif inspect.isclass(value) and not issubclass(value, enum.Enum):
                for it in (it for it in dir(value) if not it.startswith("_")):
                    is_attribute = isinstance(getattr(value, it), property) and it in known
                    if not (is_attribute or fits(getattr(value, it), member(kind, it))):
                        differences.add(f"{name}.{it}")
    of_a_master = {"Oauth2ScimClient", "Project", "ResourcePool", "User", "Workspace"}
    # C is a TypeVar, and the empty filters of get_models are None here.
    assert differences == of_a_master | {"test_one_batch", "C", "get_models"}
