import numpy as np
import psutil
import pytest

from determined_lite import core
from determined_lite._internal.launch.supervisor.prefetch import prefetching
from tests.support.processes import wait_until

SIZE = 32 << 20


@pytest.mark.skipif(not psutil.LINUX, reason="only Linux counts the bytes that a process reads")
def test_the_resume_point_is_read_ahead(tmp_path):
    with core.init(checkpoint_storage=tmp_path, run="job") as ctx:
        ctx.checkpoint.save({"weights": np.zeros(SIZE, np.uint8)}, 1)

    before = psutil.Process().io_counters().read_chars
    with prefetching(str(tmp_path), "job"):
        assert wait_until(lambda: psutil.Process().io_counters().read_chars - before >= SIZE)
