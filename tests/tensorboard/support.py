"""TensorBoard's own readers, and stores that count and fail."""

import json
import pathlib
import subprocess
import sys
import time
import urllib.error
import urllib.parse
import urllib.request

from tensorboard.backend.event_processing import event_accumulator, plugin_event_accumulator
from tensorboard.compat.proto import event_pb2
from tensorboard.summary.writer.event_file_writer import EventFileWriter
from tensorboard.util import tensor_util

from determined_lite import errors
from determined_lite._internal.record.history import MetricRow
from determined_lite._internal.storage.stores.filesystem import FilesystemStore
from tests.support.processes import wait_until


def row(step, metrics, group="training", batches=None):
    return MetricRow(group, step, time.time(), metrics, batches)


def points(steps, value):
    return [(step, value) for step in steps]


class Bucket(FilesystemStore):
    """A store that, like a bucket, takes only whole objects. They land in a folder that loaders can read."""

    supports_append = False

    def __init__(self, root):
        super().__init__(root)
        self.uploads = []
        self.failure = None  # "refused", or "reply lost" for a put that lands and still raises

    def put(self, key, data):
        if self.failure != "refused":
            super().put(key, data)
            self.uploads.append((key, len(data)))
        if self.failure:
            raise errors.StorageError(self.failure)

    def put_file(self, path, key):
        self.put(key, path.read_bytes())

    @property
    def uploaded_bytes(self):
        return sum(size for _, size in self.uploads)


class UserWriter:
    """The writer inside every `SummaryWriter`, without the cost of importing torch."""

    def __init__(self, folder):
        self._writer = EventFileWriter(str(folder))
        self.flush, self.close = self._writer.flush, self._writer.close

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()

    def add(self, tag, value, steps):
        for step in steps:
            summary = {"value": [{"tag": tag, "simple_value": value}]}
            self._writer.add_event(event_pb2.Event(wall_time=time.time(), step=step, summary=summary))

    def purge(self, step):
        self._writer.add_event(event_pb2.Event(step=step, session_log={"status": "START"}))


class PythonLoaders:
    """Both Python loaders, kept open on one folder."""

    def __init__(self, folder):
        self._plain = event_accumulator.EventAccumulator(str(folder), {"scalars": 0})
        self._server = plugin_event_accumulator.EventAccumulator(str(folder), {"tensors": 0})

    def curves(self):
        plain, server = self._plain.Reload(), self._server.Reload()
        curves = {tag: [(e.step, e.value) for e in plain.Scalars(tag)] for tag in plain.Tags()["scalars"]}
        served = {
            tag: [(e.step, tensor_util.make_ndarray(e.tensor_proto).item()) for e in server.Tensors(tag)]
            for tag in server.Tags()["tensors"]
        }
        assert repr(sorted(curves.items())) == repr(sorted(served.items()))  # As text, so that NaNs match.
        return {tag: curve for tag, curve in curves.items() if curve}


def curves(folder):
    return PythonLoaders(folder).curves()


class Server:
    """A real `tensorboard` process with its default, Rust, data server."""

    def __init__(self, logdir, scratch):
        self._log = pathlib.Path(scratch, "tensorboard.log")
        options = ["--host=127.0.0.1", "--port=0", "--load_fast=true", "--reload_interval=1"]
        with self._log.open("wb") as log:
            self._process = subprocess.Popen(
                [sys.executable, "-m", "tensorboard.main", f"--logdir={logdir}", *options],
                cwd=scratch,
                stdout=log,
                stderr=log,
            )

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._process.terminate()
        self._process.wait()

    def curve(self, run, tag):
        text = self._log.read_text()
        assert self._process.poll() is None, text
        if "(Press CTRL+C" not in text:
            return None
        port = text.split("http://127.0.0.1:")[1].split("/")[0]
        query = urllib.parse.urlencode({"run": run, "tag": tag})
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        try:
            with direct.open(f"http://127.0.0.1:{port}/data/plugin/scalars/scalars?{query}") as reply:
                return [(step, value) for _, step, value in json.load(reply)]
        except urllib.error.HTTPError as error:
            error.close()
            return None

    def wait_for(self, run, tag, expected):
        wait_until(
            lambda: self.curve(run, tag) == expected, 60, lambda: f"{run} {tag}: {self.curve(run, tag)}"
        )
