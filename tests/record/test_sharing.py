import os
import pathlib
import stat

import pytest

from determined_lite import core
from tests.support.training import save


@pytest.mark.parametrize("mode", [0o1777, 0o2775])
def test_the_folders_that_every_run_adds_to_are_as_open_as_the_root(folder_storage, mode):
    root = pathlib.Path(folder_storage)
    root.chmod(mode)
    umask = os.umask(0o022)
    try:
        with core.init(checkpoint_storage=root, run="job") as ctx:
            ctx.train.report_training_metrics(1, {"loss": 1.0})
            uuid = save(ctx, 1)
    finally:
        os.umask(umask)
    for common in (".det-lite", ".det-lite/runs", ".det-lite/manifests", "local/tensorboard/experiment"):
        assert stat.S_IMODE((root / common).stat().st_mode) == mode
    for own in (uuid, ".det-lite/runs/job"):
        assert (root / own).stat().st_mode & 0o777 == 0o755
