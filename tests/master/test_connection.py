"""Finding the master, and trusting it."""

import datetime
import json
import ssl
import threading
import warnings

import pytest
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from determined_lite import core, errors, get_cluster_info
from determined_lite._internal.schedulers import determined
from determined_lite.common import api
from determined_lite.testing import FakeMaster
from tests.support.processes import wait_until


def test_the_variables_describe_the_task(fake_master):
    fake_master.hparams, fake_master.config["data"] = {"lr": 0.1}, {"url": "somewhere"}
    with fake_master.task(slots=2):
        info = get_cluster_info()
    assert (info.master_url, info.allocation_id, info.slot_ids) == (fake_master.url, "task-1.1", [0, 1])
    assert (info.container_addrs, info.container_slot_counts) == (["127.0.0.1"], [2])
    assert (info.trial.trial_id, info.trial.experiment_id, info.trial.hparams) == (7, 3, {"lr": 0.1})
    assert (info.user_data, info.latest_checkpoint) == ({"url": "somewhere"}, None)
    with fake_master.task("SHELL"), pytest.raises(RuntimeError, match="SHELL"):
        _ = get_cluster_info().trial
    assert get_cluster_info() is None


def test_the_files_come_before_the_variables(fake_master, tmp_path, monkeypatch):
    cluster = {"master_url": fake_master.url, "slot_ids": [0], "task_type": "TRIAL", "latest_checkpoint": "c"}
    files = {
        "cluster": cluster | dict.fromkeys(("cluster_id", "task_id", "allocation_id"), "filed"),
        "rendezvous": {"container_addrs": ["10.0.0.1", "10.0.0.2"], "container_rank": 1},
        "resources": {"gpu_uuids": ["GPU-1"]},
    }
    for name, content in files.items():
        (tmp_path / f"{name}.json").write_text(json.dumps(content))
    with fake_master.task():
        monkeypatch.setenv("DET_LITE_INFO_DIR", str(tmp_path))
        info = get_cluster_info()
        assert (info.task_id, info.latest_checkpoint, info.session_token) == ("filed", "c", fake_master.token)
        assert (info.container_rank, info.container_slot_counts, info.gpu_uuids) == (1, [1, 1], ["GPU-1"])
        with pytest.raises(ValueError, match="valid DistributedContext for a multi-slot task"):
            core.init()
        (tmp_path / "trial.json").write_text("{")
        with pytest.raises(errors.Error, match=r"trial\.json cannot be used"):
            core.init()
        monkeypatch.delenv("DET_LITE_INFO_DIR")


def test_the_address_for_determineds_command_line_is_no_task(fake_master, monkeypatch):
    monkeypatch.setenv("DET_MASTER", fake_master.url)
    with core.init():
        assert get_cluster_info() is None
    assert fake_master.requests == []


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("DET_TRIAL_ID", None, "DET_TRIAL_ID is missing"),
        ("DET_HPARAMS", "{lr", "DET_HPARAMS is not JSON"),
        ("DET_MASTER", "ftp://127.0.0.1", "must look like host"),
        ("DET_SESSION_TOKEN", None, "no usable token"),
        ("DET_SLOT_IDS", "[0, 1]", "you must provide a valid DistributedContext for a multi-slot task"),
        ("DET_LITE_MASTER_TIMEOUT", "soon", "positive number of seconds"),
    ],
)
def test_a_broken_description_is_an_error(fake_master, name, value, message):
    with fake_master.task(), pytest.MonkeyPatch.context() as patch:
        patch.delenv(name) if value is None else patch.setenv(name, value)
        with pytest.raises((errors.Error, ValueError), match=message):
            core.init()
    assert fake_master.requests == []


def test_one_process_may_use_several_slots_if_it_says_so(fake_master):
    with fake_master.task(slots=2), core.init(distributed=core.DummyDistributedContext()) as ctx:
        ctx.train.set_status("model parallel")
    assert fake_master.status == "model parallel"


@pytest.mark.parametrize(
    ("address", "url"),
    [
        ("master", "http://master:8080"),
        ("master:81", "http://master:81"),
        ("http://master", "http://master:80"),
        ("https://master/under/", "https://master:443/under"),
        ("[::1]", "http://[::1]:8080"),
    ],
)
def test_addresses_are_completed(address, url):
    assert determined.master_url(address) == url


@pytest.fixture
def secure_master(tmp_path):
    """Its certificate, in master.pem, is self-signed and names only master.test."""
    key, now = ec.generate_private_key(ec.SECP256R1()), datetime.datetime.now(datetime.timezone.utc)
    name, day = x509.Name.from_rfc4514_string("CN=master.test"), datetime.timedelta(days=1)
    certificate = (
        x509.CertificateBuilder(name, name, key.public_key(), 1, now - day, now + day)
        .add_extension(x509.SubjectAlternativeName([x509.DNSName("master.test")]), critical=False)
        .sign(key, hashes.SHA256())
    )
    pem = serialization.Encoding.PEM
    (tmp_path / "master.pem").write_bytes(certificate.public_bytes(pem))
    (tmp_path / "key.pem").write_bytes(
        key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    )
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(tmp_path / "master.pem", tmp_path / "key.pem")
    with FakeMaster(tmp_path, tls=tls) as master, master.task():
        yield master


@pytest.mark.parametrize(
    ("file", "name", "problem"),
    [
        ("master.pem", "master.test", None),
        ("noverify", "", None),
        ("", "master.test", "is not trusted"),
        ("missing.pem", "master.test", "is not trusted"),
        ("master.pem", "", "is not trusted"),
        ("master.pem", "other.test", "is not trusted"),
        ("key.pem", "master.test", "no readable PEM file"),
    ],
)
def test_the_certificate_is_checked(secure_master, tmp_path, monkeypatch, file, name, problem):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("DET_MASTER_CERT_FILE", file)
    monkeypatch.setenv("DET_MASTER_CERT_NAME", name)
    before = set(threading.enumerate())
    if problem:
        with pytest.raises(api.errors.MasterNotFoundException, match=problem):
            core.init()
        assert secure_master.requests == []
    else:
        with warnings.catch_warnings(record=True) as warned, core.init() as ctx:
            ctx.train.set_status("secure")
            wait_until(lambda: any(r.query.get("timeout_seconds") == "60" for r in secure_master.requests))
        assert (secure_master.status, warned) == ("secure", [])
    assert [each for each in set(threading.enumerate()) - before if each.name.startswith("det-lite")] == []
