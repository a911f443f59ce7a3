"""The page in headless Chromium. An error in its console, or a request to another host, fails the test."""

import contextlib
import json
import re
import shutil
import signal
import sys
import urllib.parse

import pytest
from playwright.sync_api import expect

import determined_lite
from determined_lite import open_experiment, open_run
from determined_lite._internal.query import models
from determined_lite._internal.storage.locate import open_store
from tests.support.browser import chromium
from tests.support.processes import Job, run_script, wait_until, write_script
from tests.ui.support import MARKUP, ODD_NAME, TOKEN, destroy_log, serving, train

pytestmark = [pytest.mark.services, pytest.mark.slow, pytest.mark.xdist_group("page")]
expect.set_options(timeout=60_000)

DET_LITE = ("-m", "determined_lite")

TRIAL = """
    from determined_lite import core

    with core.init(hparams={"lr": 1, "model": {"kind": "small", "depth": 1}}) as ctx:
        print(ctx.hparams["model"]["kind"])
        for step in range(1, 10):
            metrics = {"score": step * ctx.hparams["lr"], "epochs": step}
            ctx.train.report_validation_metrics(10 * step, metrics)
            if ctx.preempt.should_preempt():
                break
"""
EXPERIMENT = {
    "name": "sweep",
    "entrypoint": [sys.executable, "trial.py"],
    "hyperparameters": {
        "lr": {"type": "log", "base": 10, "minval": -3, "maxval": 0},
        "model": {"kind": {"type": "categorical", "vals": ["small", "large"]}, "depth": 2},
    },
    "searcher": {
        "name": "async_halving",
        "metric": "score",
        "smaller_is_better": False,
        "max_trials": 4,
        "time_metric": "epochs",
        "max_time": 9,
        "num_rungs": 2,
        "divisor": 3,
    },
    "reproducibility": {"experiment_seed": 0},
}

# The first attempt crashes, the second hangs, and the third goes on until it is stopped.
LIVE = f"""
    import itertools, pathlib, time
    from determined_lite import core

    def wait_for_the_data_server():
        time.sleep(600)

    with core.init() as ctx:
        ctx.profiler.on(0.5, 1)
        state, starts = {{"nothing": {{"yet": 0}}}}, len([*pathlib.Path().glob("start-*")])
        pathlib.Path(f"start-{{starts}}").touch()
        for step in itertools.count(ctx.checkpoint.resume(state) + 1):
            ctx.train.report_training_metrics(step, {{"count": step}})
            print("step", step, {MARKUP!r}, flush=True)
            if (stop := ctx.preempt.should_preempt()) or step == 2:
                ctx.checkpoint.save(state, step)
            if stop:
                break
            if step == 4 and starts == 0:
                raise KeyError("no such shard")
            if step == 4 and starts == 1:
                wait_for_the_data_server()
            time.sleep(0.1)
"""


@pytest.fixture(scope="module")
def browser():
    with chromium() as browser:
        yield browser


@pytest.fixture
def page(browser):
    faults = []

    def note_message(message):
        if message.type == "error" and "Failed to load resource" not in message.text:
            faults.append(message.text)

    with browser.new_context(permissions=["clipboard-read", "clipboard-write"]) as context:
        page = context.new_page()
        page.set_default_timeout(60_000)
        page.on("console", note_message)
        page.on("pageerror", faults.append)
        page.on("dialog", faults.append)
        page.on("request", lambda it: re.match(r"(blob:)?http://127.0.0.1:", it.url) or faults.append(it.url))
        yield page
    assert faults == []


@pytest.fixture(scope="module")
def prepared():
    """Remembers the first test's runs, which are made under that test's clean environment."""
    return []


@pytest.fixture
def storage(prepared, tmp_path_factory, tmp_path):
    if not prepared:
        folder = tmp_path_factory.mktemp("page")
        train(folder / "runs", "lm", crash_at=27, media=True)
        train(folder / "runs", "lm", media=True)
        train(folder / "runs", "fork", lr=0.001, steps=30, fork="lm@20")
        train(folder / "runs", ODD_NAME, lr=0.5, crash_at=15)
        open_run(ODD_NAME, folder / "runs").annotate(add_tags=[MARKUP], note=MARKUP)
        write_script(folder / "trial.py", TRIAL)
        (folder / "sweep.json").write_text(json.dumps(EXPERIMENT))
        run_script(folder, *DET_LITE, "run", "sweep.json", "--storage", "runs")
        write_script(folder / "trial.py", TRIAL.replace("range(1, 10)", "range(1, 3)"))
        run_script(folder, "trial.py", env={"DET_LITE_STORAGE": "runs", "DET_LITE_RUN": "edited"})
        prepared.append(folder / "runs")
    return shutil.copytree(prepared[0], tmp_path / "runs")


@contextlib.contextmanager
def opened(page, storage, path="/", **options):
    with serving(storage, **options) as url:
        page.goto(f"{url}{path}{'&' if '?' in path else '?'}token={TOKEN}")
        yield url
        page.goto("about:blank")


def names(page):
    return page.locator("table.runs tbody th[scope=row] a")


def button(page, name):
    return page.get_by_role("button", name=name, exact=True)


def clipboard(page):
    return page.evaluate("navigator.clipboard.readText()")


def box_of(chart):
    """A plot that is replaced while it is measured has no box."""
    return wait_until(chart.locator(".u-over").bounding_box)


def reading_at(page, chart, share):
    """The tooltip at this share of the chart's width."""
    chart.locator(".u-over").hover(position={"x": share * box_of(chart)["width"], "y": 50})
    return page.get_by_role("tooltip")


def test_the_table_filters_sorts_tags_and_leads_to_a_comparison(page, storage):
    for name in ("ruined", "future"):
        train(storage, name, steps=1)
    destroy_log(storage, "ruined")
    (storage / ".det-lite/runs/future/log/0000000000.json").write_text('{"format":99}')
    with opened(page, storage):
        expect(names(page)).to_have_count(9)
        assert "token" not in page.url
        expect(page.get_by_role("alert")).to_contain_text(re.compile("future cannot be read.*Upgrade"))
        expect(page.get_by_role("row", name="ruined").get_by_label("Partly damaged")).to_be_visible()
        expect(page.locator("tr.group")).to_contain_text(["Single runs5 runs", "sweep4 runs"])
        page.keyboard.press("/")
        page.keyboard.type("trial-2")
        expect(names(page)).to_have_text(["sweep-trial-2"])
        page.get_by_label("Search runs").fill("")
        page.get_by_label("Filter by hparam").fill("layer=2")
        page.keyboard.press("Enter")
        expect(page.get_by_text("Did you mean 'layers'?")).to_be_visible()
        button(page, "Remove the filter layer=2").click()
        page.get_by_label("Filter by hparam").fill("layers=2")
        page.keyboard.press("Enter")
        button(page, "hparam lr").press("Enter")
        expect(names(page)).to_have_text(["fork", "lm", ODD_NAME])
        expect(button(page, "hparam layers")).to_have_count(0)
        button(page, "State").first.click()
        page.get_by_role("checkbox", name="completed").check()
        page.reload()
        expect(names(page)).to_have_text(["fork", "lm"])
        expect(page.get_by_role("row", name="Select lm")).to_contain_text(
            re.compile("completed.2100%400.005")
        )

        page.get_by_label("Select all").check()
        button(page, "Tag").click()
        page.get_by_label("Add tags").fill("good, cheap")
        page.keyboard.press("Enter")
        expect(page.locator("table .tag")).to_have_text(["good", "cheap"] * 2)
        assert open_run("fork", storage).tags == ["good", "cheap"]
        page.get_by_label("Selection").get_by_role("link", name="Compare").click()
        expect(page.get_by_role("row", name="hparams lr")).to_have_text("hparams lr0.0010.1")
        expect(page.get_by_role("row", name="hparams layers")).to_have_count(0)
        chart = page.get_by_role("region", name="loss").first
        expect(reading_at(page, chart, 24 / 39)).to_contain_text(re.compile("Step 25lm0.004fork4e-5"))
        page.goto(page.url.split("?")[0] + "?run=sweep-trial-1&run=edited")
        expect(page.locator(".diff .added").last).to_contain_text("range(1, 3)")
        page.goto(page.url.split("/compare")[0] + "/?tag=cheap")
        expect(names(page)).to_have_text(["fork", "lm"])


def test_a_run_shows_its_curves_costs_checkpoints_media_and_origin(page, storage):
    run_script(storage, *DET_LITE, "rewind", "fork@20", "--yes", "--storage", storage)
    models.register(open_store(storage), "translator", open_run("lm", storage).checkpoint(30).uuid)
    with opened(page, storage, "/runs/lm") as url:
        chart = page.get_by_role("region", name="loss")
        expect(page.locator(".legend")).to_have_text("checkpointrestartfork")
        expect(page.locator(".chart h3")).to_have_text(["loss", "accuracy", "epochs"])
        expect(reading_at(page, chart, 19 / 39)).to_contain_text(
            "Resumed at step 20 after attempt 1 (failed)"
        )
        button(page, "Rolled back").click()
        expect(page.locator(".legend")).to_contain_text("rolled back")
        with page.expect_response(re.compile("curves.*start=")):
            box = box_of(chart)
            page.mouse.move(box["x"] + box["width"] * 0.55, box["y"] + 50)
            page.mouse.down()
            page.mouse.move(box["x"] + box["width"] * 0.68, box["y"] + 50, steps=3)
            page.mouse.up()
        button(page, "Log scale").click()
        page.get_by_label("Smoothing").fill("0.99")
        expect(page).to_have_url(re.compile("smoothing"))
        page.reload()
        expect(reading_at(page, chart, 0.5)).to_contain_text(
            re.compile("^Step 25trainingsmoothed.*rolled back0.004$")
        )
        chart.get_by_role("application").press("0")
        expect(button(page, "Reset zoom")).to_have_count(0)
        button(page, "Time").click()
        expect(button(page, "Time")).to_have_attribute("aria-pressed", "true")

        page.get_by_role("link", name="Attempts").click()
        expect(page.get_by_role("row", name="#1")).to_contain_text(re.compile("out of cheese.*0 → 277"))
        expect(page.get_by_role("row", name="#2")).to_contain_text("7 redone steps matched")
        expect(page.locator(".track .rolled-back")).to_have_count(1)

        page.get_by_role("link", name="Checkpoints").click()
        button(page, "Pin step 30").click()
        expect(page.get_by_text("pinned by hand")).to_be_visible()
        assert "by hand" in open_run("lm", storage).checkpoint(30).pins
        button(page, "Pin step 30").click()
        expect(page.get_by_text("pinned by hand")).to_have_count(0)
        expect(page.get_by_role("row", name="Pin step 30").locator(".tag")).to_have_text(["translator:1"])
        button(page, "Copy the command to load step 30").click()
        model = {"weight": 0.0}
        assert eval(clipboard(page), {"determined_lite": determined_lite, "model": model}) == 30
        assert model == {"weight": 30}

        page.get_by_role("link", name="Media").click()
        expect(page.get_by_alt_text("picture at step 40")).to_have_js_property("naturalWidth", 40)
        page.get_by_role("slider").press("ArrowLeft")
        expect(page.get_by_alt_text("picture at step 30")).to_have_js_property("naturalWidth", 30)
        expect(page.get_by_text(f"{MARKUP} at 30")).to_be_visible()
        expect(page.get_by_role("row", name=f"{MARKUP} 30")).to_be_visible()
        expect(page.get_by_label("Histogram").locator("span")).to_have_count(64)

        page.get_by_role("link", name="Details").click()
        expect(page.locator(".facts").first).to_have_text("lr0.1layers2")
        page.get_by_role("link", name="fork", exact=True).click()
        expect(page.locator(".byline")).to_contain_text("Forked from lm at step 20")
        expect(page.locator(".legend")).to_contain_text("rewind")

        page.goto(url)
        page.get_by_role("link", name=ODD_NAME).click()
        page.reload()
        expect(page.locator("h1, .heading .tag, .note")).to_have_text([ODD_NAME, MARKUP, MARKUP])
        button(page, "Edit").click()
        page.get_by_label("Name").fill("x" * 300)
        button(page, "Save").click()
        expect(page.get_by_role("dialog")).to_contain_text("may have 200 characters")
        page.get_by_label("Name").fill("Plain")
        page.get_by_label("Tags").fill("kept")
        page.get_by_label("Note").fill("Two\nlines")
        button(page, "Save").click()
        expect(page.locator("h1")).to_have_text("Plain")
        run = open_run(ODD_NAME, storage)
        assert (run.display_name, run.tags, run.note) == ("Plain", ["kept"], "Two\nlines")


def test_a_search_ranks_its_trials_and_draws_them(page, storage):
    best = open_experiment("sweep", storage).best
    with opened(page, storage, "/searches"):
        page.get_by_role("link", name="sweep 4 trials").click()
        expect(names(page).first).to_have_text(best.name)
        parallel = page.get_by_role("img", name="Parallel coordinates")
        expect(parallel.locator(".name")).to_have_text(["lr", "model.kind", "best score"])
        expect(parallel.locator(".trial")).to_have_count(4)
        chart = page.get_by_role("region", name="score")
        expect(reading_at(page, chart, 0.256)).to_contain_text("Rung at 3 epochs")
        dots = page.get_by_role("img", name="best score by lr").locator("circle")
        expect(dots).to_have_count(4)
        dots.last.click()
        expect(page.locator("h1")).to_have_text(best.name)


def test_every_view_fits_a_narrow_dark_window_and_read_only_has_no_actions(page, storage):
    page.set_viewport_size({"width": 380, "height": 800})
    page.emulate_media(color_scheme="dark")
    odd = urllib.parse.quote(ODD_NAME)
    views = {"/": "table", "/search?name=sweep": "canvas", f"/compare?run=lm&run={odd}": "canvas"}
    tabs = {"charts": "canvas", "attempts": ".track", "checkpoints": "table", "media": ".media img"}
    views |= {f"/runs/lm/{tab}": part for tab, part in tabs.items()}
    views |= {f"/runs/{odd}/logs": ".trouble", f"/runs/{odd}/details": ".facts", "/runs/nobody": ".notice"}
    with opened(page, storage, read_only=True) as url:
        for path, part in views.items():
            page.goto(url + path)
            expect(page.locator(part).first).to_be_visible()
            expect(page.get_by_text("read-only")).to_be_visible()
            assert page.evaluate("document.documentElement.scrollWidth") == 380, path
            assert not page.get_by_role("button", name=re.compile("^(Edit|Pin)")).count()
        expect(page.locator("html")).to_have_css("color-scheme", "dark")
        button(page, "Switch theme").press("Enter")
        page.goto(f"{url}/runs/lm/media?step=20")
        expect(page.locator("html")).to_have_css("color-scheme", "light")
        page.get_by_role("button", name="Copy a link").click()
        with page.context.browser.new_context() as other:
            (shared := other.new_page()).goto(clipboard(page))
            expect(shared.get_by_alt_text("picture at step 20")).to_be_visible()


def test_the_command_follows_a_live_run_from_empty_storage_until_it_is_stopped(page, tmp_path):
    script, env = write_script(tmp_path / "live.py", LIVE), {"DET_LITE_STORAGE": tmp_path / "runs"}
    run, command = (*DET_LITE, "run", "--run", "live"), ("--", sys.executable, script)
    (tmp_path / "runs").write_text("a file in the way")
    with Job(tmp_path, *DET_LITE, "ui", "--port", 0, env=env) as server:
        server.wait_for("Ctrl-C")
        page.goto(re.search(r"http://127.0.0.1\S+", server.output)[0])
        expect(page.get_by_role("alert")).to_contain_text("The storage cannot be read")
        (tmp_path / "runs").unlink()
        expect(page.get_by_text("No runs here yet")).to_be_visible()

        run_script(tmp_path, *run, "--hang-timeout", 4, "--max-restarts", 1, *command, env=env, expect=124)
        page.get_by_role("link", name="live", exact=True).click()
        expect(page.get_by_role("alert")).to_contain_text("it hung")
        with Job(tmp_path, *run, *command, env=env) as job:
            job.wait_for("step 6")
            last = page.locator(".chart footer b")
            expect(last).to_have_text(re.compile(r"\d\d"))
            expect(last).not_to_have_text(last.inner_text())
            page.get_by_role("link", name="System").click()
            expect(page.get_by_role("region", name="memory_free").locator("canvas")).to_be_visible()

            page.get_by_role("link", name="logs", exact=True).click()
            expect(page.get_by_role("log")).to_contain_text(f"step 6 {MARKUP}")
            later = int(re.findall(r"^step (\d+)", job.output, re.MULTILINE)[-1]) + 5
            expect(page.get_by_role("log")).to_contain_text(f"step {later} ")
            page.get_by_label("Search the output").fill("STEP 6 <")
            expect(page.locator("mark")).to_have_text(["step 6 <"])
            page.get_by_role("link", name="See its logs").click()
            expect(page.get_by_label("Trouble")).to_contain_text(
                re.compile("behind.*wait_for_the_data", re.S)
            )
            page.get_by_label("Attempt", exact=True).select_option("1")
            expect(page.get_by_label("Trouble").locator("pre")).to_contain_text('raise KeyError("no such')

            button(page, "Stop").click()
            page.keyboard.press("Enter")  # The focus starts on Cancel.
            expect(page.get_by_role("dialog")).to_have_count(0)
            assert not open_run("live", tmp_path / "runs")._log.state.attempts[-1].stop_requested
            button(page, "Stop").click()
            button(page, "Stop the run").click()
            expect(page.locator(".heading .badge")).to_have_text("cancelled")
            job.wait()

        server.send(signal.SIGINT)
        assert server.wait() == 0 and "Traceback" not in server.output, server.output
        expect(page.get_by_role("alert").first).to_contain_text("still running?")
