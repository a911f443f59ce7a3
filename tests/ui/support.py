"""Real runs to show, and a server for them."""

import contextlib
import os
import pathlib
import socket
import threading

import numpy
import uvicorn

from determined_lite import core
from determined_lite._internal.query.watching.watcher import RunWatcher
from determined_lite._internal.ui.server import make_app

TOKEN = "the-token"
MARKUP = "<img src=x onerror=alert(1)>"
# A name with all that is special in a URL or in HTML.
ODD_NAME = f"50%25 #1?&{MARKUP}"


class Crash(Exception):
    pass


def train(storage, run, *, steps=40, crash_at=None, lr=0.1, media=False, **options):
    """It saves every 10 steps."""
    with contextlib.suppress(Crash):
        with core.init(
            checkpoint_storage=storage, run=run, hparams={"lr": lr, "layers": 2}, **options
        ) as ctx:
            state = {"model": {"weight": 0.0}}
            for step in range(ctx.checkpoint.resume(state) + 1, steps + 1):
                state["model"]["weight"] = float(step)
                ctx.train.report_training_metrics(step, {"epochs": 1, "loss": lr / step, "phase": "main"})
                if step == crash_at:
                    raise Crash("out of cheese")
                if step % 10 == 0:
                    ctx.train.report_validation_metrics(step, {"loss": 2 * lr / step, "accuracy": step / 100})
                    ctx.train.report_progress(step / steps)
                    if media:
                        ctx.train.report_media(step, samples(step))
                    ctx.checkpoint.save(state, step)


def samples(step):
    return {
        "picture": numpy.zeros((8, step, 3), numpy.uint8),
        "words": f"{MARKUP} at {step}",
        "answers": [{"prompt": MARKUP, "score": step}],
        "weights": numpy.arange(100.0),
    }


def destroy_log(storage, run):
    for path in pathlib.Path(storage, ".det-lite/runs", run).rglob("*.json"):
        path.write_bytes(os.urandom(50))


@contextlib.contextmanager
def serving(storage, read_only=False):
    """Yield the address of a server on a thread, which costs far less than a process."""
    app = make_app(RunWatcher(storage), TOKEN, read_only=read_only)
    server = uvicorn.Server(uvicorn.Config(app, lifespan="off", ws="none", log_config=None, access_log=False))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        thread = threading.Thread(target=server.run, args=([listener],))
        thread.start()
        try:
            yield f"http://127.0.0.1:{listener.getsockname()[1]}"
        finally:
            server.should_exit = True
            thread.join()
