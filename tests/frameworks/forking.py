"""Running scripts in processes forked from one that has imported the slow frameworks."""

import contextlib
import gc
import importlib
import json
import os
import pathlib
import runpy
import signal
import subprocess
import sys
import traceback

from tests.support.processes import wait_until

ROOT = pathlib.Path(__file__).parents[2]
EXAMPLES = ROOT / "examples"

_PRELOADED = (
    "boto3",
    "determined_lite.core._init",
    "determined_lite.integrations.lightning",
    "determined_lite.integrations.transformers",
    "determined_lite._internal.ranks.connected",
    "hydra",
    "peft",
    "tensorboard.compat.proto.event_pb2",
    "torch._dynamo",
    "torchdata.stateful_dataloader",
    "transformers.models.gpt2.modeling_gpt2",
)


class Server:
    def __init__(self):
        environment = {**os.environ, "HF_HUB_OFFLINE": "1", "PYTHONUNBUFFERED": "1"}
        self._process = subprocess.Popen(
            [sys.executable, "-m", __name__],
            cwd=ROOT,
            env=environment,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._process.communicate()

    def run(self, folder, script, *arguments, ranks=1, signal_at=None, env=None, expect=0):
        """Run a script in `folder`, with its storage there, and return every rank's output.

        `signal_at` is a step and a signal, which the chief gets on reporting that step. SIGKILL also waits
        for the run's first commit, since uploads can be any number of saves behind the loop.
        """
        from tests.support.ranks import NO_DNS, free_port, launcher_environment

        folder.mkdir(parents=True, exist_ok=True)
        port, tag = free_port(), os.urandom(4).hex()
        logs = [folder / f"output-{tag}-{rank}.txt" for rank in range(ranks)]
        output = lambda: "\n".join(log.read_text(errors="replace") for log in logs)  # noqa: E731
        with contextlib.ExitStack() as stack:
            for rank, log in enumerate(logs):
                log.touch()
                variables = {
                    **os.environ,
                    **NO_DNS,
                    "HF_HUB_OFFLINE": "1",
                    "GLOO_SOCKET_IFNAME": "lo" if sys.platform == "linux" else "lo0",
                    "DET_LITE_STORAGE": folder / "storage",
                    **(launcher_environment(rank, ranks, 1, port) if ranks > 1 else {}),
                    **(env or {}),
                }
                request = {
                    "argv": [str(word) for word in (script, *arguments)],
                    "variables": {name: str(value) for name, value in variables.items()},
                    "log": str(log),
                    "signal_at": signal_at if rank == 0 else None,
                }
                print(json.dumps(request), file=self._process.stdin, flush=True)
                stack.callback(_end_unless_ended, int(self._process.stdout.readline()), log)
            ends = [log.with_suffix(".code") for log in logs]
            wait_until(lambda: all(end.exists() for end in ends), 120, output)
        codes = [int(end.read_text()) for end in ends]
        assert codes[0] == expect and (expect or not any(codes)), f"{codes}\n{output()}"
        return output()


def _end_unless_ended(group, log):
    if not log.with_suffix(".code").exists():
        with contextlib.suppress(ProcessLookupError):
            os.killpg(group, signal.SIGKILL)


def _serve():
    replies = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    for module in _PRELOADED:
        importlib.import_module(module)
    # Compile these hundreds of patterns once, instead of in each process that saves a model.
    importlib.import_module("transformers.conversion_mapping").get_checkpoint_conversion_mapping("gpt2")
    gc.freeze()
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    for line in sys.stdin:
        if pid := os.fork():
            print(pid, file=replies, flush=True)
            continue
        replies.close()
        _watch(json.loads(line))


def _watch(request):
    os.setsid()
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    if not (pid := os.fork()):
        os._exit(_run(**request))
    code = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
    temporary = pathlib.Path(request["log"]).with_suffix(".temporary")
    temporary.write_text(str(code))
    temporary.rename(temporary.with_suffix(".code"))
    os._exit(0)


def _run(argv, variables, log, signal_at):
    os.chdir(os.path.dirname(log))
    os.environ.clear()
    os.environ.update(variables)
    descriptor = os.open(log, os.O_WRONLY | os.O_APPEND)
    os.dup2(descriptor, 1)
    os.dup2(descriptor, 2)
    sys.argv = argv
    if signal_at:
        _signal_on_report(*signal_at)
    try:
        runpy.run_path(argv[0], run_name="__main__")
    except SystemExit as leaving:
        return leaving.code if isinstance(leaving.code, int) else int(bool(leaving.code))
    except BaseException:
        traceback.print_exc()
        return 1
    return 0


def _signal_on_report(step, signum):
    from determined_lite import list_runs
    from determined_lite.core import TrainContext

    report = TrainContext._report

    def report_then_signal(self, group, reported, *rest):
        report(self, group, reported, *rest)
        if reported == step:
            TrainContext._report = report
            if signum == signal.SIGKILL:
                wait_until(lambda: any(run.checkpoints() for run in list_runs()))
            os.kill(os.getpid(), signum)

    TrainContext._report = report_then_signal


if __name__ == "__main__":
    _serve()
