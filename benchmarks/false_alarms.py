"""Counts the guard's false alarms on healthy runs of the examples: python -m benchmarks.false_alarms"""

import functools
import importlib
import multiprocessing
import os
import pathlib
import runpy
import sys
import tempfile

from determined_lite import core, list_runs
from determined_lite._internal.health.guard import Detector
from determined_lite.testing._ranks import free_port, launcher_environment

EXAMPLES = pathlib.Path(__file__).parents[1] / "examples"
# Small batches and high learning rates make the loss noisy, and long runs take it close to 0.
RUNS = {
    "char_transformer.py": ["", "--lr 0.02 --steps 500"],
    "asha/train.py": [""],
    "ddp.py": ["", "--seed 1 --lr 0.05", "--seed 2 --lr 0.1", "--seed 3 --steps 5000"],
    "hydra/train.py": ["", "seed=1 batch_size=1", "seed=2 batch_size=4", "seed=3 optimizer.lr=0.05"],
    "lightning_trainer.py": ["", "--seed 1 --lr 0.1"],
    "transformers_trainer.py": ["", "--seed 1 --lr 0.02 --steps 500"],
}
INTERVALS = (5, 20)


def train(script, arguments, folder):
    """Run the example as it is, except that it gets a guard."""
    os.chdir(folder)
    os.environ.update(DET_LITE_STORAGE=f"{folder}/runs", HF_HUB_OFFLINE="1")
    if script.name == "ddp.py":
        os.environ.update(
            {key: str(value) for key, value in launcher_environment(0, 1, 1, free_port()).items()}
        )
    with open("output", "w") as output:
        os.dup2(output.fileno(), 1)
        os.dup2(output.fileno(), 2)
    core.init = functools.partial(core.init, guard=core.Guard(retries=0))
    sys.argv = [str(script), *arguments.split()]
    runpy.run_path(str(script), run_name="__main__")


def replay(losses):
    """Return whether the guard trips on these losses, and the most spikes that it sees in a row."""
    detector, longest = Detector(core.Guard()), 0
    for step, loss in enumerate(losses):
        if detector.add(step, loss):
            return True, len(detector.unusual)
        longest = max(longest, len(detector.unusual))
    return False, longest


def measure(name, arguments):
    """Return the number of reports, the alarms, and the most spikes in a row."""
    with tempfile.TemporaryDirectory() as folder:
        process = multiprocessing.get_context("fork").Process(
            target=train, args=(EXAMPLES / name, arguments, folder)
        )
        process.start()
        process.join()
        output = pathlib.Path(folder, "output").read_text(errors="replace")
        if process.exitcode and "Diverged" not in output:
            sys.exit(output)
        [run] = list_runs(f"{folder}/runs")
        losses = [row["loss"] for row in run.metrics() if "loss" in row]
    # A script may report less often: every nth loss, or the mean since its last report.
    curves = [losses, *(losses[::n] for n in INTERVALS)]
    curves += [[sum(losses[at : at + n]) / n for at in range(0, len(losses) - n, n)] for n in INTERVALS]
    trips, longest = zip(*map(replay, curves), strict=True)
    return len(losses), bool(process.exitcode) + output.count("is unhealthy") + sum(trips), max(longest)


def main():
    for module in (
        "torch._dynamo",
        "lightning",
        "transformers.trainer",
        "transformers.models.gpt2.modeling_gpt2",
    ):
        importlib.import_module(module)
    print("| Example | Runs | Reports | False alarms | Most spikes in a row |\n|---|---|---|---|---|")
    total = 0
    for name, variants in RUNS.items():
        reports, alarms, longest = zip(*(measure(name, arguments) for arguments in variants), strict=True)
        print(
            f"| `{name}` | {len(variants)} | {sum(reports):,} | {sum(alarms)} | {max(longest)} |", flush=True
        )
        total += sum(alarms)
    sys.exit(bool(total))


if __name__ == "__main__":
    main()
