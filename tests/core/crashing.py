"""Kills a run at each of its storage operations in turn, and checks what then resumes.

It is a program of its own, so that it can fork from a process with no threads.
"""

import itertools
import os
import signal
import sys

from determined_lite import core, errors, open_run
from determined_lite._internal.storage import locate
from tests.support.training import restore, save

LAST_STEP = 2
FOLDER_CALLS = ("fsync", "link", "mkdir", "rename", "replace", "rmdir", "unlink")
BUCKET_CALLS = ("create", "delete", "delete_many", "delete_tree", "put", "put_file", "put_pieces")


def train(storage, tell=lambda step: None):
    with core.init(checkpoint_storage=storage, run="job", keep=core.Keep(latest=1)) as ctx:
        done = restore(ctx)
        for step in range(done + 1, LAST_STEP + 1):
            ctx.train.report_training_metrics(step, {"loss": 1 / step})
            save(ctx, step)
            tell(step)
    return done


def die_at(fatal, store):
    calls = itertools.count()
    owner, names = (os, FOLDER_CALLS) if store.local_root else (type(store), BUCKET_CALLS)

    def counted(real):
        def call(*arguments, **options):
            if next(calls) == fatal:
                os.kill(os.getpid(), signal.SIGKILL)
            return real(*arguments, **options)

        return call

    for name in names:
        setattr(owner, name, counted(getattr(owner, name)))


def crash(store, fatal):
    """Whether the run was killed, and the last step whose save it saw return."""
    reading, writing = os.pipe()
    if (pid := os.fork()) == 0:
        die_at(fatal, store)
        train(store, lambda step: os.write(writing, bytes([step])))
        os._exit(0)
    os.close(writing)
    code = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
    assert code in (0, -signal.SIGKILL), code
    with os.fdopen(reading, "rb") as told:
        return code != 0, max(told.read(), default=0)


def check(store, acknowledged):
    try:
        listed = [checkpoint.steps_completed for checkpoint in open_run("job", store).checkpoints()]
    except errors.RunNotFound:
        listed = []
    resumed = train(store)
    # The kill may fall between a commit and its return.
    assert resumed in (acknowledged, acknowledged + 1), (resumed, acknowledged)
    assert resumed == max(listed, default=0)

    run = open_run("job", store)
    assert run.metrics() == [{"loss": 1 / step, "steps_completed": step} for step in range(1, LAST_STEP + 1)]
    [kept] = run.checkpoints()
    assert kept.steps_completed == LAST_STEP
    state = run._log.state
    assert not state.intents and not state.deleting
    if (folder := store.local_path(kept.uuid)) is not None:
        assert sorted(os.listdir(folder.parent)) == sorted([".det-lite", kept.uuid, "local"])
    else:
        assert not any(list(store.list(uuid)) for uuid in state.abandoned)
    return resumed


def main(root, stride):
    train(f"{root}/warm-up")
    resumed = set()
    for fatal in itertools.count(step=stride):
        store = locate.open_store(f"{root}/{fatal}")
        killed, acknowledged = crash(store, fatal)
        resumed.add(check(store, acknowledged))
        if not killed:
            print(f"crashed at {fatal} operations, and resumed at steps {sorted(resumed)}")
            return


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]))
