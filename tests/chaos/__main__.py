"""The chaos test: `python -m tests.chaos --faults 200 --seed 1 --storage folder`. See docs/chaos.md."""

import argparse
import collections
import contextlib
import os
import pathlib
import random
import shutil
import sys
import tempfile
import time

from tests.support.offline import OFFLINE_ENVIRONMENT

_INSIDE = "CHAOS_MOUNT_NAMESPACE"
_AMBIENT = ("DET_", "SLURM_", "BEAKER_", "TORCHELASTIC_", "AWS_")


def parse_arguments():
    parser = argparse.ArgumentParser("python -m tests.chaos", description="Train through random faults.")
    parser.add_argument("--faults", type=int, default=200)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--storage", choices=["folder", "minio"], default="folder")
    parser.add_argument("--supervised", type=int, default=6, help="faults under a real `det-lite run`")
    parser.add_argument("--kinds", nargs="+", help="only these kinds, named as in faults.py")
    return parser.parse_args()


def enter_mount_namespace():
    """So that nobody else sees our tmpfs, and it goes when we do."""
    if _INSIDE not in os.environ:
        clean = {name: value for name, value in os.environ.items() if not name.startswith(_AMBIENT)}
        unshare = ["unshare", "--mount", *(["--map-root-user"] if os.geteuid() else [])]
        command = [*unshare, sys.executable, "-m", __package__, *sys.argv[1:]]
        os.execvpe(command[0], command, {**clean, **OFFLINE_ENVIRONMENT, _INSIDE: "1"})


def inject(arena, options):
    from tests.chaos import faults

    plan = random.Random(options.seed)
    names = faults.deal(options.kinds or list(faults.KINDS), options.faults, plan)
    count = min(options.supervised, options.faults)
    first = plan.randint(0, options.faults - count)
    for number, name in enumerate(names):
        draw = random.Random(plan.random())
        arena.supervise = first <= number < first + count
        if arena.job and arena.job.is_supervised != arena.supervise:
            arena.kill_job()
            arena.see_out(arena.job)
        # Without this wait, the fault meets a start, a resume, or the aftermath of the last fault.
        if draw.random() < 0.65 or number == first:
            arena.run_to_next_save()
        arena.run_for(draw.uniform(0.01, 0.4))
        arena.tell(f"FAULT {number + 1}: {name}, at step {max((c.step for c in arena.saves()), default=0)}")
        faults.KINDS[name](arena, draw)
        print(".", end="", flush=True)
    print("", ", ".join(f"{n} {name}" for name, n in sorted(collections.Counter(names).items())), flush=True)


def finish(arena):
    """Give the job its last step, let it complete, and collect the garbage."""
    arena.supervise = False
    arena.run_to_next_save()
    arena.kill_job()
    arena.see_out(arena.job)
    last_step = max(commit.step for commit in arena.state.checkpoints.values()) + 20
    (arena.folder / "last-step").write_text(str(last_step))
    arena.start_job()
    assert arena.see_out(arena.job) == [0, 0] and arena.state.completed, "the last start did not complete"
    arena.start_gc()
    assert arena.see_out(arena.collector) == [0], "the last gc failed"
    return last_step


def run(folder, options):
    """Returns the complaints."""
    from determined_lite import testing
    from tests.chaos import job, places, starts, verdict
    from tests.chaos.arena import Arena

    starts.preload()
    with contextlib.ExitStack() as stack:
        disk = stack.enter_context(places.Disk(folder / "disk"))
        place = places.PLACES[options.storage](stack, disk)
        arena = stack.enter_context(Arena(folder, place, disk.path / "staging"))
        try:
            inject(arena, options)
            last_step = finish(arena)
            (losses, first), (_, second) = testing.run_ranks(job.undisturbed, 2, last_step, timeout=600)
            complaints = [
                *verdict.weights(arena, [first, second]),
                *verdict.metrics(arena, losses),
                *verdict.log(arena),
                *verdict.debris(arena),
            ]
            print(
                f"{last_step} steps in {len(arena.state.attempts)} attempts, {arena.log.length} log entries"
            )
        except AssertionError as error:
            complaints = [str(error)]
        for key in place.keys() if complaints else ():
            with contextlib.suppress(OSError):
                (folder / "storage" / key).parent.mkdir(parents=True, exist_ok=True)
                (folder / "storage" / key).write_bytes(place.read(key))
        return complaints


def main():
    options = parse_arguments()
    enter_mount_namespace()
    folder, began = pathlib.Path(tempfile.mkdtemp(prefix="chaos-")), time.monotonic()
    print(f"Seed {options.seed}, on {options.storage}. The story is in {folder}/story.txt", flush=True)
    if complaints := run(folder, options):
        sys.exit("\n".join(["FAILED", *complaints, f"The story and a copy of the storage stay in {folder}"]))
    shutil.rmtree(folder)
    print(f"Survived {options.faults} faults in {time.monotonic() - began:.0f} s")


if __name__ == "__main__":
    main()
