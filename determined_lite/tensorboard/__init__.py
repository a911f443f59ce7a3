"""TensorBoard files: writing metrics to them, and keeping them in checkpoint storage."""

from determined_lite._internal.tensorboard.build import (
    build as build,
    get_metric_writer as get_metric_writer,
    prepare_tensorboard as prepare_tensorboard,
)
from determined_lite._internal.tensorboard.manager import TensorboardManager as TensorboardManager
from determined_lite._internal.tensorboard.named_managers import (
    AzureTensorboardManager as AzureTensorboardManager,
    DirectoryTensorboardManager as DirectoryTensorboardManager,
    GCSTensorboardManager as GCSTensorboardManager,
    S3TensorboardManager as S3TensorboardManager,
    SharedFSTensorboardManager as SharedFSTensorboardManager,
)
from determined_lite._internal.tensorboard.paths import (
    get_base_path as get_base_path,
    get_experiment_sync_path as get_experiment_sync_path,
    get_sync_path as get_sync_path,
)
from determined_lite.tensorboard import (
    azure as azure,
    base as base,
    directory as directory,
    gcs as gcs,
    metric_writers as metric_writers,
    s3 as s3,
    shared as shared,
    util as util,
)
from determined_lite.tensorboard.metric_writers import (
    BatchMetricWriter as BatchMetricWriter,
    MetricWriter as MetricWriter,
)
from determined_lite.tensorboard.metric_writers.pytorch import TorchWriter as TorchWriter
from determined_lite.tensorboard.metric_writers.tensorflow import TFWriter as TFWriter
