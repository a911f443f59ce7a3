"""Reading a machine's load, under the names that Determined's web pages plot."""

import contextlib
import functools
import importlib
import logging
import time
from collections.abc import Callable, Sequence
from typing import Any

import psutil

logger = logging.getLogger(__name__)

# Numbers by the device that they describe (None for the whole machine) and their name.
Readings = dict[tuple[str | None, str], float]


class _Levels:
    """Quantities that must be sampled to be averaged."""

    def __init__(self, read: Callable[[], Readings]) -> None:
        self._read = read
        self._samples: dict[tuple[str | None, str], list[float]] = {}

    def sample(self) -> None:
        for key, value in self._read().items():
            self._samples.setdefault(key, []).append(value)

    def take(self) -> Readings:
        samples, self._samples = self._samples, {}
        return {key: sum(values) / len(values) for key, values in samples.items()}


class _Rates:
    """Running totals. Their mean rate needs one reading for each report, however many samples it has."""

    def __init__(self, read: Callable[[], Readings]) -> None:
        self._read = read
        self._totals, self._time = read(), time.monotonic()

    def sample(self) -> None:
        """Nothing to do, because the totals are read at each report."""

    def take(self) -> Readings:
        before, began = self._totals, self._time
        self._totals, self._time = self._read(), time.monotonic()
        # A total falls when a device goes away.
        grown = {key: max(total - before[key], 0) for key, total in self._totals.items() if key in before}
        return {key: growth / (self._time - began) for key, growth in grown.items()}


class _CpuShare(_Rates):
    def take(self) -> Readings:
        rates = super().take()
        busy, idle = rates[None, "busy"], rates[None, "idle"]
        return {(None, "cpu_util_simple"): 100 * busy / (busy + idle)} if busy + idle else {}


def _cpu_seconds() -> Readings:
    # cpu_percent() is avoided, because the script's own calls would reset its baseline.
    times = psutil.cpu_times()._asdict()
    idle = times["idle"] + times.get("iowait", 0)
    counted_twice = times.get("guest", 0) + times.get("guest_nice", 0)
    return {(None, "busy"): sum(times.values()) - counted_twice - idle, (None, "idle"): idle}


def _free_memory() -> Readings:
    return {(None, "memory_free"): psutil.virtual_memory().available}


def _disk_totals() -> Readings:
    totals = psutil.disk_io_counters(nowrap=False)
    if totals is None:  # a container may see no disk
        return {}
    return {
        (None, "disk_iops"): totals.read_count + totals.write_count,
        (None, "disk_throughput_read"): totals.read_bytes,
        (None, "disk_throughput_write"): totals.write_bytes,
    }


def _disk_use(paths: Sequence[str]) -> Readings:
    readings: Readings = {}
    for path in paths:
        with contextlib.suppress(OSError):  # the storage folder is made by its first write
            readings[path, "disk_util"] = psutil.disk_usage(path).percent
    return readings


def _network_totals() -> Readings:
    totals = psutil.net_io_counters(nowrap=False)
    if not totals:
        return {}
    return {
        (None, "net_throughput_sent"): totals.bytes_sent,
        (None, "net_throughput_recv"): totals.bytes_recv,
    }


def _open_gpus(stack: contextlib.ExitStack) -> Callable[[], Readings]:
    """NVML creates no CUDA context, so it costs no GPU memory."""
    nvml = importlib.import_module("pynvml")
    nvml.nvmlInit()
    stack.callback(nvml.nvmlShutdown)
    devices = {}
    for index in range(nvml.nvmlDeviceGetCount()):
        with contextlib.suppress(nvml.NVMLError):  # another job's GPU may be closed to us
            handle = nvml.nvmlDeviceGetHandleByIndex(index)
            uuid = nvml.nvmlDeviceGetUUID(handle)
            devices[uuid.decode() if isinstance(uuid, bytes) else uuid] = handle

    def read() -> Readings:
        readings: Readings = {}
        for uuid, handle in devices.items():
            with contextlib.suppress(nvml.NVMLError):  # under MIG there is no such figure
                readings[uuid, "gpu_util"] = nvml.nvmlDeviceGetUtilizationRates(handle).gpu
            with contextlib.suppress(nvml.NVMLError):
                readings[uuid, "gpu_free_memory"] = nvml.nvmlDeviceGetMemoryInfo(handle).free
        return readings

    return read


class Sampler:
    """Calls `report(group, metrics)` for each group after every `samples_per_report` samples."""

    def __init__(
        self, disks: Sequence[str], samples_per_report: int, report: Callable[[str, dict[str, Any]], None]
    ) -> None:
        self._samples_per_report = samples_per_report
        self._report = report
        self._count = 0
        self._failing: set[str] = set()
        self._cleanup = contextlib.ExitStack()
        self._sources: list[tuple[str, _Levels | _Rates]] = [
            ("memory", _Levels(_free_memory)),
            ("disk", _Levels(functools.partial(_disk_use, disks))),
        ]
        totals = (("cpu", _CpuShare, _cpu_seconds), ("disk", _Rates, _disk_totals))
        for group, kind, read in (*totals, ("network", _Rates, _network_totals)):
            try:
                self._sources.append((group, kind(read)))
            except Exception as error:
                self._note_failure(group, error)
        try:
            self._sources.append(("gpu", _Levels(_open_gpus(self._cleanup))))
        except Exception as error:
            logger.info("GPUs are not profiled, which needs a driver and nvidia-ml-py: %s", error)

    def sample(self) -> None:
        for group, source in self._sources:
            try:
                source.sample()
            except Exception as error:
                self._note_failure(group, error)
        self._count += 1
        if self._count >= self._samples_per_report:
            self._report_samples()

    def close(self) -> None:
        if self._count:
            self._report_samples()
        with contextlib.suppress(Exception):  # a driver that has gone away must not fail the run
            self._cleanup.close()

    def _report_samples(self) -> None:
        self._count = 0
        groups: dict[str, dict[str, Any]] = {}
        for group, source in self._sources:
            try:
                readings = source.take()
            except Exception as error:
                self._note_failure(group, error)
                continue
            for (device, name), value in readings.items():
                metrics = groups.setdefault(group, {})
                (metrics if device is None else metrics.setdefault(device, {}))[name] = value
        for group, metrics in groups.items():
            self._report(group, metrics)

    def _note_failure(self, group: str, error: Exception) -> None:
        if group not in self._failing:
            self._failing.add(group)
            logger.warning("The profiler cannot read some %s figures, and goes on without: %s", group, error)
