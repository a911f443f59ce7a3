"""torchrun as the supervisor needs it: deaf to stop signals, and passing on the failed rank's exit code.

Slurm signals every process of a job. On SIGTERM torchrun would kill its ranks 30 s later, and on SIGUSR1
it would die and orphan them.
"""

import os
import signal
import sys
from collections.abc import Sequence

from determined_lite.backends._supervision import Orders
from determined_lite.errors import MissingExtra
from determined_lite.launch._processes import marked_processes


def run_agent(arguments: Sequence[str], *, leave_signals: bool = False) -> tuple[int, int] | None:
    """Run torchrun in this process. If ranks fail, return the likeliest culprit and its return code."""
    from torch.distributed import run
    from torch.distributed.elastic.multiprocessing.errors import ChildFailedError

    options = run.parse_args(list(arguments))  # type: ignore[no-untyped-call]
    if leave_signals:
        options.signals_to_handle = "SIGINT,SIGHUP,SIGQUIT"  # Releases before 2.9 take no notice.
    try:
        run.run(options)  # type: ignore[no-untyped-call]
    except ChildFailedError as error:
        # A rank that was killed is the cause, unless torchrun ended it; the others then fail in its wake.
        ended_by_torchrun = (-signal.SIGTERM, 128 + signal.SIGTERM)
        rank, failure = min(
            error.failures.items(),
            key=lambda item: (item[1].exitcode in ended_by_torchrun, item[1].exitcode > 0, item[1].timestamp),
        )
        return rank, failure.exitcode
    return None


def shell_code(return_code: int) -> int:
    return 128 - return_code if return_code < 0 else return_code


def _main(mark: str, arguments: Sequence[str]) -> int:
    def leave_if_alone(signum: int, _frame: object) -> None:
        if marked_processes(mark) == [os.getpid()]:
            os._exit(128 + signum)

    for signum in (signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2):
        signal.signal(signum, leave_if_alone)
    orders = Orders.received()
    assert orders is not None
    try:
        failure = run_agent(arguments, leave_signals=True)
    except ModuleNotFoundError as error:
        if error.name != "torch":
            raise
        orders.report("refused", error=str(MissingExtra.needed_for("--nproc-per-node", "torch")))
        return 1
    if failure is None:
        return 0
    orders.report("rank failed", rank=failure[0], code=failure[1])
    return shell_code(failure[1])


if __name__ == "__main__":
    sys.exit(_main(sys.argv[1], sys.argv[2:]))
