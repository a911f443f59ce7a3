import json
import os
import re
import signal
import socket
import urllib.error
import urllib.request

import psutil
import pytest

from determined_lite._internal.storage.locate import open_store
from determined_lite._internal.tensorboard.event_copy import EventCopy
from tests.cli.support import COMMAND, training
from tests.support.processes import Job, run_script, wait_until
from tests.support.training import files_under, make_run


def curve(url):
    try:
        with urllib.request.urlopen(f"{url}data/plugin/scalars/scalars?run=job&tag=Determined/by") as reply:
            return [(step, value) for _, step, value in json.load(reply)]
    except urllib.error.HTTPError:
        return []


@pytest.mark.parametrize("any_storage", ["folder", "moto"], indirect=True)
@pytest.mark.slow
def test_a_running_tensorboard_shows_each_step_once_across_crashes(each_storage, tmp_path):
    def attempt(expect):
        with training(tmp_path, "--crash", 14, 27) as job:
            assert job.wait() == expect, job.output

    attempt(1)
    arguments = ["tensorboard", "job", "--port", 0, "--interval", 0.2]
    with Job(tmp_path, *arguments, command=COMMAND, env={"DET_LITE_STAGING": tmp_path / "copy"}) as board:
        board.wait_for("Ctrl-C")
        url = re.search(r"at (http://127\.0\.0\.1:\d+/)", board.output)[1]
        wait_until(lambda: len(curve(url)) == 14, describe=lambda: board.output)
        attempt(1)
        attempt(0)
        expected = [(step, (step + 9) // 10) for step in range(1, 31)]
        wait_until(lambda: curve(url) == expected, describe=lambda: str(curve(url)))

        server = psutil.Process(board.process.pid)
        helpers = server.children(recursive=True)
        sockets = [each for process in (server, *helpers) for each in process.net_connections()]
        assert {each.laddr.ip for each in sockets} <= {"127.0.0.1", "::1", "::ffff:127.0.0.1"}
        board.send(signal.SIGTERM)
        board.wait()
        wait_until(lambda: not any(map(is_alive, helpers)))
    assert not os.listdir(tmp_path / "copy")


def is_alive(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


@pytest.mark.slow
def test_a_port_in_use_is_a_plain_error(storage, tmp_path):
    make_run(storage, [])
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        output = run_script(tmp_path, "tensorboard", "job", "--port", port, command=COMMAND, expect=1)
    assert "--port" in output and "Traceback" not in output


def test_parts_are_joined_and_a_replaced_attempt_adds_nothing(storage, tmp_path):
    store = open_store()
    first, second = (f"events.out.tfevents.attempt-00000{number}.rank-0.1" for number in (1, 2))
    copy = EventCopy(store, "board", tmp_path)
    store.put(f"board/{first}", b"ab")
    store.put("board/plugins/trace.json", b"{}")
    copy.update()
    store.put(f"board/{first}.{2:015d}", b"cd")
    store.put(f"board/{second}", b"x")
    copy.update()
    store.put(f"board/{first}.{4:015d}", b"late")
    store.put(f"board/{second}", b"xy")
    copy.update()
    assert files_under(tmp_path) == {first: b"abcd", second: b"xy", "plugins/trace.json": b"{}"}
