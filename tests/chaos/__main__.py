"""The chaos test: `python -m tests.chaos --faults 200 --seed 1 --storage folder`.

docs/internals/chaos-tests.md describes it.
"""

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
    parser.add_argument("--supervised", type=int, default=2, help="faults under `det-lite run` after a hang")
    parser.add_argument("--kinds", nargs="+", help="only these kinds, named as in faults.py")
    return parser.parse_args()


def enter_mount_namespace():
    """Restart in a private mount namespace, so that our tmpfs is hidden from others and freed at exit."""
    if _INSIDE not in os.environ:
        clean = {name: value for name, value in os.environ.items() if not name.startswith(_AMBIENT)}
        unshare = ["unshare", "--mount", *(["--map-root-user"] if os.geteuid() else [])]
        command = [*unshare, sys.executable, "-m", __package__, *sys.argv[1:]]
        os.execvpe(command[0], command, {**clean, **OFFLINE_ENVIRONMENT, _INSIDE: "1"})


def inject(harness, options):
    from tests.chaos import faults

    plan = random.Random(options.seed)
    names = faults.shuffled_rounds(options.kinds or list(faults.KINDS), options.faults, plan)
    for number, name in enumerate(names):
        draw = random.Random(plan.random())
        harness.supervise_from_now("hang" in names[max(number - options.supervised, 0) : number + 1])
        # Without this wait, the fault hits a start, a resume, or the recovery from the last fault.
        if draw.random() < 0.65:
            harness.run_to_next_save()
        harness.run_for(draw.uniform(0.01, 0.4))
        step = max((commit.step for commit in harness.saves()), default=0)
        harness.note(f"FAULT {number + 1}: {name}, at step {step}")
        faults.KINDS[name](harness, draw)
        print(".", end="", flush=True)
    print("", ", ".join(f"{n} {name}" for name, n in sorted(collections.Counter(names).items())), flush=True)


def finish(harness):
    """Give the job its last step, let it complete, and collect the garbage."""
    harness.supervise_from_now(False)
    harness.run_to_next_save()
    harness.kill_job()
    harness.wait_for_exit(harness.job)
    last_step = max(commit.step for commit in harness.state.checkpoints.values()) + 20
    (harness.folder / "last-step").write_text(str(last_step))
    harness.start_job()
    assert harness.wait_for_exit(harness.job) == [0, 0] and harness.state.completed, (
        "the last start did not complete"
    )
    harness.start_gc()
    assert harness.wait_for_exit(harness.collector) == [0], "the last gc failed"
    return last_step


def run(folder, options):
    """Run the job through the faults, and return the invariants that it broke."""
    from determined_lite import testing
    from tests.chaos import invariants, job, places, starts
    from tests.chaos.harness import Harness

    starts.preload()
    with contextlib.ExitStack() as stack:
        disk = stack.enter_context(places.Disk(folder / "disk"))
        place = places.PLACES[options.storage](stack, disk)
        harness = stack.enter_context(Harness(folder, place, disk.path / "staging"))
        try:
            inject(harness, options)
            last_step = finish(harness)
            (losses, first), (_, second) = testing.run_ranks(job.undisturbed, 2, last_step, timeout=600)
            problems = [
                *invariants.weights(harness, [first, second]),
                *invariants.metrics(harness, losses),
                *invariants.log(harness),
                *invariants.leftovers(harness),
            ]
            attempts = len(harness.state.attempts)
            print(f"{last_step} steps in {attempts} attempts, {harness.log.length} log entries")
        except AssertionError as error:
            problems = [str(error)]
        for key in place.keys() if problems else ():
            with contextlib.suppress(OSError):
                (folder / "storage" / key).parent.mkdir(parents=True, exist_ok=True)
                (folder / "storage" / key).write_bytes(place.read(key))
        return problems


def main():
    options = parse_arguments()
    enter_mount_namespace()
    folder, began = pathlib.Path(tempfile.mkdtemp(prefix="chaos-")), time.monotonic()
    print(f"Seed {options.seed}, on {options.storage}. The story is in {folder}/story.txt", flush=True)
    if problems := run(folder, options):
        sys.exit("\n".join(["FAILED", *problems, f"The story and a copy of the storage stay in {folder}"]))
    shutil.rmtree(folder)
    print(f"Survived {options.faults} faults in {time.monotonic() - began:.0f} s")


if __name__ == "__main__":
    main()
