"""Object stores on loopback. Each function is a context manager that yields the server's URL."""

import contextlib
import os
import pathlib
import shutil
import subprocess
import sys
import tempfile
import urllib.error
import urllib.request

from determined_lite.testing._ranks import free_port
from tests.support.offline import OFFLINE_ENVIRONMENT
from tests.support.processes import wait_until

ROOT = pathlib.Path(__file__).parents[2]

ACCESS_KEY, SECRET_KEY = "testkey", "testsecret"
AZURE_ACCOUNT, AZURE_KEY = "test", "dGVzdGtleQ=="


def find_program(name):
    program = shutil.which(name, path=f"{ROOT / '.services/bin'}{os.pathsep}{os.environ['PATH']}")
    assert program, f"{name} is not installed: run .ci/install-object-stores.sh"
    return program


def _answers(url):
    try:
        urllib.request.build_opener(urllib.request.ProxyHandler({})).open(url, timeout=5).close()
    except urllib.error.HTTPError as error:
        error.close()
        return error.code != 503
    except OSError:
        return False
    return True


@contextlib.contextmanager
def serving(command, env=None, ready="/"):
    """Run `command(port, folder)` until the block ends."""
    with tempfile.TemporaryDirectory(prefix="det-lite-server-") as folder:
        log = pathlib.Path(folder, "log")
        # Another process can take the port before the server does.
        for _ in range(3):
            port = free_port()
            url = f"http://127.0.0.1:{port}"
            with log.open("wb") as output:
                process = subprocess.Popen(
                    [*map(str, command(port, folder))],
                    cwd=ROOT,
                    env={**os.environ, **OFFLINE_ENVIRONMENT, **(env or {})},
                    stdin=subprocess.DEVNULL,
                    stdout=output,
                    stderr=output,
                )
            try:
                wait_until(lambda: process.poll() is not None or _answers(url + ready), 120, log.read_text)  # noqa: B023
                if process.poll() is None:
                    yield url
                    return
            finally:
                process.kill()
                process.wait()
        raise AssertionError(f"the server did not start:\n{log.read_text()}")


def moto():
    return serving(lambda port, _: [sys.executable, "-m", "tests.support.moto_s3", port])


def gcs():
    return serving(lambda port, _: [sys.executable, "-m", "tests.support.gcs_front", port])


def minio():
    def command(port, folder):
        places = ["--address", f"127.0.0.1:{port}", "--certs-dir", f"{folder}/certs", f"{folder}/data"]
        return [find_program("minio"), "server", "--quiet", *places]

    quiet = dict.fromkeys(["MINIO_UPDATE", "MINIO_BROWSER", "MINIO_CALLHOME_ENABLE"], "off")
    env = {"MINIO_ROOT_USER": ACCESS_KEY, "MINIO_ROOT_PASSWORD": SECRET_KEY, **quiet}
    return serving(command, env, ready="/minio/health/cluster")


def azurite():
    def command(port, _):
        flags = ["--inMemoryPersistence", "--disableTelemetry", "--silent", "--skipApiVersionCheck"]
        return [find_program("azurite-blob"), "--blobHost", "127.0.0.1", "--blobPort", port, *flags]

    return serving(command, {"AZURITE_ACCOUNTS": f"{AZURE_ACCOUNT}:{AZURE_KEY}"})
