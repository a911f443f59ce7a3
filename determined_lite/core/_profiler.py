"""`ctx.profiler`: how busy the machine is."""

import math
import os
from collections.abc import Callable
from typing import TYPE_CHECKING

from determined_lite._internal.backends.base import Backend
from determined_lite._internal.util import values
from determined_lite._internal.util.background import Periodic

if TYPE_CHECKING:
    from determined_lite._internal.util.system_metrics import Sampler

_SHORTEST_INTERVAL = 0.1


class ProfilerContext:
    """Reports the machine's load as the metric groups cpu, memory, disk, network and gpu.

    Any rank may call it; one rank of each machine does the sampling. Leaving the context turns it off.
    """

    def __init__(self, backend: Backend, local_rank: int, check: Callable[[], None]) -> None:
        self._backend = backend
        self._samples_here = local_rank == 0
        self._check = check
        self._pid = os.getpid()
        self._running: tuple[Periodic, Sampler] | None = None

    def on(self, sampling_interval: float = 1, samples_per_report: int = 10) -> None:
        """Begin to sample in the background. While the profiler is on, this does nothing.

        Args:
            sampling_interval: Seconds between two samples, from 0.1.
            samples_per_report: How many samples are averaged into one report.

        Raises:
            ValueError: An argument is out of range.

        Example:
            ```python
            ctx.profiler.on(sampling_interval=5)
            ```
        """
        if not values.is_number(sampling_interval) or not _SHORTEST_INTERVAL <= sampling_interval < math.inf:
            raise ValueError(
                f"sampling_interval must be {_SHORTEST_INTERVAL} seconds or more, not {sampling_interval!r}"
            )
        if type(samples_per_report) is not int or samples_per_report < 1:
            raise ValueError(f"samples_per_report must be an int of 1 or more, not {samples_per_report!r}")
        self._check()
        if self._running or not self._samples_here:
            return
        from determined_lite._internal.util.system_metrics import Sampler

        folder = self._backend.store.local_root
        disks = ["/"] if folder is None else ["/", str(folder)]
        sampler = Sampler(disks, samples_per_report, self._backend.reports.report_system)
        thread = Periodic("Profiling", sampler.sample, sampling_interval)
        self._running = (thread, sampler)
        thread.start()

    def off(self) -> None:
        """Stop, and report the samples that are left. While the profiler is off, this does nothing."""
        if self._running and os.getpid() == self._pid:
            (thread, sampler), self._running = self._running, None
            thread.stop()
            sampler.close()
