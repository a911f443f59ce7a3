import concurrent.futures
import csv
import io
import math
import pathlib

import pytest

from determined_lite import core, errors, list_runs, open_experiment, open_run
from determined_lite._internal.record.history import HistoryWriter, MetricRow
from determined_lite._internal.storage.locate import open_store
from determined_lite._internal.util.values import flattened
from tests.cli.support import as_json, det_lite
from tests.search import support as search
from tests.support.training import files_under, make_run, save


@pytest.fixture
def runs(storage):
    for name, lr, kind, accuracies in (
        ("a", 0.1, "sgd", [0.5, 0.7, 0.6]),
        ("b", 0.01, "adam", [0.9, math.nan]),
        ("c", 0.001, "adam", []),
    ):
        hparams = {"lr": lr, "optimizer": {"name": kind}, "layers": [8, 8], "api_key": "0123456789abcdef"}
        with core.init(run=name, hparams=hparams) as ctx:
            for step, accuracy in enumerate(accuracies, 1):
                ctx.train.report_training_metrics(step, {"loss": {"total": 1 / step}})
                ctx.train.report_validation_metrics(step, {"accuracy": {"top1": accuracy}, "norm": step})
    open_run("a").annotate(add_tags=["baseline", "paper"], display_name="=First try")
    open_run("c").annotate(add_tags="paper")


def listed(*arguments):
    return "".join(run["name"] for run in as_json("runs", *arguments))


def test_annotating_changes_nothing_else(storage):
    with pytest.raises(RuntimeError), core.init(run="job", hparams={"lr": 1}) as ctx:
        save(ctx, 1)
        raise RuntimeError
    run = open_run("job")
    before, attempts = run.summary(), run.attempts
    det_lite("annotate", "job", "--tag", "a", "--tag", "b", "--note", "one\n\x1b[31mtwo", "--name", "Job")
    run.annotate(add_tags="c", remove_tags=["a"])
    assert run.summary() == {**before, "tags": "b,c", "note": "one\n\x1b[31mtwo", "display_name": "Job"}
    assert run.attempts == attempts and run.state == "failed"
    shown = det_lite("show", "job").stdout
    assert "b, c" in shown and "  \\x1b[31mtwo" in shown

    make_run(storage, [2], hparams={"lr": 1})
    assert as_json("annotate", "job", "--note", "") == [
        {"name": "job", "display_name": "Job", "tags": ["b", "c"], "note": None}
    ]


def test_annotations_from_several_writers_all_count(storage):
    with (
        core.init(run="job", keep=core.Keep(latest=1)) as ctx,
        concurrent.futures.ThreadPoolExecutor() as pool,
    ):
        save(ctx, 1)
        (pinned := open_run("job").checkpoint()).pin("for the paper")
        tagging = pool.map(lambda tag: open_run("job").annotate(add_tags=tag), "abcdef")
        for step in (2, 3, 4):
            save(ctx, step)
        list(tagging)
        assert [it.pins for it in open_run("job").checkpoints()] == [["by hand: for the paper"], []]
        pinned.unpin()
        save(ctx, 5)
    assert sorted(open_run("job").tags) == [*"abcdef"] and len(open_run("job").checkpoints()) == 1


def test_a_bad_annotation_changes_nothing(storage):
    make_run(storage, [1])
    run, before = open_run("job"), files_under(pathlib.Path(storage))
    for wrong in (["--tag", "a,b"], ["--tag", " "], ["--name", "a\nb"], ["--tag", "a", "--untag", "a"]):
        det_lite("annotate", "job", "--note", "text", *wrong, expect=2)
    assert "Did you mean 'job'" in det_lite("annotate", "job", "jbo", "--tag", "a", expect=1).stderr
    assert files_under(pathlib.Path(storage)) == before
    det_lite("gc", "job", "--remove", "--yes")
    with pytest.raises(errors.RunNotFound):
        run.annotate(add_tags="a")


def test_a_summary_is_a_flat_row(runs):
    a, b, c = (run.summary() for run in list_runs())
    assert not any(isinstance(value, dict | list) for value in a.values())
    assert (a["hparams.optimizer.name"], a["hparams.layers"], a["tags"]) == (
        "sgd",
        "[8, 8]",
        "baseline,paper",
    )
    assert (a["best.accuracy.top1"], a["validation.accuracy.top1"], b["best.accuracy.top1"]) == (
        0.7,
        0.6,
        0.9,
    )
    assert (a["min.norm"], a["max.norm"], a["training.loss.total"]) == (1, 3, 1 / 3)
    assert "best.accuracy.top1" not in c and "0123456789" not in repr(c)


def test_runs_filters_and_sorts(runs):
    assert listed("--sort", "accuracy.top1") == "bac"
    assert listed("--sort", "accuracy.top1", "--reverse") == "abc"
    assert listed("--sort", "lr", "--limit", 2) == "cb"
    assert listed("--tag", "paper") == "ac" and listed("--tag", "paper", "--tag", "baseline") == "a"
    assert listed("--hparam", "lr=1e-2") == "b" and listed("--hparam", "optimizer.name!=adam") == "a"
    assert listed("--hparam", "lr<=0.01", "--hparam", "layers=[8,8]", "--state", "completed") == "bc"
    for option, typo, meant in (
        ("--tag", "papr", "paper"),
        ("--sort", "nrm", "norm"),
        ("--hparam", "lrr=1", "lr"),
    ):
        assert repr(meant) in det_lite("runs", option, typo, expect=2).stderr
    assert "compares numbers" in det_lite("runs", "--hparam", "lr<small", expect=2).stderr


def test_runs_shows_what_differs_and_writes_csv(runs):
    headings = det_lite("runs").stdout.splitlines()[0].split()
    assert headings[6:] == ["NAME", "TAGS", "lr", "optimizer.name", "best.accuracy.top1", "METRICS"]
    assert det_lite("runs", "--column", "layers").stdout.splitlines()[0].split()[-1] == "layers"
    rows = list(csv.DictReader(io.StringIO(det_lite("runs", "--csv").stdout)))
    assert [(row["hparams.lr"], row["best.accuracy.top1"]) for row in rows] == [
        ("0.1", "0.7"),
        ("0.01", "0.9"),
        ("0.001", ""),
    ]
    assert rows[0]["display_name"] == "'=First try"


def test_nested_metrics_have_dots_everywhere(storage):
    keep = core.Keep(latest=1, best=1, metric="wiki.loss")
    with core.init(run="job", keep=keep) as ctx:
        for step in (1, 2, 3):
            ctx.train.report_validation_metrics(step, {"wiki": {"loss": step}})
            save(ctx, step)
        assert ctx.train.get_experiment_best_validation() == 1
    assert [it.metrics for it in open_run("job").checkpoints()] == [{"wiki.loss": 1}, {"wiki.loss": 3}]

    as_earlier_releases = HistoryWriter(open_store(storage), "job", 1)
    for step in (1, 2, 3):
        as_earlier_releases.add(MetricRow("training", step, 0, {"a": {"b": 1}}, [{"c": {"d": 2}}]))
    as_earlier_releases.flush()
    assert open_run("job").metrics()[0] == {"a.b": 1, "steps_completed": 1, "batch_metrics": [{"c.d": 2}]}
    assert flattened(clashing := {"a": {"b": 1}, "a.b": 2, "empty": {}}) == clashing


def test_a_search_has_a_winner_and_shows_the_trials_that_it_cut(tmp_path):
    script = """
        from determined_lite import core

        with core.init() as ctx:
            print(ctx.hparams["x"])
            for step in (1, 2):
                with ctx.checkpoint.store_path({"steps_completed": step}):
                    pass
                ctx.train.report_validation_metrics(step, {"loss": int(ctx.info.run_name[-1]) / step})
                if ctx.preempt.should_preempt():
                    break
    """
    searcher = {"name": "async_halving", "max_trials": 2, "num_rungs": 2, "divisor": 2}
    searcher |= {"time_metric": "steps_completed", "max_time": 2, "max_concurrent_trials": 1}
    search.set_up(tmp_path, script, searcher)
    search.run(tmp_path)
    (tmp_path / "experiment.yaml").unlink()
    storage = ("--storage", tmp_path / "store")

    experiment = open_experiment("exp", tmp_path / "store")
    assert (experiment.state, experiment.best.name, experiment.best_value) == (
        "completed",
        "exp-trial-1",
        0.5,
    )
    assert experiment.best_checkpoint.metrics == {"loss": 0.5}
    assert [trial.stopped_early for trial in experiment.trials()] == [False, True]
    assert as_json("show", experiment.url)["best"]["hparams"] == experiment.best.hparams
    assert listed("--experiment", experiment.url) == "exp-trial-1exp-trial-2"
    assert len(list_runs(experiment=experiment.url)) == 2
    assert len(as_json("annotate", "--experiment", experiment.url, "--tag", "first")) == 2
    shown = det_lite("show", "exp", *storage).stdout
    assert "exp-trial-1, with loss 0.5" in shown and "1 completed, 1 stopped-early" in shown
    assert "stopped early" in det_lite("show", "exp-trial-2", *storage).stdout
    assert listed("--state", "stopped-early", *storage) == "exp-trial-2"
    assert "Did you mean 'exp'" in det_lite("show", "exps", *storage, expect=1).stderr
    with pytest.raises(errors.RunNotFound, match="Did you mean 'exp'"):
        open_experiment("exps", tmp_path / "store")


def test_runs_of_one_name_in_two_storages_both_count(storage, tmp_path):
    for place, loss in ((storage, 1), (tmp_path / "other", 2)):
        with core.init(checkpoint_storage=place, run="job") as ctx:
            ctx.train.report_training_metrics(1, {"loss": loss})
    ours, theirs = open_run("job"), open_run("job", tmp_path / "other")
    rows = as_json("metrics", "job", theirs.url, ours.url)
    assert [(row["run"], row["metrics"]["loss"]) for row in rows] == [(ours.url, 1), (theirs.url, 2)]
    det_lite("annotate", "job", theirs.url, "--tag", "both")
    assert ours.tags == theirs.tags == ["both"]


def test_the_url_of_a_run_is_not_taken_for_a_storage(storage, tmp_path):
    make_run(storage, [1])
    error = det_lite("copy", "job", f"{(tmp_path / 'archive').as_uri()}#renamed", expect=2).stderr
    assert "Its storage is the part before the #" in error and not list(tmp_path.glob("archive*"))


def test_show_gives_the_url_of_a_checkpoint_and_takes_it_back(storage, tmp_path):
    first, _ = make_run(storage, [1, 2])
    checkpoint = open_run("job").checkpoint(1)
    checkpoint.report_metrics({"loss": 0.5})
    shown = det_lite("show", "job@1").stdout
    assert checkpoint.url in shown and "loss=0.5" in shown
    for name in ((first[:8],), ("job@best",), (checkpoint.url, "--storage", tmp_path / "other")):
        facts = as_json("show", *name)
        assert (facts["uuid"], facts["run"], facts["steps_completed"]) == (first, "job", 1)
    assert "There is no run 'local'" in det_lite("show", "local", expect=1).stderr  # a folder of the storage
    assert "The nearest are at 1, 2" in det_lite("show", "job@3", expect=1).stderr


def test_a_summary_holds_only_valid_unicode(storage):
    with core.init(run="job", hparams={"data\udcff": ["caf\udce9"]}):
        pass
    open_run("job").annotate(note="caf\udce9 é")
    row = open_run("job").summary()
    assert (row["note"], row["hparams.data\\udcff"]) == ("caf\\udce9 é", '["caf\\udce9"]')


def test_a_shortened_metric_group_is_an_error_while_the_run_is_live(storage):
    with core.init(run="job"):
        assert open_run("job").metrics("test") == []
        with pytest.raises(ValueError, match=r"no metric group 'val'\. It has 'training', 'validation'"):
            open_run("job").metrics("val")
