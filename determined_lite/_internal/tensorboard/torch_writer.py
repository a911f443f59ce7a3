"""The writer that PyTorch code imports."""

import os
from typing import Any, SupportsFloat

from determined_lite._internal.tensorboard import paths
from determined_lite._internal.tensorboard.metric_writers import MetricWriter
from determined_lite._internal.util.extras import missing_extra


class TorchWriter(MetricWriter):
    """Writes through a `SummaryWriter`, which `writer` exposes for images, text and the rest."""

    def __init__(self, log_dir: str | os.PathLike[str] | None = None) -> None:
        """`log_dir` defaults to the folder that a manager without `base_path` syncs."""
        try:
            from torch.utils.tensorboard import SummaryWriter
        except ImportError as error:
            raise missing_extra("TorchWriter", "torch") from error
        make_writer: Any = SummaryWriter
        self.writer = make_writer(os.path.abspath(paths.get_base_path({}) if log_dir is None else log_dir))

    def add_scalar(self, name: str, value: SupportsFloat, step: int) -> None:
        self.writer.add_scalar(name, value, step)

    def flush(self) -> None:
        self.writer.flush()

    def reset(self) -> None:
        self.writer.close()
