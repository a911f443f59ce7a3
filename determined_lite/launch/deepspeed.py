"""Start a DeepSpeed script once for each slot, with the variables of DeepSpeed's own launcher.

    python -m determined_lite.launch.deepspeed COMMAND...

As under Determined, the script reads its rank from LOCAL_RANK, and gets no --local_rank argument.
"""

import os
import sys
from collections.abc import Sequence

from determined_lite.launch import torch_distributed

# torchrun has the same numbers under other names.
_RENAME = 'export LOCAL_SIZE=$LOCAL_WORLD_SIZE CROSS_RANK=$GROUP_RANK CROSS_SIZE=$GROUP_WORLD_SIZE; exec "$@"'


def main(override_args: Sequence[str], script: Sequence[str]) -> int:
    """Run the ranks, and return the exit code of the one that failed, or 0."""
    os.environ["USE_DEEPSPEED"] = "1"
    return torch_distributed.main(override_args, ["sh", "-c", _RENAME, "deepspeed", *script])


if __name__ == "__main__":
    sys.exit(main(*torch_distributed.parse_args(sys.argv[1:], __doc__)))
