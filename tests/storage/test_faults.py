"""Buckets that are busy, broken, old or strict."""

import collections
import logging
import pathlib
import random
import signal
import socket
import ssl
import subprocess
import traceback

import boto3
import botocore.auth
import botocore.awsrequest
import pytest

from determined_lite import errors, storage
from determined_lite._internal.storage import transfer
from determined_lite._internal.storage.locate import open_store
from tests.storage.trees import TREE, read_tree, write_tree
from tests.support.faulty_front import FaultyFront, refusal
from tests.support.processes import Job, run_script, wait_until, write_script

LARGE = random.Random(0).randbytes((10 << 20) + 7)

MINIO, AZURITE = (pytest.param(name, marks=pytest.mark.services) for name in ("minio", "azurite"))
everywhere = pytest.mark.parametrize("front", ["moto", "gcs", MINIO, AZURITE], indirect=True)


def failing_once(fault, applies=lambda request: True):
    """A rule that answers the first request of each kind with `fault`."""
    seen = collections.Counter()

    def rule(request):
        kind = (request.method, request.path, request.headers.get("range"), len(request.body))
        seen[kind] += 1
        return fault(request) if seen[kind] == 1 and applies(request) else request.forward()

    return rule


def cut_short(request):
    status, headers, body = request.forward()
    return status, {"content-length": len(body), **headers}, body[: len(body) // 2]


def unfinished_uploads(store):
    return store.client.list_multipart_uploads(Bucket=store.bucket, Prefix=store.prefix).get("Uploads", [])


@everywhere
@pytest.mark.parametrize(
    "fault", [lambda _: refusal(503, "SlowDown"), lambda _: None, cut_short], ids=["busy", "hang-up", "cut"]
)
def test_passing_faults_are_retried(front, fault, tmp_path):
    front.rule = failing_once(fault)
    store, state = open_store(front.location), random.getstate()
    entries = transfer.upload(store, "c", transfer.scan(write_tree(tmp_path / "source", TREE)))
    transfer.download(store, "c", entries, tmp_path / "back")
    assert read_tree(tmp_path / "back") == TREE
    assert "weights.pt" in store.list_names("c")
    assert random.getstate() == state


def test_a_reply_that_is_cut_short_on_its_way_into_memory_is_asked_for_again(front):
    store = open_store(front.location)
    entries = transfer.upload(store, "c", {"file": [b"0123456789"]})
    front.rule = failing_once(cut_short)
    assert transfer.read_all_verified(store, "c", entries) == [b"0123456789"]


@pytest.mark.parametrize("front", ["gcs", MINIO, AZURITE], indirect=True)
def test_bytes_damaged_on_the_way_up_are_refused_and_sent_again(front):
    def damage(request):
        request.body = request.body.replace(b"precious", b"preci0us")
        status, headers, body = request.forward()
        assert status >= 400
        return status, headers, body

    front.rule = failing_once(damage, lambda request: b"precious" in request.body)
    store = open_store(front.location)
    store.put("a", b"precious")
    assert store.get("a") == b"precious"
    assert sum(b"preci0us" in request.body for request in front.requests) == 1


@everywhere
@pytest.mark.slow
def test_a_refusal_is_never_taken_for_an_empty_bucket(front):
    front.rule = lambda _: refusal(403, "AccessDenied")
    store = open_store(front.location)
    for call in (lambda: [*store.list_names("runs")], lambda: store.get("runs/a")):
        with pytest.raises(errors.NoDirectStorageAccess, match="Check your credentials"):
            call()


@everywhere
def test_a_failed_upload_keeps_the_only_copy_and_says_where(front, staging_root, monkeypatch):
    monkeypatch.setenv("DET_LITE_STORAGE_RETRY_SECONDS", "0.001")
    front.rule = lambda _: refusal(500, "InternalError")
    with pytest.raises(errors.StorageError, match="tried 3 times") as caught:
        with storage.from_string(front.location).store_path("c") as path:
            write_tree(path, TREE)
    assert path.parent == staging_root
    assert str(caught.value).endswith(f"kept in {path}")
    assert read_tree(path) == TREE


@pytest.mark.parametrize("front", [MINIO], indirect=True)
def test_minio_accepts_the_direct_clients_signatures(front, small_parts):
    store = open_store(front.location)
    sources = {"ünï +%?&=~*'": [b"1"], "empty": [], "large": [LARGE]}
    transfer.verify(store, "c", transfer.upload(store, "c", sources))
    for_data = [r for r in front.requests if r.method == "PUT" or "range" in r.headers]
    assert len(for_data) == 5 + 6
    assert not any("user-agent" in request.headers for request in for_data)


def test_the_direct_client_speaks_tls_and_signs_as_botocore_does(
    moto_server, moto_storage, tmp_path, monkeypatch
):
    key, certificate = tmp_path / "key.pem", tmp_path / "certificate.pem"
    subject = ["-subj", "/CN=test", "-addext", "subjectAltName=IP:127.0.0.1"]
    command = ["openssl", "req", "-x509", "-newkey", "rsa:2048", "-nodes", "-keyout", key]
    subprocess.run([*command, "-out", certificate, *subject], check=True, capture_output=True)
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(certificate, key)
    front = FaultyFront(moto_server)
    front.socket = tls.wrap_socket(front.socket, server_side=True)
    url = front.url.replace("http", "https")
    settings = {
        "ENDPOINT_URL": url,
        "CA_BUNDLE": certificate,
        "SESSION_TOKEN": "t",
        "DEFAULT_REGION": "eu-west-3",
    }
    for name, value in settings.items():
        monkeypatch.setenv(f"AWS_{name}", str(value))
    monkeypatch.setattr(boto3, "DEFAULT_SESSION", None)
    with front:
        store = open_store(moto_storage)
        store.put("a b+ü", b"data")
        assert store.get("a b+ü", 1) == b"ata"
    signer = botocore.auth.S3SigV4Auth(boto3.DEFAULT_SESSION.get_credentials(), "s3", "eu-west-3")
    _probe, put, get = front.requests
    for sent in (put, get):
        assert "user-agent" not in sent.headers
        unsigned = ("authorization", "accept-encoding", "content-length")
        headers = {name: value for name, value in sent.headers.items() if name not in unsigned}
        request = botocore.awsrequest.AWSRequest(sent.method, url + sent.path, headers)
        request.context["timestamp"] = headers["x-amz-date"]
        signature = signer.signature(
            signer.string_to_sign(request, signer.canonical_request(request)), request
        )
        assert sent.headers["authorization"].endswith(f"x-amz-security-token, Signature={signature}")


def test_boto3_takes_over_where_the_direct_client_is_refused(front):
    front.rule = lambda request: request.forward() if "user-agent" in request.headers else refusal(403, "No")
    store = open_store(front.location)
    for key in "abc":
        store.put(key, b"1")
        assert store.get(key) == b"1"
    assert sum("user-agent" not in request.headers for request in front.requests) == 1


def test_a_mocked_boto3_is_not_bypassed(front, tmp_path):
    script = """
        import os, moto
        from determined_lite._internal.storage.locate import open_store

        os.environ["MOTO_S3_CUSTOM_ENDPOINTS"] = os.environ["AWS_ENDPOINT_URL"]
        with moto.mock_aws():
            store = open_store("s3://mocked")
            store.client.create_bucket(Bucket="mocked")
            store.put("a", b"1")
            assert store.get("a") == b"1"
    """
    run_script(tmp_path, write_script(tmp_path / "mocked.py", script))
    assert front.requests == []


def test_rotated_credentials_are_picked_up(front, tmp_path, monkeypatch):
    def issue(key):
        (tmp_path / "keys").write_text(f"[default]\naws_access_key_id = {key}\naws_secret_access_key = s\n")
        front.rule = lambda request: (
            request.forward()
            if f"={key}/" in request.headers["authorization"]
            else refusal(400, "ExpiredToken")
        )

    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(tmp_path / "keys"))
    monkeypatch.setattr(boto3, "DEFAULT_SESSION", None)
    issue("A")
    store = open_store(front.location)
    store.put("c/first", b"1")
    issue("B")
    transfer.upload(store, "c", {name: [b"1"] for name in "abcd"})
    issue("C")
    with pytest.raises(boto3.exceptions.S3UploadFailedError):
        store.put_file(pathlib.Path(__file__), "c/events")
    store.put_file(pathlib.Path(__file__), "c/events")
    assert len([*store.list("c")]) == 6


def test_a_server_without_the_newer_checksums_works(front, small_parts):
    def old_server(request):
        if any(
            name.startswith(("x-amz-checksum", "x-amz-trailer", "x-amz-sdk-checksum"))
            for name in request.headers
        ):
            return refusal(501, "NotImplemented")
        return request.forward()

    front.rule = old_server
    for sources in ({"large": [LARGE]}, {"small": [b"1"]}):
        store = open_store(front.location)
        transfer.verify(store, "c", transfer.upload(store, "c", sources))
    store.put_file(pathlib.Path(__file__), "c/events")
    store.delete_tree("c")
    assert [*store.list("c")] == []
    assert all("content-md5" in r.headers for r in front.requests if "partNumber" in r.path)


def test_a_server_that_rejects_create_only_shows_as_one_that_ignores_it(front):
    front.rule = lambda r: refusal(501, "NotImplemented") if "if-none-match" in r.headers else r.forward()
    store = open_store(front.location)
    assert [store.create("probe", b"1"), store.create("probe", b"2")] == [True, True]


def test_a_failed_part_aborts_the_upload(front, small_parts):
    front.rule = lambda r: refusal(400, "EntityTooLarge") if "partNumber=2" in r.path else r.forward()
    store = open_store(front.location)
    with pytest.raises(errors.StorageError, match=r"c/large.*EntityTooLarge"):
        transfer.upload(store, "c", {"large": [LARGE]})
    assert unfinished_uploads(store) == [*store.list("c")] == []


def test_a_lost_answer_to_the_last_request_is_no_failure(front):
    answered = []

    def rule(request):
        if request.method != "POST" or "uploadId" not in request.path:
            return request.forward()
        if answered:
            return refusal(404, "NoSuchUpload")
        answered.append(request.forward())

    front.rule = rule
    store = open_store(front.location)
    upload = store.begin_upload("c/file")
    upload.put_part(0, [b"data"])
    upload.complete(1)
    assert store.get("c/file") == b"data"


def test_a_key_that_a_batch_could_not_delete_is_an_error(front):
    store = open_store(front.location)
    store.put("c/locked", b"1")
    failure = f"<Error><Key>{store.name_of('c/locked')}</Key><Code>AccessDenied</Code></Error>"
    replies = {
        "POST": (200, {}, f"<DeleteResult>{failure}</DeleteResult>".encode()),
        "DELETE": refusal(403, "No"),
    }
    front.rule = lambda request: replies.get(request.method) or request.forward()
    with pytest.raises(errors.NoDirectStorageAccess, match="c/locked"):
        store.delete_tree("c")


def test_ctrl_c_ends_the_retries_and_aborts_the_upload(front, tmp_path):
    script = """
        import signal, sys
        from determined_lite._internal.storage import locate, transfer

        signal.signal(signal.SIGINT, signal.default_int_handler)
        try:
            transfer.upload(locate.open_store(sys.argv[1]), "c", {"large": [bytes(17 << 20)]})
        except KeyboardInterrupt:
            print("interrupted")
    """
    front.rule = lambda request: refusal(503, "SlowDown") if request.method == "PUT" else request.forward()
    env = {"DET_LITE_STORAGE_RETRY_SECONDS": 600}
    with Job(tmp_path, write_script(tmp_path / "up.py", script), front.location, env=env) as job:
        wait_until(lambda: any(r.method == "PUT" for r in front.requests), describe=lambda: job.output)
        job.send(signal.SIGINT)
        assert (job.wait(), job.output) == (0, "interrupted\n")
    assert unfinished_uploads(open_store(front.location)) == []


@pytest.fixture
def closed_port():
    """A port that refuses connections. It stays bound, so that no other test's server can take it."""
    with socket.socket() as holder:
        holder.bind(("127.0.0.1", 0))
        yield holder.getsockname()[1]


@pytest.mark.parametrize("kind", ["s3", "azure"])
def test_an_endpoint_that_never_answers_fails_soon_and_shows_no_secret(kind, caplog, closed_port):
    caplog.set_level(logging.INFO)
    url, secret = f"http://127.0.0.1:{closed_port}", "".join(["hunter", "2"])
    configs = {
        "s3": {"bucket": "b", "endpoint_url": url, "access_key": "key", "secret_key": secret},
        "azure": {"container": "b", "account_url": f"{url}/test", "credential": f"sv=1&sig={secret}"},
    }
    with pytest.raises(errors.StorageError, match=r"tried 3 times.*Check the endpoint") as caught:
        open_store({"type": kind, **configs[kind]}).get("a")
    assert secret not in "".join(traceback.format_exception(caught.value)) + caplog.text
