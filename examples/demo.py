"""Trains the character transformer through a SIGTERM and a SIGKILL, and compares it with an unbroken run.

python examples/demo.py [TEXT_FILE]
"""

import hashlib
import os
import pathlib
import signal
import subprocess
import sys
import tempfile

from determined_lite import list_runs

COMMAND = [sys.executable, str(pathlib.Path(__file__).with_name("char_transformer.py")), *sys.argv[1:]]


def train(storage, stop_with=None, at_step=None):
    environment = {**os.environ, "DET_LITE_STORAGE": str(storage), "OMP_NUM_THREADS": "1"}
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    with subprocess.Popen(COMMAND, env=environment, **pipes) as process:
        for line in process.stdout:
            print("   ", line, end="", flush=True)
            if stop_with and line.startswith(f"step {at_step}:"):
                print(f"--> {stop_with.name}", flush=True)
                process.send_signal(stop_with)
    if process.returncode != {None: 0, signal.SIGTERM: 75, signal.SIGKILL: -signal.SIGKILL}[stop_with]:
        sys.exit(f"Training ended with {process.returncode}.")


def final_weights(run, scratch):
    """A digest of the model's tensors in the last checkpoint, read with the stock safetensors library."""
    from safetensors.numpy import load_file

    tensors = {}
    for path in run.checkpoints()[-1].download(scratch).glob("model-*.safetensors"):
        tensors.update(load_file(path))
    if not tensors:
        sys.exit(f"The last checkpoint of {run.name} holds no weights.")
    digest = hashlib.sha256(b"".join(tensors[name].tobytes() for name in sorted(tensors))).hexdigest()
    return f"{sum(array.size for array in tensors.values()):,} weights, SHA-256 {digest[:32]}"


def main():
    with tempfile.TemporaryDirectory() as name:
        folder = pathlib.Path(name)
        print("An uninterrupted run:")
        train(folder / "unbroken")
        print("\nThe same command in other storage, until SIGTERM asks it to save and stop:")
        train(folder / "broken", signal.SIGTERM, at_step=80)
        print("\nThe same command again, until SIGKILL gives it no warning:")
        train(folder / "broken", signal.SIGKILL, at_step=180)
        print("\nThe same command again:")
        train(folder / "broken")

        [unbroken], [broken] = list_runs(folder / "unbroken"), list_runs(folder / "broken")
        weights = [final_weights(run, folder / f"weights-{n}") for n, run in enumerate((unbroken, broken))]
        print(f"\nAttempts:      {', '.join(attempt.state for attempt in broken.attempts)}")
        print(f"Uninterrupted: {weights[0]}\nInterrupted:   {weights[1]}")
        if weights[0] != weights[1] or unbroken.metrics() != broken.metrics():
            sys.exit("The runs differ.")
        print(f"The weights are bit-identical, and so is the loss at each of {len(broken.metrics())} steps.")


if __name__ == "__main__":
    main()
