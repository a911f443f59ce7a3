"""Run what Determined would start with Horovod, without Horovod.

    python -m determined_lite.launch.horovod [HOROVOD_OPTIONS... --] --trial MODULE:CLASS

A Trial class gets its ranks from torchrun, so Horovod's options are left out. A command can take the
place of --trial if there is only one slot.
"""

import os
import sys
from collections.abc import Sequence

from determined_lite._internal.launch.trial_job import HARNESS, NEEDS_HOROVODRUN
from determined_lite.info import get_cluster_info
from determined_lite.launch import torch_distributed


def main(script: Sequence[str]) -> int:
    """Return the exit code of the rank that failed, or 0."""
    if tuple(script[: len(HARNESS)]) == HARNESS:
        return torch_distributed.main([], script)
    info = get_cluster_info()
    if info and sum(info.container_slot_counts[1:], len(info.slot_ids)) > 1:
        sys.exit(NEEDS_HOROVODRUN)  # Under torchrun, each rank's Horovod would believe that it is alone.
    os.execvp(script[0], list(script))


if __name__ == "__main__":
    words = [word for word in sys.argv[1:] if word != "--autohorovod"]
    sys.exit(main(torch_distributed.parse_args(words, __doc__)[1]))
