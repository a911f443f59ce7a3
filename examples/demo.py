"""Trains the character transformer through a SIGTERM and a SIGKILL, and compares it with an unbroken run.

python examples/demo.py [TEXT_FILE]
"""

import hashlib
import os
import pathlib
import shlex
import signal
import subprocess
import sys
import sysconfig
import tempfile

from determined_lite import open_run

COMMAND = [sys.executable, str(pathlib.Path(__file__).with_name("char_transformer.py")), *sys.argv[1:]]


def train(storage, run, stop_with=None, at_step=None):
    environment = {**os.environ, "DET_LITE_STORAGE": storage, "DET_LITE_RUN": run, "OMP_NUM_THREADS": "1"}
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    with subprocess.Popen(COMMAND, env=environment, **pipes) as process:
        for line in process.stdout:
            print("   ", line, end="", flush=True)
            if stop_with and line.startswith(f"step {at_step}:"):
                print(f"--> {stop_with.name}", flush=True)
                process.send_signal(stop_with)
    if process.returncode != {None: 0, signal.SIGTERM: 75, signal.SIGKILL: -signal.SIGKILL}[stop_with]:
        sys.exit(f"Training ended with {process.returncode}.")


def final_weights(run):
    """A digest of the model's tensors in the last checkpoint, read with the stock safetensors library."""
    from safetensors.numpy import load_file

    tensors = {}
    with tempfile.TemporaryDirectory() as scratch:
        for path in run.checkpoints()[-1].download(scratch).glob("model-*.safetensors"):
            tensors.update(load_file(path))
    if not tensors:
        sys.exit(f"The last checkpoint of {run.name} holds no weights.")
    digest = hashlib.sha256(b"".join(tensors[name].tobytes() for name in sorted(tensors))).hexdigest()
    return f"{sum(array.size for array in tensors.values()):,} weights, SHA-256 {digest[:32]}"


def main():
    storage = tempfile.mkdtemp(prefix="det-lite-demo-")
    print("An uninterrupted run:")
    train(storage, "uninterrupted")
    print("\nThe same command as another run, until SIGTERM asks it to save and stop:")
    train(storage, "interrupted", signal.SIGTERM, at_step=80)
    print("\nThe same command again, until SIGKILL gives it no warning:")
    train(storage, "interrupted", signal.SIGKILL, at_step=180)
    print("\nThe same command again:")
    train(storage, "interrupted")

    unbroken, broken = open_run("uninterrupted", storage), open_run("interrupted", storage)
    weights = [final_weights(unbroken), final_weights(broken)]
    print(f"\nAttempts:      {', '.join(attempt.state for attempt in broken.attempts)}")
    print(f"Uninterrupted: {weights[0]}\nInterrupted:   {weights[1]}")
    if weights[0] != weights[1] or unbroken.metrics() != broken.metrics():
        sys.exit("The runs differ.")
    print(f"The weights are bit-identical, and so is the loss at each of {len(broken.metrics())} steps.")

    det_lite = pathlib.Path(sysconfig.get_path("scripts"), "det-lite")
    print("\nTo see both runs in your browser, with what each interruption cost:")
    print(shlex.join([str(det_lite), "ui", "--storage", storage]))


if __name__ == "__main__":
    main()
