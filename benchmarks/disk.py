"""The space that ten checkpoints of a 95% frozen model take in a folder, beside torch's DCP.

python -m benchmarks.disk [--mib 400] [--folder DIR]
"""

import argparse
import logging
import pathlib
import statistics
import tempfile
import time
import warnings

import torch
import torch.distributed.checkpoint as dcp

from benchmarks.save import Weights
from determined_lite import core


def measure(name, model, folder, save):
    times, processor = [], []
    for step in range(10):
        with torch.no_grad():
            for weight in model.parameters():
                if weight.requires_grad:
                    weight += 1
        began, used = time.perf_counter(), time.process_time()
        save(step)
        times.append(time.perf_counter() - began)
        processor.append(time.process_time() - used)
    taken = sum(
        {(status := path.stat()).st_ino: status.st_blocks * 512 for path in folder.rglob("*")}.values()
    )
    models = taken / sum(weight.nbytes for weight in model.parameters())
    print(
        f"{name:16}{models:6.2f} models of disk; the median save is durable after "
        f"{statistics.median(times):.2f} s, and takes {statistics.median(processor):.2f} s of CPU"
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--mib", type=int, default=400, help="the model's size, in 100 tensors")
    parser.add_argument("--folder", help="where to write (default: the temporary folder)")
    arguments = parser.parse_args()
    logging.disable(logging.WARNING)
    warnings.simplefilter("ignore")

    model = Weights(100, (arguments.mib << 20) // 400, frozen=0)
    for number, weight in enumerate(model.parameters()):
        weight.requires_grad_(number % 20 == 0)
    with tempfile.TemporaryDirectory(dir=arguments.folder) as root:

        def save_with_dcp(step):
            dcp.save(model.state_dict(), checkpoint_id=f"{root}/{step}", no_dist=True)

        measure("DCP", model, pathlib.Path(root), save_with_dcp)
    with (
        tempfile.TemporaryDirectory(dir=arguments.folder) as root,
        core.init(run="benchmark", checkpoint_storage=root) as context,
    ):

        def save(step):
            context.checkpoint.save({"model": model}, step).wait()

        measure("determined_lite", model, pathlib.Path(root), save)


if __name__ == "__main__":
    main()
