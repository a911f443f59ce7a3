"""Runs each shell block of the manual, in a folder with a small script and a few finished runs."""

import re
import shutil
import subprocess

import pytest

import determined_lite
from tests.manual import shell
from tests.manual.pages import DOCS, PAGES, README, blocks, localized
from tests.release import surface
from tests.support.offline import NOWHERE

SCRIPT = """
import sys
from determined_lite import core

with core.init(hparams={"lr": 0.1}) as ctx:
    state = {"progress": {"total": 0}}
    for step in range(ctx.checkpoint.resume(state) + 1000, 4001, 1000):
        state["progress"]["total"] += step
        ctx.train.report_training_metrics(step, {"loss": ctx.hparams["lr"] / step})
        ctx.train.report_validation_metrics(step, {"loss": ctx.hparams["lr"] / step, "accuracy": 0.5})
        print("step", step)
        stop = ctx.preempt.should_preempt()
        ctx.checkpoint.save(state, step)
        if stop:
            sys.exit()
"""

EXPERIMENT = """
name: small
entrypoint: python train.py
hyperparameters: {lr: {type: double, minval: 0.1, maxval: 1}}
searcher: {name: random, metric: loss, max_trials: 1}
"""

SHELL_BLOCKS = {block: page for page in PAGES for block in blocks(page, "sh|bash")}


@pytest.fixture(scope="module")
def prepared():
    """Remembers the first test's folder, which is prepared under that test's clean environment."""
    return []


@pytest.fixture
def folder(prepared, tmp_path_factory, tmp_path):
    if not prepared:
        original = tmp_path_factory.mktemp("reader")
        (original / "train.py").write_text(SCRIPT)
        (original / "experiment.yaml").write_text(EXPERIMENT)
        commands = """
            det-lite run --run lm -- python train.py
            DET_LITE_RUN=tuned python train.py
            det-lite run experiment.yaml --run sweep
            det-lite checkpoints download lm@2000 outputs/2026-03-01/09-30-00
        """
        shell.run(original, commands, {"DET_LITE_STORAGE": original / "runs"})
        prepared.append(original)
    return shutil.copytree(prepared[0], tmp_path / "reader")


@pytest.mark.xdist_group("the manual's shell")
@pytest.mark.parametrize(
    "block",
    # test_first_steps.py runs the README's.
    [block for block, page in SHELL_BLOCKS.items() if block.is_run and page != README],
    ids=lambda block: block.id,
)
@pytest.mark.slow
def test_a_block_runs(block, folder):
    runs = folder / "runs"
    if SHELL_BLOCKS[block] == DOCS / "reference/experiment-file.md":
        (folder / "experiment.yaml").write_text(blocks(SHELL_BLOCKS[block], "yaml")[0].code)
    local = {
        "launch slurm": "launch slurm --dry-run",
        "launch beaker": "launch beaker --dry-run",
        "launch kubernetes": "launch kubernetes --dry-run",
        "/shared/runs": str(runs),
        "--nproc-per-node 8 ": "",  # The guide to several ranks starts two.
        "max_trials=128": "max_trials=2",
        "ID1,ID2": ",".join(each.uuid for each in determined_lite.open_run("lm", runs).checkpoints()[:2]),
    }
    code = localized(block.code, local)
    if not re.search("launch (beaker|kubernetes)", code):  # They refuse a folder, and contact nothing here.
        code = re.sub(r"s3://\S+", str(runs), code)
        assert "://" not in code
    env = {"DET_LITE_STORAGE": runs, "SLACK_WEBHOOK_URL": f"http://{NOWHERE}/hook", "WANDB_MODE": "disabled"}
    shell.run(folder, code, {**env, "HOME": folder})


def test_the_blocks_that_are_not_run_are_valid():
    known = surface.options_by_command()
    for block in (block for block in SHELL_BLOCKS if not block.is_run):
        subprocess.run(["bash", "-n"], input=block.code, text=True, check=True)
        for line in re.findall(r"det-lite [^#\n]*", block.code.replace("\\\n", "")):
            command = max((name for name in known if line.startswith(name)), key=len)
            assert set(re.findall(r" (--[\w-]+)", line.partition(" -- ")[0])) <= known[command], block.id
