"""The short form of the chaos test. It needs a mount namespace, and one case needs MinIO."""

import pathlib

import pytest

from tests.support.processes import Job

pytestmark = pytest.mark.services


@pytest.mark.parametrize(("storage", "left_out"), [("folder", "dropped_replies"), ("minio", "hang")])
def test_the_job_survives_every_kind_of_fault(tmp_path, storage, left_out):
    from tests.chaos.faults import KINDS  # It imports torch.

    kinds = [name for name in KINDS if name != left_out]
    faults = len(kinds)
    options = ["--storage", storage, "--faults", faults, "--supervised", 0, "--seed", 0, "--kinds", *kinds]
    places = {"PYTHONPATH": pathlib.Path(__file__).parents[2], "TMPDIR": tmp_path}
    with Job(tmp_path, "-m", "tests.chaos", *options, env=places) as job:
        code = job.wait(280)
        stories = "".join(path.read_text()[-20_000:] for path in tmp_path.glob("chaos-*/story.txt"))
        assert code == 0 and f"Survived {faults} faults" in job.output, job.output + stories
