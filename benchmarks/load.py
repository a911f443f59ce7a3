"""A verified resume from a folder, beside an unverified safetensors load.

    python -m benchmarks.load [--state large|small] [--rounds 15] [--folder DIR]

A load includes `load_state_dict()`. It comes from the disk, from the page cache as that load has left it, and
from the page cache as plain reads have filled it. This needs Linux.
"""

import argparse
import logging
import os
import pathlib
import tempfile

import safetensors.torch
import torch

from benchmarks.save import STATES, Weights, fill_page_cache, print_medians, timed
from determined_lite import core

DISK, AFTER_LOAD, AFTER_READS = "disk", "page cache, after a load", "page cache, after plain reads"


def empty_page_cache(folder):
    for path in folder.rglob("*.safetensors"):
        with path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--state", choices=STATES, default="large")
    parser.add_argument("--rounds", type=int, default=15)
    parser.add_argument("--folder", help="where to write (default: the temporary folder)")
    arguments = parser.parse_args()
    logging.disable(logging.WARNING)

    model = Weights(*STATES[arguments.state])
    with (
        tempfile.TemporaryDirectory(dir=arguments.folder) as root,
        core.init(run="benchmark", checkpoint_storage=root) as context,
    ):
        plain = pathlib.Path(root, "model.safetensors")
        safetensors.torch.save_file(model.state_dict(), plain)
        context.checkpoint.save({"model": model}, 1).wait()
        os.sync()
        loads = {
            "safetensors": lambda: model.load_state_dict(safetensors.torch.load_file(plain)),
            "determined_lite": lambda: context.checkpoint.resume({"model": model}),
        }
        print(f"{torch.get_num_threads()} torch threads: median (min to max)")
        for source in (DISK, AFTER_LOAD, AFTER_READS):
            if source == AFTER_READS:
                empty_page_cache(plain.parent)
                fill_page_cache(plain.parent)
            times = {name: [] for name in loads}
            for _ in range(3 if source == DISK else arguments.rounds):
                if source == DISK:
                    empty_page_cache(plain.parent)
                for name, load in loads.items():
                    times[name].append(timed(load)[0])
            ratios = [ours / peer for peer, ours in zip(*times.values(), strict=True)]
            print_medians(f"From the {source}", {**times, "ratio": ratios})


if __name__ == "__main__":
    main()
