"""The writer that PyTorch code imports."""

from determined_lite._internal.tensorboard.metric_writers import TorchWriter as TorchWriter
