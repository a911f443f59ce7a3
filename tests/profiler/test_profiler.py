import collections
import math
import sys
import threading
import types

import psutil
import pytest

from determined_lite import core
from determined_lite._internal.util.system_metrics import Sampler
from tests.support.processes import wait_until
from tests.support.ranks import run_ranks


def profiling_threads():
    return [thread for thread in threading.enumerate() if "Profiling" in thread.name]


def reports_of(samples_per_report, samples):
    reports = []
    sampler = Sampler(["/"], samples_per_report, lambda *report: reports.append(report))
    for _ in range(samples):
        sampler.sample()
    sampler.close()
    return reports


def test_the_machines_load_joins_the_record(core_context, scratch_run):
    core_context.train.report_training_metrics(3, {"loss": 1})
    core_context.profiler.on(0.1, 2)
    core_context.profiler.on()
    assert len(profiling_threads()) == 1
    wait_until(lambda: scratch_run.metrics("cpu"))
    core_context.profiler.off()
    core_context.profiler.off()
    assert profiling_threads() == []
    (cpu,), (memory,), (disk,), (network,) = map(scratch_run.metrics, ("cpu", "memory", "disk", "network"))
    assert cpu["steps_completed"] == 3
    assert 0 <= cpu["cpu_util_simple"] <= 100
    assert 0 < memory["memory_free"] <= psutil.virtual_memory().total
    assert disk[f"{scratch_run.storage}.disk_util"] == pytest.approx(
        psutil.disk_usage(str(scratch_run.storage)).percent, abs=5
    )
    assert network["net_throughput_sent"] >= 0
    core_context.profiler.on()
    core_context.close()
    assert profiling_threads() == []
    with pytest.raises(RuntimeError, match="closed"):
        core_context.profiler.on()


@pytest.mark.parametrize("arguments", [(0.05, 1), (math.nan, 1), (math.inf, 1), ("1", 1), (1, 0), (1, 2.5)])
def test_bad_settings_are_refused(arguments):
    with pytest.raises(ValueError, match="must be"):
        core.DummyProfilerContext().on(*arguments)


def test_levels_are_averaged_totals_become_rates_and_the_rest_is_reported(monkeypatch):
    free, sent = iter([10, 30, 70]), iter([1000, 5000, 0])
    clock = types.SimpleNamespace(now=0)

    def memory():
        clock.now += 1
        return types.SimpleNamespace(available=next(free))

    monkeypatch.setattr(
        "determined_lite._internal.util.system_metrics.time",
        types.SimpleNamespace(monotonic=lambda: clock.now),
    )
    monkeypatch.setattr(psutil, "virtual_memory", memory)
    monkeypatch.setattr(
        psutil, "net_io_counters", lambda **_: types.SimpleNamespace(bytes_sent=next(sent), bytes_recv=0)
    )
    reports = reports_of(2, 3)
    assert [values["memory_free"] for group, values in reports if group == "memory"] == [20, 70]
    assert [values["net_throughput_sent"] for group, values in reports if group == "network"] == [2000, 0]


def test_cpu_use_is_the_busy_share_of_the_time_since_the_last_report(monkeypatch):
    times = collections.namedtuple("times", "user system idle iowait guest")
    readings = iter([times(100, 50, 900, 10, 7), times(102, 51, 904, 11, 8)])
    monkeypatch.setattr(psutil, "cpu_times", lambda: next(readings))
    assert dict(reports_of(1, 1))["cpu"] == {"cpu_util_simple": pytest.approx(100 * 3 / 8)}


def test_what_cannot_be_read_is_left_out_with_one_warning(monkeypatch, caplog):
    def forbidden(**_):
        raise PermissionError("/proc is closed")

    monkeypatch.setattr(psutil, "virtual_memory", forbidden)
    monkeypatch.setattr(psutil, "disk_io_counters", lambda **_: None)
    groups = dict(reports_of(1, 3))
    assert ("memory" in groups, list(groups["disk"])) == (False, ["/"])
    assert caplog.text.count("/proc is closed") == 1


def test_gpus_are_read_through_nvml(monkeypatch):
    def utilization(handle):
        if handle == 1:
            raise LookupError("not supported under MIG")
        return types.SimpleNamespace(gpu=80)

    calls = []
    nvml = types.SimpleNamespace(
        NVMLError=LookupError,
        nvmlInit=lambda: calls.append("init"),
        nvmlShutdown=lambda: calls.append("shutdown"),
        nvmlDeviceGetCount=lambda: 2,
        nvmlDeviceGetHandleByIndex=lambda index: index,
        nvmlDeviceGetUUID=lambda handle: ["GPU-a", b"GPU-b"][handle],
        nvmlDeviceGetUtilizationRates=utilization,
        nvmlDeviceGetMemoryInfo=lambda handle: types.SimpleNamespace(free=100 + handle),
    )
    monkeypatch.setitem(sys.modules, "pynvml", nvml)
    expected = {"GPU-a": {"gpu_util": 80, "gpu_free_memory": 100}, "GPU-b": {"gpu_free_memory": 101}}
    assert (dict(reports_of(2, 2))["gpu"], calls) == (expected, ["init", "shutdown"])


def count_samplers(rank):
    with core.init() as ctx:
        ctx.profiler.on(0.1, 1)
        return len(profiling_threads())


def test_one_rank_of_each_machine_samples():
    assert run_ranks(count_samplers, 4, machines=2) == [1, 0, 1, 0]
