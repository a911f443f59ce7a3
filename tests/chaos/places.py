"""The two kinds of storage, with the faults that each can have and a view that bypasses the product."""

import collections
import contextlib
import os
import random
import shutil
import subprocess

from tests.support import servers, stores
from tests.support.faulty_front import FaultyFront, Request, refusal
from tests.support.processes import wait_until

_ROOMY = "size=2g"


class Disk:
    """A tmpfs. The caller is in a mount namespace of its own."""

    def __init__(self, path):
        self.path = path

    def __enter__(self):
        self.path.mkdir()
        subprocess.run(["mount", "-t", "tmpfs", "-o", _ROOMY, "chaos", self.path], check=True)
        return self

    def __exit__(self, *_):
        subprocess.run(["umount", "--lazy", self.path], check=True)

    def full(self, room):
        return self._remounted(lambda: f"size={shutil.disk_usage(self.path).used + room + 1}")

    def read_only(self):
        return self._remounted(lambda: "ro")

    @contextlib.contextmanager
    def _remounted(self, option):
        # The kernel refuses while a file is open for writing, or if more has been written meanwhile.
        wait_until(lambda: self._remount(option()))
        try:
            yield
        finally:
            assert self._remount(f"rw,{_ROOMY}")

    def _remount(self, options):
        command = ["mount", "-o", f"remount,{options}", self.path]
        return subprocess.run(command, stderr=subprocess.DEVNULL).returncode == 0


class Folder:
    has_backlog = False

    def __init__(self, stack, disk):
        self._disk = disk
        self._root = disk.path / "storage"
        self.url = str(self._root)
        self.job_environment = {}

    def full(self, draw):
        return self._disk.full(draw.choice([0, 1, 2, 4, 8, 12, 16, 24, 32]) * 4096)

    def failing(self, draw):
        return self._disk.read_only()

    def dropping(self, draw):
        """A folder has no replies to drop."""
        return self.failing(draw)

    def away(self, draw):
        return self.failing(draw)

    def keys(self, prefix=""):
        """Files, temporary ones included, and empty folders."""
        found = []
        for folder, folders, names in os.walk(self._root / prefix):
            base = os.path.relpath(folder, self._root)
            found += [f"{base}/{name}".removeprefix("./") for name in (names if names or folders else [""])]
        return sorted(found)

    def read(self, key):
        return (self._root / key).read_bytes()

    def overwrite(self, key, content):
        with (self._root / key).open("r+b") as file:
            file.write(content)
            file.truncate()

    def delete(self, key):
        (self._root / key).unlink()

    def unfinished_uploads(self):
        return []


class Minio:
    """The job reaches the server through a front. Its disk holds only what it stages."""

    has_backlog = True

    def __init__(self, stack, disk):
        server = stack.enter_context(servers.minio())
        os.environ.update(stores.s3_environment(server))
        self._client = stores.s3_client(server)
        self._client.create_bucket(Bucket=stores.BUCKET)
        self._disk = disk
        self._front = stack.enter_context(FaultyFront(server))
        self._front.requests = collections.deque(maxlen=0)
        self._front.handle_error = lambda *_: None  # Killed clients hang up.
        self.url = f"s3://{stores.BUCKET}"
        self.job_environment = stores.s3_environment(self._front.url)

    def full(self, draw):
        if draw.random() < 0.3:
            return self._disk.full(0)
        largest = draw.choice([0, 300, 1000, 4000])
        answer = refusal(507, "XMinioStorageFull")
        return self._ruled(lambda request: answer if len(request.body) > largest else request.forward())

    def failing(self, draw):
        answers = [refusal(500, "InternalError"), refusal(503, "SlowDown"), refusal(403, "AccessDenied")]
        answer = draw.choice([*answers, None])
        return self._sometimes(draw, lambda request: answer)

    def dropping(self, draw):
        """The request takes effect, and the client hears nothing, an error, or half of the answer."""

        def cut_short(request):
            status, headers, body = request.forward()
            return (status, headers, body[: len(body) // 2]) if body else None

        return self._sometimes(
            draw,
            draw.choice(
                [
                    lambda request: request.forward() and None,
                    lambda request: request.forward() and refusal(500, "InternalError"),
                    cut_short,
                ]
            ),
        )

    def away(self, draw):
        return self._front.outage(draw.choice(["errors", "resets", "hangs"]))

    def _sometimes(self, draw, fault):
        share, dice = draw.choice([0.1, 0.3, 0.6, 1]), random.Random(draw.random())
        return self._ruled(lambda request: fault(request) if dice.random() < share else request.forward())

    @contextlib.contextmanager
    def _ruled(self, rule):
        self._front.rule = rule
        try:
            yield
        finally:
            self._front.rule = Request.forward

    def keys(self, prefix=""):
        pages = self._client.get_paginator("list_objects_v2").paginate(Bucket=stores.BUCKET, Prefix=prefix)
        return sorted(item["Key"] for page in pages for item in page.get("Contents", ()))

    def read(self, key):
        try:
            return self._client.get_object(Bucket=stores.BUCKET, Key=key)["Body"].read()
        except self._client.exceptions.NoSuchKey:
            raise FileNotFoundError(key) from None

    def overwrite(self, key, content):
        self._client.put_object(Bucket=stores.BUCKET, Key=key, Body=content)

    def delete(self, key):
        self._client.delete_object(Bucket=stores.BUCKET, Key=key)

    def unfinished_uploads(self):
        listing = self._client.list_multipart_uploads(Bucket=stores.BUCKET)
        return [upload["Key"] for upload in listing.get("Uploads", ())]


PLACES = {"folder": Folder, "minio": Minio}
