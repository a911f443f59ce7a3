import json
import os

import pytest

from tests.cli.support import det_lite
from tests.support.beaker import serving_beaker


@pytest.fixture(autouse=True)
def fake(tmp_path, _own_environment):
    """Every test has one, which asserts that both of the client's addresses are its own."""
    with serving_beaker(tmp_path) as fake:
        yield fake


@pytest.fixture(autouse=True)
def shared(tmp_path, monkeypatch):
    """A shared folder that the site's file names. Tests start in a project inside it."""
    shared = tmp_path / "shared"
    (shared / "my $project").mkdir(parents=True)
    monkeypatch.chdir(shared / "my $project")
    for name in [name for name in os.environ if name.startswith("HF_") and name.endswith("_CACHE")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path / "config"))
    (tmp_path / "config/det-lite").mkdir(parents=True)
    site = {
        "cluster": "org/a",
        "image": "org/image",
        "shared_folder": str(shared),
        "storage": f"{shared}/runs",
    }
    (tmp_path / "config/det-lite/beaker.yaml").write_text(json.dumps(site))
    return shared


@pytest.fixture
def launch():
    return lambda *words, **options: det_lite("launch", "beaker", *words, **options)


@pytest.fixture
def dry_run(launch):
    return lambda *words: json.loads(launch("--dry-run", *words).stdout)
