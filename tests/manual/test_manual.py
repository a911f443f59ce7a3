"""Runs each Python block of the manual, and follows the links that the site's build does not see."""

import contextlib
import os
import pathlib
import re

import pytest

from tests.manual.pages import DOCS, PAGES, PROJECT, README, TUTORIAL, blocks, localized
from tests.support import servers, stores
from tests.support.processes import run_script
from tests.support.ranks import run_ranks

# What only the reader's site has, and what a test has instead.
LOCAL = {
    "/scratch/job": "scratch",
    "s3://lab/runs": "runs",
    'partition="gpu", gpus=8, time="4:00:00", setup=["module load cuda"]': 'time="5:00", setup=["true"]',
    "Trainer(..., ": "dict(",
}


def examples():
    for page in PAGES:
        for block in [] if page in (README, TUTORIAL) else blocks(page, "python"):  # see test_first_steps.py
            code = localized(block.code, LOCAL)
            marks = [pytest.mark.services, pytest.mark.xdist_group("slurm")] if "launch.slurm" in code else []
            if block.is_run:
                yield pytest.param(code, id=block.id, marks=marks)


def run_block(_rank, code, folder):
    from determined_lite import core
    from tests.manual import given

    os.chdir(folder)
    pathlib.Path("train.py").touch()
    names = dict(vars(given))
    if "SummaryWriter" in code:
        exec("from torch.utils.tensorboard import SummaryWriter", names)
    if "hydra" in code:
        exec("import hydra", names)
    with contextlib.ExitStack() as stack:
        if "core.init(" not in code:
            names["ctx"] = ctx = stack.enter_context(core.init(checkpoint_storage="runs"))
            names["folder"] = pathlib.Path("saved")
            ctx.checkpoint.download(ctx.checkpoint.save(given.state, 1).uuid, "saved")
        exec(code, names)
    return "ran"


@pytest.mark.parametrize("code", list(examples()))
@pytest.mark.slow
def test_a_block_runs(code, tmp_path, request):
    if "def test_" in code:
        prelude = "from tests.manual.given import core, main, testing, train\n"
        (tmp_path / "test_block.py").write_text(prelude + code)
        assert "1 passed" in run_script(
            tmp_path, "-m", "pytest", "test_block.py", env={"PYTHONPATH": PROJECT}
        )
        return
    if '"s3"' in code:
        request.getfixturevalue("moto_storage")
        for bucket in re.findall(r'"bucket": "(.*?)"', code):
            stores.s3_client(request.getfixturevalue("moto_server")).create_bucket(Bucket=bucket)
    if "launch.slurm" in code:
        request.getfixturevalue("slurm")
    closed = f"http://127.0.0.1:{servers.free_port()}/webhook"
    env = {"SLACK_WEBHOOK_URL": closed, "WANDB_MODE": "disabled"}
    assert run_ranks(run_block, 1, code, tmp_path, env=env, timeout=200) == ["ran"]


def anchors(page):
    titles = re.findall(r"^#+ (.*)", page.read_text(), re.M)
    return {re.sub(r"[^\w\- ]", "", title.lower()).replace(" ", "-") for title in titles}


def links(page):
    for target in re.findall(r"\]\((?!https?:)([^)\s]+)\)", page.read_text()):
        name, _, anchor = target.partition("#")
        yield (page.parent / name).resolve() if name else page, anchor


def test_links_work_in_the_repository():
    for page in (*PAGES, PROJECT / "CHANGELOG.md"):
        for path, anchor in links(page):
            assert path.exists() and (not anchor or anchor in anchors(path)), f"{page}: {path}#{anchor}"


def test_every_page_is_in_the_contents_and_in_the_site():
    pages = set(PAGES) - {README}
    for contents in (README, DOCS / "index.md"):
        listed = {path for page in (contents, DOCS / "reference/api/index.md") for path, _ in links(page)}
        assert pages - listed - {contents} == set()
    navigation = (PROJECT / "mkdocs.yml").read_text().partition("\nnav:")[2]
    assert {DOCS / name for name in re.findall(r"\S+\.md", navigation)} == pages


def test_the_variables_page_has_every_variable_that_the_manual_names():
    def named_in(*pages):
        return {name for page in pages for name in re.findall(r"DET_LITE_[A-Z_]*[A-Z]\b", page.read_text())}

    user_pages = (page for page in PAGES if page.parent.name != "internals")
    assert named_in(*user_pages) == named_in(DOCS / "reference/variables.md")
