"""What the fork server does once, so that each start need not. Only that server imports this module."""

import gc
import importlib
import pkgutil

import determined_lite
from tests.chaos import job

_PACKAGES = ("backends", "checkpoint", "hooks", "maintenance", "ranks", "record", "state", "tensorboard")
_OURS = ("cli._gc", "core._init", "_internal.storage.stores.s3")
_OTHERS = ("boto3", "numpy.random", "tensorboard.compat.proto.event_pb2", "tests.chaos.starts")

for package in _PACKAGES:
    folder = f"{determined_lite.__path__[0]}/_internal/{package}"
    for module in pkgutil.walk_packages([folder], f"determined_lite._internal.{package}."):
        if "jax" not in module.name:
            importlib.import_module(module.name)
for name in (*_OTHERS, *(f"determined_lite.{name}" for name in _OURS)):
    importlib.import_module(name)
next(job.Training(0).batches)
gc.freeze()  # A collection in a forked process would copy every page that holds an object.
