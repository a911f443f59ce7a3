import os
import signal

import pytest

from tests.support.offline import OFFLINE_ENVIRONMENT

os.environ.update(OFFLINE_ENVIRONMENT)
# The tests start Python a thousand times, and each start would compile the package anew.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
# A shell starts background jobs with Ctrl-C ignored, which the tests' processes would inherit.
signal.signal(signal.SIGINT, signal.default_int_handler)
# Likewise under nohup. Unlike SIG_IGN, a handler that does nothing is not passed on.
if signal.getsignal(signal.SIGHUP) == signal.SIG_IGN:
    signal.signal(signal.SIGHUP, lambda *_: None)

pytest_plugins = [
    "determined_lite.testing.pytest_plugin",
    "pytester",
    "tests.support.slurm",
    "tests.support.stores",
]

_AMBIENT_PREFIXES = ("DET_", "SLURM_", "BEAKER_", "TORCHELASTIC_", "KUBERNETES_SERVICE_")
_AMBIENT_NAMES = ("RANK", "WORLD_SIZE", "LOCAL_RANK", "MASTER_ADDR", "MASTER_PORT")


@pytest.fixture(autouse=True)
def _own_environment(monkeypatch, tmp_path_factory):
    """Keep the developer's scheduler, settings and data folder, and other tests' secrets, away."""
    for name in list(os.environ):
        if name != "SLURM_CONF" and (name.startswith(_AMBIENT_PREFIXES) or name in _AMBIENT_NAMES):
            monkeypatch.delenv(name)
    monkeypatch.setattr("determined_lite._internal.util.secrets._Known.values", ())
    empty = tmp_path_factory.mktemp("user")
    monkeypatch.setenv("XDG_DATA_HOME", str(empty / "data"))
    monkeypatch.setenv("DET_LITE_INFO_DIR", str(empty / "info"))
