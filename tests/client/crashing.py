"""Kills each change of the registry at one storage operation after another, and checks what is left.

It is a program of its own, so that it can fork from a process with no threads.
"""

import itertools
import os
import shutil
import signal
import sys

from determined_lite import open_run
from determined_lite._internal.query import models
from determined_lite._internal.record.models.model_log import ModelLog
from determined_lite._internal.storage.locate import open_store
from tests.core.crashing import die_at
from tests.support.training import make_run


def versions_and_pins(store):
    versions = {(f"lm:{n}", it["uuid"]) for n, it in ModelLog(store, "lm").state.versions.items()}
    pins = {(pin, it.uuid) for it in open_run("job", store).checkpoints() for pin in it.model_versions}
    return versions, pins


def crash_everywhere(start, change):
    """Return the storage that the change leaves when nothing kills it."""
    before = versions_and_pins(open_store(start))[0]
    for fatal in itertools.count():
        store = open_store(shutil.copytree(start, folder := f"{start}-{fatal}"))
        if (pid := os.fork()) == 0:
            die_at(fatal, store)
            change(store)
            os._exit(0)
        code = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
        assert code in (0, -signal.SIGKILL), code
        versions, pins = versions_and_pins(store)
        assert versions <= pins, (fatal, versions, pins)
        if versions == before or versions != pins:
            change(store)
        versions, pins = versions_and_pins(store)
        assert versions == pins != before, (fatal, versions, pins)
        if code == 0:
            print(f"crashed at {fatal} operations, and left {sorted(name for name, _ in versions)}")
            return folder


def main(root):
    first, second = make_run(storage := f"{root}/storage", [1, 2])
    storage = crash_everywhere(storage, lambda store: models.register(store, "lm", first))
    models.register(open_store(storage), "lm", second)
    storage = crash_everywhere(storage, lambda store: ModelLog(store, "lm").remove_version(1))
    crash_everywhere(storage, lambda store: ModelLog(store, "lm").remove())


if __name__ == "__main__":
    main(*sys.argv[1:])
