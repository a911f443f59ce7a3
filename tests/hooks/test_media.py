"""Media reach W&B and Comet through their real clients."""

import urllib.parse

import numpy
import pytest

from determined_lite import hooks
from tests.hooks.support import save, sync, with_long_timeout

MEDIA = {
    "sample": numpy.zeros((4, 6, 3)),
    "words": "a <eos>",
    "answers": [{"prompt": "a", "ids": [1, 2]}, {"prompt": 3}],
    "weights": [0.0, 1.0, 1.0],
}


def report(init, storage, hook, mode):
    """The tracker's run is a fork's, so it also gets the parent's media."""
    with init(run="parent") as ctx:
        ctx.train.report_media(1, {"sample": MEDIA["sample"]})
        save(ctx, 1)
    with init(hooks=[with_long_timeout(hook)], fork="parent@1") as ctx:
        ctx.train.report_media(2, MEDIA)
    if mode == "offline":
        sync()
    assert not list(storage.glob(".det-lite/trackers/*/*/*/media"))


@pytest.mark.slow
def test_wandb(init, storage, wandb, caplog):
    report(init, storage, hooks.WandB("p", "team", mode="online"), "online")
    [run_id] = wandb.runs
    first, *rest = wandb.history(run_id)
    second = {name: value for row in rest for name, value in row.items()}
    assert (first["steps_completed"], first["media/sample"]["width"]) == (1, 6)
    kinds = {name: second[f"media/{name}"]["_type"] for name in MEDIA}
    assert kinds == {
        "sample": "image-file",
        "words": "html-file",
        "answers": "table-file",
        "weights": "histogram",
    }
    [page] = storage.glob(".det-lite/trackers/wandb/**/files/media/html/**/*.html")
    assert "a &lt;eos&gt;" in page.read_text()
    assert "failed" not in caplog.text


@pytest.mark.slow
def test_comet(init, storage, comet, caplog):
    report(init, storage, hooks.Comet("p", mode="offline"), "offline")
    queries = [dict(urllib.parse.parse_qsl(path.partition("?")[2])) for path, _ in comet.requests]
    uploads = sorted((it["step"], it.get("type", "")) for it in queries if "step" in it)
    assert [step for step, _ in uploads] == ["1", "2", "2", "2", "2"]
    assert {"histogram3d", "text-sample"} < {kind for _, kind in uploads}
    # Comet's client may add a metric of its own.
    assert {it["metricName"] for it in comet.metrics} <= {"process duration"}
    assert "failed" not in caplog.text
