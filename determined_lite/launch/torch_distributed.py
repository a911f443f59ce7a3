"""Start a command once for each slot, through torchrun.

    python -m determined_lite.launch.torch_distributed [TORCHRUN_OPTIONS... --] COMMAND...
    python -m determined_lite.launch.torch_distributed [TORCHRUN_OPTIONS... --] --trial MODULE:CLASS

On a Determined cluster, the task says which machines and slots there are, and in an experiment
`slots_per_trial` does. Elsewhere there is a rank for each visible GPU, or one rank. The options
override that.
"""

import os
import sys
from collections.abc import Sequence

from determined_lite._internal.backends.supervision import LaunchConfig
from determined_lite._internal.launch.job import SECRET_VARIABLE
from determined_lite._internal.launch.supervisor.nodes import DEFAULT_PORT, Cluster
from determined_lite._internal.launch.supervisor.torchrun import ONE_MACHINE, run_torchrun
from determined_lite._internal.launch.trial_job import HARNESS
from determined_lite._internal.schedulers import torchrun
from determined_lite.info import ClusterInfo, get_cluster_info


def parse_args(args: Sequence[str], usage: str | None = __doc__) -> tuple[list[str], list[str]]:
    """torchrun's options, and the command."""
    split = args.index("--") if "--" in args and args[0].startswith("-") else -1
    overrides, script = list(args[: max(split, 0)]), list(args[split + 1 :])
    if script[:1] in (["-h"], ["--help"]):
        print(usage)
        sys.exit(0)
    if script and script[0].partition("=")[0] == "--trial":
        named = [*script[0].split("=", 1), *script[1:]][1:]
        if len(named) != 1:
            sys.exit("--trial takes one MODULE:CLASS, and no command.")
        script = [*HARNESS, *named]
    if not script or script[0].startswith("-"):
        sys.exit(f"A command is needed, after -- if there are options for torchrun.\n\n{usage}")
    return overrides, script


def main(override_args: Sequence[str], script: Sequence[str]) -> int:
    """Run the ranks, and return the exit code of the one that failed, or 0."""
    command = [sys.executable, "-m", "determined_lite.launch.wrap_rank", "RANK", "--", *script]
    os.environ["USE_TORCH_DISTRIBUTED"] = "True"
    if LaunchConfig.received() and torchrun.is_running(os.environ):
        os.execv(sys.executable, command)  # `det-lite run --nproc-per-node` has started the ranks already.
    info = get_cluster_info()
    if info and info.master_url and len(info.container_addrs) > 1:
        os.environ["DET_CHIEF_IP"] = chief = info.container_addrs[0]
        port = int(os.environ.get("C10D_PORT") or DEFAULT_PORT)
        rendezvous = Cluster(len(info.container_addrs), info.container_rank, chief, port).torchrun_options(
            port
        )
    elif any(
        word.replace("_", "-").startswith(("--nnodes", "--master-", "--rdzv-")) for word in override_args
    ):
        rendezvous = []
    else:
        rendezvous = list(ONE_MACHINE)
        os.environ["DET_CHIEF_IP"] = "127.0.0.1"
        os.environ.setdefault(SECRET_VARIABLE, os.urandom(24).hex())
    return run_torchrun([*rendezvous, f"--nproc-per-node={_slots(info)}", *override_args], command)


def _slots(info: ClusterInfo | None) -> int:
    if info and (info.master_url or len(info.slot_ids) > 1):
        return max(len(info.slot_ids), 1)
    try:
        import torch
    except ImportError:
        return 1  # run_torchrun() reports the missing extra.
    return torch.cuda.device_count() or 1


if __name__ == "__main__":
    sys.exit(main(*parse_args(sys.argv[1:])))
