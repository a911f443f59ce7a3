"""One script for two packages: `scenarios.py PACKAGE SCENARIO FOLDER` prints what it observed, as JSON."""

import importlib
import json
import math
import os
import pathlib
import sys
import time
import types

observed = {}


def point_determined_at(det, folder):
    """Write the info files as a container's start-up does. Their paths are only in default arguments."""
    folder.mkdir(exist_ok=True)
    for name in ("Cluster", "Trial", "Rendezvous", "Resources"):
        kind = getattr(det, f"{name}Info")
        kind._from_file.__func__.__defaults__ = kind._to_file.__defaults__ = (
            f"{folder}/{name.lower()}.json",
        )
    det.TrialInfo._from_env()._to_file()
    det.RendezvousInfo(["127.0.0.1"], 0, [1])._to_file()
    det.ResourcesInfo([])._to_file()
    det.ClusterInfo._from_env()._to_file()
    det.tensorboard.get_base_path = lambda config: folder / "events"
    sys.modules["determined.tensorboard.build"].get_base_path = det.tensorboard.get_base_path


def init(det, **arguments):
    # In AUTO mode Determined would import torch, which takes seconds and sends nothing to the master.
    return det.core.init(tensorboard_mode=det.core.TensorboardMode.MANUAL, **arguments)


def store(ctx, step):
    with ctx.checkpoint.store_path({"steps_completed": step}) as (path, uuid):
        (path / "sub").mkdir()
        (path / "sub" / "optimizer.bin").write_bytes(b"12345")
        (path / "weights.bin").write_bytes(b"123")
    return uuid


def train(det, folder):
    import numpy

    with init(det) as ctx:
        observed["stops at first"] = ctx.preempt.should_preempt()
        observed["no validation yet"] = ctx.train.get_experiment_best_validation()
        ctx.train.set_status("training")
        observed["set"] = ctx.train.set_metadata({"dataset": {"rows": 5}})
        observed["get"] = ctx.train.get_metadata()
        ctx.train.report_training_metrics(2, {"loss": numpy.float32(0.5)}, [{"loss": 0.6}, {"loss": 0.4}])
        ctx.train.report_training_metrics(3, {"nan": math.nan, "inf": math.inf, "low": -math.inf})
        ctx.train.report_validation_metrics(3, {"loss": 0.25, "blob": b"x"})
        ctx.train.report_progress(0.5)
        ctx.alert("title", "text", "warn")
        (folder / "upload").mkdir()
        (folder / "upload" / "a.txt").write_text("a")
        uploaded = ctx.checkpoint.upload(folder / "upload", {"steps_completed": 2})
        checkpoint = types.SimpleNamespace(uuid=uploaded)
        ctx.experimental.report_task_using_checkpoint(checkpoint)
        version = types.SimpleNamespace(checkpoint=checkpoint, model_id=4, model_version=2)
        ctx.experimental.report_task_using_model_version(version)
        ctx.checkpoint.delete(uploaded)
        ctx.train.report_metrics("inference", 4, {"latency": numpy.array([1, 2])})
        while not ctx.preempt.should_preempt():
            time.sleep(0.01)
        observed["best"] = ctx.train.get_experiment_best_validation()
        store(ctx, 4)


def resume(det, folder):
    info = det.get_cluster_info()
    names = [
        "cluster_id",
        "task_id",
        "allocation_id",
        "agent_id",
        "slot_ids",
        "task_type",
        "container_addrs",
        "user_data",
    ]
    observed["info"] = [getattr(info, name) for name in names] + [info.trial.hparams, info.trial.trial_seed]
    with init(det) as ctx:
        ctx.preempt.should_preempt()
        observed["metadata"] = ctx.checkpoint.get_metadata(info.latest_checkpoint)
        with ctx.checkpoint.restore_path(info.latest_checkpoint) as path:
            files = (file for file in path.rglob("*") if file.is_file())
            observed["files"] = {str(file.relative_to(path)): file.read_text() for file in files}
        observed["unit"] = ctx.searcher.get_configured_units().name
        for operation in ctx.searcher.operations():
            observed["length"] = operation.length
            operation.report_progress(2)
            operation.report_completed(0.5)


def reject(det, folder):
    with init(det, checkpoint_storage=str(folder / "elsewhere")) as ctx:
        ctx.preempt.should_preempt()
        raise det.InvalidHP("too large")


def profile(det, folder):
    with init(det) as ctx:
        ctx.profiler.on(0.1, 1)
        while not ctx.preempt.should_preempt():
            time.sleep(0.01)


def collect(det, folder):
    storage = det.get_cluster_info().trial._config["checkpoint_storage"]
    files = {"storage-config": storage, "delete": [os.environ["DET_LATEST_CHECKPOINT"]], "globs": ["sub"]}
    arguments = ["--experiment-id", "3"]
    for flag, value in files.items():
        (folder / flag).write_text(json.dumps(value))
        arguments += [f"--{flag}", str(folder / flag)]
    main = importlib.import_module(f"{det.__name__}.exec.gc_checkpoints").main
    main([*arguments, "--dry-run"])
    main(arguments)


if __name__ == "__main__":
    package, scenario, folder = importlib.import_module(sys.argv[1]), sys.argv[2], pathlib.Path(sys.argv[3])
    if package.__name__ == "determined":
        point_determined_at(package, pathlib.Path(os.environ["DET_LITE_INFO_DIR"]))
    try:
        globals()[scenario](package, folder)
    finally:
        print("OBSERVED", json.dumps(observed))
