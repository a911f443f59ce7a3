"""What the server answers, and whom it refuses."""

import contextlib
import math
import re
import socket
import sys

import pytest
import requests

from determined_lite import core, errors, open_run
from determined_lite._internal.query import models
from determined_lite._internal.query.watching.watcher import RunWatcher
from determined_lite._internal.storage.locate import open_store
from determined_lite._internal.ui.server import serve
from determined_lite.cli._query.ui import ui
from tests.ui.support import TOKEN, destroy_log, serving, train

BEARER = {"Authorization": f"Bearer {TOKEN}"}
TAGGING = {"runs": ["lm"], "add_tags": ["new"]}


@contextlib.contextmanager
def asking(storage, **options):
    with serving(storage, **options) as url:

        def ask(path, body=None, **parameters):
            method = "GET" if body is None else "POST"
            return requests.request(method, f"{url}/api/{path}", params=parameters, json=body, headers=BEARER)

        yield ask


def test_only_the_holder_of_the_token_gets_an_answer(tmp_path):
    train(tmp_path, "lm", steps=1)
    with serving(tmp_path) as url, requests.Session() as browser:
        for path in (
            "/",
            "/runs/lm",
            "/assets/page.js",
            "/api/runs",
            "/nothing",
            "/?token=wrong",
            "/?token=é",
        ):
            refusal = requests.get(url + path)
            assert (refusal.status_code, "det-lite ui" in refusal.text) == (401, True), path
        page = browser.get(f"{url}/runs/lm?token={TOKEN}")
        policy = page.headers["content-security-policy"]
        assert (
            "default-src 'none'" in policy and "unsafe" not in policy and "frame-ancestors 'none'" in policy
        )
        assert all(browser.get(url + path).ok for path in re.findall(r'"(/assets/[^"]+)"', page.text))

        # Other ports of this host get the cookie too, so it is not the token, and opens no data.
        assert TOKEN not in page.headers["set-cookie"] and browser.get(f"{url}/api/runs").status_code == 401
        assert browser.post(f"{url}/api/annotate?token={TOKEN}", json=TAGGING).status_code == 401
        for header in ({"Host": "example.test"}, {"Host": "localhost.example.test"}, {"Origin": "null"}):
            assert (
                requests.post(f"{url}/api/annotate", json=TAGGING, headers=BEARER | header).status_code == 403
            )
        assert open_run("lm", tmp_path).tags == []
        assert requests.get(f"{url}/api/runs", headers=BEARER | {"Host": "localhost:9000"}).ok  # a tunnel


def test_nothing_outside_the_storage_is_served(tmp_path):
    train(tmp_path / "runs", "lm", steps=1)
    train(tmp_path / "other", "private", steps=1)
    elsewhere = open_run("private", tmp_path / "other").url
    with serving(tmp_path / "runs") as url:
        assert requests.get(f"{url}/assets/%2e%2e/%2e%2e/server.py", headers=BEARER).status_code == 404
    with asking(tmp_path / "runs") as ask:
        for name in (elsewhere, "../../../other/.det-lite/runs/private"):
            assert ask("run", run=name).status_code == ask("diff", first="lm", second=name).status_code == 400
            assert ask("curves", run=name, group="training", name="loss").status_code == 400
            assert ask("stop", {"run": name}).status_code == 400
            assert ask("search", name=name).status_code == 404
        assert ask("media-file", run="lm", file="../snapshot.json").status_code == 400
        assert ask("run", run="l").status_code == 404


def test_a_link_out_of_the_storage_is_not_followed(tmp_path):
    train(tmp_path / "runs", "lm", steps=1)
    train(tmp_path / "other", "private", steps=1)
    (tmp_path / "runs-key").write_text("hunter2\n")
    (tmp_path / "runs/inside").write_text("fine\n")
    (tmp_path / "alias").symlink_to("runs")
    runs = tmp_path / "runs/.det-lite/runs"
    (runs / "private").symlink_to(tmp_path / "other/.det-lite/runs/private")
    for node, target in enumerate(["runs-key", "runs/inside"]):
        (folder := runs / f"lm/attempts/1/output/{node}").mkdir(parents=True)
        (folder / "00000000.txt").symlink_to(tmp_path / target)
    with asking(tmp_path / "alias") as ask:
        for refusal in (ask("output", run="lm", attempt=1, node=0), ask("run", run="private")):
            assert not refusal.ok and "leads out of the storage" in refusal.text
        assert ask("output", run="lm", attempt=1, node=1).json()["lines"] == ["fine"]


def test_unpinning_leaves_a_model_version(tmp_path):
    train(tmp_path, "lm", steps=10)
    checkpoint = open_run("lm", tmp_path).checkpoint()
    models.register(open_store(tmp_path), "translator", checkpoint.uuid)
    checkpoint.pin("for the paper")
    with asking(tmp_path) as ask:
        [before] = ask("checkpoints", run="lm").json()["items"]
        assert ask("pin", {"run": "lm", "checkpoint": checkpoint.uuid, "pinned": False}).ok
        [after] = ask("checkpoints", run="lm").json()["items"]
    assert (before["pins"], before["is_pinned_by_hand"]) == (["by hand: for the paper"], True)
    assert (after["pins"], after["is_pinned_by_hand"]) == ([], False)
    assert after["model_versions"] == open_run("lm", tmp_path).checkpoint().model_versions == ["translator:1"]


def test_read_only_refuses_every_action_and_writes_nothing(tmp_path):
    train(tmp_path, "lm", crash_at=15)
    files = lambda: {path: path.stat().st_mtime_ns for path in tmp_path.rglob("*")}  # noqa: E731
    before, uuid = files(), open_run("lm", tmp_path).checkpoint().uuid
    with asking(tmp_path, read_only=True) as ask:
        assert not ask("annotate", TAGGING).ok and not ask("stop", {"run": "lm"}).ok
        assert not ask("pin", {"run": "lm", "checkpoint": uuid, "pinned": True}).ok
        assert all(
            ask(path, run="lm").ok for path in ("run", "details", "attempts", "checkpoints", "metrics")
        )
    assert files() == before


def test_odd_values_arrive_whole_and_secrets_do_not(tmp_path):
    hparams = {"seed": 2**63 + 1, "api_token": "hunter2hunter2", "name": "\udc80"}
    with core.init(checkpoint_storage=tmp_path, run="lm", hparams=hparams) as ctx:
        for step, value in enumerate([1.0, math.inf, 2.0, math.nan], 1):
            ctx.train.report_training_metrics(step, {"loss": value, "time": 7, "text": "a"})
    with asking(tmp_path) as ask:
        values = ask("run", run="lm").json(parse_constant=pytest.fail)["values"]
        assert (values["hparams.seed"], values["training.loss"]) == (str(2**63 + 1), "NaN")
        assert not any("hunter2" in ask(path, run="lm").text for path in ("runs", "run", "details"))
        assert [it["name"] for it in ask("metrics", run="lm").json()["items"]] == ["loss", "time"]
        for name, expected in {"loss": [1, None, 2, None], "time": [7] * 4}.items():
            [curve] = ask("curves", run="lm", group="training", name=name).json()["items"]
            assert curve["points"] == {"x": [1, 2, 3, 4], "y": expected, "mean": None}


def test_an_interruption_has_its_cost_and_its_rolled_back_values(tmp_path):
    train(tmp_path, "lm", crash_at=27)
    train(tmp_path, "lm")
    with asking(tmp_path) as ask:
        first, second = ask("attempts", run="lm").json()["items"]
        assert ask("attempts", run="lm").json()["items"] == [first, second]
        [curve] = ask("curves", run="lm", group="training", name="loss", rolled_back=True).json()["items"]
    assert (first["steps_redone"], second["steps_matched"], second["rolled_back_seconds"]) == (7, 7, 0)
    run = open_run("lm", tmp_path)
    kept_until, (failed, resumed) = run.metric_columns()["time"][19], run.attempts
    assert first["rolled_back_seconds"] == pytest.approx(failed.ended.timestamp() - kept_until, abs=0.05)
    assert 0 < first["rolled_back_seconds"] < first["seconds"]
    assert first["down_seconds"] == pytest.approx((resumed.started - failed.ended).total_seconds(), abs=1e-3)
    assert curve["points"]["x"] == [*range(1, 41)] and [it["x"] for it in curve["rolled_back"]] == [
        [*range(21, 28)]
    ]


def test_damage_is_named_and_the_rest_is_shown(tmp_path):
    for name in ("whole", "ruined", "holed"):
        train(tmp_path, name, steps=10)
    destroy_log(tmp_path, "ruined")
    next(tmp_path.glob(".det-lite/runs/holed/attempts/1/metrics/*")).write_text("x")
    with asking(tmp_path) as ask:
        assert "det-lite repair" in ask("run", run="ruined").text
        for _ in range(2):  # The second answer comes from memory.
            answer = ask("curves", run=["ruined", "holed", "whole"], group="training", name="loss").json()
            assert [it["run"] for it in answer["items"]] == ["whole"] and len(answer["warnings"]) == 2
            assert "is damaged" in ask("metrics", run="holed").json()["warnings"][0]


def test_the_command_explains_a_busy_port_and_a_missing_extra(tmp_path, monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as taken, pytest.raises(errors.Error, match="another --port"):
        serve(RunWatcher(tmp_path), taken.getsockname()[1], read_only=False, announce=pytest.fail)
    monkeypatch.delitem(sys.modules, "determined_lite._internal.ui.server")
    monkeypatch.setitem(sys.modules, "uvicorn", None)
    with pytest.raises(errors.MissingExtra, match=r"determined-lite\[ui\]"):
        ui(str(tmp_path))
