import http.server
import json
import threading

import pytest

import determined_lite
from determined_lite import core
from determined_lite._internal.stopping.spot import configured_cloud
from tests.support.processes import wait_until
from tests.support.ranks import run_ranks


class Handler(http.server.BaseHTTPRequestHandler):
    def answer(self):
        self.server.requests.append(self.path)
        status, body = (500, "") if self.server.broken else self.route(self.server)
        self.send_response(status)
        self.end_headers()
        self.wfile.write(body.encode())

    def route(self, cloud):
        request, header = f"{self.command} {self.path}", self.headers.get
        if request == "PUT /latest/api/token" and header("X-aws-ec2-metadata-token-ttl-seconds"):
            return 200, cloud.token
        if request == "GET /latest/meta-data/spot/instance-action":
            if header("X-aws-ec2-metadata-token") != cloud.token:
                return 401, ""
            action = {"action": "terminate", "time": "2030-01-01T00:00:00Z"}
            return (200, json.dumps(action)) if cloud.ending else (404, "")
        if request == "GET /computeMetadata/v1/instance/preempted" and header("Metadata-Flavor") == "Google":
            return 200, "TRUE" if cloud.ending else "FALSE"
        if request.startswith("GET /metadata/instance/compute/name?") and header("Metadata") == "true":
            return 200, "pool_1"
        if request == "GET /metadata/scheduledevents?api-version=2020-07-01" and header("Metadata") == "true":
            events = [("Preempt", "pool_10"), ("Freeze", "pool_1"), *[("Preempt", "pool_1")] * cloud.ending]
            listed = [{"EventType": kind, "Resources": [name]} for kind, name in events]
            return 200, json.dumps({"Events": listed})
        return 400, ""

    do_GET = do_PUT = answer

    def log_message(self, *_):
        pass


@pytest.fixture(autouse=True)
def cloud(monkeypatch, _own_environment):
    """All three metadata services, on loopback. Every test here is pointed at it."""
    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.requests, server.token, server.ending, server.broken = [], "first", False, False
        server.url = f"http://127.0.0.1:{server.server_port}"
        monkeypatch.setenv("DET_LITE_SPOT_URL", server.url)
        thread = threading.Thread(target=server.serve_forever, args=(0.01,))
        thread.start()
        yield server
        server.shutdown()
        thread.join()


@pytest.mark.parametrize(
    ("name", "words"), [("aws", "terminate"), ("gce", "preempting"), ("azure", "Preempt")]
)
def test_only_a_notice_for_this_machine_counts(cloud, monkeypatch, name, words):
    monkeypatch.setenv("http_proxy", cloud.url)  # A proxied request would carry a whole URL, and get a 400.
    service = configured_cloud({"DET_LITE_SPOT_NOTICES": name, "DET_LITE_SPOT_URL": cloud.url + "/"})
    assert service.notice() is None
    cloud.token, cloud.ending = "renewed", True
    assert words in service.notice()


def test_nothing_is_asked_unless_a_cloud_is_named(cloud, tmp_path):
    cloud.ending = True
    with core.init(checkpoint_storage=tmp_path) as ctx:
        assert not ctx.preempt.should_preempt()
        assert not any("spot" in thread.name for thread in threading.enumerate())
    assert cloud.requests == []


def test_a_notice_stops_the_run_even_after_the_service_has_failed(cloud, tmp_path, monkeypatch, caplog):
    monkeypatch.setenv("DET_LITE_SPOT_NOTICES", "gce")
    cloud.broken = True
    with core.init(checkpoint_storage=tmp_path, run="job") as ctx:
        wait_until(lambda: "status 500" in caplog.text)
        assert not ctx.preempt.should_preempt()
        cloud.broken, cloud.ending = False, True
        wait_until(ctx.preempt.should_preempt)
    assert not any("spot" in thread.name for thread in threading.enumerate())
    assert determined_lite.open_run("job", tmp_path).state == "preempted"


def counts_calls(rank, storage):
    with core.init(checkpoint_storage=storage) as ctx:
        calls = 1
        while not ctx.preempt.should_preempt():
            calls += 1
        return calls


def test_one_rank_a_machine_asks_and_its_notice_stops_all_machines(cloud, tmp_path):
    cloud.ending = True
    calls = run_ranks(
        counts_calls,
        4,
        tmp_path,
        machines=2,
        env=lambda rank: {
            "DET_LITE_SPOT_URL": cloud.url,
            "DET_LITE_SPOT_NOTICES": "gce" if rank >= 2 else None,
        },
    )
    assert (len(set(calls)), len(cloud.requests)) == (1, 1)


def test_bad_settings_are_named(cloud):
    with pytest.raises(ValueError, match="must be one of aws, gce, azure"):
        configured_cloud({"DET_LITE_SPOT_NOTICES": "1", "DET_LITE_SPOT_URL": cloud.url})
    for url in ("127.0.0.1:80", "http://127.0.0.1:port"):
        with pytest.raises(ValueError, match="DET_LITE_SPOT_URL must be like"):
            configured_cloud({"DET_LITE_SPOT_NOTICES": "aws", "DET_LITE_SPOT_URL": url})
