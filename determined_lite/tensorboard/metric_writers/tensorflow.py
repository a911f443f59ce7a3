"""The writer that TensorFlow code imports."""

from determined_lite.tensorboard.metric_writers._event_file import EventFileWriter

__all__ = ["TFWriter"]


class TFWriter(EventFileWriter):
    """Writes scalars in TensorFlow's event format. It does not import TensorFlow."""
