import json

from determined_lite import hooks
from determined_lite._internal.record.run_log import RunLog
from determined_lite._internal.storage.locate import open_store
from tests.cli.support import det_lite


class Recorder(hooks.Hook):
    def __init__(self):
        self.events = []

    def of(self, kind):
        return [event for name, event in self.events if name == kind]

    def on_start(self, start):
        self.events.append(("start", start))

    def on_metrics(self, report):
        self.events.append(("metrics", report))

    def on_progress(self, at):
        self.events.append(("progress", at))

    def on_epoch(self, at):
        self.events.append(("epoch", at))

    def on_checkpoint(self, checkpoint):
        self.events.append(("checkpoint", checkpoint))

    def on_alert(self, alert):
        self.events.append(("alert", alert))

    def on_end(self, end):
        self.events.append(("end", end))


def with_long_timeout(hook):
    """Raise `exit_timeout`, because a loaded test machine needs longer than the default."""
    hook.exit_timeout = 120
    return hook


def save(ctx, step):
    with ctx.checkpoint.store_path({"steps_completed": step}) as (folder, uuid):
        (folder / "weights").write_text(str(step))
    return uuid


def restore(ctx):
    if ctx.info.latest_checkpoint is None:
        return 0
    with ctx.checkpoint.restore_path(ctx.info.latest_checkpoint) as folder:
        return int((folder / "weights").read_text())


def about(storage, run="lm"):
    return RunLog(open_store(storage), run).state.about


def sync(*arguments, expect=0):
    """What `det-lite sync` says of each attempt."""
    return list(map(json.loads, det_lite("sync", "--json", *arguments, expect=expect).stdout.splitlines()))
