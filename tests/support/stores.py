"""Fixtures that give a fresh, empty storage location as a string. Child processes can open it too.

`any_storage` runs a test on every kind of store, and `bucket_storage` on all but the folder. For fewer,
use `@pytest.mark.parametrize("any_storage", ["folder", "moto"], indirect=True)`, or one kind's fixture.
"""

import json
import os
import urllib.request

import pytest

from tests.support import servers

BUCKET = "checkpoints"

_SERVICES = [pytest.param(name, marks=pytest.mark.services) for name in ("minio", "azurite")]


def s3_client(url):
    import boto3

    session = boto3.Session(servers.ACCESS_KEY, servers.SECRET_KEY, region_name="us-east-1")
    return session.client("s3", endpoint_url=url)


def s3_environment(url):
    return {
        "AWS_ENDPOINT_URL": url,
        "AWS_ACCESS_KEY_ID": servers.ACCESS_KEY,
        "AWS_SECRET_ACCESS_KEY": servers.SECRET_KEY,
        "AWS_DEFAULT_REGION": "us-east-1",
    }


def azure_connection_string(url):
    account = f"AccountName={servers.AZURE_ACCOUNT};AccountKey={servers.AZURE_KEY}"
    return f"DefaultEndpointsProtocol=http;{account};BlobEndpoint={url}/{servers.AZURE_ACCOUNT};"


@pytest.fixture(scope="session")
def moto_server():
    with servers.moto() as url:
        s3_client(url).create_bucket(Bucket=BUCKET)
        yield url


@pytest.fixture(scope="session")
def minio_server():
    with servers.minio() as url:
        s3_client(url).create_bucket(Bucket=BUCKET)
        yield url


@pytest.fixture(scope="session")
def gcs_server():
    with servers.gcs() as url:
        body, headers = json.dumps({"name": BUCKET}).encode(), {"Content-Type": "application/json"}
        urllib.request.urlopen(urllib.request.Request(f"{url}/storage/v1/b", body, headers)).close()
        yield url


@pytest.fixture(scope="session")
def azurite_server():
    from azure.storage.blob import ContainerClient

    with servers.azurite() as url:
        ContainerClient.from_connection_string(azure_connection_string(url), BUCKET).create_container()
        yield url


def _fresh(scheme, monkeypatch, environment):
    for name in [name for name in os.environ if name.startswith(("AWS_ENDPOINT_URL", "AZURE_STORAGE_"))]:
        monkeypatch.delenv(name)
    for name in ("AWS_PROFILE", "AWS_SESSION_TOKEN"):
        monkeypatch.delenv(name, raising=False)
    for name, value in environment.items():
        monkeypatch.setenv(name, value)
    return f"{scheme}://{BUCKET}/{os.urandom(6).hex()}"


@pytest.fixture
def folder_storage(tmp_path_factory):
    return str(tmp_path_factory.mktemp("storage"))


@pytest.fixture
def moto_storage(moto_server, monkeypatch):
    return _fresh("s3", monkeypatch, s3_environment(moto_server))


@pytest.fixture
def minio_storage(minio_server, monkeypatch):
    return _fresh("s3", monkeypatch, s3_environment(minio_server))


@pytest.fixture
def gcs_storage(gcs_server, monkeypatch):
    return _fresh("gs", monkeypatch, {"STORAGE_EMULATOR_HOST": gcs_server})


@pytest.fixture
def azurite_storage(azurite_server, monkeypatch):
    return _fresh(
        "az", monkeypatch, {"AZURE_STORAGE_CONNECTION_STRING": azure_connection_string(azurite_server)}
    )


@pytest.fixture(params=["folder", "moto", "gcs", *_SERVICES])
def any_storage(request):
    return request.getfixturevalue(f"{request.param}_storage")


@pytest.fixture(params=["moto", "gcs", *_SERVICES])
def bucket_storage(request):
    return request.getfixturevalue(f"{request.param}_storage")
