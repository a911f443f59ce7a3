import pathlib

import pytest

from determined_lite import core, errors, list_runs, open_run
from tests.cli.support import as_json, det_lite
from tests.course.support import train
from tests.support.training import make_run, restore, save


def ids(storage, run="lm"):
    return {each.steps_completed: each.uuid for each in open_run(run, storage).checkpoints()}


def test_every_call_takes_every_name(storage, tmp_path):
    train(storage, "lm", 6)
    known, url = ids(storage), as_json("show", "lm")["url"]
    names = {
        known[2]: 2,
        known[2][:8]: 2,
        "lm@2": 2,
        "lm@latest": 6,
        "lm@best": 4,
        "lm@best:accuracy": 6,
        f"{url}@best": 4,
    }
    for number, (name, step) in enumerate(names.items()):
        assert as_json("checkpoints", "verify", name)["uuid"] == known[step]
        with core.init(run=f"user-{number}", warm_start=name) as ctx:
            assert ctx.info.latest_checkpoint == known[step]
            assert ctx.checkpoint.get_metadata(name)["steps_completed"] == step
            ctx.checkpoint.download(name, tmp_path / f"copy-{number}")
            with ctx.checkpoint.restore_path(name) as path:
                assert (path / "state.json").read_text() == (
                    tmp_path / f"copy-{number}/state.json"
                ).read_text()
                assert path.name == known[step]


def test_a_url_works_from_another_storage(storage, tmp_path):
    elsewhere = str(tmp_path / "my runs#1")
    train(elsewhere, "lm #2", 4)
    url = open_run("lm #2", elsewhere).url
    assert url in det_lite("show", url).stdout
    assert open_run(url).metrics() == open_run("lm #2", elsewhere).metrics()
    model = {"weight": 0.0, "rate": 1.0}
    with core.init(run="tuned", warm_start=f"{url}@2") as ctx:
        assert ctx.checkpoint.resume({"model": model}) == 0
        with ctx.checkpoint.restore_path(ctx.info.latest_checkpoint) as path:
            assert path == pathlib.Path(elsewhere, ids(elsewhere, "lm #2")[2])
    assert model["weight"] == open_run(url).metrics()[1]["weight"]
    assert [each.pinned for each in open_run(url).checkpoints()] == [True, False]
    assert "another storage" in det_lite("gc", url, "--remove", "--yes", expect=2).stderr


def test_best_follows_the_runs_own_metric(storage):
    train(storage, "lm", 6, keep=core.Keep(latest=3, best=1, metric="accuracy", smaller_is_better=False))
    assert as_json("checkpoints", "verify", "lm@best")["uuid"] == ids(storage)[6]
    assert "Did you mean 'loss'" in det_lite("checkpoints", "verify", "lm@best:los", expect=1).stderr
    make_run(storage, [1], "unscored")
    assert "none has validation" in det_lite("checkpoints", "verify", "unscored@best", expect=1).stderr


def test_a_misspelt_name_gets_the_nearest(storage):
    train(storage, "baseline", 2)
    with pytest.raises(errors.RunNotFound, match="Did you mean 'baseline'"):
        open_run("basline")
    with pytest.raises(errors.RunNotFound, match="Did you mean 'baseline'"):
        core.init(run="tuned", warm_start="base@2")
    with pytest.raises(ValueError, match="Did you mean 'validation'"):
        open_run("baseline").metrics("validaton")
    with pytest.raises(errors.RunNotFound, match="no experiment 'sweep'"):
        list_runs(experiment="sweep")
    assert "Did you mean 'training'" in det_lite("metrics", "baseline", "-g", "train", expect=1).stderr


def test_a_step_that_was_saved_twice_means_what_a_resume_would_take(storage):
    for _ in range(2):
        with core.init(run="lm") as ctx:
            ctx.checkpoint.resume({"model": {}})
            newest = ctx.checkpoint.save({"model": {}}, 2).uuid
    assert as_json("checkpoints", "verify", "lm@2")["uuid"] == newest

    with core.init(run="files") as ctx:
        for _ in range(2):
            save(ctx, 2)
    assert "fits more than one" in det_lite("checkpoints", "verify", "files@2", expect=2).stderr
    with core.init(run="twin", fork="files@2") as ctx:
        assert restore(ctx) == 2

    with core.init(run="files") as ctx:  # It starts over, so the step now has two unrelated checkpoints.
        for step in (1, 2):
            save(ctx, step)
    assert "fits more than one" in det_lite("rewind", "files@2", "--yes", expect=2).stderr
