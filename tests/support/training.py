"""The smallest training script: its whole state is a running total."""

from determined_lite import core, open_run


def total_at(step):
    return step * (step + 1) // 2


def save(ctx, step, **metadata):
    with ctx.checkpoint.store_path({"steps_completed": step, **metadata}) as (path, uuid):
        (path / "state").mkdir()
        (path / "state" / "total").write_text(str(total_at(step)))
        (path / "step").write_text(str(step))
    return uuid


def restore(ctx):
    """Check that the latest checkpoint's files belong together, and return its step."""
    if ctx.info.latest_checkpoint is None:
        return 0
    with ctx.checkpoint.restore_path(ctx.info.latest_checkpoint) as path:
        step = int((path / "step").read_text())
        assert int((path / "state" / "total").read_text()) == total_at(step)
    return step


def make_run(storage, steps, name="job", **options):
    """Continue a run with a checkpoint at each of `steps`, and return their ids."""
    with core.init(checkpoint_storage=storage, run=name, **options) as ctx:
        restore(ctx)
        return [save(ctx, step) for step in steps]


def resumed_step(storage, name="job"):
    with core.init(checkpoint_storage=storage, run=name) as ctx:
        return restore(ctx)


def saved_steps(storage, name="job"):
    return [checkpoint.steps_completed for checkpoint in open_run(name, storage).checkpoints()]


def files_under(folder):
    return {
        path.relative_to(folder).as_posix(): path.read_bytes() for path in folder.rglob("*") if path.is_file()
    }
