"""Storage for the fuzzers: `python -m tests.chaos.sample FOLDER` writes every kind of document into it."""

import os
import sys

import numpy

from determined_lite import core, open_run
from determined_lite._internal.checkpoint import catalog
from determined_lite._internal.record import trackers
from determined_lite._internal.record.run_log import RunLog
from determined_lite._internal.storage.locate import open_store
from tests.support.processes import wait_until
from tests.support.training import make_run

RUN, NEIGHBOUR = "job", "neighbour"
HPARAMS = {"lr": 0.1}
LAST_SAVE = 9


def state_at(step):
    return {"weights": numpy.full(3, float(step)), "progress": {"step": step}}


def _train(ctx, last_step):
    for step in range(ctx.checkpoint.resume(state_at(0)) + 1, last_step + 1):
        ctx.train.report_training_metrics(step, {"loss": 1 / step}, [{"loss": 1.0}])
        ctx.checkpoint.save(state_at(step), step).wait()
        ctx.train.report_validation_metrics(step, {"loss": 1 / step})
        ctx.train.report_progress(step / 10)


def main(storage):
    make_run(storage, [1], name=NEIGHBOUR)
    store, options = open_store(storage), {"checkpoint_storage": storage, "run": RUN, "hparams": HPARAMS}
    with core.init(**options, keep=core.Keep(latest=3)) as ctx:
        _train(ctx, 6)
        ctx.train.set_status("training")
    trackers.remember(RunLog(store, RUN), "links", {"Board": {"id": "a", "url": None}})

    ctx = core.init(**options)
    _train(ctx, LAST_SAVE)
    ctx.train.set_metadata({"note": "text"})
    ctx.train.set_status("about to crash")
    run = open_run(RUN, storage)
    catalog.Catalog(store).pin(run.checkpoints()[0].uuid, "wanted")
    wait_until(lambda: run.status and len(run.metrics("validation")) == LAST_SAVE)
    RunLog(store, RUN).request_stop()
    with ctx.checkpoint.store_path({"steps_completed": LAST_SAVE}) as (path, _):
        (path / "half").write_text("written")
        os._exit(0)


if __name__ == "__main__":
    main(sys.argv[1])
