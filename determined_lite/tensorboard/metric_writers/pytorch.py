"""The writer that PyTorch code imports."""

from determined_lite._internal.tensorboard.torch_writer import TorchWriter as TorchWriter
