import pytest

from tests.frameworks.forking import Server


@pytest.fixture(scope="package")
def server():
    """Tests that use this share the xdist group "frameworks", so the frameworks are imported once."""
    with Server() as server:
        yield server


@pytest.fixture(params=[(1, "folder"), (2, "moto")], ids=["1 rank, folder", "2 ranks, bucket"])
def setting(request):
    """A number of ranks, and two empty storages."""
    ranks, kind = request.param
    root = request.getfixturevalue(f"{kind}_storage")
    return ranks, f"{root}/plain", f"{root}/rough"
