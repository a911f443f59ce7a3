"""`load()` and `det-lite checkpoints export` for what FSDP has saved."""

import pytest

from tests.frameworks.forking import ROOT

pytestmark = pytest.mark.xdist_group("frameworks")


@pytest.mark.slow
def test_one_process_loads_and_exports_what_two_ranks_have_sharded(server, tmp_path):
    script = ROOT / "tests/frameworks/sharded_script.py"
    server.run(tmp_path, script, ranks=2)
    server.run(tmp_path, script, "check")
    assert [path.name for path in (tmp_path / "cubes").iterdir()] == ["model.safetensors"]
