"""The writer that TensorFlow code imports."""

from determined_lite._internal.tensorboard.event_file_writer import TFWriter as TFWriter
