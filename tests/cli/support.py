"""Calling `det-lite`, and a script that can be crashed and held at chosen places."""

import gc
import io
import json
import logging
import sys
import types

import pytest

from determined_lite import cli
from tests.support.processes import Job, write_script

COMMAND = (sys.executable, "-m", "determined_lite")

_SCRIPT = """
    import argparse, os, signal, sys, time
    from determined_lite import core

    parser = argparse.ArgumentParser()
    parser.add_argument("--steps", type=int, default=30)
    parser.add_argument("--crash", type=int, nargs="*", default=[], help="a step for each attempt")
    parser.add_argument("--hold", type=int, help="the step from which on it waits for a stop or a file")
    parser.add_argument("--hold-save", type=int, help="the step in whose save it waits for input")
    parser.add_argument("--on-stop", default="save", choices=["save", "crash", "hang-once", "never-ask"])
    parser.add_argument("--pause", type=float, default=0)
    args = parser.parse_args()

    with core.init() as ctx:
        attempt, done = ctx.info.attempt, 0
        if ctx.info.latest_checkpoint:
            with ctx.checkpoint.restore_path(ctx.info.latest_checkpoint) as path:
                done = int((path / "step").read_text())
        print(f"attempt {attempt} begins after {done}")
        if "x" in ctx.hparams:  # In a search.
            ctx.train.report_validation_metrics(done, {"loss": ctx.hparams["x"]})
        for step in range(done + 1, args.steps + 1):
            time.sleep(args.pause)
            ctx.train.report_training_metrics(step, {"loss": 1 / step, "by": attempt})
            if args.crash[attempt - 1 : attempt] == [step]:
                raise RuntimeError(f"crash at {step}")
            stop = False
            if args.hold and step >= args.hold:
                print("holding")
                while not stop and not os.path.exists("go"):
                    stop = args.on_stop != "never-ask" and ctx.preempt.should_preempt()
                    open(f"held-{attempt}", "w").close()
                    time.sleep(0.02)
            if stop and args.on_stop == "hang-once" and attempt == 1:
                signal.pause()
            if stop and args.on_stop == "crash":
                os.kill(os.getpid(), signal.SIGKILL)
            if stop or step % 10 == 0:
                with ctx.checkpoint.store_path({"steps_completed": step}) as (path, _):
                    (path / "step").write_text(str(step))
                    (path / "state").mkdir()
                    (path / "state" / "total").write_text(str(sum(range(step + 1))))
                    if step == args.hold_save:
                        input("saving")
                        path.mkdir(exist_ok=True)
                        (path / "late").write_text("written after waking")
            if stop:
                sys.exit()
"""


def det_lite(*arguments, expect=0, stdin=None):
    """Run `det-lite` in this process, which is 100 times faster. `COMMAND` starts a real process."""
    logger = logging.getLogger("determined_lite")
    level, stdout, stderr = logger.level, io.TextIOWrapper(io.BytesIO(), "utf-8"), io.StringIO()
    with pytest.MonkeyPatch.context() as patch, pytest.raises(SystemExit) as ending:
        streams = {"stdin": stdin or io.StringIO(), "stdout": stdout, "stderr": stderr}
        for name, value in {"argv": ["det-lite", *map(str, arguments)], **streams}.items():
            patch.setattr(sys, name, value)
        patch.setattr(sys, "excepthook", sys.excepthook)
        patch.setattr(logger, "handlers", [])
        patch.setattr(logger, "propagate", False)
        try:
            cli.main()
        finally:
            logger.setLevel(level)
            gc.enable()
    stdout.flush()
    result = types.SimpleNamespace(stdout=stdout.buffer.getvalue().decode(), stderr=stderr.getvalue())
    assert ending.value.code == expect, result.stdout + result.stderr
    return result


def as_json(*arguments, **options):
    def refuse(constant):
        raise AssertionError(f"{constant} is not JSON")

    return json.loads(det_lite(*arguments, "--json", **options).stdout, parse_constant=refuse)


def script(folder):
    path = folder / "train.py"
    return path if path.exists() else write_script(path, _SCRIPT)  # Another process may be reading it.


def training(folder, *arguments, lease=30):
    """The script as run "job", with no supervisor."""
    return Job(
        folder, script(folder), *arguments, env={"DET_LITE_RUN": "job", "DET_LITE_LEASE_SECONDS": lease}
    )


def supervised(folder, *arguments, lease=30):
    command = ["run", "--run", "job", "--", sys.executable, script(folder), *arguments]
    return Job(folder, *command, command=COMMAND, env={"DET_LITE_LEASE_SECONDS": lease})


def search(folder, *arguments, trials=2, env=None):
    """A worker of experiment "sweep", whose trials run the script."""
    config = {
        "name": "sweep",
        "entrypoint": [sys.executable, str(script(folder)), *map(str, arguments)],
        "hyperparameters": {"x": {"type": "categorical", "vals": list(range(trials))}},
        "searcher": {"name": "grid", "metric": "loss"},
    }
    (folder / "sweep.json").write_text(json.dumps(config))
    return Job(folder, "run", "sweep.json", command=COMMAND, env=env)
