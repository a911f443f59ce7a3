"""What the SDK costs a training loop, beside its peers: python -m benchmarks.loop"""

import statistics
import subprocess
import sys
import tempfile
import time
import timeit

from determined_lite import core

ROUNDS = 5
REPORTS = 10_000


def scalars(step):
    return {f"metric_{index}": 1 / (step + index + 1) for index in range(10)}


def report_ours(folder, rows):
    """Time the whole `with` block, so that storing the record and the event files is included."""
    with core.init(checkpoint_storage=folder) as ctx:
        for step, metrics in enumerate(rows):
            ctx.train.report_training_metrics(step, metrics)


def report_summary_writer(folder, rows):
    from torch.utils.tensorboard import SummaryWriter

    with SummaryWriter(folder) as writer:
        for step, metrics in enumerate(rows):
            for name, value in metrics.items():
                writer.add_scalar(name, value, step)


def microseconds_per_report(report, count):
    rows = [scalars(step) for step in range(count)]
    with tempfile.TemporaryDirectory() as folder:
        started = time.perf_counter()
        report(folder, rows)
        return (time.perf_counter() - started) / count * 1e6


def microseconds_per_question():
    with tempfile.TemporaryDirectory() as folder, core.init(checkpoint_storage=folder) as ctx:
        ctx.checkpoint.save({"counts": [1]}, 1).wait()  # from now on each call also looks for a failed save
        timer = timeit.Timer("ctx.preempt.should_preempt()", globals={"ctx": ctx})
        return statistics.median(timer.repeat(ROUNDS, 1_000_000))


def import_seconds(package, then=""):
    code = f"import time; t = time.perf_counter(); from {package} import core; {then}"
    code += "print(time.perf_counter() - t)"
    return float(subprocess.check_output([sys.executable, "-W", "ignore", "-c", code]))


def compare(work, unit, measure, ours, peer, peer_name):
    """The medians of alternating rounds, after one that warms both up."""
    rounds = [(measure(*ours), measure(*peer)) for _ in range(ROUNDS + 1)][1:]
    mine, theirs = (statistics.median(column) for column in zip(*rounds, strict=True))
    print(f"{work}: {mine:.3g} {unit}; {peer_name} {theirs:.3g} {unit}; ratio {mine / theirs:.3f}")


def main():
    ours, peer = (report_ours, REPORTS), (report_summary_writer, REPORTS // 5)
    compare("Report 10 scalars", "µs", microseconds_per_report, ours, peer, "SummaryWriter")
    print(f"should_preempt(): {microseconds_per_question():.3g} µs")
    compare("Import core", "s", import_seconds, ("determined_lite",), ("determined",), "determined")
    # Ours loads its modules when core.init is first touched, so the figure above alone would flatter it.
    ours, peer = ("determined_lite", "core.init; "), ("determined", "core.init; ")
    compare("Import core, and load core.init", "s", import_seconds, ours, peer, "determined")


if __name__ == "__main__":
    main()
