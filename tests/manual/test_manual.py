"""Runs each Python block of the README and the docs, and follows their links."""

import contextlib
import itertools
import os
import pathlib
import re

import pytest

from tests.support import servers, stores
from tests.support.processes import run_script
from tests.support.ranks import run_ranks

PROJECT = pathlib.Path(__file__).parents[2]
PAGES = [PROJECT / "README.md", *sorted(PROJECT.glob("docs/*.md"))]

# What only the reader's site has, and what a test has instead.
LOCAL = {
    '"steps": 10_000': '"steps": 4',
    "/scratch/job": "scratch",
    'partition="gpu", gpus=8, time="4:00:00", setup=["module load cuda"]': 'time="5:00", setup=["true"]',
    "Trainer(..., ": "dict(",
}


def blocks():
    for page in PAGES:
        for number, code in enumerate(re.findall(r"^```python\n(.*?)^```", page.read_text(), re.S | re.M), 1):
            for theirs, ours in LOCAL.items():
                code = code.replace(theirs, ours)
            marks = [pytest.mark.services, pytest.mark.xdist_group("slurm")] if "launch.slurm" in code else []
            yield pytest.param(code, id=f"{page.stem}-{number}", marks=marks)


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


@pytest.mark.parametrize("code", list(blocks()))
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


def test_links_lead_somewhere_and_the_readme_lists_every_page():
    linked = {page: set() for page in PAGES}
    for page in PAGES:
        for target in re.findall(r"\]\((?!https?:)([^)\s]+)\)", page.read_text()):
            name, _, anchor = target.partition("#")
            path = (page.parent / name).resolve() if name else page
            assert path.exists() and (not anchor or anchor in anchors(path)), f"{page.name} links to {target}"
            linked[page].add(path)
    assert set(itertools.islice(PAGES, 1, None)) - linked[PAGES[0]] == set()
