import pytest

from tests.launch.support import DDP_EXAMPLE, PYTHON, det_lite, final_weights


@pytest.fixture(scope="session")
def uninterrupted_weights(tmp_path_factory):
    folder = tmp_path_factory.mktemp("uninterrupted")
    return final_weights(
        det_lite(folder, "run", "--nproc-per-node=2", "--", PYTHON, DDP_EXAMPLE, "--steps=300")
    )
